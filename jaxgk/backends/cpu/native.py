"""Machine code that XLA can call by name, for as long as anything can call it."""

import ctypes
import hashlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm

from jaxgk.backends.cpu import host
from jaxgk.backends.cpu.host import Host
from jaxgk.backends.cpu.runtime import callbacks, handler, pool
from jaxgk.backends.cpu.runtime.compiler import Compilation, started

TARGET = "jaxgk_kernel"
RUNTIME = "runtime"
KERNELS_PER_LINKER = 32  # a linker takes 170 KB, and frees all of a kernel only when it goes itself


def _immortal(value: Any) -> Any:
    """XLA runs and destroys executables while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class _Linker:
    def __init__(self) -> None:
        # JITLink keeps each object's sections together, which the small code model needs.
        self._jit, self.count = llvm.create_lljit_compiler(use_jit_link=True), 0

    def link(self, code: list[bytes], imports: dict[str, int], exports: tuple[str, ...]) -> llvm.ResourceTracker:
        library = llvm.JITLibraryBuilder().add_current_process()
        for part in code:
            library.add_object_img(part)
        for symbol, address in imports.items():
            library.import_symbol(symbol, address)
        for symbol in exports:
            library.export_symbol(symbol)
        self.count += 1
        return library.link(self._jit, f"library{self.count}")


class Lease:
    """Keeps a kernel loaded until XLA has compiled the program that names it."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Kernel(NamedTuple):
    entry: handler.Entry
    library: llvm.ResourceTracker
    linker: _Linker  # which must outlive the library
    code: list[bytes]


class _Loader:
    def __init__(self, runtime: bytes | None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.code = runtime or Compilation(handler.LIBRARY + pool.library(host.current()), host.current()).object_code
        self._linker, self._own_linker = _Linker(), _Linker()
        self._runtime = self._own_linker.link([self.code], {}, handler.EXPORTS + pool.EXPORTS)
        self.kernels: dict[str, _Kernel] = {}
        self._leases = weakref.WeakValueDictionary[str, Lease]()
        self._unleased = set[str]()
        self._compiling: dict[str, list[Compilation]] = {}
        self._callbacks: dict[str, Sequence[callbacks.Callback]] = {}  # a run can outlast Python's executable
        _immortal(callbacks.call)
        self._retired: list[handler.Entry] = []
        jax.ffi.register_ffi_type(TARGET, {name: self._capsule(name) for name in ("type_id", "type_info")}, "cpu")  # type: ignore[arg-type]
        jax.ffi.register_ffi_target(TARGET, {name: self._capsule(name) for name in ("instantiate", "execute")}, "cpu")

    def _function(self, name: str) -> Any:
        return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(handler.Entry))(self._runtime[name])

    def _capsule(self, name: str) -> Any:
        return jax.ffi.pycapsule(self._function(name))

    def _unload_unused(self) -> None:
        for name in self._unleased.copy():
            self._unleased.remove(name)
            if name in self._leases:
                continue
            self._compiling.pop(name, None)
            if kernel := self.kernels.get(name):
                if not self._function("retire")(kernel.entry):
                    self._unleased.add(name)
                    continue
                self.kernels.pop(name).library.close()
                self._retired.append(kernel.entry)
            self._callbacks.pop(name, None)

    def _is_loaded(self, name: str) -> bool:
        return name in self.kernels and self.kernels[name].entry.users >= 0  # Ctrl-C can stop an unloading halfway

    def finish(self, name: str) -> None:
        if name in self._compiling and not self._is_loaded(name):
            self._load(name, [part.object_code for part in self._compiling[name]])
        self._compiling.pop(name, None)

    def _load(self, name: str, code: list[bytes]) -> None:
        if self._linker.count >= KERNELS_PER_LINKER:
            self._linker = _Linker()
        imports = {symbol: self._runtime[symbol] for symbol in pool.EXPORTS}
        imports["jaxgk_call_python"] = ctypes.cast(callbacks.call, ctypes.c_void_p).value
        library = self._linker.link(code, imports, ("run",))
        announce = self._function("revive" if self._retired else "publish")
        entry = self._retired.pop() if self._retired else _immortal(handler.Entry())
        entry.run, entry.name = library["run"], name.encode()
        self.kernels[name] = _Kernel(entry, library, self._linker, code)
        announce(entry)

    def _lease(self, name: str) -> Lease:
        lease = self._leases.get(name)
        if lease is None:
            lease = self._leases[name] = Lease(name)
            weakref.finalize(lease, self._unleased.add, name).atexit = False
        self._unload_unused()
        return lease

    def of_text(self, texts: list[str], processor: Host, called: Sequence[callbacks.Callback]) -> Lease:
        digest = hashlib.sha256(f"{processor}{[callback.number for callback in called]}{''.join(texts)}".encode())
        lease = self._lease(name := digest.hexdigest()[: handler.NAME_BYTES])
        self._callbacks[name] = called
        if not self._is_loaded(name) and name not in self._compiling:
            self._compiling[name] = [started(text, processor) for text in texts]
        return lease

    def of_code(self, name: str, code: list[bytes]) -> Lease:
        lease = self._lease(name)
        if not self._is_loaded(name):
            self._load(name, code)
        return lease


_lock = threading.Lock()
_only: _Loader | None = None


def _loader(runtime: bytes | None = None) -> _Loader:
    """The first call may bring the machine code of the runtime."""
    global _only
    _only = _only or _immortal(_Loader(runtime))
    return _only


def load(texts: list[str], processor: Host, called: Sequence[callbacks.Callback] = ()) -> Lease:
    """Starts to compile the modules of a kernel, unless it is loaded already.

    The name is a hash of the code, so an executable from JAX's persistent cache finds the same kernel or none.
    """
    with _lock:
        return _loader().of_text(texts, processor, called)


def finish(lease: Lease) -> None:
    """Waits until XLA can find the kernel."""
    with _lock:
        _loader().finish(lease.name)


def code_of(leases: Sequence[Lease]) -> dict[str, bytes]:
    """Of finished kernels and of what they call, for `load_code` in another process."""
    parts = {f"{lease.name}/{n}": part for lease in leases for n, part in enumerate(_loader().kernels[lease.name].code)}
    return parts | ({RUNTIME: _loader().code} if leases else {})


def load_code(code: dict[str, bytes]) -> list[Lease]:
    kernels = defaultdict(list)
    for path in (path for path in code if path != RUNTIME):
        kernels[path.partition("/")[0]].append(code[path])
    with _lock:
        return [_loader(code[RUNTIME]).of_code(name, parts) for name, parts in kernels.items()]
