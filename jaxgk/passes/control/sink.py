"""Moves the cheap computation of a loop's large constants into its body, where it fuses and is never stored."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.program import (
    Program,
    bodies,
    free_variables,
    loop_constants,
    needed_for,
    producers,
    users,
    with_constants,
)
from jaxgk.ops.atoms import nbytes, variables
from jaxgk.passes import duplicate
from jaxgk.passes.context import Context, log
from jaxgk.planning import materialize


def _rebuilt(loop: JaxprEqn, producer: list[JaxprEqn], sunk: Sequence[Var]) -> JaxprEqn:
    body, places = bodies(loop)[-1], loop_constants(loop)
    constants = dict(zip(body.inputs, loop.invars[places.start : places.stop], strict=False))
    names = {atom: var for var, atom in constants.items() if isinstance(atom, Var) and atom not in sunk}
    for source in (source for source in free_variables(producer) if source not in names):
        names[source] = Var(source.aval)
        constants[names[source]] = source
    early = duplicate.duplicate_all(producer, names)
    replaced = {var: names[atom] for var, atom in constants.items() if isinstance(atom, Var) and atom in sunk}
    return with_constants(loop, constants, body.with_eqns([*early, *body.eqns]).renamed(replaced))


def _is_fused_throughout(loop: JaxprEqn, var: Var, context: Context) -> bool:
    if loop.primitive.name not in ("scan", "while") or loop.effects:
        return False
    body, constants = bodies(loop)[-1], loop_constants(loop)
    if not compat.has_only_arrays(body.inputs, body.eqns):
        return False
    readers = users(body.eqns)
    for position in (position for position, atom in enumerate(loop.invars) if atom is var):
        if position not in constants or any(map(context.refusal, readers[body.inputs[position - constants.start]])):
            return False
    return True


def sink(program: Program, context: Context) -> Program:
    if context.no_kernels or context.options.has_thresholds:
        return program
    loops = [eqn for eqn in program.eqns if eqn.primitive.name in ("scan", "while")]
    large = [var for loop in loops for var in variables(loop.invars) if nbytes(var) > 2 * context.target.cache_bytes]
    if not large:
        return program
    cheap = producers(eqn for eqn in program.eqns if not context.refusal(eqn) and duplicate.is_repeatable(eqn))
    readers, results, sunk = users(program.eqns), set(variables(program.outputs)), set()

    def producer(values: list[Var]) -> list[JaxprEqn]:
        return needed_for(values, cheap, lambda var: 8 * nbytes(var) <= min(map(nbytes, values)) and not _is_view(var))

    def _is_view(var: Var) -> bool:
        return cheap[var].primitive.name in ("broadcast_in_dim", "reshape", "iota")

    for var in dict.fromkeys(large):
        if var not in cheap or var in results or not all(_is_fused_throughout(e, var, context) for e in readers[var]):
            continue
        eqns = producer([var])
        is_small = 8 * sum(map(nbytes, free_variables(eqns))) <= nbytes(var)
        if is_small and materialize.efforts(eqns, context.target)[var].arithmetic <= 2 * context.target.traffic(
            nbytes(var)
        ):
            log.debug("%s is computed inside the loops that read it", var.aval)
            sunk.add(var)
    rewritten = []
    for eqn in program.eqns:
        values = list(dict.fromkeys(var for var in variables(eqn.invars) if var in sunk))
        rewritten += [_rebuilt(eqn, producer(values), values) if values else eqn]
    return program.with_eqns(rewritten).pruned()
