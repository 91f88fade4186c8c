"""A function that one thread runs, and where it finds each buffer."""

import contextlib
from collections.abc import Iterator

from jaxgk.backends.cpu.codegen import arithmetic
from jaxgk.backends.cpu.codegen.builder import Builder, Value, constant
from jaxgk.backends.cpu.codegen.memory import ROOM, Memory
from jaxgk.backends.cpu.codegen.values import Position, Scope
from jaxgk.backends.cpu.host import Host
from jaxgk.loops.arena import Arena
from jaxgk.loops.expr import I64
from jaxgk.loops.index import Buffer
from jaxgk.loops.tree import TASK, Routine

_TASK, _TASKS = Value("%task", I64), Value("%tasks", I64)


class Task:
    def __init__(self, arguments: list[str], routine: Routine, host: Host) -> None:
        self.host, self.b, self._routine = host, Builder(host), routine
        self._pointers = {name: self._load(self._entry("%buffers", n)) for n, name in enumerate(arguments)}
        self._cells: dict[str, str] = {}  # that hold the pointers which change
        opaque_true = self.b.binary("icmp ne", Value(self.b.named("load volatile i64, ptr %buffers"), I64), 0)
        self.scope = Scope(self.b, Memory(self.b, self.pointer, routine.home, opaque_true), {TASK: Position(_TASK)})

    def _entry(self, table: str, number: int) -> str:
        return self.b.pointer(table, I64, constant(number))

    def _load(self, cell: str) -> str:
        return self.b.named(f"load ptr, ptr {cell}")

    def _named(self, name: str) -> str:
        return self._load(self._cells[name]) if name in self._cells else self._pointers[name]

    def pointer(self, buffer: Buffer) -> str:
        if buffer.is_local and buffer.name not in self._pointers:
            self._pointers[buffer.name] = self.b.stack(arithmetic.memory_type(buffer.dtype), buffer.size)
        return self._named(self._routine.home(buffer).name)

    def place(self, scratch: Arena, start: str) -> None:
        b, room = self.b, ROOM * I64.itemsize
        for name, nbytes in scratch.small.items():
            self._pointers[name] = b.pointer(b.stack(arithmetic.U8, nbytes + 2 * room), arithmetic.U8, constant(room))
        self.scope.memory.roomy = {
            *scratch.small,
            *(n for n, home in self._routine.homes.items() if home.name in scratch.small),
        }
        self._pointers |= {
            name: self.b.pointer(start, arithmetic.U8, constant(n)) for name, n in scratch.offsets.items()
        }

    def part_of(self, name: str, nbytes: int) -> str:
        """This task's part of some scratch."""
        return self.b.pointer(self._named(name), arithmetic.U8, self.b.binary("mul", _TASK, nbytes))

    def table(self, names: list[str]) -> str:
        """The `%buffers` of another function."""
        table = self.b.stack(I64, len(names))
        for number, name in enumerate(names):
            self.b.do(f"store ptr {self._named(name)}, ptr {self._entry(table, number)}")
        return table

    def swap(self, first: Buffer, second: Buffer) -> None:
        for buffer, pointer in ((first, self.pointer(second)), (second, self.pointer(first))):
            self.b.do(f"store ptr {pointer}, ptr {self._cells[self._routine.home(buffer).name]}")

    @contextlib.contextmanager
    def swapping(self, homes: list[Buffer]) -> Iterator[None]:
        """Lets some buffers swap, and afterwards puts the outputs among them where they belong."""
        b, homes = self.b, list(dict.fromkeys(homes))
        cells = self.table([home.name for home in homes]) if homes else ""
        self._cells = {home.name: self._entry(cells, number) for number, home in enumerate(homes)}
        yield
        for home in (home for home in homes if home in self._routine.outputs):
            places = f"ptr {self._cells[home.name]}, ptr {self._pointers[home.name]}, i64 {home.nbytes}"
            b.do(f"call void @jaxgk_bring_home(ptr {cells}, {places})")

    def share(self, count: int, number: Value = _TASK, among: Value = _TASKS) -> tuple[Value, Value]:
        """A part of `range(count)`, by default this task's."""
        b = self.b
        start, stop = (b.binary("udiv", b.binary("mul", b.binary("add", number, n), count), among) for n in (0, 1))
        return start, stop
