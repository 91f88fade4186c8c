"""Makes one kernel of each loop, with the branches and loops in it and the work around it that suits it."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import origins
from jaxgk.graph.kernel import Kernel
from jaxgk.graph.liveness import Buffers
from jaxgk.graph.program import Program, bodies, carries, needed_for, nested, producers, splice
from jaxgk.loops.plan import Plan
from jaxgk.ops.atoms import nbytes, shape, size, variables
from jaxgk.ops.table import VIEWS
from jaxgk.passes.canonical import enclosed
from jaxgk.passes.canonical.simplify import simplify
from jaxgk.passes.context import Context, log
from jaxgk.passes.control import lanes, opening
from jaxgk.passes.control.unnest import unnested
from jaxgk.passes.fusion import cluster, matmul
from jaxgk.passes.memory.tile_loops import TOO_LARGE, is_tile_loop
from jaxgk.planning import work
from jaxgk.planning.control import routine
from jaxgk.planning.matmul import is_full

PROBLEM_BYTES = 16 * 1024  # of one problem's part of an array, up to which a vector of problems stays in cache


def _is_loop(eqn: JaxprEqn) -> bool:
    inner = (inner for body in bodies(eqn) for inner in body.eqns)
    return eqn.primitive.name in ("scan", "while") or enclosed.becomes_a_loop(eqn) or any(map(_is_loop, inner))


def _is_a_chain(tiles: JaxprEqn) -> bool:
    """Of products and what is between them. Other large steps are better planned apart, without layouts and lanes."""
    eqns = [eqn for body in bodies(tiles) for part in nested(body) for eqn in part.eqns]
    return any(map(is_full, eqns)) and all(is_tile_loop(eqn) or not _is_loop(eqn) for eqn in eqns)


class _Planner:
    def __init__(self, context: Context) -> None:
        self.outside = context
        self.inside = context.replace(is_enclosed=True, target=context.target.inside_a_kernel)
        self.opened: Callable[[JaxprEqn], Any] = functools.cache(lambda eqn: opening.opened(eqn, self.inside))

    def kernel(self, eqns: Sequence[JaxprEqn], outputs: Sequence[Var], owned: Collection[Var] = ()) -> Kernel:
        kernel = Kernel(eqns, outputs, self.outside.target.name, holds_loops=True)
        key = "loops", tuple(var in owned for var in kernel.inputs), self.outside.target
        return self.outside.planned_once(kernel, key, lambda: [self._planned(kernel, owned)])[0]

    def _planned(self, kernel: Kernel, owned: Collection[Var]) -> Kernel:
        eqns, outputs, target = kernel.eqns, kernel.outputs, self.inside.target
        pieces = (splice(piece := self.opened(eqn), piece.inputs, eqn.outvars, None) for eqn in eqns)
        program = Program(kernel.inputs, [eqn for piece in pieces for eqn in piece], [v for v in outputs if size(v)])
        flat = unnested(lanes.lanes(simplify(program, self.inside), target, owned))
        inputs = [var for var in (*kernel.inputs, *flat.constants) if size(var)]
        body, buffers = routine.of(flat.items, inputs, flat.outputs, owned, target)
        buffers |= {var: buffers.pop(move) for var, move in zip(program.outputs, flat.outputs, strict=True)}
        constants = {buffers.pop(var): value for var, value in flat.constants.items()}
        plan = Plan(body, aliases=tuple(body.aliases.items()))
        return kernel.replace(plan=plan, buffers=buffers, constants=constants)

    def is_too_large(self, kernel: Kernel, loop: JaxprEqn) -> bool:
        """Whether the kernel of a loop has scratch that tiles within its body would spare. Tiles carry in place."""
        carried = (var for body in bodies(loop) for var in carries(loop, body) if not is_tile_loop(loop))
        return kernel.plan is not None and kernel.plan.scratch_bytes > self.outside.room + sum(map(nbytes, carried))

    def _is_better_outside(self, loop: JaxprEqn, opened: Program) -> str | None:
        """What XLA dispatches in each step is the most that a kernel can save, and its own call is the price."""
        inner, context = [eqn for body in nested(opened) for eqn in body.eqns if not bodies(eqn)], self.outside
        if is_tile_loop(loop):  # its scratch is judged once it has its kernel, which spares planning it twice
            return None if _is_a_chain(loop) else "has tiles that are large enough for calls of their own"
        if context.options.backend != "kernels":
            if any(matmul.is_long(eqn, context) for eqn in inner):
                return "holds products so large that calling them costs nothing"
            if work.of_steps(opened, context.target) < context.call_cost:
                return "has so little work that a call would cost more than it saves"
        made = sum(nbytes(var) for eqn in inner if eqn.primitive.name not in VIEWS for var in eqn.outvars)
        if bodies(loop) and made > self.outside.room and self.is_too_large(self.kernel([loop], loop.outvars), loop):
            return TOO_LARGE
        return None

    def refusal(self, eqn: JaxprEqn) -> str | None:
        context = self.outside
        if context.no_kernels or context.options.has_thresholds:
            return context.no_kernels or "has its body planned by the recompute thresholds"
        if is_tile_loop(eqn) and origins.stamp(eqn).refusal == TOO_LARGE:
            return TOO_LARGE
        key = "loop", Kernel([eqn], eqn.outvars).structure, is_tile_loop(eqn), context.call_cost, context.strategy
        if key not in context.plans:
            opened = self.opened(eqn)
            context.plans[key] = opened if isinstance(opened, str) else self._is_better_outside(eqn, opened)
        return context.plans[key]

    def _problems(self, seeds: Collection[JaxprEqn]) -> set[int]:
        """The numbers of problems that the loops are mapped over."""
        loops = (eqn for seed in seeds for eqn in self.opened(seed).eqns if lanes.is_mappable(eqn))
        found = (lanes.mapped(loop, set(), self.inside.target) for loop in loops)
        return {shape(var)[dimension] for var, dimension, _ in filter(None, found)}

    def companions(self, eqns: Sequence[JaxprEqn], seeds: Collection[JaxprEqn]) -> list[bool]:
        """Which equations may join loops: the small ones, and those that are small for each of a loop's problems.

        A tile loop stays alone, so that those of repeated layers are the same kernel.
        """
        small = [eqn for eqn in seeds if not is_tile_loop(eqn)]
        target, problems = self.outside.target, functools.cache(lambda: self._problems(small))

        def suits(eqn: JaxprEqn) -> bool:
            if large := [atom for atom in (*eqn.invars, *eqn.outvars) if nbytes(atom) > target.cache_bytes // 2]:
                return any(all(n in shape(a) and nbytes(a) <= n * PROBLEM_BYTES for a in large) for n in problems())
            return work.of_equation(eqn, target) < target.task

        def joins(eqn: JaxprEqn) -> bool:
            is_plain = eqn.primitive.name not in ("pure_callback", "after", "unfilled")
            return is_plain and suits(eqn) and isinstance(self.opened(eqn), Program)

        return [not is_tile_loop(eqn) and (eqn in seeds or (bool(small) and joins(eqn))) for eqn in eqns]


def _refused(eqn: JaxprEqn, reason: str) -> JaxprEqn:
    log.debug("%s goes to XLA, since it %s", eqn.primitive.name, reason)
    return origins.stamped(eqn, refusal=reason)


def fuse_loops(program: Program, context: Context) -> Program:
    if not context.target.runs_loops:
        return program
    planner = _Planner(context)
    reasons = {eqn: planner.refusal(eqn) for eqn in filter(_is_loop, program.eqns)}
    refused = {eqn: _refused(eqn, reason) for eqn, reason in reasons.items() if reason}
    program = program.with_eqns(refused.get(eqn, eqn) for eqn in program.eqns) if refused else program
    seeds = {eqn: None for eqn, reason in reasons.items() if not reason}
    if not seeds:
        return program
    groups, needed = cluster.grouped(program, planner.companions(program.eqns, seeds), context)
    others = (eqn for group in groups if seeds.keys().isdisjoint(group) for eqn in group)
    views = producers(eqn for eqn in others if eqn.primitive.name in VIEWS and not planner.inside.refusal(eqn))
    views |= producers(eqn for eqn in program.eqns if eqn.primitive.name == "unfilled")
    eqns, members = list[JaxprEqn](), {}
    for group in groups:
        if seeds.keys().isdisjoint(group):
            eqns += group
            continue
        # A view or an unfilled array costs nothing to repeat, and would cost its size to pass in.
        own = [*needed_for(Kernel(group, []).inputs, views, lambda _: False), *group]
        members[len(eqns)] = own, [var for eqn in group for var in eqn.outvars if var in needed]
        eqns.append(Kernel(*members[len(eqns)]).equation())
    buffers = Buffers(program.with_eqns(eqns), context.owned)
    for position, (own, outputs) in members.items():
        owned = {var for var in variables(eqns[position].invars) if buffers.is_last_read(var, position)}
        kernel = planner.kernel(own, outputs, owned)
        if is_tile_loop(own[-1]) and planner.is_too_large(kernel, own[-1]):
            eqns[position] = _refused(own[-1], TOO_LARGE)
        else:
            eqns[position] = kernel.equation()
            log.debug("%s is a kernel", eqns[position].params["name"])
    return program.with_eqns(eqns).pruned()
