"""Rows: the pieces of a statement's points that a kernel runs independently."""

import functools
from typing import NamedTuple

from jaxgk.loops import index as ix
from jaxgk.loops.index import Buffer, Index, points
from jaxgk.loops.statement import Statement

Span = tuple[Index, ...]  # the axes of a statement that, flattened, count the rows


def row_axis(count: int) -> Index:
    return ix.axis("row", count)


def row_indices(span: Span) -> dict[Index, Index]:
    """Each axis of a span in terms of the row."""
    return dict(zip(span, ix.unflatten(row_axis(points(span)), [axis.extent for axis in span]), strict=True))


def row_of(span: Span) -> Index:
    return ix.flatten(span, [axis.extent for axis in span])


class Access(NamedTuple):
    step: int | None  # from one row to the next, apart from indices in the data; None if that varies
    stride: int  # the same if the element's offset tells its row, and otherwise 0


@functools.lru_cache(4096)
def access(offset: Index, size: int, span: Span) -> Access:
    if not span:
        return Access(0, size)
    factors = dict(offset.terms)
    step = factors.get(span[-1], 0)
    rest = offset - row_of(span) * step
    if any(atom.op != "data" and not atom.axes.isdisjoint(span) for atom, _ in rest.terms):
        return Access(None, 0)
    period = step * points(span)
    return Access(step, step if step > 0 and size % period == 0 and (rest % period).high < step else 0)


def stride(offset: Index, buffer: Buffer, span: Span) -> int:
    """`s` such that row r touches only the offsets where `offset // s % rows == r`, or 0."""
    return access(offset, buffer.size, span).stride


def collides(statement: Statement, span: Span) -> bool:
    """Whether different rows can write to the same element."""
    return not (statement.unique or stride(statement.offset, statement.buffer, span))
