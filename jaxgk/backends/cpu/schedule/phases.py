"""A kernel as parallel phases: clear the accumulators, run the rows, merge the partial results."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jaxgk.backends.cpu.schedule.blocking import Blocking
from jaxgk.loops import index as ix
from jaxgk.loops import nest, stages
from jaxgk.loops.expr import I64, Expr, convert, held_as, identity, walk
from jaxgk.loops.index import Buffer, Index
from jaxgk.planning import cost, partition
from jaxgk.planning.definitions import Definition
from jaxgk.planning.sweeps import Sweep
from jaxgk.planning.targets import TARGETS

TASK = ix.axis("task", cost.MAX_TASKS)
SPLIT = ix.axis("split", cost.MAX_TASKS)
MAX_BLOCK = 1024
NEAR_BYTES, FAR_BYTES = 24 * 1024, 256 * 1024  # what a block may touch, to stay in the first or second cache
SPREAD = 4  # copies of a few bins that one task fills in turn
PITCH = 32  # elements; keeps two tasks' partial results out of one cache line


@dataclasses.dataclass(frozen=True)
class Phase:
    """`tasks` tasks share `count` rows, and run the stages on each block of them.

    Blocks of consecutive rows go by their `number`. With an `owner`, each task instead has a range of that index's
    values, and lists in `chosen` the rows that fall in it. Their order is then the same for any number of
    tasks, and so there is only one task for each thread.
    """

    count: int
    tasks: int
    slot: Index
    number: Index
    stages: list[stages.Stage]
    owner: Index | None
    chosen: Buffer


@dataclasses.dataclass(frozen=True)
class ProductPhase:
    blocking: Blocking
    stores: stages.Stage
    owner: None = None

    @property
    def tasks(self) -> int:
        return self.blocking.tasks


class Launch(NamedTuple):
    phases: list[Phase | ProductPhase]
    inputs: list[Buffer]
    outputs: list[Buffer]  # the sweep's, and then scratch
    aliases: dict[int, int]  # input to output


def _block_size(way: partition.Rows) -> int:
    partition = way.partition
    touched = [(buffer, stride) for buffer, stride in (*way.reads, *way.writes.items()) if stride > 0]
    row_bytes = max(sum(buffer.nbytes for buffer, _ in touched) // way.count + way.local_bytes, 1)
    block = max(NEAR_BYTES // row_bytes, min(FAR_BYTES // row_bytes, cost.LANES), 1)
    is_one_stage = len({cost.points(definition.domain) for definition in way.spans}) == 1
    if is_one_stage and not way.local_bytes:  # nothing is read twice, and more rows let more terms meet in registers
        block = max(block, 4 * cost.LANES)
    tasks = partition.tasks
    for buffer, stride in touched:
        if buffer.size > stride * way.count and buffer.nbytes > NEAR_BYTES:  # a block is many pieces of it
            piece = 4096 if buffer.nbytes > cost.CACHE_BYTES else 256  # bytes that are enough to prefetch
            block = max(block, piece // (stride * buffer.dtype.itemsize))
            tasks = min(tasks, max(cost.CORES, buffer.nbytes // FAR_BYTES // 4))
    share = max(way.count // tasks, min(cost.LANES, way.count // cost.CORES), 1)
    block = min(block, share, MAX_BLOCK, 2 * way.target.local_bytes // max(way.local_bytes, 1))
    return way.count if block == way.count else 1 << int(math.log2(block))


def _phase(way: partition.Rows, spans: dict[Definition, partition.Span], outputs: Collection[Buffer]) -> Phase:
    block, partition = _block_size(way), way.partition
    slot, number = ix.axis("slot", block), ix.axis("block", -(-way.count // block))
    chosen, owner, row = Buffer("local.chosen", I64, block), None, number * block + slot
    if partition.collisions == "owned":
        (owner,) = way.owners
        row = Index.make("data", I64, (ix.load(chosen, slot),), way.count)
    return Phase(way.count, partition.tasks, slot, number, stages.stages(spans, outputs, slot, row), owner, chosen)


def _alone(definition: Definition, span: partition.Span) -> Phase:
    way = partition.cut(definition, span, TARGETS["cpu"])
    return _phase(way, way.spans, [definition.buffer])


def _initialise(buffer: Buffer, size: int, start: Expr | Buffer) -> Phase:
    """Sets the first `size` elements."""
    at = ix.axis("d0", size)
    value = ix.load(start, at) if isinstance(start, Buffer) else start
    domain = (at,) if size > 1 else ()
    value = value if buffer.dtype.itemsize < 4 else convert(value, buffer.dtype)
    return _alone(Definition(buffer._replace(size=size), domain, at, value), domain)


def _merge(definition: Definition, partial: Buffer, copies: int) -> Phase:
    copy, at = ix.axes_of((copies, definition.buffer.size))
    value = ix.load(partial, copy * (partial.size // copies) + at)
    domain = tuple(axis for axis in (copy, at) if axis.axes)
    if copies == 1:
        merged = Definition(definition.buffer, domain, at, definition.finish(value))
    else:
        merged = Definition(
            definition.buffer, domain, at, value, combine=definition.combine, primitive=definition.primitive
        )
    return _alone(merged, (at,) if at.axes else ())


def _has_hot_bins(definition: Definition, span: partition.Span) -> bool:
    """Whether neighbouring rows are likely to update the same element, and so to wait for each other."""
    return definition.leading is not None and span == definition.domain and definition.buffer.size <= PITCH


def _can_overwrite(main: Phase, sweep: Sweep, source: Buffer, result: Buffer) -> bool:
    """Whether every element of `source` has been read for the last time when `result` gets the same offset."""
    stride = sweep.rows.writes[result]
    if not stride or [step for buffer, step in sweep.rows.reads if buffer == source] != [stride]:
        return False
    first = next(n for n, stage in enumerate(main.stages) if any(s.buffer == result for s in stage))
    stores = {s.offset for s in main.stages[first] if s.buffer == result}
    now, later = (
        {n.args[0] for n in walk(nest.roots(part)) if n.op == "load" and n.attr == source}
        for part in (main.stages[first], [s for stage in main.stages[first + 1 :] for s in stage])
    )
    return now <= stores and not later


def launch(sweep: Sweep, reusable: Iterable[tuple[Buffer, Buffer]] = ()) -> Launch:
    """`reusable` pairs inputs that nothing needs afterwards with outputs of the same type."""
    before, after, scratch, in_place, spans = [], [], [], {}, {}
    partition = sweep.rows.partition
    loaded = {node.attr for definition in sweep.definitions for node in definition.loads}
    for definition in sweep.definitions:
        span, buffer, how = sweep.rows.spans[definition], definition.buffer, definition.combine
        if how is None or (definition.start is None and not sweep.collides(definition)):
            spans[definition] = span
            continue
        copies = partition.tasks if partition.collisions == "private" and sweep.collides(definition) else 1
        neutral = None if how == "set" else identity(how, definition.accumulator)
        start = definition.start or neutral
        assert start is not None
        offset = definition.offset
        spread = SPREAD if copies > 1 and _has_hot_bins(definition, span) else 1
        only_selects = how in ("set", "max", "min") and definition.accumulator == held_as(buffer.dtype)
        if copies > 1 or not (definition.accumulator == buffer.dtype or definition.unique or only_selects):
            pitch = -(-buffer.size // PITCH) * PITCH
            buffer = Buffer(f"partial.{buffer.name}", definition.accumulator, copies * spread * pitch)
            offset = offset + (TASK * spread + span[-1] % spread) * pitch if copies > 1 else offset
            scratch.append(buffer)
            assert neutral is not None
            before.append(_initialise(buffer, buffer.size, neutral))
            if isinstance(start, Buffer) or start.constant != neutral.constant:
                before.append(_initialise(buffer, definition.buffer.size, start))
            after.append(_merge(definition, buffer, copies * spread))
        elif isinstance(start, Buffer) and start not in loaded and _starts(sweep, start) == 1:
            in_place[start] = buffer
        else:
            before.append(_initialise(buffer, buffer.size, start))
        spans[dataclasses.replace(definition, buffer=buffer, offset=offset, start=start)] = span
    inputs, main = sweep.inputs, _phase(sweep.rows, spans, sweep.outputs)
    for source, result in reusable:
        if source not in in_place and result not in in_place.values() and _can_overwrite(main, sweep, source, result):
            in_place[source] = result
    aliases = {inputs.index(source): sweep.outputs.index(result) for source, result in in_place.items()}
    return Launch([*before, main, *after], inputs, sweep.outputs + scratch, aliases)


def _starts(sweep: Sweep, buffer: Buffer) -> int:
    return sum(definition.start == buffer for definition in sweep.definitions)


def _after_splits(blocking: Blocking, total: Expr) -> Phase:
    """Makes a product's results from the sum of its partial ones."""
    product = blocking.product
    span = (*product.batch, *product.rows)
    count = cost.points(span)
    slot = ix.axis("slot", min(count, cost.LANES))
    number = ix.axis("block", -(-count // slot.extent))
    row = dict(zip(span, ix.unflatten(number * slot.extent + slot, [axis.extent for axis in span]), strict=True))
    stage = nest.replaced(nest.replaced(product.stores, {product.total: total}), row)
    stage = [dataclasses.replace(store, axes=(*slot.axes, *product.columns)) for store in stage]
    tasks = cost.tasks_for(cost.traffic(product.stores[0].buffer.nbytes * blocking.splits), number.extent)
    return Phase(count, tasks, slot, number, [stage], None, Buffer("local.chosen", I64, 1))


def launch_product(blocking: Blocking, reusable: Iterable[tuple[Buffer, Buffer]] = ()) -> Launch:
    product, aliases = blocking.product, dict[int, int]()
    inputs, outputs = product.inputs, [store.buffer for store in product.stores]
    for source, result in reusable:
        if product.can_overwrite(source, result) and outputs.index(result) not in aliases.values():
            aliases.setdefault(inputs.index(source), outputs.index(result))
    if blocking.splits == 1:
        return Launch([ProductPhase(blocking, product.stores)], inputs, outputs, aliases)
    axes = product.stores[0].axes
    size, at = cost.points(axes), ix.flatten(axes, [axis.extent for axis in axes])
    partial = Buffer("partial", product.total.dtype, blocking.splits * size)
    terms = [ix.load(partial, at + split * size) for split in range(blocking.splits)]
    first = ProductPhase(blocking, [nest.Statement(partial, axes, SPLIT * size + at, product.total)])
    return Launch([first, _after_splits(blocking, sum(terms[1:], terms[0]))], inputs, [*outputs, partial], aliases)
