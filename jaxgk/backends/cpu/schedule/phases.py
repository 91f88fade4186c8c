"""A plan as a routine of parallel phases: fill the accumulators, run the rows, merge the partial results."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Sequence

from jaxgk.backends.cpu import host
from jaxgk.backends.cpu.schedule import borders, sorting
from jaxgk.loops import index as ix
from jaxgk.loops import stages, tree
from jaxgk.loops.expr import I64, Expr, convert, identity, neutral
from jaxgk.loops.index import LANES, Buffer, Index, points
from jaxgk.loops.plan import Merge, Plan, Product, Sweep
from jaxgk.loops.rows import Span
from jaxgk.loops.statement import Statement, replaced
from jaxgk.loops.tree import SPLIT, TASK, Copy, MatrixTiles, Node, Parallel, Routine
from jaxgk.planning import partition
from jaxgk.planning.targets import cpu

MAX_BLOCK = 1024
NEAR_BYTES, FAR_BYTES = 24 * 1024, 256 * 1024  # what a block may touch, to stay in the first or second cache
SPREAD = 4  # copies of a few bins that one task fills in turn
PITCH = 32  # elements; keeps two tasks' partial results out of one cache line


def _block_size(sweep: Sweep, tasks: int, aliases: Sequence[tuple[Buffer, Buffer]]) -> int:
    touched = [(buffer, stride) for buffer, stride in (*sweep.reads, *sweep.writes.items()) if stride > 0]
    row_bytes = max(sum(buffer.nbytes for buffer, _ in touched) // sweep.count + sweep.local_bytes, 1)
    block, target = max(NEAR_BYTES // row_bytes, min(FAR_BYTES // row_bytes, LANES), 1), cpu()
    is_one_stage = len({points(statement.axes) for statement in sweep.statements}) == 1
    if is_one_stage and not sweep.local_bytes:  # nothing is read twice, and more rows let more terms meet in registers
        block = max(block, 4 * LANES)
    for buffer, stride in touched:
        if buffer.size > stride * sweep.count and buffer.nbytes > NEAR_BYTES:  # a block is many pieces of it
            piece = 4096 if buffer.nbytes > target.cache_bytes else 256  # bytes that are enough to prefetch
            block = max(block, piece // (stride * buffer.dtype.itemsize))
            tasks = min(tasks, max(target.cores, buffer.nbytes // FAR_BYTES // 4))
    share = max(sweep.count // tasks, min(LANES, sweep.count // target.cores), 1)
    held = sum(sweep.row_bytes(result) for source, result in aliases if sweep.must_hold_back(source, result))
    block = max(min(block, share, MAX_BLOCK, 2 * target.local_bytes // max(sweep.local_bytes + held, 1)), 1)
    return sweep.count if block == sweep.count else 1 << int(math.log2(block))


def _over_rows(plan: Plan, spanned: stages.Spanned, outputs: Collection[Buffer]) -> Parallel:
    sweep, block = plan.body, _block_size(plan.body, plan.tasks, plan.aliases)
    slot, number = ix.axis("slot", block), ix.axis("block", -(-sweep.count // block))
    chosen, owner, row = None, None, number * block + slot
    if plan.merge is Merge.OWNED:
        (owner,), chosen = sweep.owners, ix.local("chosen", I64, block)
        row = Index.make("data", I64, (ix.load(chosen, slot),), sweep.count)
    body = stages.stages(spanned, outputs, slot, row, plan.aliases)
    return Parallel(sweep.count, plan.tasks, slot, number, body, owner, chosen)


def _alone(statement: Statement, span: Span) -> Parallel:
    sweep = partition.cut(statement, span, cpu())
    return _over_rows(Plan(sweep, partition.sharing(sweep, cpu()).tasks), [(statement, span)], [statement.buffer])


def _fill(buffer: Buffer, size: int, start: Expr | Buffer) -> Parallel:
    """Sets the first `size` elements."""
    at = ix.axis("d0", size)
    value = ix.load(start, at) if isinstance(start, Buffer) else start
    value = value if buffer.dtype.itemsize < 4 else convert(value, buffer.dtype)
    return _alone(Statement(buffer._replace(size=size), tuple(at.axes), at, value), tuple(at.axes))


def _merge(statement: Statement, partial: Buffer, copies: int) -> Parallel:
    copy, at = ix.axes_of((copies, statement.buffer.size))
    value, axes = ix.load(partial, copy * (partial.size // copies) + at), (*copy.axes, *at.axes)
    if copies == 1:
        return _alone(Statement(statement.buffer, axes, at, statement.finish(value)), tuple(at.axes))
    merged = Statement(
        statement.buffer, axes, at, value, combine=statement.combine, ranks=statement.ranks, continues=True
    )
    return _alone(merged, tuple(at.axes))


def _has_hot_bins(statement: Statement, span: Span) -> bool:
    """Whether neighbouring rows are likely to update the same element, and so to wait for each other."""
    return statement.leading is not None and span == statement.axes and statement.buffer.size <= PITCH


class _Accumulators:
    """The phases around a sweep's rows."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.before, self.after = plan, list[Node](), list[Node]()
        self.aliases = dict(plan.aliases)

    def _in_scratch(self, statement: Statement, span: Span, copies: int) -> Statement:
        whole, start = statement.buffer, self.plan.start(statement)
        spread = SPREAD if copies > 1 and _has_hot_bins(statement, span) else 1
        pitch, how = -(-whole.size // PITCH) * PITCH, str(statement.combine)
        partial = Buffer(f"{whole.name}.partial", statement.accumulator, copies * spread * pitch)
        if isinstance(start, Expr) and start is identity(how, start.dtype):
            self.before.append(_fill(partial, partial.size, start))
        else:
            self.before += [
                _fill(partial, partial.size, neutral(how, partial.dtype)),
                _fill(partial, whole.size, start),
            ]
        self.after.append(_merge(statement, partial, copies * spread))
        copy = TASK * spread + span[-1] % spread if copies > 1 else ix.ZERO
        return statement.replace(buffer=partial, offset=statement.offset + copy * pitch)

    def placed(self, statement: Statement) -> Statement:
        """A statement that writes where its terms are to meet."""
        if statement.start is None:
            return statement
        sweep, start, copies = self.plan.body, self.plan.start(statement), self.plan.copies(statement)
        is_given = isinstance(start, Buffer) and (
            start != statement.start or sweep.can_overwrite(start, statement.buffer, 0)
        )
        if is_given and isinstance(start, Buffer):
            self.aliases[start] = statement.buffer
        if copies:
            return self._in_scratch(statement, sweep.spans[statement.buffer], copies)
        if not is_given:
            self.before.append(_fill(statement.buffer, statement.buffer.size, start))
        return statement


def _of_sweep(plan: Plan) -> Routine:
    sweep, around = plan.body, _Accumulators(plan)
    spanned = [(around.placed(statement), sweep.spans[statement.buffer]) for statement in sweep.statements]
    body = [*around.before, _over_rows(plan, spanned, sweep.outputs), *around.after]
    return Routine(body, plan.inputs, list(sweep.outputs), around.aliases)


def _after_splits(product: Product, splits: int, total: Expr) -> Parallel:
    """Makes a product's results from the sum of its partial ones."""
    span = (*product.batch, *product.rows)
    count = points(span)
    slot = ix.axis("slot", min(count, LANES))
    number = ix.axis("block", -(-count // slot.extent))
    row = dict(zip(span, ix.unflatten(number * slot.extent + slot, [axis.extent for axis in span]), strict=True))
    stores = replaced(replaced(list(product.stores), {product.total: total}), row)
    tasks = cpu().tasks_for(cpu().traffic(product.outputs[0].nbytes * splits), number.extent)
    return Parallel(count, tasks, slot, number, [[s.replace(axes=(*slot.axes, *product.columns)) for s in stores]])


def _of_product(plan: Plan) -> Routine:
    product, splits, outputs = plan.body, plan.tasks, list(plan.body.outputs)
    if splits == 1:
        return Routine([MatrixTiles(product, 1, list(product.stores))], plan.inputs, outputs, dict(plan.aliases))
    axes = product.stores[0].axes
    size, at = points(axes), ix.flatten(axes, [axis.extent for axis in axes])
    partial = Buffer(f"{outputs[0].name}.partial", product.total.dtype, splits * size)
    terms = [ix.load(partial, at + split * size) for split in range(splits)]
    first = MatrixTiles(product, splits, [Statement(partial, axes, SPLIT * size + at, product.total)])
    body: list[Node] = [first, _after_splits(product, splits, sum(terms[1:], terms[0]))]
    return Routine(body, plan.inputs, outputs, dict(plan.aliases))


def _with_loops(body: list[Node], is_alone: bool = False) -> list[Node]:
    """A body that `is_alone` is one task's."""
    nodes = []
    for node, following in itertools.zip_longest(body, body[1:]):
        if isinstance(node, Copy) and (parts := borders.still_needed(node, following)):
            nodes += parts
        elif isinstance(node, Plan):
            nodes += routine(node).body
        elif isinstance(node, tree.Sort):
            nodes += sorting.phases(node, host.current(), is_alone)
        elif isinstance(node, Copy) and node.to.nbytes > cpu().cache_bytes // 2 and not is_alone:
            nodes.append(_fill(node.to, node.to.size, node.source))
        else:
            is_task = is_alone or bool(getattr(node, "tasks", 0))
            nodes.append(tree.with_parts(node, functools.partial(_with_loops, is_alone=is_task)))
    return nodes


def routine(plan: Plan) -> Routine:
    if isinstance(plan.body, Routine):
        return dataclasses.replace(plan.body, body=_with_loops(plan.body.body))
    return _of_product(plan) if isinstance(plan.body, Product) else _of_sweep(plan)
