"""A bitonic sort of signed words, in place. Its steps do not depend on the data, so no input is slow.

Every comparison puts the smaller word first. A row can then end anywhere: what lies past it is taken to be the largest
word, which never moves. Sizes here count vectors, and a block of `level` has 2**level of them.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from jaxgk.backends.cpu.codegen import arithmetic
from jaxgk.backends.cpu.codegen.builder import Builder, Value, constant
from jaxgk.backends.cpu.codegen.task import Task
from jaxgk.backends.cpu.host import Host
from jaxgk.backends.cpu.schedule.sorting import Step, depth
from jaxgk.loops.expr import BOOL, F64, I64, identity
from jaxgk.loops.tree import SortPhase

Vectors = list[Value]
_ROW = "ptr %data, i64 %whole, ptr %tail"  # a row's whole vectors, how many there are, and its last few words
_BASE, _LEVEL, _FIRST, _STOP, _WHOLE = (Value(f"%{name}", I64) for name in ("base", "level", "first", "stop", "whole"))


class _Network:
    def __init__(self, b: Builder, lanes: int) -> None:
        self.b, self.lanes = b, lanes

    def _ordered(self, x: Value, y: Value) -> tuple[Value, Value]:
        if x.dtype.kind == "f":
            return arithmetic.better(self.b, "min", x, y), arithmetic.better(self.b, "max", x, y)
        return self.b.intrinsic("smin", x, y), self.b.intrinsic("smax", x, y)

    def within(self, vectors: Vectors, flips: list[int]) -> Vectors:
        """Stages in which a lane meets the one whose number differs in some bits, the lowest last. Pairs share them."""
        done, lanes = [], self.lanes
        for start in range(0, len(vectors), 2):
            pair, held = (vectors * 2)[start : start + 2], list(range(2 * lanes))
            for flip in flips:
                lows = [n for n in range(2 * lanes) if n < n ^ flip]
                sides = lows, [n ^ flip for n in lows]
                pair = list(self._ordered(*(self.b.shuffle(pair, list(map(held.index, side))) for side in sides)))
                held = [*sides[0], *sides[1]]
            done += self._interleaved(*pair)
        return done[: len(vectors)]

    def _interleaved(self, evens: Value, odds: Value) -> Vectors:
        b, lanes = self.b, self.lanes
        if (lanes, evens.dtype) != (4, F64):
            return [b.shuffle([evens, odds], [n // 2 + n % 2 * lanes for n in range(s, s + lanes)]) for s in (0, lanes)]
        # Without the fence, LLVM merges these into twice as many slow shuffles.
        pairs = [b.intrinsic("arithmetic.fence", b.shuffle([evens, odds], [n, n + 4, n + 2, n + 6])) for n in (0, 1)]
        return [b.shuffle(pairs, [n, n + 1, n + 4, n + 5]) for n in (0, 2)]

    def across(self, vectors: Vectors, is_mirrored: bool) -> Vectors:
        """Halves the vectors again and again. The first halves may meet as mirror images.

        The upper lanes then stay reversed, which no later stage minds.
        """
        if len(vectors) == 1:
            return vectors
        half, back = len(vectors) // 2, range(self.lanes - 1, -1, -1)
        upper = [self.b.shuffle([v], back) for v in vectors[: half - 1 : -1]] if is_mirrored else vectors[half:]
        low, high = zip(*map(self._ordered, vectors[:half], upper), strict=True)
        return self.across(list(low), False) + self.across(list(high[::-1] if is_mirrored else high), False)

    def finished(self, vectors: Vectors, is_mirrored: bool = False) -> Vectors:
        halves = [self.lanes >> n for n in range(1, self.lanes.bit_length())]
        return self.within(self.across(vectors, is_mirrored), halves)

    def sorted(self, vectors: Vectors) -> Vectors:
        sizes = [1 << n for n in range(1, self.lanes.bit_length())]
        flips = [flip for size in sizes for flip in (size - 1, *(size >> n for n in range(2, size.bit_length())))]
        vectors, size = self.within(vectors, flips), 2
        while size <= len(vectors):
            merged = (self.finished(vectors[start : start + size], True) for start in range(0, len(vectors), size))
            vectors, size = [vector for part in merged for vector in part], 2 * size
        return vectors


class _Functions:
    """Each takes a row, the `base` and `level` of a block of it, and the groups of that from `first` to `stop`."""

    def __init__(self, dtype: np.dtype, host: Host) -> None:
        self.dtype, self.host, self.lanes, self.depth = dtype, host, host.vector_bytes // dtype.itemsize, depth(host)
        self.largest = constant(identity("min", dtype).constant, dtype, self.lanes)
        self.texts: dict[str, str] = {}

    def call(self, b: Builder, step: Step, bits: int, *numbers: Value, row: str = _ROW) -> None:
        name = f"@sort.{self.dtype}.{step.name.lower()}{bits}"
        if name not in self.texts:
            self.texts[name], own = "", Builder(self.host)
            {Step.SORT: self._sort, Step.DESCEND: self._descend}.get(step, functools.partial(self._pass, step, bits))(
                own
            )
            self.texts[name] = own.text(f"define internal void {name}({_ROW}, {_BASE}, {_LEVEL}, {_FIRST}, {_STOP}) #0")
        b.do(f"call void {name}({row}, {', '.join(map(str, [*numbers, constant(0), constant(1)][:4]))})")

    def _change(self, b: Builder, numbers: list[Value], beyond: str, change: Callable[[Vectors], Vectors]) -> None:
        """The vectors come in order, so only if the last is past the row's end can any be."""
        data, tail, far = (b.pure(f"ptrtoint ptr {p} to i64", I64, 0) for p in ("%data", "%tail", beyond))
        addresses = [b.variable(b.binary("add", data, b.binary("mul", n, self.host.vector_bytes))) for n in numbers]
        with b.when(b.binary("icmp sge", numbers[-1], _WHOLE), is_rare=True):
            for number, address in zip(numbers, addresses, strict=True):
                outside = b.select(b.binary("icmp eq", number, _WHOLE), tail, far)
                b.set(address, b.select(b.binary("icmp slt", number, _WHOLE), b.get(address), outside))
        places = [b.shared(f"inttoptr {b.take(address)} to ptr") for address in addresses]
        for place, vector in zip(places, change([b.load(p, self.dtype, self.lanes) for p in places]), strict=True):
            b.store(place, vector)

    def _pass(self, step: Step, bits: int, b: Builder) -> None:
        """The first `bits` stages of a block. A group is the vectors that meet in them, which fit in registers."""
        network, count, beyond = _Network(b, self.lanes), 1 << bits, b.stack(self.dtype, self.lanes)
        b.store(beyond, self.largest)
        changes = {Step.START: network.sorted, Step.FINISH: network.finished}
        change = changes.get(step, functools.partial(network.across, is_mirrored=step is Step.MIRROR))
        stride = constant(1) if step in changes else b.binary("shl", constant(1), b.binary("sub", _LEVEL, bits))
        with b.loop(_FIRST, _STOP) as group:
            group = b.binary("mul", group, count) if step in changes else group
            opposite = b.binary("sub", b.binary("sub", stride, 1), group) if step is Step.MIRROR else group
            starts = [b.binary("add", _BASE, group if 2 * n < count else opposite) for n in range(count)]
            self._change(
                b,
                [b.binary("add", start, b.binary("mul", stride, n)) for n, start in enumerate(starts)],
                beyond,
                change,
            )

    def _parts(self, b: Builder, level: Value) -> Iterator[Value]:
        """Where the block's parts of a lower level begin, as far as the row goes."""
        end = b.intrinsic(
            "smin", b.binary("add", _BASE, b.binary("shl", constant(1), _LEVEL)), b.binary("add", _WHOLE, 1)
        )
        start = b.variable(_BASE)
        with b.repeat(lambda: b.binary("icmp slt", b.get(start), end)):
            yield b.get(start)
            b.set(start, b.binary("add", b.get(start), b.binary("shl", constant(1), level)))
        b.take(start)

    def _stages(self, b: Builder, step: Step, bits: int) -> None:
        lower = b.binary("sub", _LEVEL, bits)
        self.call(b, step, bits, _BASE, _LEVEL, constant(0), b.binary("shl", constant(1), lower))
        with b.when(is_last := b.binary("icmp eq", lower, self.depth)):
            self._finish(b, 1 << bits)
        with b.when(b.binary("xor", is_last, constant(True, BOOL))):
            for part in self._parts(b, lower):
                self.call(b, Step.DESCEND, 0, part, lower)

    def _finish(self, b: Builder, groups: int) -> None:
        """Of so many groups in a row, those that hold any words."""
        reached = b.binary("add", b.binary("ashr", b.binary("sub", _WHOLE, _BASE), self.depth), 1)
        self.call(
            b, Step.FINISH, self.depth, _BASE, _LEVEL, constant(0), b.intrinsic("smin", reached, constant(groups))
        )

    def _descend(self, b: Builder) -> None:
        """The rest of a merge, depth first so that it ends in cache. The level is a multiple of the depth."""
        with b.when(is_last := b.binary("icmp eq", _LEVEL, self.depth)):
            self._finish(b, 1)
        with b.when(b.binary("xor", is_last, constant(True, BOOL))):
            self._stages(b, Step.HALVE, self.depth)

    def _sort(self, b: Builder) -> None:
        with b.when(b.binary("icmp eq", _LEVEL, self.depth)):
            self.call(b, Step.START, self.depth, _BASE, _LEVEL)
        with b.when(b.binary("icmp sgt", _LEVEL, self.depth)):
            for part in self._parts(b, lower := b.binary("sub", _LEVEL, 1)):
                self.call(b, Step.SORT, 0, part, lower)
            has_two = b.binary("icmp sle", b.binary("add", _BASE, b.binary("shl", constant(1), lower)), _WHOLE)
            for bits in range(1, self.depth + 1):
                with b.when(
                    b.binary("and", has_two, b.binary("icmp eq", b.binary("urem", lower, self.depth), bits - 1))
                ):
                    self._stages(b, Step.MIRROR, bits)


def write(task: Task, phase: SortPhase) -> None:
    b, sort, dtype = (
        task.b,
        phase.sort,
        np.dtype(f"{'f' if phase.sort.are_normal else 'i'}{phase.sort.buffer.dtype.itemsize}"),
    )
    functions = _Functions(dtype, task.host)
    (whole, rest), own_tail = divmod(sort.length, functions.lanes), b.stack(dtype, functions.lanes)
    with b.loop(*task.share(sort.rows * phase.blocks * phase.shares)) as item:
        number, block = b.binary("udiv", item, phase.blocks * phase.shares), b.binary("udiv", item, phase.shares)
        data = b.pointer(task.pointer(sort.buffer), dtype, b.binary("mul", number, sort.length))
        end, tail = b.pointer(data, dtype, constant(whole * functions.lanes)), own_tail
        if phase.tails:
            tail = b.pointer(task.pointer(phase.tails), dtype, b.binary("mul", number, functions.lanes))
        if phase.step is Step.TAKE_TAIL or not phase.tails:
            b.store(tail, functions.largest)
            b.copy(tail, end, rest * dtype.itemsize)
        if phase.step not in (Step.TAKE_TAIL, Step.RETURN_TAIL):
            base = b.binary("mul", b.binary("urem", block, phase.blocks), 1 << phase.level)
            groups = task.share(
                1 << phase.level - phase.bits, b.binary("urem", item, phase.shares), constant(phase.shares)
            )
            row = f"ptr {data}, i64 {whole}, ptr {tail}"
            functions.call(b, phase.step, phase.bits, base, constant(phase.level), *groups, row=row)
        if phase.step is Step.RETURN_TAIL or not phase.tails:
            b.copy(end, tail, rest * dtype.itemsize)
    b.declarations.update(functions.texts.values())
