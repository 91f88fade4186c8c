"""Keeping values on the worker's stack, where that is cheaper than computing them in place."""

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


def hoisted(stage: Stage, schedule: Schedule, slot: Index, name: str) -> list[Stage]:
    """Moves the arithmetic that a stage with short rows would do in scalars into stages that run across the rows."""
    vector = schedule.vector
    if vector is None or vector is slot or slot.extent < 8:
        return [stage]
    inner = walk(roots(stage), lambda node: vector not in node.axes and not isinstance(node, Index))
    frontier = [n for n in inner if vector not in n.axes and not isinstance(n, Index) and slot in n.axes]
    frontier = [
        node for node in frontier if node.op != "load" and points(node.axes & set(stage[0].axes)) * 8 <= HOISTED_BYTES
    ]
    loop_axes = set(stage[0].axes)

    def work(nodes: list[Expr]) -> float:
        return sum(cost.operation(node.op) * points(node.axes & loop_axes) for node in nodes)

    moved = walk(frontier)
    staying = work([node for node in inner if vector in node.axes]) / schedule.lanes
    if (
        work(moved) - 4 * work(frontier) < staying / 4
        or sum(points(n.axes & loop_axes) for n in frontier) * 8 > 2 * HOISTED_BYTES
    ):
        return [stage]
    early: dict[tuple[Index, ...], Stage] = {}
    loads = {}
    for number, node in enumerate(frontier):
        axes = tuple(axis for axis in stage[0].axes if axis in node.axes)
        store, loads[node] = _kept(node, axes, f"{name}.{number}")
        early.setdefault(axes, []).append(store)
    return [*early.values(), replaced(stage, loads)]
