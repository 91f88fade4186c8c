"""A routine as one LLVM module: a function for each phase, and one that runs them all."""

import math
import sys

from jaxgk.backends.cpu.codegen import arithmetic, loops, multiply, prefetch
from jaxgk.backends.cpu.codegen.builder import Builder, Value, constant
from jaxgk.backends.cpu.codegen.task import Task
from jaxgk.backends.cpu.codegen.values import Position, Scope
from jaxgk.backends.cpu.host import Host
from jaxgk.backends.cpu.runtime import pool
from jaxgk.backends.cpu.schedule import blocking, reuse, vectorize
from jaxgk.loops import rows
from jaxgk.loops.expr import BOOL, I64, walk
from jaxgk.loops.index import Buffer
from jaxgk.loops.tree import Node, Parallel, Routine

HUGE_BYTES = 4 * 2**20  # from which an output is worth asking huge pages for


class _RowWriter:
    def __init__(self, task: Task, phase: Parallel) -> None:
        self.task, self.phase, self.host, self.b, self.scope = task, phase, task.host, task.b, task.scope

    def _stages(self, scope: Scope, filled: Value, grain: int) -> None:
        slot = self.phase.slot
        known = {slot: loops.Range(constant(0), filled, grain)}
        ragged = frozenset({slot} if grain != slot.extent else ())
        stages = []
        for number, whole in enumerate(reuse.computed_once(self.phase.stages)):
            first = vectorize.choose(whole, self.host, ragged)
            parts = reuse.hoisted(whole, first, slot, f"hoisted{number}")
            stages += [(part, first if part is whole else vectorize.choose(part, self.host, ragged)) for part in parts]
        ahead = prefetch.of_next_block([stage for stage, _ in stages], self.phase.number)
        for (stage, chosen), prefetches in zip(stages, ahead, strict=True):
            loops.emit(scope, stage, chosen, known, prefetches)

    def _consecutive_rows(self) -> None:
        b, count, block = self.b, self.phase.count, self.phase.slot.extent
        with b.loop(*self.task.share(-(-count // block))) as number:
            start = b.binary("mul", number, block)
            left = b.intrinsic("smin", b.binary("sub", constant(count), start), constant(block))
            scope = self.scope.inner({self.phase.number: Position(number)})
            self._stages(
                scope, left if count % block else constant(block), math.gcd(count, block) if count % block else block
            )

    def _owned_rows(self) -> None:
        b, phase, owner = self.b, self.phase, self.phase.owner
        assert owner is not None and phase.chosen
        low, high = self.task.share(owner.extent)
        for position in range(0, phase.chosen.size, 8):  # prefetches read past the slots that are filled
            b.store(
                b.pointer(self.task.pointer(phase.chosen), I64, constant(position)),
                constant(0, I64, min(8, phase.chosen.size - position)),
            )
        next_row = b.variable(constant(0))

        def has_rows() -> Value:
            return b.binary("icmp slt", b.get(next_row), phase.count)

        with b.repeat(has_rows):
            filled = b.variable(constant(0))
            with b.repeat(lambda: b.binary("and", has_rows(), b.binary("icmp slt", b.get(filled), phase.slot.extent))):
                row, slot = b.get(next_row), b.get(filled)
                scope = self.scope.inner({rows.row_axis(phase.count): Position(row)})
                scope.evaluate(walk([owner]), {})
                key = b.binary("sub", arithmetic.convert(b, scope.value(owner, {}), I64), low)
                b.store(b.pointer(self.task.pointer(phase.chosen), I64, slot), row)
                is_ours = b.binary("icmp ult", key, b.binary("sub", high, low))
                b.set(filled, b.binary("add", slot, arithmetic.convert(b, is_ours, I64)))
                b.set(next_row, b.binary("add", row, 1))
            slots = b.take(filled)
            with b.when(b.binary("icmp sgt", slots, 0)):
                self._stages(self.scope, slots, 1)

    def write(self) -> None:
        self._owned_rows() if self.phase.owner else self._consecutive_rows()


def _task(phase: Node, arguments: list[Buffer], host: Host) -> Task:
    task = Task(arguments, host)
    _RowWriter(task, phase).write() if isinstance(phase, Parallel) else multiply.write(task, phase)
    return task


def tasks(phase: Node, host: Host) -> int:
    return phase.tasks if isinstance(phase, Parallel) else blocking.choose(phase.product, phase.splits, host).tasks


def _entry(number: int, phase: Node, host: Host) -> str:
    is_owned = constant(isinstance(phase, Parallel) and bool(phase.owner), BOOL)
    return f"%phase {{ptr @phase{number}, i64 {tasks(phase, host)}, {is_owned}}}"


def _run(routine: Routine, host: Host) -> str:
    """The function that runs the phases: those from the first to the last parallel one on the pool."""
    b, table = Builder(host), ""
    for number, buffer in enumerate(routine.outputs, len(routine.inputs)):
        # Bare allocations come together, and so smaller ones make up huge pages between them.
        if (buffer.nbytes >= HUGE_BYTES or not routine.body) and sys.platform == "linux":
            pointer = b.named(f"load ptr, ptr {b.pointer('%buffers', I64, constant(number))}")
            b.do(f"call void @jaxgk_ask_huge_pages(ptr {pointer}, i64 {buffer.nbytes})")
    parallel = [number for number, phase in enumerate(routine.body) if tasks(phase, host) > 1]
    pooled = range(parallel[0], parallel[-1] + 1) if parallel else range(0)
    for number in range(len(routine.body)):
        if number not in pooled:
            b.do(f"call void @phase{number}(ptr %buffers, i64 0, i64 1)")
        elif number == pooled[0]:
            entries = [_entry(n, routine.body[n], host) for n in pooled]
            table = f"@phases = internal constant [{len(entries)} x %phase] [{', '.join(entries)}]\n"
            b.do(f"call void @jaxgk_run_on_pool(ptr %frame, ptr %buffers, ptr @phases, i64 {len(entries)})")
    return table + b.text("define void @run(ptr %frame, ptr %buffers)")


def text(routine: Routine, host: Host) -> str:
    """The module. Its one public function is `@run`."""
    arguments = routine.inputs + routine.outputs
    writers = [_task(phase, arguments, host) for phase in routine.body]
    functions = [writer.text(f"phase{number}") for number, writer in enumerate(writers)]
    declarations = sorted(set().union(*(writer.b.declarations for writer in writers)))
    width = 8 * host.vector_bytes
    attributes = (
        f'attributes #0 = {{noinline nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"}}'
    )
    return "\n".join([pool.INTERFACE, *declarations, *functions, _run(routine, host), attributes])
