"""Moves the cheap computation of a loop's large constants into its body, where it fuses and is never stored."""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph import compat
from jaxgk.graph.program import (
    Program,
    bodies,
    evaluate,
    free_variables,
    loop_constants,
    nbytes,
    needed_for,
    producers,
    splice,
    trace,
    users,
    variables,
)
from jaxgk.ops.accumulations import REDUCTIONS, SCATTERS
from jaxgk.passes.context import Context
from jaxgk.planning import cost, materialize


def _rebuilt(loop: JaxprEqn, producer: list[JaxprEqn], sunk: Sequence[Var]) -> list[JaxprEqn]:
    sources = free_variables(producer)
    compute = Program(sources, producer, sunk).to_jaxpr()
    operands = list(dict.fromkeys([*sources, *(var for var in variables(loop.invars) if var not in sunk)]))
    params, constants = loop.params, loop_constants(loop)

    def run(*arrays: Any) -> list[Any]:
        given = dict(zip(operands, arrays, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else given[atom] for atom in atoms]

        def step(jaxpr: Any, *rest: Any) -> list[Any]:
            given.update(zip(sunk, evaluate(compute, *read(sources)), strict=True))
            return evaluate(jaxpr, *read(loop.invars[constants.start : constants.stop]), *rest)

        state = read(loop.invars[constants.stop :])
        if loop.primitive.name == "while":
            fixed = read(loop.invars[: constants.start])
            return lax.while_loop(
                lambda carry: evaluate(params["cond_jaxpr"], *fixed, *carry)[0],
                lambda carry: step(params["body_jaxpr"], *carry),
                state,
            )
        carries = compat.scan_counts(loop)[1]

        def scanned(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = step(params["jaxpr"], *carry, *xs)
            return results[:carries], results[carries:]

        settings = {name: params[name] for name in ("length", "reverse", "unroll")}
        final, stacked = lax.scan(scanned, state[:carries], state[carries:], **settings)
        return [*final, *stacked]

    return splice(trace(run, (var.aval for var in operands)), operands, loop.outvars, loop)


def _is_fused_throughout(loop: JaxprEqn, var: Var, context: Context) -> bool:
    if loop.primitive.name not in ("scan", "while") or loop.effects:
        return False
    body, constants = bodies(loop)[-1], loop_constants(loop)
    readers = users(body.eqns)
    for position in (position for position, atom in enumerate(loop.invars) if atom is var):
        if position not in constants or any(map(context.refusal, readers[body.inputs[position - constants.start]])):
            return False
    return True


def sink(program: Program, context: Context) -> Program:
    if context.no_kernels or context.options.has_thresholds:
        return program
    loops = [eqn for eqn in program.eqns if eqn.primitive.name in ("scan", "while")]
    large = [var for loop in loops for var in variables(loop.invars) if nbytes(var) > 2 * cost.CACHE_BYTES]
    if not large:
        return program
    fusable = [eqn for eqn in program.eqns if not context.refusal(eqn)]
    short = materialize.written_out(fusable)
    cheap = producers(e for e in fusable if e.outvars[0] in short or e.primitive.name not in {*REDUCTIONS, *SCATTERS})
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
        if is_small and materialize.efforts(eqns)[var].arithmetic <= 2 * cost.traffic(nbytes(var)):
            sunk.add(var)
    rewritten = []
    for eqn in program.eqns:
        values = list(dict.fromkeys(var for var in variables(eqn.invars) if var in sunk))
        rewritten += _rebuilt(eqn, producer(values), values) if values else [eqn]
    return program.with_eqns(rewritten).pruned()
