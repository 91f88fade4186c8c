"""Transposing a matrix whose rows are vectors."""

import itertools
from collections.abc import Sequence

from jaxgk.backends.cpu.codegen.builder import Builder, Value

BLOCK_BYTES = 16  # shuffles that stay within such blocks are the quickest


def has_squares(itemsize: int, *sides: int) -> bool:
    """Whether a matrix is made of squares that are one block wide."""
    return all(side * itemsize % BLOCK_BYTES == 0 for side in sides)


def _each_square(b: Builder, rows: Sequence[Value]) -> Sequence[Value]:
    side, lanes = len(rows), rows[0].lanes
    zipped = [start + n // 2 + n % 2 * lanes for start in range(0, lanes, side) for n in range(side)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [b.shuffle(pair, [pick + half for pick in zipped]) for pair in pairs for half in (0, side // 2)]
    return rows


def _squares_moved(b: Builder, rows: Sequence[Value], side: int) -> list[Value]:
    """Each square goes to its place across the diagonal, as it is."""
    lanes, count = rows[0].lanes, len(rows) // side
    return [
        b.shuffle(rows[row::side], [n * lanes + start + lane for n in range(count) for lane in range(side)])
        for start in range(0, lanes, side)
        for row in range(side)
    ]


def _by_squares(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """The squares are transposed where the vectors are wider."""
    side = BLOCK_BYTES // rows[0].dtype.itemsize

    def within(vectors: Sequence[Value]) -> list[Value]:
        return [row for group in itertools.batched(vectors, side) for row in _each_square(b, group)]

    if len(rows) >= rows[0].lanes:
        return within(_squares_moved(b, rows, side))
    return _squares_moved(b, within(rows), side)


def transposed(b: Builder, rows: Sequence[Value]) -> list[Value]:
    count, lanes = len(rows), rows[0].lanes
    if has_squares(rows[0].dtype.itemsize, count, lanes):
        return _by_squares(b, rows)
    if lanes & (lanes - 1) or count & (count - 1) or lanes > count:
        return [b.shuffle(rows, range(lane, count * lanes, lanes)) for lane in range(lanes)]
    vectors = [b.shuffle(group, range(count)) for group in itertools.batched(rows, count // lanes)]
    for _ in range(lanes.bit_length() - 1):
        pairs = list(itertools.batched(vectors, 2))
        vectors = [b.shuffle(pair, range(odd, 2 * count, 2)) for odd in (0, 1) for pair in pairs]
    return vectors
