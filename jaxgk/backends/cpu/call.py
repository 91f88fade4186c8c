"""A sweep or a product as one call of native code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive, Var
from jax.interpreters import mlir

from jaxgk.backends.cpu import host, native
from jaxgk.backends.cpu.codegen import module
from jaxgk.backends.cpu.schedule import blocking, phases
from jaxgk.graph.kernel import Kernel
from jaxgk.loops.index import Buffer
from jaxgk.planning import matmul
from jaxgk.planning.sweeps import Sweep


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """Lowers the equation that holds it. Since it is callable, JAX's caches hold it weakly and the kernel can go."""

    lease: native.Lease
    types: list[ShapedArray]
    aliases: dict[int, int]
    is_distinct: bool  # from every other call in the module, since XLA merges those that differ in nothing

    def __call__(self, ctx: Any, *operands: Any) -> Any:
        native.finish(self.lease)
        ctx.module_context.add_keepalive(self.lease)
        lower = jax.ffi.ffi_lowering(native.TARGET, operand_output_aliases=self.aliases)
        number = len(ctx.module_context.keepalives) * self.is_distinct
        return lower(ctx, *operands, kernel=self.lease.name, number=number)  # the handler reads the first, by name


native_p = Primitive("native")
native_p.multiple_results = True
native_p.def_abstract_eval(lambda *_, call: call.types)
mlir.register_lowering(native_p, lambda ctx, *operands, call: call(ctx, *operands))


def call(
    launch: phases.Launch, arrays: dict[Buffer, Any], types: Sequence[Any], is_distinct: bool = False
) -> list[Any]:
    """The first of the launch's outputs, which have the given `types`."""
    results = [ShapedArray(kind.shape, kind.dtype) for kind in types]
    # Scratch is declared as bytes, because JAX may not allow its 64-bit types.
    results += [ShapedArray((buffer.nbytes,), np.dtype(np.uint8)) for buffer in launch.outputs[len(types) :]]
    lease = native.load(module.text(launch, host.current()), host.current())
    lowering = _Call(lease, results, launch.aliases, is_distinct)
    return native_p.bind(*(arrays[buffer] for buffer in launch.inputs), call=lowering)[: len(types)]


def run(sweep: Sweep, arrays: dict[Buffer, Any], types: Sequence[Any], reusable: list[tuple[Buffer, Buffer]]) -> list:
    """The sweep's outputs. `reusable` inputs may become the outputs that they are paired with."""
    return call(phases.launch(sweep, reusable), arrays, types)


def run_product(kernel: Kernel, values: dict[Var, Any], reusable: list[tuple[Var, Var]]) -> list[Any]:
    found = matmul.of(kernel.eqns, kernel.outputs)
    assert found
    product, buffer = found
    pairs = [(buffer(source), buffer(result)) for source, result in reusable]
    launch = phases.launch_product(blocking.choose(product, host.current()), pairs)
    outputs = sorted(kernel.outputs, key=lambda var: launch.outputs.index(buffer(var)))
    results = call(launch, {buffer(var): value for var, value in values.items()}, [var.aval for var in outputs])
    return [results[outputs.index(var)] for var in kernel.outputs]


def allocate(aval: Any, *others: Any) -> list[Any]:
    """An array that nothing fills, made once the `others` exist."""
    arrays = {Buffer(f"b{position}", x.dtype, x.size): x for position, x in enumerate(others)}
    return call(phases.Launch([], list(arrays), [Buffer("new", aval.dtype, aval.size)], {}), arrays, [aval], True)
