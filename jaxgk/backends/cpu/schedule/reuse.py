"""Keeping values on the worker's stack, where that is cheaper than computing them in place."""

import math
from collections.abc import Callable

from jaxgk.backends.cpu.schedule.vectorize import Schedule
from jaxgk.loops import index as ix
from jaxgk.loops.expr import TRUE, Expr, walk
from jaxgk.loops.index import Index, points
from jaxgk.loops.statement import Stage, Statement, replaced, roots
from jaxgk.planning import cost

HOISTED_BYTES = 32 * 1024
KEPT_BYTES = 256 * 1024


def _kept(node: Expr, axes: tuple[Index, ...], name: str) -> tuple[Statement, Expr]:
    """The statement that stores a value, and the load of it."""
    buffer = ix.local(f"{name}", node.dtype, points(axes))
    offset = ix.flatten(axes, [axis.extent for axis in axes])
    return Statement(buffer, axes, offset, node, TRUE), ix.load(buffer, offset)


def _is_costly(node: Expr) -> bool:
    inner = (part for part in walk([node]) if part.axes == node.axes)
    return node.dtype.kind == "f" and max(cost.operation(part.op) for part in inner) >= cost.operation("exp")


def computed_once(stages: list[Stage]) -> list[Stage]:
    """A stage keeps for later ones the elementary functions that they share, as softmax's two do its exponential."""
    stages, room = list(stages), KEPT_BYTES
    for later in range(1, len(stages)):
        axes = stages[later][0].axes
        for earlier in (number for number in range(later) if stages[number][0].axes == axes):
            known = set(walk(roots(stages[earlier])))
            shared = known.intersection(nodes := walk(roots(stages[later]), known.__contains__))
            for node in (node for node in nodes if node in shared and node.axes >= set(axes) and _is_costly(node)):
                store, load = _kept(node, axes, f"kept{room}")
                if store.buffer.nbytes <= room:
                    room -= store.buffer.nbytes
                    stages[earlier] = [*stages[earlier], store]
                    stages[later:] = [
                        replaced(stage, {node: load}) if stage[0].axes == axes else stage for stage in stages[later:]
                    ]
    return stages


def _frontier(stage: Stage, is_wasted: Callable[[Expr], bool], slot: Index) -> list[Expr]:
    """The last of the values that vary with the row and are computed wastefully, if there is room for each."""
    inner = walk(roots(stage), lambda node: is_wasted(node) and not isinstance(node, Index))
    found = (n for n in inner if is_wasted(n) and not isinstance(n, Index) and slot in n.axes and n.op != "load")
    return [node for node in found if points(node.axes & set(stage[0].axes)) * 8 <= HOISTED_BYTES]


def _repeats(node: Expr, schedule: Schedule) -> int:
    """How often the loops around a value compute it again."""
    depth = max((level for level, loop in enumerate(schedule.loops) if loop.axis in node.axes), default=0)
    return math.prod(schedule.trips(level) for level in range(depth) if schedule.loops[level].axis not in node.axes)


def hoisted(stage: Stage, schedule: Schedule, slot: Index, name: str) -> list[Stage]:
    """Moves the arithmetic that a stage would do in scalars, or again and again, into stages across the rows."""
    vector, loop_axes = schedule.vector, set(stage[0].axes)
    if vector is None or slot.extent < 8:
        return [stage]

    def work(nodes: list[Expr]) -> float:
        return sum(cost.operation(node.op) * points(node.axes & loop_axes) for node in nodes)

    if vector is slot:
        frontier = _frontier(stage, lambda node: _repeats(node, schedule) > 1, slot)
        saved = sum((_repeats(node, schedule) - 1) * work([node]) for node in walk(frontier)) / schedule.lanes
    else:
        frontier = _frontier(stage, lambda node: vector not in node.axes, slot)
        saved = work(walk(frontier))
    stored = sum(points(node.axes & loop_axes) for node in frontier)
    staying = work([node for node in walk(roots(stage)) if vector in node.axes]) / schedule.lanes
    if saved - 4 * stored < staying / 4 or stored * 8 > 2 * HOISTED_BYTES:
        return [stage]
    early: dict[tuple[Index, ...], Stage] = {}
    loads = {}
    for number, node in enumerate(frontier):
        axes = tuple(axis for axis in stage[0].axes if axis in node.axes)
        store, loads[node] = _kept(node, axes, f"{name}.{number}")
        early.setdefault(axes, []).append(store)
    return [*early.values(), replaced(stage, loads)]
