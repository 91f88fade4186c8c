"""Index arithmetic, and the loads that use it.

An index is an affine sum of atoms: loop axes, quotients, remainders, and clamped values read from data.
Each knows its bounds, which is what lets a reshape and its inverse cancel.
"""

from __future__ import annotations

import enum
import functools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgk.loops.expr import BOOL, FALSE, I64, TRUE, Expr, apply, const, convert, held_as, walk

LANES = 16  # of a nominal vector
SHORT = 4  # axes up to this length are written out


class Index(Expr):
    """An integer expression that lies in `low..high`."""

    __slots__ = ("_factors", "_irregular", "high", "low")
    low: int
    high: int
    _factors: dict[Index, int]  # of an affine index's atoms
    _irregular: frozenset[Index]  # the axes that it has inside other atoms

    def _complete(self) -> None:
        self._factors, self._irregular = {}, self.axes
        if self.op == "axis":
            self.low, self.high, self.axes = 0, self.attr[1] - 1, frozenset({self})
        elif self.op == "affine":
            self._factors, self._irregular = dict(zip(self.args, self.attr[0], strict=True)), frozenset()
            self.low = self.high = self.attr[1]
            for atom, factor in self._factors.items():
                self.low += factor * (atom.low if factor > 0 else atom.high)
                self.high += factor * (atom.high if factor > 0 else atom.low)
                self._irregular |= atom._irregular
        elif self.op == "quotient":
            self.low, self.high = self.args[0].low // self.attr, self.args[0].high // self.attr
        else:
            self.low, self.high = 0, self.attr - 1

    def with_args(self, args: tuple[Any, ...]) -> Expr:
        if self.op == "affine":
            return affine(zip(args, self.attr[0], strict=True), self.shift)
        if self.op == "data":
            return Index.make("data", I64, args, self.attr)
        return args[0] // self.attr if self.op == "quotient" else args[0] % self.attr

    @property
    def terms(self) -> list[tuple[Index, int]]:
        """Each atom with its factor, largest factor first."""
        return list(self._factors.items()) if self.op == "affine" else [(self, 1)]

    @property
    def shift(self) -> int:
        return self.attr[1] if self.op == "affine" else 0

    @property
    def extent(self) -> int:
        return self.high + 1

    @property
    def name(self) -> str:
        return self.attr[0] if self.op == "axis" else "~"

    def stride(self, along: Index) -> int | None:
        """How far one step of an axis moves this index, or None if that varies."""
        return None if along in self._irregular else self._factors.get(along, int(along is self))

    def __repr__(self) -> str:
        if self.op == "affine":
            return " + ".join([f"{factor}*{atom!r}" for atom, factor in self.terms] + [str(self.shift)])
        return self.name if self.op == "axis" else f"{self.op}({self.args[0]!r}, {self.attr})"

    def __add__(self, other: Index | int) -> Index:
        return affine([(self, 1), (other, 1)]) if isinstance(other, Index) else affine([(self, 1)], other)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return affine([(self, -1)], other)

    def __mul__(self, factor: int) -> Index:
        return affine([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._divide(divisor)
        if rest.high < divisor:
            return whole
        if rest.op == "quotient":
            return whole + rest.args[0] // (rest.attr * divisor)
        if common := _common_factor(rest, divisor):
            return whole + rest // common // (divisor // common)
        return whole + Index.make("quotient", I64, (rest,), divisor)

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._divide(divisor)
        if rest.high < divisor:
            return rest
        if rest.op == "remainder" and rest.attr % divisor == 0:
            return rest.args[0] % divisor
        if common := _common_factor(rest, divisor):
            return rest // common % (divisor // common) * common + rest % common
        return Index.make("remainder", I64, (rest,), divisor)

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        """Splits into `whole * divisor + rest`, where `rest` is never negative and starts below `divisor`."""
        rest = affine([term for term in self.terms if term[1] % divisor], self.shift)
        carry = rest.low // divisor
        whole = affine([(atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0], carry)
        return whole, rest - carry * divisor


def _common_factor(index: Index, divisor: int) -> int:
    """A proper factor of `divisor` that divides `index` with no quotient left over, or 0."""
    common = divisor
    for _, factor in index.terms:
        common = math.gcd(common, factor)
        if 1 < common < divisor and index._divide(common)[1].high < common:
            return common
    return 0


def _rank(atom: Index) -> tuple[str, int]:
    """An order that is the same in every process."""
    return atom.attr if atom.op == "axis" else ("~", _digest(atom))


@functools.lru_cache(4096)
def _digest(root: Expr) -> int:
    digests: dict[Expr, int] = {}
    for node in walk([root]):
        digests[node] = zlib.crc32(f"{node.op}{node.attr}{[digests[arg] for arg in node.args]}".encode())
    return digests[root]


def affine(terms: Iterable[tuple[Index, int]], shift: int = 0) -> Index:
    """The sum of indices times factors, in normal form."""
    factors: dict[Index, int] = {}
    for index, scale in terms:
        shift += index.shift * scale
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * int(scale)
    for atom, factor in factors.items():
        if atom.op == "remainder" and factor:
            # (x // d) * d + x % d is x.
            quotient, scale = atom.args[0] // atom.attr, factor * atom.attr
            if all(factors.get(part) == inner * scale for part, inner in quotient.terms):
                cancelled = {atom, *(part for part, _ in quotient.terms)}
                kept = [term for term in factors.items() if term[0] not in cancelled]
                return affine([*kept, (atom.args[0], factor)], shift - quotient.shift * scale)
    kept = sorted((t for t in factors.items() if t[1]), key=lambda t: (-abs(t[1]), _rank(t[0])))
    if len(kept) == 1 and kept[0][1] == 1 and shift == 0:
        return kept[0][0]
    return Index.make("affine", I64, tuple([t[0] for t in kept]), (tuple([t[1] for t in kept]), int(shift)))


def fixed(position: int) -> Index:
    return affine([], position)


ZERO = fixed(0)


def axis(name: str, extent: int) -> Index:
    """A loop variable that runs over `range(extent)`."""
    return Index.make("axis", I64, (), (name, int(extent))) if extent > 1 else ZERO


def points(axes: Iterable[Index]) -> int:
    return math.prod([axis.extent for axis in axes])


def axes_of(shape: Sequence[int]) -> tuple[Index, ...]:
    """One axis for each dimension. Equal shapes get the same axes."""
    return tuple([axis(f"d{dimension}", extent) for dimension, extent in enumerate(shape)])


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major offset of an element."""
    return affine([(index, math.prod(shape[dimension + 1 :])) for dimension, index in enumerate(indices)])


def unflatten(offset: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The indices of the element at a row-major offset."""
    indices = []
    for extent in reversed(shape[1:]):
        indices.append(offset % extent)
        offset = offset // extent
    return (offset if shape[0] > 1 else ZERO, *reversed(indices)) if shape else ()


def as_index(value: Expr, depth: int = 12) -> Index | None:
    """An integer that is an affine function of the loops' axes, as one made of `arange`s is."""
    if value.dtype.kind not in "iu" or not depth:
        return None
    if value.op in ("const", "position"):
        return value.args[0] if value.args else fixed(value.constant)
    if value.op == "select":  # as the one that wraps negative indices
        test, _, otherwise = value.args
        sides = [as_index(side, depth - 1) for side in test.args] if test.op == "lt" else [None]
        return as_index(otherwise, depth - 1) if sides[0] and sides[1] and sides[0].low >= sides[1].high else None
    parts = [as_index(arg, depth - 1) for arg in value.args] if value.op in ("add", "sub", "mul", "convert") else [None]
    if not (parts[0] and parts[-1]):
        return None
    first, second = parts[0], parts[-1]
    if value.op == "mul" and first.terms and second.terms:
        return None
    product = first * second.shift if first.terms else second * first.shift
    index = {"add": first + second, "sub": first - second, "mul": product, "convert": first}[value.op]
    return index if np.iinfo(value.dtype).min <= index.low and index.high <= np.iinfo(value.dtype).max else None


def bounded(value: Expr, extent: int) -> Index:
    """An integer from the data that is known to lie in `range(extent)`."""
    return Index.make("data", I64, (value,), int(extent)) if extent > 1 else ZERO


def clamped(value: Expr, high: int) -> tuple[Index, Expr]:
    """An integer from the data, forced into `0..high`, and whether it was there already."""
    if value.op == "const":
        return fixed(min(max(value.constant, 0), high)), const(0 <= value.constant <= high, BOOL)
    if (known := as_index(value)) and known.low >= 0 and known.high <= high:
        return known, TRUE
    inside = apply("min", apply("max", value, 0), min(high, np.iinfo(value.dtype).max))
    return bounded(inside, high + 1), inside.eq(value)


class _OfIndex(Expr):
    """An ordinary value that is computed from an index."""

    __slots__ = ()

    def with_args(self, args: tuple[Any, ...]) -> Expr:
        if self.op == "load":
            return load(self.attr, *args)
        return within(args[0], self.attr) if self.op == "within" else as_value(args[0], self.dtype)


def within(index: Index, extent: int) -> Expr:
    """Whether `0 <= index < extent`."""
    if index.low >= 0 and index.high < extent:
        return TRUE
    return FALSE if index.high < 0 or index.low >= extent else _OfIndex.make("within", BOOL, (index,), int(extent))


def as_value(index: Index, dtype: np.dtype) -> Expr:
    """An index as an int32 or int64 value, converted to `dtype`."""
    exact = np.dtype("i4") if max(-index.low, index.high) < 2**31 else I64
    return convert(_OfIndex.make("position", exact, (index,)) if index.terms else const(index.shift, exact), dtype)


class Space(enum.IntEnum):
    MEMORY = 0  # an operand, a result or scratch, which all tasks see
    LOCAL = 1  # one task's own: a worker's stack, or a block's shared memory


class Buffer(NamedTuple):
    """A flat array."""

    name: str
    dtype: np.dtype
    size: int
    space: Space = Space.MEMORY

    @property
    def is_local(self) -> bool:
        return self.space is Space.LOCAL

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def local(name: str, dtype: np.dtype, size: int) -> Buffer:
    return Buffer(name, dtype, size, Space.LOCAL)


def load(buffer: Buffer, offset: Index, guard: Expr = TRUE) -> Expr:
    """An element of a buffer. Where `guard` is false, the offset may lie outside and the value is arbitrary."""
    if guard is FALSE:
        return const(0, buffer.dtype)
    if offset.low >= 0 and offset.high < buffer.size:
        guard = TRUE
    return _OfIndex.make("load", held_as(buffer.dtype), (offset, guard), buffer)
