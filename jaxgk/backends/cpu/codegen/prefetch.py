"""Asking early for what the hardware cannot guess: rows that indices pick out of a table, and pieces of matrices."""

from typing import NamedTuple

from jaxgk.backends.cpu.codegen.builder import Value, constant
from jaxgk.backends.cpu.codegen.values import Position, Scope
from jaxgk.backends.cpu.schedule.vectorize import LINE_BYTES, Schedule
from jaxgk.loops import index as ix
from jaxgk.loops.expr import I64, Expr, rewrite, substitute, walk
from jaxgk.loops.index import Buffer, Index, points
from jaxgk.loops.statement import Stage, roots
from jaxgk.planning import cost
from jaxgk.planning.targets import cpu

LINES_AHEAD = 48
NEAR_BYTES = 128 * 1024  # an array this small stays in cache
MAX_LINES = 8  # of one row; by then the hardware has seen a stream


class Prefetch(NamedTuple):
    buffer: Buffer
    offset: Index
    lines: int


def _inside_its_buffer(node: Expr) -> Expr:
    """Looking ahead goes past the last row."""
    if node.op != "load":
        return node
    return ix.load(node.attr, ix.clamped(ix.as_value(node.args[0], I64), node.attr.size - 1)[0])


def _accesses(stage: Stage) -> list[tuple[Buffer, Index]]:
    loads = [(node.attr, node.args[0]) for node in walk(roots(stage)) if node.op == "load"]
    return list(dict.fromkeys([*loads, *((statement.buffer, statement.offset) for statement in stage)]))


def of(stage: Stage, schedule: Schedule) -> list[Prefetch]:
    found: dict[tuple[Buffer, Index], Prefetch] = {}
    for buffer, offset in _accesses(stage):
        picked = [(atom, factor) for atom, factor in offset.terms if atom.op == "data"]
        start = ix.affine(picked)
        along = next((loop.axis for loop in reversed(schedule.loops) if loop.axis in start.axes), None)
        if (
            along is None
            or schedule.vector is None
            or buffer.nbytes <= 2 * cpu().cache_bytes
            or schedule.vector in start.axes
            or not picked
        ):
            continue
        row_bytes = min(factor for _, factor in picked) * buffer.dtype.itemsize
        if offset.stride(schedule.vector) == 1 and (offset - start).high * buffer.dtype.itemsize < row_bytes:
            lines = min(-(-row_bytes // LINE_BYTES), MAX_LINES)
            (ahead,) = rewrite(substitute([start], {along: along + min(LINES_AHEAD // lines, 16)}), _inside_its_buffer)
            found[buffer, start] = Prefetch(buffer, ahead, lines)
    return list(found.values())


def of_next_block(stages: list[Stage], block: Index) -> list[list[Prefetch]]:
    """For each stage. Memory would be idle while later stages work on what the first has read."""
    found: list[list[Prefetch]] = [[] for _ in stages]
    streams: dict[Buffer, tuple[int, int, int]] = {}  # its first reader, and a block's length and furthest start in it
    for number, stage in enumerate(stages):
        for node in walk(roots(stage)):
            if (
                node.op == "load"
                and node.attr.nbytes > 2 * cpu().cache_bytes
                and (step := node.args[0].stride(block) or 0) > 0
            ):
                first, _, start = streams.get(node.attr, (number, 0, 0))
                streams[node.attr] = first, step, max(start, node.args[0].shift // step * step)
    work = [cost.arithmetic(node for node in walk(roots(s)) if node.axes >= {*s[0].axes}) for s in stages]
    for buffer, (first, step, start) in streams.items():
        fitting = [n for n in range(first + 1, len(stages)) if 0.9 * step <= points(stages[n][0].axes) <= step]
        if fitting and step * block.extent < 2 * buffer.size < 2 * step * (block.extent + 2):
            number = max(fitting, key=work.__getitem__)
            axes = stages[number][0].axes
            offset = (block + 1) * step + start + ix.flatten(axes, [axis.extent for axis in axes])
            found[number].append(Prefetch(buffer, offset, 1))
    return found


def share_of(scope: Scope, stage: Stage, step: Value, steps: int) -> None:
    """Emits one of several equal steps, which together ask for all that a stage will touch in long runs."""
    b = scope.b
    for buffer, offset in _accesses(stage):
        axes = [axis for axis in stage[0].axes if axis in offset.axes]
        along = next((axis for axis in axes if offset.stride(axis) == 1), None)
        if along is None or buffer.is_local or buffer.nbytes <= NEAR_BYTES:
            continue
        others, length = [axis for axis in axes if axis is not along], along.extent * buffer.dtype.itemsize
        if length < LINE_BYTES or any((offset.stride(axis) or 0) < along.extent for axis in others):
            continue
        run, count = ix.axis("run", points(others)), -(-points(others) // steps)
        point = dict(zip(others, ix.unflatten(run, [axis.extent for axis in others]), strict=True))
        (start,), first = substitute([offset], point | {along: ix.ZERO}), b.binary("mul", step, count)
        with b.loop(first, b.intrinsic("smin", b.binary("add", first, count), constant(run.extent))) as number:
            inner = scope.inner({run: Position(number)})
            inner.evaluate(walk([start]), {})
            inner.memory.prefetch(buffer, inner.address(start, {}), -(-length // LINE_BYTES), is_soon=steps == 1)
