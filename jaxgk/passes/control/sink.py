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
from jaxgk.ops.table import LAZY_IN_XLA, VIEWS
from jaxgk.passes import duplicate
from jaxgk.passes.context import Context, log
from jaxgk.planning import materialize

SHRINK = 8  # times smaller that what a value is computed from has to be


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


def _producer(values: list[Var], cheap: dict[Var, JaxprEqn]) -> list[JaxprEqn]:
    """Back to values that are much smaller."""

    def is_given(var: Var) -> bool:
        return SHRINK * nbytes(var) <= min(map(nbytes, values)) and cheap[var].primitive.name not in LAZY_IN_XLA

    return needed_for(values, cheap, is_given)


def _is_worth_sinking(var: Var, cheap: dict[Var, JaxprEqn], context: Context) -> bool:
    eqns, target = _producer([var], cheap), context.target
    is_small = SHRINK * sum(map(nbytes, free_variables(eqns))) <= nbytes(var)
    # Loading hides behind the loop's other work, and an array that is not huge may come from a cache.
    share = 2 if context.options.memory_limit is not None else 1 if nbytes(var) >= target.fresh_bytes else 0.5
    return is_small and materialize.efforts(eqns, target)[var].arithmetic <= share * target.traffic(nbytes(var))


def sink(program: Program, context: Context) -> Program:
    if context.no_kernels or context.options.has_thresholds:
        return program
    cheap = producers(eqn for eqn in program.eqns if not context.refusal(eqn) and duplicate.is_repeatable(eqn))
    views = {var: eqn for var, eqn in cheap.items() if eqn.primitive.name in VIEWS}
    readers, results = users(program.eqns), set(variables(program.outputs))

    def is_spared(var: Var) -> bool:
        is_unstored = var not in results and all(_is_fused_throughout(eqn, var, context) for eqn in readers[var])
        return var in cheap and is_unstored and _is_worth_sinking(var, cheap, context)

    def is_inflated(var: Var) -> bool:
        sources = free_variables(needed_for([var], views, lambda _: False))
        return var in views and 2 * sum(map(nbytes, sources)) <= nbytes(var)

    def changed(loop: JaxprEqn) -> JaxprEqn:
        for is_wanted, sources in ((is_spared, cheap), (is_inflated, views)):
            large = (var for var in variables(loop.invars) if nbytes(var) > 2 * context.target.cache_bytes)
            values = [v for v in dict.fromkeys(large) if _is_fused_throughout(loop, v, context) and is_wanted(v)]
            if values:
                log.debug("%s computed inside a loop", [var.aval for var in values])
                loop = _rebuilt(loop, _producer(values, sources), values)
        return loop

    eqns = [changed(eqn) if eqn.primitive.name in ("scan", "while") else eqn for eqn in program.eqns]
    return program if eqns == list(program.eqns) else program.with_eqns(eqns).pruned()
