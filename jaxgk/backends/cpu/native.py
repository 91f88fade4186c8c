"""From LLVM text to machine code that XLA can call by name."""

import ctypes
import functools
import hashlib
import threading

import jax
import llvmlite.binding as llvm

from jaxgk.backends.cpu import runtime
from jaxgk.backends.cpu.host import Host

_lock = threading.Lock()
_RUNTIME = "runtime"
# Machine code stays for the life of the process, since XLA cannot forget a handler.
_libraries: dict[str, llvm.ResourceTracker] = {}


@functools.cache
def _machine(host: Host) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(host.triple)
    return target.create_target_machine(host.cpu, host.features, opt=2, reloc="pic", codemodel="small", jit=True)


def object_code(text: str, host: Host, assembly: bool = False) -> bytes:
    machine = _machine(host)
    # A context of its own lets LLVM free the module's types and constants with it.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = host.triple, str(machine.target_data)
        module.verify()
        # The text is already vectorised, unrolled and hoisted. The standard pipelines would only cost time.
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
            passes.add_simplify_cfg_pass()
            with llvm.create_pipeline_tuning_options() as tuning, llvm.create_pass_builder(machine, tuning) as builder:
                passes.run(module, builder)
        return machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)


def _link(name: str, code: bytes, symbols: list[str]) -> None:
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    if name != _RUNTIME:
        library.add_jit_library(_RUNTIME)
    for symbol in symbols:
        library.export_symbol(symbol)
    _libraries[name] = library.link(_linker(), name)


@functools.cache
def _linker() -> llvm.LLJIT:
    # JITLink keeps each object's sections together, which the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True)


def register(text: str, host: Host) -> str:
    """Compiles a module once, and returns the name of its handler.

    The name is a hash of the code, so an executable from JAX's persistent cache finds the same kernel or none.
    """
    name = "jaxgk_" + hashlib.sha256(f"{host}{text}".encode()).hexdigest()[:32]
    with _lock:
        if _RUNTIME not in _libraries:
            _link(_RUNTIME, object_code(runtime.LIBRARY, host), ["jaxgk_handle"])
        if name not in _libraries:
            _link(name, object_code(text, host), ["handler"])
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_libraries[name]["handler"])
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
