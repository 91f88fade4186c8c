"""Moves costly work that is the same in every step out of a loop. XLA would, but not once it is inside a kernel."""

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import compat
from jaxgk.graph.program import (
    Program,
    bodies,
    free_variables,
    loop_constants,
    nbytes,
    needed_for,
    producers,
    size,
    splice,
    variables,
)
from jaxgk.ops.accumulations import SCATTERS
from jaxgk.ops.rules import VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.planning import cost, materialize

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
    made, efforts, chosen = producers(eqns), materialize.efforts(eqns), []
    wanted = {*variables(body.outputs), *free_variables([e for e in body.eqns if made.keys().isdisjoint(e.outvars)])}
    for eqn in reversed(eqns):
        for var in wanted.intersection(eqn.outvars):
            saving = efforts[var].arithmetic + efforts[var].traffic - cost.traffic(nbytes(var))
            fits = nbytes(var) <= max(room[var] * (context.options.memory_limit is None), 2 * cost.CACHE_BYTES)
            if eqn.primitive.name not in VIEWS and fits and saving > FREE_OPERATIONS * size(var) + LEAST_WORK:
                chosen.append(var)
            else:
                wanted.update(variables(eqn.invars))
    return chosen


def _hoisted(loop: JaxprEqn, context: Context) -> list[JaxprEqn]:
    body, places = bodies(loop)[-1], loop_constants(loop)
    constants, state = list(body.inputs[: len(places)]), body.inputs[len(places) :]
    chosen = _worth_hoisting(body, constants, context) if compat.has_only_arrays(body.inputs, body.eqns) else []
    if not chosen:
        return [loop]
    log.debug("%s computed before the loop", [var.aval for var in chosen])
    outside = [*loop.invars[places.start : places.stop], *(Var(var.aval) for var in chosen)]
    early = Program(constants, needed_for(chosen, producers(body.eqns), lambda _: False), chosen)
    moved = set(chosen)
    body = body.with_eqns(eqn for eqn in body.eqns if moved.isdisjoint(eqn.outvars)).pruned()
    read = {*free_variables(body.eqns), *variables(body.outputs)}
    passed = {var: atom for var, atom in zip([*constants, *chosen], outside, strict=True) if var in read}
    jaxpr = Program([*passed, *state], body.eqns, body.outputs, body.constants).to_jaxpr()
    changed = loop.replace(invars=[*loop.invars[: places.start], *passed.values(), *loop.invars[places.stop :]])
    if loop.primitive.name == "scan":
        changed = compat.with_scan_body(changed, jaxpr, len(passed), compat.scan_counts(loop)[1])
    else:
        changed = changed.replace(params=loop.params | {"body_jaxpr": jaxpr, "body_nconsts": len(passed)})
    return [*splice(early, outside[: len(places)], outside[len(places) :], None), changed]


def hoist(program: Program, context: Context) -> Program:
    if context.no_kernels:
        return program
    eqns = []
    for eqn in program.eqns:
        eqns += _hoisted(eqn, context) if eqn.primitive.name in ("scan", "while") and not eqn.effects else [eqn]
    return program.with_eqns(eqns)
