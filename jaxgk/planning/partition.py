"""Ways to cut definitions into rows, and what each way costs.

A sweep runs its definitions one block of rows at a time. Definitions can share a sweep when each reads of the
others only what the same row has produced, since that is still in cache and needs no other task.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Literal, NamedTuple

from jaxgk.loops import index as ix
from jaxgk.loops.expr import substitute, walk
from jaxgk.loops.index import Buffer, Index
from jaxgk.planning import cost
from jaxgk.planning.definitions import Definition
from jaxgk.planning.targets import Target

Span = tuple[Index, ...]  # the axes of a definition's domain that, flattened, count the rows
Collisions = Literal["none", "private", "owned", "atomic"]
MAX_OWNERS = 16  # every owner scans all the indices


def row_axis(count: int) -> Index:
    return ix.axis("row", count)


def row_indices(span: Span) -> dict[Index, Index]:
    """Each axis of a span in terms of the row."""
    return dict(zip(span, ix.unflatten(row_axis(cost.points(span)), [axis.extent for axis in span]), strict=True))


def row_of(span: Span) -> Index:
    return ix.flatten(span, [axis.extent for axis in span])


class _Access(NamedTuple):
    step: int | None  # from one row to the next, apart from indices in the data; None if that varies
    stride: int  # the same if the element's offset tells its row, and otherwise 0


@functools.lru_cache(4096)
def _access(offset: Index, size: int, span: Span) -> _Access:
    if not span:
        return _Access(0, size)
    factors = dict(offset.terms)
    step = factors.get(span[-1], 0)
    rest = offset - row_of(span) * step
    if any(atom.op != "data" and not atom.axes.isdisjoint(span) for atom, _ in rest.terms):
        return _Access(None, 0)
    period = step * cost.points(span)
    return _Access(step, step if step > 0 and size % period == 0 and (rest % period).high < step else 0)


def stride(offset: Index, buffer: Buffer, span: Span) -> int:
    """`s` such that row r touches only the offsets where `offset // s % rows == r`, or 0."""
    return _access(offset, buffer.size, span).stride


class Partition(NamedTuple):
    """How rows are shared out, and how tasks that write to the same element are kept apart."""

    time: float
    tasks: int
    collisions: Collisions


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """One way to cut some definitions into the same number of rows."""

    target: Target
    count: int
    spans: dict[Definition, Span]
    reads: dict[tuple[Buffer, int], float]  # the cost of each read, by its stride, or else minus its step
    writes: dict[Buffer, int]  # the stride at which others in the sweep may read it, or 0
    work: float  # apart from the reads
    local_bytes: int  # of one row's values
    private_bytes: float  # of one task's partial results
    owners: frozenset[Index | None]  # the indices by which colliding rows could be shared out

    def join(self, other: Rows) -> Rows | None:
        """Both in one sweep, if they can be. They must have the same count."""
        reads, writes, local = {}, self.writes | other.writes, self.local_bytes + other.local_bytes
        for (buffer, step), price in (*self.reads.items(), *other.reads.items()):
            if buffer not in writes:
                reads[buffer, step] = price
            elif step > 0 and step == writes[buffer]:
                local += buffer.size // self.count * max(buffer.dtype.itemsize, 4)
            else:
                return None
        if local > self.target.local_bytes:
            return None
        work, private = self.work + other.work, self.private_bytes + other.private_bytes
        return Rows(
            self.target,
            self.count,
            self.spans | other.spans,
            reads,
            writes,
            work,
            local,
            private,
            self.owners | other.owners,
        )

    @functools.cached_property
    def total_work(self) -> float:
        return self.work + sum(self.reads.values())

    def _can_be_owned(self) -> bool:
        """Whether one index tells where all of a row's colliding writes go, and is known before the row runs."""
        owner, *others = self.owners
        return bool(owner and not others and not any(n.op == "load" and n.attr in self.writes for n in walk([owner])))

    @functools.cached_property
    def partition(self) -> Partition:
        work = self.total_work
        # Tasks with little to merge pay sooner.
        eagerness = 4 if self.private_bytes <= cost.CACHE_BYTES // 16 else 1
        tasks = cost.tasks_for(eagerness * work, self.count)
        # Among equals, the finest rows leave the fewest tails.
        launch = cost.LAUNCH - math.log(self.count)
        if self.target.name != "cpu":
            merging = self.private_bytes if self.owners and math.isfinite(self.private_bytes) else 0
            time = cost.elapsed(work, self.count, self.target.cores) + merging * cost.MEMORY_BYTE
            return Partition(launch + time, tasks, "atomic" if self.owners else "none")
        if not self.owners:
            return Partition(launch + cost.elapsed(work, self.count), tasks, "none")
        room = max(cost.PRIVATE_BYTES, sum(buffer.nbytes for buffer, _ in self.reads) / 64)
        merging = 4 * cost.MEMORY_BYTE * self.private_bytes
        # Copies beyond the usual number of cores must be all but free.
        affordable = max(min(work / 2 / merging, cost.CORES), work / 100 / merging)
        most = max(1, int(min(self.count, room / self.private_bytes, affordable)))
        copies = cost.tasks_for(eagerness * work, most)
        extra = 0 if most == 1 else merging * copies
        best = Partition(launch + cost.elapsed(work + extra, cost.tasks_for(math.inf, most)), copies, "private")
        if tasks > 1 and self._can_be_owned():
            # Each owner scans all the indices, and then picks its rows out of every array.
            scan = 1.5 * cost.RANDOM_ACCESS * self.count
            # The scan is scalar, and has room for a few operations beside its store.
            operations = sum(cost.operation(node.op) for node in walk(filter(None, self.owners)))
            time = launch + 2 * scan + max(operations - 12, 0) * cost.LANES * self.count
            # Narrow rows share cache lines, so all owners read all of every array.
            is_narrow = all(cost.points(d.domain) <= cost.SHORT * self.count for d in self.spans)
            cores = cost.MEMORY_CORES if is_narrow else cost.CORES
            time += cost.elapsed(work + scan * len(self.reads), self.count, cores)
            best = min(best, Partition(time, min(tasks, MAX_OWNERS), "owned"))
        return best


def collides(definition: Definition, span: Span) -> bool:
    """Whether different rows can write to the same element."""
    return not (definition.unique or stride(definition.offset, definition.buffer, span))


def _blocks(count: int) -> float:
    return max(min(count, cost.CORES), count / 32)


def _moving(buffer: Buffer, offset: Index, span: Span) -> float:
    """The cost of one access, over the whole domain."""
    count, access = cost.points(span), _access(offset, buffer.size, span)
    points = cost.points(offset.axes)
    price = cost.traffic(buffer.nbytes) * min(1, points / buffer.size)
    for atom, _ in offset.terms:
        if atom.op == "data":
            price += (
                cost.RANDOM_ACCESS * cost.points(atom.axes) + cost.traffic(buffer.nbytes) / buffer.size * points / 4
            )
    if access.step is None:
        is_scattered = buffer.nbytes > cost.CACHE_BYTES and offset.terms[-1][0] in span[:-1]  # rows come back to a line
        return price * (4 if is_scattered else 1) + cost.RANDOM_ACCESS * count
    if offset.axes.isdisjoint(span):  # it is read again for each block
        return price * _blocks(count)
    run = abs(access.step) * count
    if 0 < run < points:  # a block is many pieces
        is_scattered = buffer.nbytes > cost.CACHE_BYTES and run * buffer.dtype.itemsize < 1024 * cost.CORES
        return price * (3 if is_scattered else 1.2)
    return price


@functools.lru_cache(4096)
def _poor_vectors(domain: Span, span: Span, accesses: tuple[tuple[Index, int], ...], arithmetic: float) -> float:
    """What the best choice of a vector axis loses to idle lanes and to elements that are not adjacent."""

    def loss(vector: Span) -> float:
        total = arithmetic * (max(cost.LANES / cost.points(vector), 1) - 1)
        for offset, size in accesses:
            step = _access(offset, size, vector).step
            if step is None:  # it then varies with all of the vector's axes
                total += cost.points({*offset.axes, *vector}) * cost.RANDOM_ACCESS
            else:
                total += cost.points(offset.axes) * min(3 * max(abs(step) - 1, 0), 12)
        return total

    return min(map(loss, [span, *((axis,) for axis in domain if axis not in span and axis.extent > cost.SHORT)]))


def cut(definition: Definition, span: Span, target: Target) -> Rows:
    buffer, count = definition.buffer, cost.points(span)
    reads: dict[tuple[Buffer, int], float] = {}
    for node in definition.loads:
        access = _access(node.args[0], node.attr.size, span)
        key = node.attr, access.stride or -abs(access.step or 0)
        reads[key] = max(reads.get(key, 0), _moving(node.attr, node.args[0], span))
    loaded = {source for source, _ in reads}
    for source in definition.reads:
        if source not in loaded or source == definition.start:
            reads.setdefault((source, 0), 0)
    own = 0 if definition.start is not None else stride(definition.offset, buffer, span)
    wide = buffer.size * definition.accumulator.itemsize
    private, owners = 0.0, frozenset[Index | None]()
    if collides(definition, span):
        private, leading = math.inf if definition.combine == "set" else wide, definition.leading
        is_ownable = leading is not None and leading.axes <= set(span)
        owners = frozenset(substitute([leading], row_indices(span)) if leading and is_ownable else [None])
    accesses = (*((node.args[0], node.attr.size) for node in definition.loads), (definition.offset, buffer.size))
    work = definition.arithmetic + _poor_vectors(definition.domain, span, accesses, definition.arithmetic)
    work += (_blocks(count) - 1) * cost.arithmetic(n for n in definition.nodes if n.axes and n.axes.isdisjoint(span))
    summed = set(definition.domain) - definition.offset.axes
    if definition.start is None and summed and summed < set(span):  # no two terms can meet in a register
        work += cost.UPDATE * cost.points(definition.domain)
    work += 2 * _moving(buffer, definition.offset, span)
    local = wide // count if own and definition.combine else 0
    return Rows(target, count, {definition: span}, reads, {buffer: own}, work, local, private, owners)


def ways(definition: Definition, target: Target, may_split: bool) -> list[Rows]:
    """The ways to cut one definition. Rows collide only if its terms `may_split`, or if there is no other way."""
    domain = definition.domain
    spans = [domain[start:stop] for start in range(len(domain)) for stop in range(start + 1, len(domain) + 1)] or [()]
    if target.name != "cpu":  # threads that take whole columns would not read neighbouring elements
        spans = [span for span in spans if span[:1] == domain[:1] or definition.offset.axes.isdisjoint(span)]
    fitting = [rows for span in spans if (rows := cut(definition, span, target)).local_bytes <= target.local_bytes]
    return [rows for rows in fitting if may_split or not rows.owners] or fitting
