"""A sweep as one call of native code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgk.backends.cpu import host, module, native, phases
from jaxgk.ir.index import Buffer
from jaxgk.ir.sweeps import Sweep


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """Lowers the equation that holds it. Since it is callable, JAX's caches hold it weakly and the kernel can go."""

    lease: native.Lease
    types: list[ShapedArray]
    aliases: dict[int, int]

    def __call__(self, ctx: Any, *operands: Any) -> Any:
        ctx.module_context.add_keepalive(self.lease)
        lower = jax.ffi.ffi_lowering(native.TARGET, operand_output_aliases=self.aliases)
        return lower(ctx, *operands, kernel=self.lease.name)


native_p = Primitive("native")
native_p.multiple_results = True
native_p.def_abstract_eval(lambda *_, call: call.types)
mlir.register_lowering(native_p, lambda ctx, *operands, call: call(ctx, *operands))


def run(
    sweep: Sweep, arrays: dict[Buffer, Any], types: Sequence[Any], reusable: list[tuple[Buffer, Buffer]]
) -> list[Any]:
    """The sweep's outputs, of the given `types`. `reusable` inputs may become the outputs that they are paired with."""
    launch = phases.launch(sweep, reusable)
    results = [ShapedArray(kind.shape, kind.dtype) for kind in types]
    # Scratch is declared as bytes, because JAX may not allow its 64-bit types.
    results += [ShapedArray((buffer.nbytes,), np.dtype(np.uint8)) for buffer in launch.outputs[len(types) :]]
    call = _Call(native.load(module.text(launch, host.current()), host.current()), results, launch.aliases)
    return native_p.bind(*(arrays[buffer] for buffer in launch.inputs), call=call)[: len(types)]
