"""A sweep as a grid of thread blocks: which rows each takes, and where its partial results go."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxgk.backends.gpu import collisions, lanes, threads
from jaxgk.backends.gpu.lanes import Barrier, Loop, Operation
from jaxgk.loops import index as ix
from jaxgk.loops import stages
from jaxgk.loops.expr import TRUE, Expr, identity
from jaxgk.loops.index import Buffer, Index
from jaxgk.loops.nest import Statement
from jaxgk.ops.accumulations import ARG_REDUCTIONS
from jaxgk.planning import cost
from jaxgk.planning.definitions import Definition
from jaxgk.planning.sweeps import Sweep

MAX_BLOCKS = 132 * 8  # enough for an H100. Each takes rows until none are left, and merges once.
BLOCK_POINTS = 8192
PRIVATE_BYTES = 20 * 1024  # of shared memory for partial results, and as much again for the rows' own values
PARTIAL_ELEMENTS = 2**23  # of device memory, when the merge is ordered
MAX_ELEMENTS = 2**30  # offsets are int32, with room for the threads past the end


class Launch(NamedTuple):
    program: lanes.Program
    starts: dict[Buffer, Expr | Buffer]  # what outputs must hold beforehand
    partials: dict[Buffer, Definition]  # outputs with one result for each block, still to be merged


def _is_shared(sweep: Sweep, definition: Definition) -> bool:
    """Whether a definition's terms go to device memory, and not to values of its own row."""
    return definition.start is not None or (definition.combine is not None and sweep.collides(definition))


def _depends_on_order(definition: Definition) -> bool:
    return definition.value.dtype.kind == "f" and definition.combine in ("add", "mul") and not definition.unique


def refusal(sweep: Sweep, deterministic: bool) -> str | None:
    """Why a sweep cannot be a kernel."""
    buffers = [*sweep.inputs, *sweep.rows.writes]
    if max(sweep.rows.count, *(buffer.size for buffer in buffers)) > MAX_ELEMENTS:
        return f"has more than {MAX_ELEMENTS} rows, or elements in one array"
    if sweep.rows.local_bytes > PRIVATE_BYTES:
        return "has rows too long for shared memory"
    for definition in (d for d in sweep.definitions if _is_shared(sweep, d) and not d.unique):
        if definition.primitive in ARG_REDUCTIONS or not collisions.has_atomic(
            definition.combine, definition.buffer.dtype
        ):
            return f"needs an atomic {definition.primitive} of {definition.buffer.dtype}, which GPUs lack"
        if deterministic and definition.start is not None and _depends_on_order(definition):
            return "scatters floats, which must be sorted to be deterministic"
    return None


def _block_size(sweep: Sweep) -> int:
    way = sweep.rows
    row_points = max(cost.points(definition.domain) for definition in sweep.definitions) // way.count
    block = max(BLOCK_POINTS // row_points, 4 if way.count >= 2 * MAX_BLOCKS else 1)
    block = min(
        block, max(way.count // MAX_BLOCKS, 4 * lanes.THREADS // row_points), PRIVATE_BYTES // max(way.local_bytes, 1)
    )
    return 1 << int(math.log2(max(min(block, 2 * way.count - 1), 1)))


def _operations(body: list[Operation]) -> Iterator[Operation]:
    for operation in body:
        yield from _operations(operation.body) if isinstance(operation, Loop) else [operation]


def _over_elements(statement: Statement, atomic: set[Buffer]) -> list[Operation]:
    statement = dataclasses.replace(statement, axes=tuple(axis for axis in statement.axes if axis.axes))
    return threads.emit([statement], ix.ZERO, lambda _: TRUE, atomic)


def launch(sweep: Sweep, deterministic: bool) -> Launch:
    way, size = sweep.rows, _block_size(sweep)
    shared = [definition for definition in sweep.definitions if _is_shared(sweep, definition)]
    ordered = [definition for definition in shared if deterministic and _depends_on_order(definition)]
    blocks = -(-way.count // size)
    most = min(MAX_BLOCKS, max(PARTIAL_ELEMENTS // max((d.buffer.size for d in ordered), default=1), 1))
    turn = ix.axis("turn", -(-blocks // most))
    block, slot = ix.axis("block", -(-blocks // turn.extent)), ix.axis("slot", size)
    start = (turn * block.extent + block) * size
    spans = {definition: way.spans[definition] for definition in sweep.definitions}
    outputs, starts, partials, atomic = list(sweep.outputs), {}, {}, set()
    before: list[Operation] = []
    after: list[Operation] = []
    room, redirected = PRIVATE_BYTES, {}
    for definition in shared:
        buffer, how, place = definition.buffer, str(definition.combine), ix.ZERO
        initial = definition.start or identity(how, definition.value.dtype)
        if definition in ordered:
            buffer, place = (
                Buffer(f"partial.{buffer.name}", buffer.dtype, block.extent * buffer.size),
                block * buffer.size,
            )
            outputs[outputs.index(definition.buffer)], partials[buffer] = buffer, definition
        elif not definition.unique:
            atomic.add(buffer)
        starts[buffer] = initial
        target, offset, whole = buffer, definition.offset + place, definition.buffer
        meetings = cost.points(definition.domain) / block.extent / whole.size
        if not definition.unique and whole.nbytes <= room and (meetings >= 2 if definition.start else turn.extent > 1):
            # Neighbouring rows get different copies of a few bins, so that they do not wait for each other.
            span = way.spans[definition]
            copies = (
                min(1 << int(math.log2(max(room // whole.nbytes // 2, 1))), lanes.WARP, size) if definition.start else 1
            )
            pitch = whole.size + (copies > 1)
            target = Buffer(f"local.private.{whole.name}", whole.dtype, copies * pitch)
            offset, room = definition.offset + (slot % copies if span else ix.ZERO) * pitch, room - target.nbytes
            atomic |= {target} if definition.start else set()
            (every,), (copy, element) = ix.axes_of([target.size]), ix.axes_of([copies, whole.size])
            before += _over_elements(Statement(target, (every,), every, identity(how, whole.dtype)), set())
            total = ix.load(target, copy * pitch + element)
            after += _over_elements(Statement(buffer, (copy, element), place + element, total, TRUE, how), atomic)
        redirected[definition] = dataclasses.replace(definition, buffer=target, offset=offset, start=initial)

    def rows_left(position: Index) -> Expr:
        return ix.within(start + (position if way.count % 4 else position - position.shift), way.count)

    row_stages = stages.stages(
        {redirected.get(d, d): span for d, span in spans.items()}, sweep.outputs, slot, start + slot
    )
    body = [op for stage in row_stages for op in (*threads.emit(stage, slot, rows_left, atomic), Barrier())]
    body = body[:-1] if len(row_stages) == 1 and not before else body
    body = [*before, *[Barrier()] * bool(before), *([Loop(turn, body)] if turn.axes else body), *after]
    used = (op.buffer for op in _operations(body) if isinstance(op, (lanes.Load, lanes.Store)))
    buffers = list(dict.fromkeys(used))
    inputs = [buffer for buffer in sweep.inputs if buffer in buffers]
    program = lanes.Program(block, body, inputs, outputs, [buffer for buffer in buffers if stages.is_local(buffer)])
    return Launch(program, starts, partials)
