"""From LLVM text to object code.

The text is already vectorised, unrolled and hoisted. Only functions that are marked `SIMPLIFIED` go through LLVM's
own passes, which move the small buffers of a loop into registers.
"""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from jaxgk.backends.cpu.host import Host

SIMPLIFIED = ' "jaxgk-simplified"'
MOST_THREADS = 4  # Python writes kernels no faster than these compile them
_background = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS), "jaxgk")
_own = threading.local()  # each thread's target machines, which cannot be shared


def _machine(host: Host) -> llvm.TargetMachine:
    if host not in (machines := vars(_own).setdefault("machines", {})):
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        settings = {"opt": 2, "reloc": "pic", "codemodel": "small", "jit": True}
        machines[host] = llvm.Target.from_triple(host.triple).create_target_machine(host.cpu, host.features, **settings)
    return machines[host]


def _object_code(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`emit_object` without llvmlite's one lock, which a context and a machine of a thread's own do not need."""
    with ffi.OutputString() as error:
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@functools.cache
def _layout(host: Host) -> str:
    return str(_machine(host).target_data)


class Compilation:
    def __init__(self, text: str, host: Host) -> None:
        self._text, self._host, self._started = text, host, Future[bytes]()

    @contextlib.contextmanager
    def _module(self) -> Iterator[llvm.ModuleRef]:
        # A context of its own lets LLVM free the module's types and constants with it.
        with llvm.create_context() as context, llvm.parse_assembly(self._text, context) as module:
            module.triple, module.data_layout = self._host.triple, _layout(self._host)
            module.verify()
            for function in (f for f in module.functions if any(SIMPLIFIED[1:].encode() in a for a in f.attributes)):
                with llvm.create_pass_builder(_machine(self._host), llvm.create_pipeline_tuning_options(2)) as builder:
                    builder.getFunctionPassManager().run(function, builder)
            yield module

    def _emit(self) -> bytes:
        with self._module() as module:
            return _object_code(_machine(self._host), module)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
            self._started = _background.submit(self._emit)

    @functools.cached_property
    def object_code(self) -> bytes:
        return self._emit() if self._started.cancel() else self._started.result()

    def assembly(self) -> str:
        with self._module() as module:
            return _machine(self._host).emit_assembly(module)


_pending = weakref.WeakValueDictionary[tuple[str, Host], Compilation]()


def started(text: str, host: Host) -> Compilation:
    """It runs in the background, once for all the kernels that wait for the same module."""
    if (compilation := _pending.get((text, host))) is None:
        compilation = _pending[text, host] = Compilation(text, host)
        compilation.start()
    return compilation
