"""`where(p, new, old)` of a large carry as a branch, which neither computes nor copies anything unless `p`."""

from typing import Any

from jax.extend.core import JaxprEqn, new_jaxpr_eqn, no_effects, primitives

from jaxgk.graph.program import Program, Writer, carries, free_variables
from jaxgk.graph.selects import Rewrite, Selects, case_number, replaced
from jaxgk.ops.atoms import nbytes, variables
from jaxgk.planning.materialize import is_sparse_update

LEAST_BYTES = 4096  # a smaller select takes less time than a branch that is wrongly foreseen


def _index(which: Any, count: int) -> Any:
    return case_number(which, count).reshape(())


def _as_a_branch(selects: Selects, select: JaxprEqn) -> Rewrite:
    (which, along), cases = selects.condition(select.invars[0]), select.invars[1:]
    if along:
        return [], []
    parts = [selects.only_for(select, case) for case in cases]
    moved = [eqn for part in parts for eqn in part]
    writer, operands = Writer(select), free_variables([*moved, select.replace(invars=cases)])
    arms = tuple(Program(operands, part, [case]).to_jaxpr() for part, case in zip(parts, cases, strict=True))
    invars = [writer.call(_index, [which], len(cases)), *operands]
    branch = new_jaxpr_eqn(invars, select.outvars, primitives.cond_p, {"branches": arms}, no_effects)
    return moved, [*writer.eqns, branch]


def with_branches(body: Program, holder: JaxprEqn) -> Program:
    """For a body in a kernel. XLA's own conditionals copy what passes through them."""
    carried, sparse = carries(holder, body), [*filter(is_sparse_update, body.eqns)]
    in_place = {*carried, *(eqn.outvars[0] for eqn in sparse)}
    stored = set(variables([*carried.values(), *(eqn.invars[0] for eqn in sparse)]))
    large = (e for e in body.eqns if e.primitive.name == "select_n" and nbytes(e.outvars[0]) >= LEAST_BYTES)
    found = [e for e in large if e.outvars[0] in stored and not in_place.isdisjoint(variables(e.invars[1:]))]
    return replaced(body, found, _as_a_branch)
