"""How to run one stage: which axis is the vector, the order of the loops, and how far each is unrolled."""

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxgk.backends.cpu.host import Host
from jaxgk.loops.expr import F32, TRUE, Expr, walk
from jaxgk.loops.index import Buffer, Index, points
from jaxgk.loops.statement import Stage, Statement, roots
from jaxgk.planning import cost
from jaxgk.planning.statements import LONGEST_CHAIN
from jaxgk.planning.targets import cpu

MAX_STRIDE = 12  # up to which a strided vector is whole loads and shuffles, and not a gather
MAX_LANES = 32
MAX_BODY = 320  # operations in an unrolled loop body
LATENCY = 10  # of one step of an accumulator, in operations that could have run meanwhile
OVERLAPPED = 24  # operations in a chain that the processor runs beside the next iteration's
LINE_BYTES = 64
SUM_TILES = ((3, 4), (4, 3), (2, 4), (4, 2), (4, 4))  # of products, in which each load serves several sums
PAGE_BYTES = 4096  # the hardware follows a row that is longer than this
JUMP = 16
INTERLEAVING = 2  # for each vector of short rows that come from memory side by side, and not in order
WRITE_STREAMS = 4  # beyond which rows that are written side by side evict each other
STREAMS = 16  # that the prefetcher can follow at once


class Loop(NamedTuple):
    axis: Index
    unroll: int = 1
    strip: int = 0  # if not 0, this loop only cuts the next one's range into pieces this long


@dataclasses.dataclass(frozen=True)
class Schedule:
    vector: Index | None
    lanes: int
    loops: tuple[Loop, ...]
    written_out: tuple[Index, ...] = ()  # axes without a loop

    def width(self, axis: Index) -> int:
        return self.lanes if axis is self.vector else 1

    def steps(self, axis: Index) -> int:
        return -(-axis.extent // self.width(axis))

    def accumulating_from(self, statement: Statement) -> int:
        """The first of the innermost loops over which a statement's terms can meet in registers."""
        level, chain = len(self.loops), 1
        while statement.combine not in (None, "set") and level:
            loop = self.loops[level - 1]
            chain *= self.trips(level - 1)
            if loop.axis in statement.address_axes or (is_rounded_sum(statement) and chain > LONGEST_CHAIN):
                break
            level -= 1
        return level

    def trips(self, level: int) -> int:
        loop = self.loops[level]
        outer = self.loops[level - 1].strip if level else 0
        return -(-(outer or loop.axis.extent) // (loop.strip or loop.unroll * self.width(loop.axis)))


def is_rounded_sum(statement: Statement) -> bool:
    return statement.combine == "add" and statement.value.dtype.kind == "f"


def transposing_axis(offset: Index, guard: Expr, vector: Index | None, unrolled: Iterable[Index]) -> Index | None:
    """An unrolled axis along which a load is contiguous, when along the vector it is not."""
    if vector is None or offset.stride(vector) in (-1, 0, 1) or guard is not TRUE:
        return None
    return next((axis for axis in unrolled if offset.stride(axis) == 1), None)


def _longest_chain(nodes: list[Expr]) -> float:
    """Of operations that wait for each other in one loop."""
    lengths = dict[Expr, float]()
    for node in nodes:
        before = max([lengths[arg] for arg in node.args if arg.axes == node.axes], default=0)
        lengths[node] = before + cost.operation(node.op)
    return max(lengths.values())


class _Estimator:
    """The time of a stage under any schedule, in operations."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.writers = stage, Counter(statement.buffer for statement in stage)
        nodes = walk(roots(stage))
        self.loads = [(node.attr, node.args[0], node) for node in nodes if node.op == "load"]
        self.arithmetic: defaultdict[frozenset[Index], float] = defaultdict(float)
        fused = {s.value for s in stage if is_rounded_sum(s) and s.value.op == "mul"}
        for node in nodes:
            self.arithmetic[node.axes] += 0 if node.op == "load" or node in fused else cost.operation(node.op)
        self.stall = max(_longest_chain(nodes) - OVERLAPPED, 0)  # which unrolled copies share
        sizes = [s.value.dtype.itemsize for s in stage] + [buffer.dtype.itemsize for buffer, _, _ in self.loads]
        self.itemsize = 8 if 2 * sizes.count(8) > len(sizes) else F32.itemsize
        if all(offset.stride(axis) is not None for _, offset, _ in self.loads for axis in stage[0].axes):
            computed = (node for node in nodes if not isinstance(node, Index))
            self.itemsize = min(self.itemsize, max(sizes + [node.dtype.itemsize for node in computed]))

    def _access(self, schedule: Schedule, buffer: Buffer, offset: Index, transposed: int = 1) -> float:
        """Of moving one vector. `transposed` vectors may be loaded together."""
        vector, itemsize = schedule.vector, buffer.dtype.itemsize
        stride = offset.stride(vector) if vector else 0
        if transposed > 1:
            is_butterfly = transposed & (transposed - 1) == 0
            price = 2.5 * schedule.lanes / transposed + (1.5 * math.log2(transposed) if is_butterfly else transposed)
        elif stride is None or not -1 <= stride <= MAX_STRIDE:
            price = 2.5 * schedule.lanes
        else:
            price = 1.5 * stride + 1 if stride > 1 else 1.5 if stride else 0.5
        moving = next((loop for loop in reversed(schedule.loops) if loop.axis in offset.axes), None)
        if moving is None or buffer.nbytes <= cpu().cache_bytes // 16:
            return price
        # A loop that jumps through memory gets no help from the prefetcher, and wastes what it leaves of each line.
        jump = abs(offset.stride(moving.axis) or 0)
        if vector and stride is not None and abs(stride) * itemsize > LINE_BYTES:
            return price + (0 if 0 < jump * itemsize < LINE_BYTES else JUMP * schedule.lanes / transposed)
        covered = vector.extent * abs(stride or 0) if vector and vector in schedule.written_out else 0
        is_far = moving.axis is not vector and jump > max(
            covered, schedule.lanes * abs(stride or 0), LINE_BYTES // itemsize
        )
        is_far = is_far and moving.axis.extent > STREAMS
        is_short = (
            moving.axis is vector and vector.extent * itemsize <= PAGE_BYTES and buffer.nbytes > cpu().fresh_bytes / 2
        )
        if is_short and any(loop.unroll > 1 and loop.axis in offset.axes - {vector} for loop in schedule.loops):
            price += INTERLEAVING
        return price + (JUMP if buffer.nbytes > cpu().cache_bytes else JUMP / 4) * is_far

    def _store(self, schedule: Schedule, statement: Statement, copies: dict[Index, int]) -> float:
        buffer, offset = statement.buffer, statement.offset
        price = self._access(schedule, buffer, offset)
        stride = offset.stride(schedule.vector) if schedule.vector else 0
        if stride and not 0 < stride <= self.writers[buffer]:  # with gaps between them, lanes go one by one
            price = max(price, 4 * schedule.lanes)
        if buffer.nbytes <= cpu().cache_bytes // 16:
            return price
        far = [n for axis, n in copies.items() if abs(offset.stride(axis) or 0) * buffer.dtype.itemsize >= 1024]
        return price * max(math.prod(far) / WRITE_STREAMS, 1)

    def time(self, schedule: Schedule, registers: int, bound: float) -> float:
        """Infinite as soon as it is seen to pass the `bound`."""
        loops = schedule.loops
        copies = {axis: schedule.steps(axis) for axis in schedule.written_out} | {
            loop.axis: loop.unroll for loop in loops
        }
        depth = {loop.axis: level + 1 for level, loop in enumerate(loops)}
        entries = list(itertools.accumulate(map(schedule.trips, range(len(loops))), lambda a, b: a * b, initial=1))
        work = [0.0] * len(entries)  # of one pass through each level

        def charge(axes: frozenset[Index], price: float, level: int | None = None) -> None:
            level = max([depth.get(axis, 0) for axis in axes], default=0) if level is None else level
            work[level] += price * math.prod([copies.get(axis, 1) for axis in axes])

        for axes, price in self.arithmetic.items():
            charge(axes, price)
        if work[-1] * entries[-1] > bound:
            return math.inf
        unrolled = [loop.axis for loop in loops if loop.unroll > 1]
        largest = MAX_BODY * (1.5 if self.stall else 1)
        for buffer, offset, node in self.loads:
            along = transposing_axis(offset, node.args[1], schedule.vector, unrolled)
            largest = 3 * MAX_BODY if along else largest  # the alternative is a gather
            charge(node.axes, self._access(schedule, buffer, offset, copies[along] if along else 1))
        if work[-1] * entries[-1] > bound or (work[-1] > largest and math.prod(copies.values()) > 1):
            return math.inf
        accumulators = 0
        for statement in self.stage:
            level, axes = schedule.accumulating_from(statement), statement.address_axes
            price = self._store(schedule, statement, copies)
            if statement.combine:
                charge(frozenset(statement.axes), 1)
                price *= (
                    2
                    * statement.buffer.dtype.itemsize
                    / min(statement.value.dtype.itemsize, statement.buffer.dtype.itemsize)
                )
                price += 0 if schedule.vector in axes else 10
                accumulators += math.prod([copies.get(axis, 1) for axis in axes]) if level < len(loops) else 0
            charge(axes, price, level)
        if math.prod(copies.values()) > 1 and (work[-1] > largest or accumulators > registers * 3 // 4):
            return math.inf
        work[-1] = max(work[-1], LATENCY if accumulators else 0) + self.stall
        running = sum((price + 3) * count for price, count in zip(work, entries, strict=True))
        # Larger code has to earn its compile time.
        return running * (1 + sum(work) / MAX_BODY / 8)


def _natural_order(stage: Stage, estimator: _Estimator) -> list[Index]:
    """The axes from the slowest in memory to the fastest, as the largest arrays have them."""
    accesses = [(s.buffer, s.offset) for s in stage] + [(buffer, offset) for buffer, offset, _ in estimator.loads]
    order = list(stage[0].axes)
    for _, offset in sorted(accesses, key=lambda access: access[0].nbytes):
        strides = {axis: abs(stride) for axis in order if (stride := offset.stride(axis))}
        ranked = iter(sorted(strides, key=lambda axis: -strides[axis]))
        order = [next(ranked) if axis in strides else axis for axis in order]
    return order


def _sliding_axes(stage: Stage, estimator: _Estimator) -> set[Index]:
    """The summed axes of the loads that come back to the same elements."""
    overlapping = {
        axis for buffer, offset, _ in estimator.loads if points(offset.axes) > 2 * buffer.size for axis in offset.axes
    }
    return {axis for axis in overlapping if any(axis not in statement.address_axes for statement in stage)}


def _with_short_chains(schedule: Schedule, stage: Stage) -> Schedule:
    """Cuts the innermost loop into strips if a sum would grow inaccurate along it."""
    if not schedule.loops or schedule.trips(len(schedule.loops) - 1) <= LONGEST_CHAIN:
        return schedule
    *outer, inner = schedule.loops
    if not any(is_rounded_sum(statement) and inner.axis not in statement.address_axes for statement in stage):
        return schedule
    strip = Loop(inner.axis, strip=LONGEST_CHAIN * inner.unroll * schedule.width(inner.axis))
    return dataclasses.replace(schedule, loops=(*outer, strip, inner))


def _candidates(
    order: list[Index], lanes: int, ragged: frozenset[Index], contiguous: set[Index], tiles: Sequence[tuple[int, int]]
) -> Iterator[Schedule]:
    for vector in order:
        width = min(lanes, 1 << (vector.extent - 1).bit_length())
        steps, others = -(-vector.extent // width), [axis for axis in order if axis is not vector]
        sizes = [(axis, min(size, axis.extent)) for axis in others[-2:] for size in (4, 8)]
        sizes += [(axis, min(lanes, axis.extent)) for axis in others if axis in contiguous]
        blockings: list[dict[Index, int]] = [{}]
        blockings += [{axis: size} for axis, size in dict.fromkeys(sizes)]
        blockings += (
            [{others[-2]: 4, others[-1]: others[-1].extent}]
            if len(others) > 1 and others[-1].extent <= 8 <= others[-2].extent
            else []
        )
        tiled = (dict(zip(others[-2:], tile, strict=True)) for tile in tiles if len(others) > 1)
        blockings += [tile for tile in tiled if all(size <= axis.extent for axis, size in tile.items())]
        for unrolls in blockings:
            loops = [Loop(axis, unrolls.get(axis, 1)) for axis in others]
            if steps <= 8 and vector not in ragged:
                yield Schedule(vector, width, tuple(loops), (vector,))
            for position, unroll in itertools.product(range(max(len(loops) - 2, 0), len(loops) + 1), (1, 2, 4)):
                if unroll <= steps:
                    yield Schedule(vector, width, (*loops[:position], Loop(vector, unroll), *loops[position:]))


def choose(stage: Stage, host: Host, ragged: frozenset[Index]) -> Schedule:
    """The fastest schedule. The `ragged` axes have lengths that are only known at run time."""
    return _fastest(tuple(stage), host, ragged) if stage[0].axes else Schedule(None, 1, ())


@functools.lru_cache(256)
def _fastest(statements: tuple[Statement, ...], host: Host, ragged: frozenset[Index]) -> Schedule:
    stage = list(statements)
    estimator = _Estimator(stage)
    contiguous = {axis for _, offset, _ in estimator.loads for axis in stage[0].axes if offset.stride(axis) == 1}
    order, lanes = _natural_order(stage, estimator), min(host.vector_bytes // estimator.itemsize, MAX_LANES)
    # A window's axes lie among those that it slides along, and its terms only meet in registers if they are inside.
    sliding = _sliding_axes(stage, estimator)
    orders = dict.fromkeys([tuple(order), tuple(sorted(order, key=sliding.__contains__))])
    tiles = SUM_TILES if any(is_rounded_sum(s) and s.value.op == "mul" for s in stage) else ()
    candidates = (found for order in orders for found in _candidates(list(order), lanes, ragged, contiguous, tiles))
    best, least = None, math.inf
    for candidate in (_with_short_chains(c, stage) for c in candidates):
        if (time := estimator.time(candidate, host.registers, least)) < least or best is None:
            best, least = candidate, time
    assert best
    return best
