"""From LLVM text to object code.

The text is already vectorised, unrolled and hoisted. Only functions that are marked `SIMPLIFIED` go through LLVM's
own passes, which move the small buffers of a loop into registers.
"""

import contextlib
import functools
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite.binding as llvm

from jaxgk.backends.cpu.host import Host

SIMPLIFIED = ' "jaxgk-simplified"'
# llvmlite runs one call at a time, but Python can write the next kernel meanwhile.
_background = ThreadPoolExecutor(1, "jaxgk")


@functools.cache
def _machine(host: Host) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(host.triple)
    return target.create_target_machine(host.cpu, host.features, opt=2, reloc="pic", codemodel="small", jit=True)


@functools.cache
def _layout(host: Host) -> str:
    return str(_machine(host).target_data)


class Compilation:
    def __init__(self, text: str, host: Host) -> None:
        # A context of its own lets LLVM free the module's types and constants with it.
        self._machine, self._module = _machine(host), llvm.parse_assembly(text, llvm.create_context())
        self._module.triple, self._module.data_layout = host.triple, _layout(host)
        # The garbage collector could otherwise free the context before the module.
        weakref.finalize(self, self._module.close).atexit = False
        self._module.verify()
        self._started = Future[bytes]()

    def _simplify(self) -> None:
        for function in (f for f in self._module.functions if any(SIMPLIFIED[1:].encode() in a for a in f.attributes)):
            with llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(2)) as builder:
                builder.getFunctionPassManager().run(function, builder)

    def _emit(self) -> bytes:
        self._simplify()
        return self._machine.emit_object(self._module)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
            self._started = _background.submit(self._emit)

    def object_code(self) -> bytes:
        return self._emit() if self._started.cancel() else self._started.result()

    def assembly(self) -> str:
        self._simplify()
        return self._machine.emit_assembly(self._module)
