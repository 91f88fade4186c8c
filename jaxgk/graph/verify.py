"""What must hold of a program between any two passes. It is checked under `jax_enable_checks`, and in every test."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from jax.extend import core
from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import origins
from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, nested
from jaxgk.graph.selections import Selections
from jaxgk.loops import arena, tree
from jaxgk.loops.expr import TRUE, Expr, walk
from jaxgk.loops.index import SHORT, Buffer, Index
from jaxgk.loops.plan import Plan, Product, Sweep
from jaxgk.loops.statement import roots
from jaxgk.ops import accumulations, table


class BrokenInvariant(AssertionError):
    """A pass has a bug."""


def _require(condition: object, claim: str, where: object) -> None:
    if not condition:
        raise BrokenInvariant(f"It does not hold that {claim}: {where}")


def _is_inside(buffer: Buffer, offset: Index) -> bool:
    return offset.low >= 0 and offset.high < buffer.size


def _accesses(plan: Plan, name: str) -> None:
    body = plan.body
    leaves = list(tree.nodes(body.body)) if isinstance(body, tree.Routine) else [plan]
    writes = [statement for leaf in leaves for statement in tree.statements(leaf)]
    products = [leaf.body for leaf in leaves if isinstance(leaf, Plan) and isinstance(leaf.body, Product)]
    factors: list[Expr] = [factor for product in products for factor in (product.left, product.right)]
    for node in (node for node in walk([*factors, *roots(writes)]) if node.op == "load"):
        _require(
            node.args[1] is not TRUE or _is_inside(node.attr, node.args[0]), "loads are in bounds or guarded", name
        )
    for write in writes:
        _require(_is_inside(write.buffer, write.offset), "stores are in bounds", name)


def _accumulators(kernel: Kernel, plan: Plan, name: str) -> None:
    if not isinstance(plan.body, Sweep):
        return
    colliding = {statement.buffer for statement in plan.body.colliding}
    _require(plan.merge or not colliding or plan.tasks == 1, "tasks that collide have a way to merge", name)
    _require(colliding or not plan.merge, "only tasks that collide are merged", name)
    shared = {statement.buffer for statement in plan.body.statements if statement.start is not None}
    _require(colliding <= shared, "what rows share has a start", name)
    results = {kernel.buffers[result] for _, result, _ in kernel.accumulators}
    _require(results <= shared, "accumulators are for scatters and for sums that collide", name)


def _tasks(routine: tree.Routine, name: str) -> None:
    for loop, own in arena.of(routine).of_tasks.items():
        for node in tree.nodes(loop.body):
            shared = [b for b in tree.writes(node) if routine.home(b).name not in own.small | own.offsets]
            is_update = all(s.combine == "set" for s in tree.statements(node) if s.buffer in shared)
            _require(not shared or (is_update and isinstance(node, tree.Block)), "tasks set only their own tiles", name)


def _kernel(eqn: JaxprEqn) -> None:
    kernel, name = Kernel.of(eqn), eqn.params["name"]
    _require(not any(inner.effects for inner in kernel.eqns), "kernels hold no effects", name)
    _require((kernel.plan is None) == (kernel.backend == "xla"), "exactly the generated kernels have a plan", name)
    if kernel.plan:
        given = {*kernel.constants, *map(kernel.buffers.get, kernel.inputs)}
        _require(given.issuperset(kernel.plan.inputs), "a plan reads its kernel's operands alone", name)
        _accesses(kernel.plan, name)
        _accumulators(kernel, kernel.plan, name)
    if kernel.plan and kernel.holds_loops:
        _tasks(kernel.plan.body, name)


def structure(program: Program) -> None:
    core.check_jaxpr(program.to_jaxpr().jaxpr)
    for eqn in filter(is_kernel, (eqn for body in nested(program) for eqn in body.eqns)):
        _kernel(eqn)


def _has_fixed_order(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in accumulations.REDUCTIONS:
        return origins.is_written_out(eqn) or accumulations.domain(eqn).terms <= SHORT
    return name in table.ELEMENTWISE


def _computations(program: Program) -> Iterator[tuple[JaxprEqn, Kernel | None]]:
    for outer in (eqn for body in nested(program) for eqn in body.eqns):
        for eqn in Kernel.of(outer).all_eqns if is_kernel(outer) else [outer]:
            if origins.origin(eqn) is not None and table.rounds(eqn):
                yield eqn, Kernel.of(outer) if is_kernel(outer) else None


def _recipes(program: Program) -> dict[JaxprEqn, Hashable]:
    """Equal for the equations that give the same bits from the same operands."""
    recipes, homes = dict[JaxprEqn, Hashable](), defaultdict(list)
    for eqn, kernel in _computations(program):
        is_fixed = kernel is not None and _has_fixed_order(eqn) and not accumulations.refusal(eqn)
        recipes[eqn] = "fixed" if is_fixed else eqn.outvars[0]
        if kernel and is_fixed:
            homes[origins.origin(eqn)].append((eqn, kernel))
    for copies in (copies for copies in homes.values() if len({id(kernel) for _, kernel in copies}) > 1):
        _require(len({kernel.backend for _, kernel in copies}) == 1, "copies run on one back end", copies[0][0])
        is_fenced = all(kernel.plan or eqn.outvars[0] in kernel.fenced for eqn, kernel in copies)
        is_merged = not any(kernel.insists_on(eqn) for eqn, kernel in copies)
        _require(is_fenced or is_merged, "XLA computes copies apart from their surroundings", copies[0][0])
    return recipes


def copies(program: Program) -> None:
    """All copies of one origin give the same bits. Where no back end promises that, no comparison sees two."""
    recipes, bits = _recipes(program), dict[Var, Hashable]()

    def name(eqn: JaxprEqn, var: Var) -> Hashable:
        if origins.origin(eqn) is None:
            return var, None
        versions = frozenset(version for atom in eqn.invars for _, version in _pairs(selections.of(atom)))
        is_fixed = recipes[eqn] == "fixed"
        return origins.origin(eqn), bits.setdefault(var, hash(versions - {None}) if is_fixed else id(var))

    selections = Selections(name)
    for comparison in (found for eqn in program.eqns for found in selections.follow(eqn)):
        left, right = (_versions(side) for side in comparison[1:])
        is_matched = all(left[origin] & right[origin] for origin in left.keys() & right.keys())
        _require(is_matched, "a value is compared with the same copy of itself", comparison.eqn)


def _pairs(sources: frozenset) -> Iterator[tuple[Hashable, Hashable]]:
    return (source for source in sources if isinstance(source, tuple))


def _versions(sources: frozenset) -> dict[Hashable, set[Hashable]]:
    found = defaultdict(set)
    for origin, version in _pairs(sources):
        found[origin].add(version)
    return found
