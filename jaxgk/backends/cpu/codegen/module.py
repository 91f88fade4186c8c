"""A routine as LLVM text: a function for each phase, and one that goes through the tree and runs them."""

import hashlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from jaxgk.backends.cpu.codegen import arithmetic, loops, multiply, rows, sort
from jaxgk.backends.cpu.codegen.builder import Value, constant
from jaxgk.backends.cpu.codegen.task import Task
from jaxgk.backends.cpu.host import Host
from jaxgk.backends.cpu.runtime import pool
from jaxgk.backends.cpu.runtime.compiler import SIMPLIFIED
from jaxgk.backends.cpu.schedule import blocking, vectorize
from jaxgk.loops import arena, tree
from jaxgk.loops.arena import Arena
from jaxgk.loops.expr import BOOL, I32, I64
from jaxgk.loops.index import Buffer
from jaxgk.loops.tree import Block, Branch, Copy, MatrixTiles, Node, Parallel, Repeat, Routine, Serial, Swap

LONG = 300  # instructions, from which a phase of a loop repays a module of its own
PHASE = "(ptr %buffers, i64 %task, i64 %tasks) #0"
HUGE_BYTES = 4 * 2**20  # from which an output is worth asking huge pages for


def tasks(phase: Node, host: Host) -> int:
    return blocking.choose(phase.product, phase.splits, host).tasks if isinstance(phase, MatrixTiles) else phase.tasks


class _Module:
    def __init__(self, routine: Routine, host: Host) -> None:
        self.routine, self.host = routine, host
        self.functions: dict[str, str] = {}  # the name of each text
        self.apart: dict[str, str] = {}  # those that compile beside the rest. They call only intrinsics.
        self.declarations: set[str] = set()

    def homes(self, body: list[Node]) -> list[str]:
        buffers = (buffer for node in tree.nodes(body) for buffer in (*tree.reads(node), *tree.writes(node)))
        return list(dict.fromkeys(self.routine.home(buffer).name for buffer in buffers))

    def function(self, arguments: list[str], write: Callable[[Task], None], is_simplified: bool) -> str:
        task = Task(arguments, self.routine, self.host)
        write(task)
        self.declarations |= task.b.declarations
        is_apart = self.routine.has_control_flow and not (is_simplified or task.b.declarations) and task.b.length > LONG
        text = task.b.text(PHASE + SIMPLIFIED * is_simplified)
        name = f"@phase{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return (self.apart if is_apart else self.functions).setdefault(text, name)


class _Walker:
    """Writes the nodes that one thread goes through. Only the thread that XLA called has a `team` to share with."""

    def __init__(self, module: _Module, task: Task, scratch: Arena, team: str | None) -> None:
        self.module, self.task, self.b, self.scratch, self.team = module, task, task.b, scratch, team

    def _scalar(self, buffer: Buffer) -> Value:
        stored = self.b.load(self.task.pointer(buffer), arithmetic.memory_type(buffer.dtype))
        return arithmetic.from_memory(self.b, stored, buffer.dtype)

    def _steps(self, loop: Serial, start: Value, stop: Value) -> None:
        with self.b.loop(start, stop) as step:
            self.b.store(self.task.pointer(loop.counter), arithmetic.convert(self.b, step, I32))
            self.write(loop.body)

    def _repeat(self, loop: Repeat) -> None:
        goes_on = self.b.variable(constant(True, BOOL))
        with self.b.repeat(lambda: self.b.get(goes_on), is_entered=True):
            self.write(loop.before)
            self.b.set(goes_on, self._scalar(loop.test))
            with self.b.when(self.b.get(goes_on)):
                self.write(loop.body)
        self.b.take(goes_on)

    def _branch(self, branch: Branch) -> None:
        index = self._scalar(branch.index)
        for number, arm in enumerate(branch.arms):
            with self.b.when(self.b.binary("icmp uge" if arm is branch.arms[-1] else "icmp eq", index, number)):
                self.write(arm)

    def _host_call(self, call: tree.HostCall) -> None:
        b, table = self.b, self.task.table([self.module.routine.home(x).name for x in (*call.operands, *call.results)])
        message = b.named(f"call ptr @jaxgk_call_python({self._scalar(call.function)}, ptr {table})")
        with b.when(b.pure(f"icmp ne ptr {message}, null", BOOL, 0), is_rare=True):
            b.do(f"call void @jaxgk_dismiss(ptr {self.team})")
            b.leave(f"ptr {message}")

    def _phase(self, phase: Node) -> None:
        own = self.scratch.of_tasks.get(phase)
        arguments = [name for name in self.module.homes([phase]) if not (own and name in own.small | own.offsets)]
        shares = [arena.name_of_shares(phase)] if own and own.nbytes > arena.STACK_BYTES else []
        arguments += shares

        def write(task: Task) -> None:
            if own:
                task.place(
                    own, task.part_of(shares[0], own.nbytes) if shares else task.b.stack(arithmetic.U8, own.nbytes or 1)
                )
                _Walker(self.module, task, own, None)._steps(phase, *task.share(phase.trips))
            else:
                writers: dict[type, Any] = {Parallel: rows, MatrixTiles: multiply, tree.SortPhase: sort}
                writers[type(phase)].write(task, phase)

        function, table = self.module.function(arguments, write, bool(own)), self.task.table(arguments)
        count, is_capped = tasks(phase, self.task.host), constant(bool(getattr(phase, "owner", None)), BOOL)
        if self.team and count > 1:
            pointers = ", ".join(f"ptr {name}" for name in ("%frame", self.team, function, table))
            self.b.do(f"call void @jaxgk_share({pointers}, i64 {count}, {is_capped})")
        else:
            self.b.do(f"call void {function}(ptr {table}, i64 0, i64 1)")

    def write(self, body: Iterable[Node]) -> None:
        for node in body:
            match node:
                case Block(stage):
                    loops.emit(self.task.scope, stage, vectorize.choose(stage, self.task.host, frozenset()), {})
                case Copy(to, source):
                    self.b.copy(self.task.pointer(to), self.task.pointer(source), to.nbytes)
                case Swap(to, source):
                    self.task.swap(to, source)
                case Serial(tasks=0):
                    self._steps(node, constant(0), constant(node.trips))
                case Repeat():
                    self._repeat(node)
                case Branch():
                    self._branch(node)
                case tree.HostCall():
                    self._host_call(node)
                case Serial() | Parallel() | MatrixTiles() | tree.SortPhase():
                    self._phase(node)


def _ask_huge_pages(task: Task, routine: Routine, results: list[Buffer]) -> None:
    for buffer in results:
        # Bare allocations come together, and so smaller ones make up huge pages between them.
        if (buffer.nbytes >= HUGE_BYTES or not routine.body) and sys.platform == "linux":
            task.b.do(f"call void @jaxgk_ask_huge_pages(ptr {task.pointer(buffer)}, i64 {buffer.nbytes})")


def written(routine: Routine, host: Host) -> tuple[list[str], list[Buffer]]:
    """The modules, and the scratch that `@run`, which is in the first, takes after the inputs and outputs.

    That returns null, or the text of an error.
    """
    module, scratch = _Module(routine, host), arena.of(routine)
    more = [Buffer("arena", arithmetic.U8, scratch.nbytes)] * bool(scratch.nbytes)
    task = Task([buffer.name for buffer in (*routine.inputs, *routine.outputs, *more)], routine, host)
    task.place(scratch, task.pointer(more[0]) if more else "null")
    _ask_huge_pages(task, routine, [*routine.outputs, *more])
    swaps = [node for node in tree.nodes(routine.body) if isinstance(node, Swap)]
    with task.swapping([routine.home(buffer) for swap in swaps for buffer in (swap.to, swap.source)]):
        task.b.store(team := task.b.stack(I64), constant(0))
        _Walker(module, task, scratch, team).write(routine.body)
        task.b.do(f"call void @jaxgk_dismiss(ptr {team})")
    run = task.b.text(
        f"define ptr @run(ptr %frame, ptr %buffers) #0{SIMPLIFIED * routine.has_control_flow}", "ptr null"
    )
    functions = [f"define internal void {name}{text}" for text, name in module.functions.items()]
    width = 8 * host.vector_bytes
    attributes = (
        f'attributes #0 = {{noinline nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"}}'
    )
    declarations = sorted(module.declarations | task.b.declarations)
    declarations += [f"declare void {name}{PHASE}" for name in module.apart.values()]
    apart = [f"define void {name}{text}\n{attributes}" for text, name in module.apart.items()]
    return ["\n".join([pool.INTERFACE, *declarations, *functions, run, attributes]), *apart], more
