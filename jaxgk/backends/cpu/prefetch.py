"""Rows that indices pick out of a large table are asked for a few steps early, since the hardware cannot guess them."""

from typing import NamedTuple

from jaxgk.backends.cpu.schedule import LINE_BYTES, Schedule
from jaxgk.backends.stages import Stage
from jaxgk.ir import cost, nest
from jaxgk.ir import index as ix
from jaxgk.ir.expr import I64, Expr, rewrite, substitute, walk
from jaxgk.ir.index import Buffer, Index

LINES_AHEAD = 48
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


def of(stage: Stage, schedule: Schedule) -> list[Prefetch]:
    accesses = [(node.attr, node.args[0]) for node in walk(nest.roots(stage)) if node.op == "load"]
    found: dict[tuple[Buffer, Index], Prefetch] = {}
    for buffer, offset in [*accesses, *((statement.buffer, statement.offset) for statement in stage)]:
        picked = [(atom, factor) for atom, factor in offset.terms if atom.op == "data"]
        start = ix.affine(picked)
        along = next((loop.axis for loop in reversed(schedule.loops) if loop.axis in start.axes), None)
        if (
            along is None
            or schedule.vector is None
            or buffer.nbytes <= 2 * cost.CACHE_BYTES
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
