"""An equation in the terms that a kernel with loops can hold, at every depth, or the reason why it has none."""

from jax.extend.core import JaxprEqn

from jaxgk import compat
from jaxgk.graph.program import Program, bodies, free_variables, map_bodies, nested
from jaxgk.loops.expr import DTYPES
from jaxgk.ops import pairs
from jaxgk.ops.atoms import size
from jaxgk.ops.table import CONTROL, PRODUCTS
from jaxgk.passes.canonical import order
from jaxgk.passes.canonical.expansions import inline
from jaxgk.passes.canonical.simplify import simplify
from jaxgk.passes.context import Context
from jaxgk.passes.control.branches import with_branches
from jaxgk.planning import matmul


def _expanded(program: Program, context: Context) -> Program:
    if not compat.has_only_arrays(program.inputs, program.eqns):
        return program
    flat = simplify(inline(program, context), context)
    return map_bodies(flat, lambda body, holder: with_branches(_expanded(body, context), holder))


def _obstacle(eqn: JaxprEqn, context: Context) -> str | None:
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    if name in CONTROL or name == "unfilled" or not any(map(size, eqn.outvars)):
        odd = [atom.aval.dtype for atom in atoms if pairs.part_type(atom.aval.dtype) not in DTYPES]
        return f"has elements of type {odd[0]}" if odd else None
    if order.is_by_words(eqn):
        return context.table_refusal(name, "reduce_sum")
    if name == "pure_callback":
        is_plain = all(size(a) and (a.aval.dtype in DTYPES or pairs.is_complex(a.aval.dtype)) for a in atoms)
        return None if is_plain else "passes keys, narrow types or empty arrays"
    if name in PRODUCTS and name != "dot_general":
        return context.table_refusal(name, "dot_general") or matmul.refusal(eqn)
    return context.refusal(eqn)


def opened(eqn: JaxprEqn, context: Context) -> Program | str:
    """The context is an enclosed one."""
    program = Program(free_variables([eqn]), [eqn], eqn.outvars)
    if eqn.effects or not compat.has_only_arrays(program.inputs, program.eqns):
        return "has side effects"
    if not bodies(eqn) and not context.refusal(eqn):
        return program
    program = _expanded(program, context)
    for body in nested(program):
        if not compat.has_only_arrays(body.inputs, body.eqns):
            return "holds refs or tokens"
        for inner in body.eqns:
            if reason := _obstacle(inner, context):
                return reason if inner.primitive is eqn.primitive else f"holds {inner.primitive.name}, which {reason}"
    return program
