"""Moves costly work that is the same in every step out of a loop. XLA would, but not once it is inside a kernel."""

from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.program import (
    Program,
    bodies,
    free_variables,
    loop_constants,
    needed_for,
    producers,
    with_constants,
)
from jaxgk.ops.accumulations import SCATTERS
from jaxgk.ops.atoms import nbytes, size, variables
from jaxgk.ops.table import VIEWS
from jaxgk.passes import duplicate
from jaxgk.passes.context import Context, log
from jaxgk.planning import materialize

FREE_OPERATIONS = 4  # for each element; they hide behind its loads
LEAST_WORK = 1000


def _worth_hoisting(body: Program, constants: list[Var], context: Context) -> list[Var]:
    """The last values that depend on constants alone, are quicker to read than to compute, and take no more room."""
    fixed, eqns, room = set(constants), [], {var: nbytes(var) for var in constants}
    for eqn in body.eqns:
        operands = variables(eqn.invars)
        if fixed.issuperset(operands) and not context.refusal(eqn):
            eqns.append(eqn)
            fixed.update(eqn.outvars)
            stored = [nbytes(eqn.outvars[0])] if eqn.primitive.name in SCATTERS else []
            room.update(dict.fromkeys(eqn.outvars, max([*stored, *map(room.__getitem__, operands)], default=0)))
    made, efforts, chosen = producers(eqns), materialize.efforts(eqns, context.target), []
    wanted = {*variables(body.outputs), *free_variables([e for e in body.eqns if made.keys().isdisjoint(e.outvars)])}
    for eqn in reversed(eqns):
        for var in wanted.intersection(eqn.outvars):
            saving = efforts[var].arithmetic + efforts[var].traffic - context.target.traffic(nbytes(var))
            fits = nbytes(var) <= max(
                room[var] * (context.options.memory_limit is None), 2 * context.target.cache_bytes
            )
            if eqn.primitive.name not in VIEWS and fits and saving > FREE_OPERATIONS * size(var) + LEAST_WORK:
                chosen.append(var)
            else:
                wanted.update(variables(eqn.invars))
    # What the loop still needs is computed in it too, unless a copy could have other bits.
    moved = needed_for(chosen, made, lambda _: False)
    return list(dict.fromkeys([*chosen, *(e.outvars[0] for e in moved if not duplicate.is_repeatable(e))]))


def _hoisted(loop: JaxprEqn, context: Context) -> list[JaxprEqn]:
    body, places = bodies(loop)[-1], loop_constants(loop)
    constants = list(body.inputs[: len(places)])
    chosen = _worth_hoisting(body, constants, context) if compat.has_only_arrays(body.inputs, body.eqns) else []
    if not chosen:
        return [loop]
    log.debug("%s computed before the loop", [var.aval for var in chosen])
    outside = dict(zip(constants, loop.invars[places.start : places.stop], strict=True))
    early = duplicate.duplicate_all(needed_for(chosen, producers(body.eqns), lambda _: False), outside)
    moved = set(chosen)
    body = body.with_eqns(eqn for eqn in body.eqns if moved.isdisjoint(eqn.outvars)).pruned()
    return [*early, with_constants(loop, {var: outside[var] for var in (*constants, *chosen)}, body)]


def hoist(program: Program, context: Context) -> Program:
    if context.no_kernels:
        return program
    eqns = []
    for eqn in program.eqns:
        eqns += _hoisted(eqn, context) if eqn.primitive.name in ("scan", "while") and not eqn.effects else [eqn]
    return program if len(eqns) == len(program.eqns) else program.with_eqns(eqns)
