"""A sweep or a product as one call of native code."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from jaxgk.backends.cpu import host, native
from jaxgk.backends.cpu.codegen import module
from jaxgk.backends.cpu.runtime.callbacks import Callback
from jaxgk.backends.cpu.schedule import phases
from jaxgk.loops.index import Buffer
from jaxgk.loops.plan import Plan, Sweep
from jaxgk.loops.print import as_text
from jaxgk.loops.tree import Routine
from jaxgk.options import Options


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


@functools.cache
def _primitive(name: str) -> Primitive:
    """XLA names an operation after its primitive, and profiles show that name."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, call: call.types)
    mlir.register_lowering(primitive, lambda ctx, *operands, call: call(ctx, *operands))
    return primitive


def call(name: str, routine: Routine, arrays: dict[Buffer, Any], types: Sequence[Any]) -> list[Any]:
    """The routine's outputs, which have the given `types`."""
    texts, scratch = module.written(routine, host.current())
    results = [ShapedArray(kind.shape, kind.dtype) for kind in types]
    results += [ShapedArray((buffer.size,), buffer.dtype) for buffer in scratch]
    aliases = {
        routine.inputs.index(source): routine.outputs.index(result) for source, result in routine.aliases.items()
    }
    callbacks = {buffer: Callback(eqn) for buffer, eqn in arrays.items() if isinstance(eqn, JaxprEqn)}
    operands = [np.uint32(callbacks[b].number) if b in callbacks else arrays[b] for b in routine.inputs]
    for source, result in aliases.items():
        operands[source] = operands[source].reshape(results[result].shape)
    made = _Call(native.load(texts, host.current(), [*callbacks.values()]), results, aliases, not routine.body)
    return _primitive(name).bind(*operands, call=made)[: len(types)]


def _unread(waited: Sequence[Any]) -> dict[Buffer, Any]:
    return {Buffer(f"waited{position}", x.dtype, x.size): x for position, x in enumerate(waited)}


def device_refusal(_: Sequence[Any] = ()) -> str | None:
    return host.refusal()


def refusal(sweep: Sweep, options: Options) -> None:
    """There is a kernel for every sweep."""


def run(
    name: str, plan: Plan, arrays: dict[Buffer, Any], types: dict[Buffer, Any], waited: Sequence[Any], _: Options
) -> dict:
    routine, unread = phases.routine(plan), _unread(waited)
    routine = dataclasses.replace(routine, inputs=[*routine.inputs, *unread])
    results = call(name, routine, arrays | unread, [types[buffer] for buffer in plan.body.outputs])
    return dict(zip(plan.body.outputs, results, strict=True))


def listings(plan: Plan) -> dict[str, str]:
    routine = phases.routine(plan)
    first, *others = module.written(routine, host.current())[0]
    return {"loops.txt": as_text(routine), "ll": first} | {f"{n}.ll": text for n, text in enumerate(others, 1)}


def allocate(aval: Any, *others: Any) -> list[Any]:
    """An array that nothing fills, made once the `others` exist."""
    arrays = _unread(others)
    return call("jaxgk_allocate", Routine([], list(arrays), [Buffer("new", aval.dtype, aval.size)], {}), arrays, [aval])
