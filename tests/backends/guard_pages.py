"""Running generated kernels where an access outside a buffer ends the process."""

import ctypes
import mmap

import jax
import numpy as np

from jaxgk.backends.cpu import host, native
from jaxgk.backends.cpu.codegen import module
from tests.helpers import spec

LIBC = ctypes.CDLL(None)


def guarded(data, at_the_end):
    """A copy of some bytes that touches a page which nothing may read or write."""
    pages = -(-len(data) // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - len(data) if at_the_end else mmap.PAGESIZE
    memory[start : start + len(data)] = data
    return memory[start : start + len(data)]


ALONE = """
define internal void @in_turn(ptr %frame, ptr %team, ptr %function, ptr %buffers, i64 %tasks, i1 %is_capped) {
entry:
  br label %run
run:
  %task = phi i64 [0, %entry], [%next, %run]
  call void %function(ptr %buffers, i64 %task, i64 %tasks)
  %next = add i64 %task, 1
  %has_more = icmp slt i64 %next, %tasks
  br i1 %has_more, label %run, label %end
end:
  ret void
}
"""


def run_against_guard_pages(_, routine, arrays, types):
    """Stands in for `call.call`. It calls every task itself, with the buffers first after, then before, a guard."""
    (text, *others), scratch = module.written(routine, host.current())
    text = text.replace("call void @jaxgk_share", "call void @in_turn") + ALONE
    lease = native.load([text, *others], host.current())
    native.finish(lease)

    def run(*inputs):
        handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
            native._loader().kernels[lease.name].entry.run
        )
        for at_the_end in (False, True):
            buffers = [guarded(np.asarray(data), at_the_end) for data in inputs]
            buffers += [
                guarded(np.full(buffer.nbytes, 255, np.uint8), at_the_end) for buffer in routine.outputs + scratch
            ]
            for source, result in routine.aliases.items():
                shared = buffers[len(inputs) + routine.outputs.index(result)]
                shared[:] = buffers[routine.inputs.index(source)]
                buffers[routine.inputs.index(source)] = shared
            handler(None, (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers)))
        return [np.array(buffer) for buffer in buffers[len(inputs) :][: len(types)]]

    shapes = [spec(buffer.nbytes, dtype="uint8") for buffer in routine.outputs[: len(types)]]
    results = jax.pure_callback(run, shapes, *(arrays[buffer].ravel().view(np.uint8) for buffer in routine.inputs))
    return [result.view(kind.dtype).reshape(kind.shape) for result, kind in zip(results, types, strict=True)]
