"""Makes one kernel of each loop, with the branches and loops in it and the small work around it."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.kernel import Kernel
from jaxgk.graph.liveness import Buffers
from jaxgk.graph.program import Program, bodies, map_bodies, needed_for, nested, producers
from jaxgk.loops.plan import Plan
from jaxgk.ops.atoms import nbytes, size, variables
from jaxgk.ops.table import CONTROL, PRODUCTS, VIEWS
from jaxgk.passes.canonical.expansions import inline
from jaxgk.passes.canonical.simplify import simplify
from jaxgk.passes.context import Context, log
from jaxgk.passes.control.unnest import unnested
from jaxgk.passes.fusion import cluster
from jaxgk.planning import matmul, work
from jaxgk.planning.control import routine


def _opened(program: Program, context: Context) -> Program:
    """With every primitive that can be said in others replaced, as XLA will not be there to run it."""
    if not compat.has_only_arrays(program.inputs, program.eqns):
        return program
    return map_bodies(simplify(inline(program, context), context), lambda body, _: _opened(body, context))


def _obstacle(eqn: JaxprEqn, context: Context) -> str | None:
    name = eqn.primitive.name
    if name in CONTROL or name == "unfilled" or not any(map(size, eqn.outvars)):
        return "has side effects" if eqn.effects and name not in CONTROL else None
    if name in PRODUCTS and name != "dot_general":
        return context.table_refusal(name, "dot_general") or matmul.refusal(eqn)
    return context.refusal(eqn)


def _enclosed(eqns: Sequence[JaxprEqn], outputs: Sequence[Var], context: Context) -> Program | str:
    """Some equations in the form that a kernel can hold, or why they have none."""
    kernel = Kernel(eqns, outputs)
    program = _opened(Program(kernel.inputs, eqns, outputs), context)
    for body in nested(program):
        if not compat.has_only_arrays(body.inputs, body.eqns):
            return "holds refs or tokens"
        for eqn in body.eqns:
            if reason := _obstacle(eqn, context):
                return f"holds {eqn.primitive.name}, which {reason}"
    return program


def _inside(context: Context) -> Context:
    return context.replace(is_enclosed=True, target=context.target.inside_a_kernel)


def refusal(eqn: JaxprEqn, context: Context) -> str | None:
    """Why an equation is not part of a kernel that holds loops."""
    if not context.target.runs_loops:
        return f"is control flow, which XLA runs on {context.target.name}"
    if context.no_kernels or context.options.has_thresholds:
        return context.no_kernels or "has its body planned by the recompute thresholds"
    if eqn.effects:
        return "has side effects"
    if not (bodies(eqn) or _obstacle(eqn, _inside(context))):
        return None
    found = _enclosed([eqn], eqn.outvars, _inside(context))
    return found if isinstance(found, str) else None


def _is_small(eqn: JaxprEqn, context: Context) -> bool:
    """Whether it would have no use for threads or tiles outside."""
    is_near = all(nbytes(atom) <= context.target.cache_bytes // 2 for atom in (*eqn.invars, *eqn.outvars))
    return is_near and work.of_equation(eqn, context.target) < context.target.task


def _is_loop(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("scan", "while") or any(_is_loop(e) for body in bodies(eqn) for e in body.eqns)


def _kernel(eqns: list[JaxprEqn], outputs: list[Var], owned: set[Var], context: Context) -> Kernel:
    kernel, filled = Kernel(eqns, outputs, context.target.name, holds_loops=True), [v for v in outputs if size(v)]
    program = _enclosed(eqns, filled, context := _inside(context))
    assert isinstance(program, Program), program
    flat = unnested(program)
    inputs = [var for var in (*kernel.inputs, *flat.constants) if size(var)]
    body, buffers = routine.of(flat.items, inputs, flat.outputs, owned, context.target)
    buffers |= {var: buffers.pop(move) for var, move in zip(filled, flat.outputs, strict=True)}
    constants = {buffers.pop(var): value for var, value in flat.constants.items() if size(var)}
    return kernel.replace(plan=Plan(body, aliases=tuple(body.aliases.items())), buffers=buffers, constants=constants)


def fuse_loops(program: Program, context: Context) -> Program:
    seeds = {eqn for eqn in filter(_is_loop, program.eqns) if not refusal(eqn, context)}
    if not seeds:
        return program
    joins = [eqn in seeds or (_is_small(eqn, context) and not refusal(eqn, context)) for eqn in program.eqns]
    groups, needed = cluster.grouped(program, joins, context)
    views = producers(e for e in program.eqns if e.primitive.name in VIEWS and not _inside(context).refusal(e))
    eqns, members = [], {}
    for group in groups:
        if seeds.isdisjoint(group):
            eqns += group
            continue
        # A view costs nothing to repeat, and would cost its size to pass in.
        own = [*needed_for(Kernel(group, []).inputs, views, lambda _: False), *group]
        members[len(eqns)] = own, [var for eqn in group for var in eqn.outvars if var in needed]
        eqns.append(Kernel(*members[len(eqns)]).equation())
    buffers = Buffers(program.with_eqns(eqns), context.owned)
    for position, (own, outputs) in members.items():
        owned = {var for var in variables(eqns[position].invars) if buffers.is_last_read(var, position)}
        eqns[position] = _kernel(own, outputs, owned, context).equation()
        log.debug("%s is a kernel", eqns[position].params["name"])
    return program.with_eqns(eqns).pruned()
