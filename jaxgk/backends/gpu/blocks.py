"""A sweep as a grid of thread blocks: which rows each takes, and where its partial results go."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxgk.backends.gpu import collisions, lanes, threads
from jaxgk.backends.gpu.lanes import Barrier, Loop, Operation
from jaxgk.loops import index as ix
from jaxgk.loops import stages
from jaxgk.loops.expr import TRUE, Expr, identity, neutral
from jaxgk.loops.index import Buffer, Index, points
from jaxgk.loops.plan import Merge, Plan, Sweep
from jaxgk.loops.statement import Statement
from jaxgk.planning.targets import TARGETS

THREAD_POINTS = 32  # in one turn
MOST_GROUPS = 4  # warpgroups in a block, which leaves each thread 128 registers
WAVES = 2  # of the blocks that fill the card, where each ends by merging its results
PRIVATE_BYTES = 20 * 1024  # of shared memory for each warpgroup's partial results, and up to twice that for all rows
MAX_ELEMENTS = 2**30  # offsets are int32, with room for the threads past the end


class Launch(NamedTuple):
    program: lanes.Program
    starts: dict[Buffer, Expr | Buffer]  # what outputs must hold beforehand
    partials: set[Buffer]  # outputs with one result for each block, still to be merged


def _depends_on_order(statement: Statement) -> bool:
    return statement.value.dtype.kind == "f" and statement.combine in ("add", "mul") and not statement.unique


def _meets_anywhere(statement: Statement, sweep: Sweep) -> bool:
    """Whether any of a block's rows may write the same element, and not simply all of them."""
    return statement.scatters or not statement.offset.axes.isdisjoint(sweep.spans[statement.buffer])


def refusal(sweep: Sweep, deterministic: bool) -> str | None:
    """Why a sweep cannot be a kernel."""
    if max(sweep.count, *(buffer.size for buffer in (*sweep.inputs, *sweep.writes))) > MAX_ELEMENTS:
        return f"has more than {MAX_ELEMENTS} rows, or elements in one array"
    if sweep.has_wide_indices:
        return "has indices that need more than 32 bits"
    if sweep.local_bytes > PRIVATE_BYTES:
        return "has rows too long for shared memory"
    for statement in (s for s in sweep.statements if s.start is not None and not s.unique):
        if statement.ranks or not collisions.has_atomic(statement.combine, statement.buffer.dtype):
            what = "argmax" if statement.ranks else statement.combine
            return f"needs an atomic {what} of {statement.buffer.dtype}, which GPUs lack"
        if deterministic and _depends_on_order(statement) and _meets_anywhere(statement, sweep):
            return "adds floats in places that vary with the row, which only atomics could do"
    return None


def _power_of_two(count: float) -> int:
    return 1 << int(math.log2(max(count, 1)))


def _row_points(sweep: Sweep) -> int:
    return max(points(s.axes) for s in sweep.statements) // sweep.count


def _warpgroups(sweep: Sweep) -> int:
    """Enough that a long row is still in cache for its next stage, and that a scatter's bins fit in shared memory."""
    groups = _power_of_two(_row_points(sweep) / THREAD_POINTS / lanes.WARPGROUP)
    for statement in (s for s in sweep.colliding if s.scatters):
        needed = _power_of_two(2 * statement.buffer.nbytes / PRIVATE_BYTES)
        blocks = TARGETS["gpu"].max_tasks / needed
        if needed <= MOST_GROUPS and points(statement.axes) >= 2 * blocks * statement.buffer.size:
            groups = max(groups, needed)
    return min(groups, MOST_GROUPS)


def _block_size(sweep: Sweep, groups: int) -> int:
    row_points, filling = _row_points(sweep), max(TARGETS["gpu"].max_tasks // groups, 1)
    block = max(
        THREAD_POINTS * groups * lanes.WARPGROUP // row_points,
        4 if sweep.colliding and sweep.count >= 2 * filling else 1,
    )
    block = min(block, max(sweep.count // filling, 4 * groups * lanes.WARPGROUP // row_points))
    return _power_of_two(min(block, min(groups, 2) * PRIVATE_BYTES // max(sweep.local_bytes, 1), 2 * sweep.count - 1))


def operations(body: list[Operation]) -> Iterator[Operation]:
    for operation in body:
        yield from operations(operation.body) if isinstance(operation, Loop) else [operation]


class _Grid:
    """Each block takes rows, `turn` after turn, until none are left. It merges its results once, at the end."""

    def __init__(self, plan: Plan) -> None:
        groups = _warpgroups(plan.body)
        self.plan, self.sweep, size = plan, plan.body, _block_size(plan.body, groups)
        self.thread, blocks = ix.axis("thread", groups * lanes.WARPGROUP), -(-self.sweep.count // size)
        # Blocks with nothing to merge are left to the card, which balances them.
        resident = max(WAVES * plan.tasks // groups, 1) if self.sweep.colliding else blocks
        self.turn = ix.axis("turn", -(-blocks // (resident if plan.tasks > 1 else 1)))
        self.block, self.slot = ix.axis("block", -(-blocks // self.turn.extent)), ix.axis("slot", size)
        self.first_row = (self.turn * self.block.extent + self.block) * size
        self.outputs, self.starts, self.partials = (
            list(self.sweep.outputs),
            dict[Buffer, Expr | Buffer](),
            set[Buffer](),
        )
        self.before, self.after, self.atomic = list[Operation](), list[Operation](), set[Buffer]()
        self._room = groups * PRIVATE_BYTES

    def _over_elements(self, statement: Statement, atomic: set[Buffer]) -> list[Operation]:
        statement = dataclasses.replace(statement, axes=tuple(axis for axis in statement.axes if axis.axes))
        return threads.emit([statement], self.thread, ix.ZERO, lambda _: TRUE, atomic)

    def _in_device_memory(self, statement: Statement) -> tuple[Buffer, Index]:
        """The array that a block adds its results into, and where in it."""
        whole = statement.buffer
        if self.plan.merge is Merge.PRIVATE and _depends_on_order(statement):
            partial = Buffer(f"{whole.name}.partial", whole.dtype, self.block.extent * whole.size)
            self.outputs[self.outputs.index(whole)] = partial
            self.partials.add(partial)
            self.starts[partial] = identity(str(statement.combine), whole.dtype)
            return partial, self.block * whole.size
        self.atomic |= set() if statement.unique else {whole}
        self.starts[whole] = self.plan.start(statement)
        return whole, ix.ZERO

    def _in_shared_memory(self, statement: Statement, buffer: Buffer, place: Index) -> Statement:
        whole, how, copies = statement.buffer, str(statement.combine), 1
        if statement.scatters:  # neighbouring rows get different copies of a few bins, and do not wait for each other
            copies = min(1 << int(math.log2(max(self._room // whole.nbytes // 2, 1))), lanes.WARP, self.slot.extent)
        pitch = whole.size + (copies > 1)
        private = ix.local(f"{whole.name}.private", whole.dtype, copies * pitch)
        self._room -= private.nbytes
        if _meets_anywhere(statement, self.sweep):
            self.atomic.add(private)
        (every,), (copy, element) = ix.axes_of([private.size]), ix.axes_of([copies, whole.size])
        self.before += self._over_elements(Statement(private, (every,), every, neutral(how, whole.dtype)), set())
        total = ix.load(private, copy * pitch + element)
        self.after += self._over_elements(
            Statement(buffer, (copy, element), place + element, total, TRUE, how), self.atomic
        )
        own = self.slot % copies if self.sweep.spans[whole] else ix.ZERO
        return statement.replace(buffer=private, offset=statement.offset + own * pitch)

    def placed(self, statement: Statement) -> Statement:
        """A statement that writes where its terms are to meet."""
        if statement.start is None:
            return statement
        buffer, place = self._in_device_memory(statement)
        meetings = points(statement.axes) / self.block.extent / statement.buffer.size
        is_repaid = meetings >= 2 if statement.scatters else self.turn.extent > 1
        if not statement.unique and statement.buffer.nbytes <= self._room and is_repaid:
            return self._in_shared_memory(statement, buffer, place)
        return statement.replace(buffer=buffer, offset=statement.offset + place)

    def _has_row(self, position: Index) -> Expr:
        count = self.sweep.count
        return ix.within(self.first_row + (position if count % 4 else position - position.shift), count)

    def body(self) -> list[Operation]:
        spanned = [(self.placed(statement), self.sweep.spans[statement.buffer]) for statement in self.sweep.statements]
        row_stages = stages.stages(spanned, self.sweep.outputs, self.slot, self.first_row + self.slot)
        body = [
            op
            for stage in row_stages
            for op in (*threads.emit(stage, self.thread, self.slot, self._has_row, self.atomic), Barrier())
        ]
        body = body[:-1] if len(row_stages) == 1 and not self.before else body
        turns = [Loop(self.turn, body)] if self.turn.axes else body
        return [*self.before, *[Barrier()] * bool(self.before), *turns, *self.after]


def launch(plan: Plan) -> Launch:
    grid = _Grid(plan)
    body = grid.body()
    used = list(dict.fromkeys(op.buffer for op in operations(body) if isinstance(op, (lanes.Load, lanes.Store))))
    inputs, shared = [buffer for buffer in plan.body.inputs if buffer in used], [b for b in used if b.is_local]
    return Launch(
        lanes.Program(grid.block, grid.thread, body, inputs, grid.outputs, shared), grid.starts, grid.partials
    )
