"""A kernel's sub-jaxpr as calls of native code."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jaxgk.backends.cpu import host, module, native, phases
from jaxgk.ir import sweeps
from jaxgk.ir.kernel import Kernel
from jaxgk.ir.targets import TARGETS


def run(kernel: Kernel, reusable: list[tuple[Var, Var]], *args: Any) -> list[Any]:
    """Traces one foreign call for each of the kernel's sweeps. `reusable` operands may become the paired results."""
    values = dict(zip(kernel.inputs, args, strict=True))
    plan = sweeps.plan(kernel.eqns, kernel.outputs, TARGETS["cpu"])
    variables = plan.definer.variables
    pairs = [(plan.definer.buffer(operand), plan.definer.buffer(result)) for operand, result in reusable]
    for sweep in plan.sweeps:
        launch = phases.launch(sweep, pairs if len(plan.sweeps) == 1 else [])
        results = [variables[buffer] for buffer in sweep.outputs]
        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in results]
        # Scratch is declared as bytes, because JAX may not allow its 64-bit types.
        types += [jax.ShapeDtypeStruct((buffer.nbytes,), np.uint8) for buffer in launch.outputs[len(results) :]]
        name = native.register(module.text(launch, host.current()), host.current())
        call = jax.ffi.ffi_call(name, types, input_output_aliases=launch.aliases)
        values.update(zip(results, call(*(values[variables[buffer]] for buffer in launch.inputs)), strict=False))
    return [values[var] for var in kernel.outputs]
