"""Ways to cut statements into rows, and what each way costs.

A sweep runs its statements one block of rows at a time. Statements can share a sweep when each reads of the
others only what the same row has produced, since that is still in cache and needs no other task.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxgk.loops import nest, rows
from jaxgk.loops.expr import substitute, walk
from jaxgk.loops.index import LANES, SHORT, Buffer, Index, points
from jaxgk.loops.plan import Merge, Sweep
from jaxgk.loops.rows import Span
from jaxgk.loops.statement import Statement
from jaxgk.planning import cost
from jaxgk.planning.targets import Target

MAX_OWNERS = 16  # every owner scans all the indices


class Sharing(NamedTuple):
    """How rows are best shared out."""

    time: float
    tasks: int
    merge: Merge | None


def _has_thin_strips(reads: Iterable[tuple[Buffer, int]], count: int, local: int, target: Target) -> bool:
    """Whether so few rows fit in a block that it reads a large array in pieces too short to prefetch."""
    block = 2 * target.local_bytes // max(local, 1)
    return block < count and any(
        0 < step * count < buffer.size and block * step * buffer.dtype.itemsize < target.least_strip_bytes
        for buffer, step in reads
        if buffer.nbytes > target.cache_bytes
    )


def joined(first: Sweep, second: Sweep, target: Target) -> Sweep | None:
    """Both in one sweep, if they can be. They must have the same count."""
    reads, writes, local = {}, first.writes | second.writes, first.local_bytes + second.local_bytes
    for (buffer, step), price in (*first.reads.items(), *second.reads.items()):
        if buffer not in writes:
            reads[buffer, step] = price
        elif step > 0 and step == writes[buffer]:
            local += first.row_bytes(buffer)
        else:
            return None
    if local > target.local_bytes or _has_thin_strips(reads, first.count, local, target):
        return None
    statements, spans = first.statements + second.statements, first.spans | second.spans
    work, private = first.work + second.work, first.private_bytes + second.private_bytes
    return Sweep(statements, first.count, spans, reads, writes, work, local, private, first.owners | second.owners)


def _can_be_owned(sweep: Sweep) -> bool:
    """Whether one index tells where all of a row's colliding writes go, and is known before the row runs."""
    owner, *others = sweep.owners
    return bool(owner and not others and not any(n.op == "load" and n.attr in sweep.writes for n in walk([owner])))


def _with_private_copies(sweep: Sweep, work: float, eagerness: int, target: Target) -> Sharing:
    room = min(max(target.private_bytes, sum(buffer.nbytes for buffer, _ in sweep.reads) / 64), target.scratch_bytes)
    merging = 4 * target.memory_byte * sweep.private_bytes
    # Copies beyond the usual number of cores must be all but free.
    affordable = max(min(work / 2 / merging, target.cores), work / 100 / merging)
    most = max(1, int(min(sweep.count, room / sweep.private_bytes, affordable)))
    copies = target.tasks_for(eagerness * work, most)
    extra = 0 if most == 1 else merging * copies
    return Sharing(target.elapsed(work + extra, target.tasks_for(math.inf, most)), copies, Merge.PRIVATE)


def _with_owners(sweep: Sweep, work: float, tasks: int, target: Target) -> Sharing:
    """Each owner scans all the indices, and then picks its rows out of every array."""
    scan = 1.5 * target.random_access * sweep.count
    # The scan is scalar, and has room for a few operations beside its store.
    operations = sum(cost.operation(node.op) for node in walk(filter(None, sweep.owners)))
    time = 2 * scan + max(operations - 12, 0) * LANES * sweep.count
    # Narrow rows share cache lines, so all owners read all of every array.
    is_narrow = all(points(s.axes) <= SHORT * sweep.count for s in sweep.statements)
    time += target.elapsed(work + scan * len(sweep.reads), sweep.count, target.memory_cores if is_narrow else None)
    return Sharing(time, min(tasks, MAX_OWNERS), Merge.OWNED)


def sharing(sweep: Sweep, target: Target) -> Sharing:
    work = sweep.work + sum(sweep.reads.values())
    # Tasks with little to merge pay sooner.
    eagerness = 4 if sweep.private_bytes <= target.cache_bytes // 16 else 1
    tasks = target.tasks_for(eagerness * work, sweep.count)
    if target.merge is not Merge.PRIVATE:  # tasks cost nothing to start or to keep apart
        merging = sweep.private_bytes if math.isfinite(sweep.private_bytes) else 0
        time = target.elapsed(work, sweep.count) + merging * target.memory_byte
        best = Sharing(time, target.max_tasks, target.merge if sweep.owners else None)
    elif not sweep.owners:
        best = Sharing(target.elapsed(work, sweep.count), tasks, None)
    else:
        best = _with_private_copies(sweep, work, eagerness, target)
        if tasks > 1 and _can_be_owned(sweep):
            best = min(best, _with_owners(sweep, work, tasks, target), key=lambda option: option.time)
    # Among equals, the finest rows leave the fewest tails.
    return best._replace(time=best.time + target.launch - math.log(sweep.count))


def _blocks(count: int, target: Target) -> float:
    return max(min(count, target.cores), count / 32)


def _moving(buffer: Buffer, offset: Index, span: Span, target: Target) -> float:
    """The cost of one access, over all of a statement's points."""
    count, access, touched = points(span), rows.access(offset, buffer.size, span), points(offset.axes)
    whole, is_large = target.traffic(buffer.nbytes), buffer.nbytes > target.cache_bytes
    price = whole * min(1, touched / buffer.size)
    for atom, _ in offset.terms:
        if atom.op == "data":
            price += target.random_access * points(atom.axes) + whole / buffer.size * touched / 4
    if access.step is None:
        is_scattered = is_large and offset.terms[-1][0] in span[:-1]  # rows come back to a line
        return price * (4 if is_scattered else 1) + target.random_access * count
    if offset.axes.isdisjoint(span):  # it is read again for each block
        return price * _blocks(count, target)
    run = abs(access.step) * count
    if 0 < run < touched:  # a block is many pieces
        return price * (3 if is_large and run * buffer.dtype.itemsize < 1024 * target.cores else 1.2)
    return price


@functools.lru_cache(4096)
def _poor_vectors(statement: Statement, span: Span, random_access: float) -> float:
    """What the best choice of a vector axis loses to idle lanes and to elements that are not adjacent."""
    accesses = [(node.args[0], node.attr.size) for node in statement.loads] + [
        (statement.offset, statement.buffer.size)
    ]

    def loss(vector: Span) -> float:
        total = cost.of_statement(statement) * (max(LANES / points(vector), 1) - 1)
        for offset, size in accesses:
            step = rows.access(offset, size, vector).step
            if step is None:  # it then varies with all of the vector's axes
                total += points({*offset.axes, *vector}) * random_access
            else:
                total += points(offset.axes) * min(3 * max(abs(step) - 1, 0), 12)
        return total

    return min(map(loss, [span, *((axis,) for axis in statement.axes if axis not in span and axis.extent > SHORT)]))


def _reads(statement: Statement, span: Span, target: Target) -> dict[tuple[Buffer, int], float]:
    reads: dict[tuple[Buffer, int], float] = {}
    for node in statement.loads:
        access = rows.access(node.args[0], node.attr.size, span)
        key = node.attr, access.stride or -abs(access.step or 0)
        reads[key] = max(reads.get(key, 0), _moving(node.attr, node.args[0], span, target))
    loaded = {source for source, _ in reads}
    for source in statement.reads:
        if source not in loaded or source == statement.start:
            reads.setdefault((source, 0), 0)
    return reads


def _unflattens_rows(statement: Statement, span: Span) -> bool:
    """Whether it asks where a row is along one of several axes, as the edge of a padded array does."""
    places = (node.args[0] for node in statement.nodes if node.op in ("within", "position"))
    return len(span) > 1 and any(rows.access(place, 1, span).step is None for place in places)


def _work(statement: Statement, span: Span, target: Target) -> float:
    work = cost.of_statement(statement) + _poor_vectors(statement, span, target.random_access)
    if points(nest.picking_axes(statement).intersection(span)) > SHORT:  # every row computes every piece
        work += cost.of_statement(statement)
    repeated = (node for node in statement.nodes if node.axes and node.axes.isdisjoint(span))
    work += (_blocks(points(span), target) - 1) * cost.arithmetic(repeated)
    if target.indexes_freely and _unflattens_rows(statement, span):
        work += (cost.operation("quotient") + cost.operation("remainder")) * points(span)
    summed = set(statement.axes) - statement.offset.axes
    if not statement.scatters and summed and summed < set(span):  # no two terms can meet in a register
        work += target.update * points(statement.axes)
    return work + 2 * _moving(statement.buffer, statement.offset, span, target)


def cut(statement: Statement, span: Span, target: Target) -> Sweep:
    """The sweep of one statement whose rows are the points of `span`."""
    buffer, count = statement.buffer, points(span)
    own = 0 if statement.scatters else rows.stride(statement.offset, buffer, span)
    wide = buffer.size * statement.accumulator.itemsize
    private, owners = 0.0, frozenset[Index | None]()
    if rows.collides(statement, span):
        private, leading = math.inf if statement.combine == "set" else wide, statement.leading
        is_ownable = leading is not None and leading.axes <= set(span)
        owners = frozenset(substitute([leading], rows.row_indices(span)) if leading and is_ownable else [None])
    local = wide // count if own and statement.combine else 0
    reads, work = _reads(statement, span, target), _work(statement, span, target)
    return Sweep((statement,), count, {buffer: span}, reads, {buffer: own}, work, local, private, owners)


def cuts(statement: Statement, target: Target, splits: bool | None) -> list[Sweep]:
    """The sweeps of one statement. As far as there is a choice, their rows collide if it `splits`, and else not."""
    axes = statement.axes
    spans = [axes[start:stop] for start in range(len(axes)) for stop in range(start + 1, len(axes) + 1)] or [()]
    if (
        not target.indexes_freely and splits is not False
    ):  # threads that take whole columns would not read neighbouring elements
        spans = [
            span for span in spans if span[:1] == axes[:1] or (not splits and statement.offset.axes.isdisjoint(span))
        ]
    fitting = [sweep for span in spans if (sweep := cut(statement, span, target)).local_bytes <= target.local_bytes]
    if statement.widened is not None and statement.buffer.size * statement.widened.itemsize > target.scratch_bytes:
        splits = False
    return [sweep for sweep in fitting if splits in (None, bool(sweep.owners))] or fitting
