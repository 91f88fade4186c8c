"""The function that runs one task of a phase."""

from jaxgk.backends.cpu.codegen import arithmetic
from jaxgk.backends.cpu.codegen.builder import Builder, Value, constant
from jaxgk.backends.cpu.codegen.memory import Memory
from jaxgk.backends.cpu.codegen.values import Position, Scope
from jaxgk.backends.cpu.host import Host
from jaxgk.loops.expr import I64
from jaxgk.loops.index import Buffer
from jaxgk.loops.tree import TASK

_TASK, _TASKS = Value("%task", I64), Value("%tasks", I64)


class Task:
    def __init__(self, arguments: list[Buffer], host: Host) -> None:
        self.host, self.b = host, Builder(host)
        self._pointers = {}
        for number, buffer in enumerate(arguments):
            self._pointers[buffer.name] = self.b.named(
                f"load ptr, ptr {self.b.pointer('%buffers', I64, constant(number))}"
            )
        opaque_true = self.b.binary("icmp ne", Value(self.b.named("load volatile i64, ptr %buffers"), I64), 0)
        self.scope = Scope(self.b, Memory(self.b, self.pointer, opaque_true), {TASK: Position(_TASK)})

    def pointer(self, buffer: Buffer) -> str:
        if buffer.is_local and buffer.name not in self._pointers:
            self._pointers[buffer.name] = self.b.stack(arithmetic.memory_type(buffer.dtype), buffer.size)
        return self._pointers[buffer.name]

    def share(self, count: int, number: Value = _TASK, among: Value = _TASKS) -> tuple[Value, Value]:
        """A part of `range(count)`, by default this task's."""
        b = self.b
        start, stop = (b.binary("udiv", b.binary("mul", b.binary("add", number, n), count), among) for n in (0, 1))
        return start, stop

    def text(self, name: str) -> str:
        return self.b.text(f"define internal void @{name}(ptr %buffers, i64 %task, i64 %tasks) #0")
