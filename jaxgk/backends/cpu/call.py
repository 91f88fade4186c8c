"""A kernel's sub-jaxpr as calls of native code."""

from typing import Any

import jax
import numpy as np

from jaxgk.backends.cpu import host, module, native, phases
from jaxgk.ir import sweeps
from jaxgk.ir.kernel import Kernel


def run(kernel: Kernel, *args: Any) -> list[Any]:
    """Traces one foreign call for each of the kernel's sweeps."""
    values = dict(zip(kernel.inputs, args, strict=True))
    plan = sweeps.plan(kernel.eqns, kernel.outputs)
    variables = plan.definer.variables
    for sweep in plan.sweeps:
        launch = phases.launch(sweep)
        results = [variables[buffer] for buffer in sweep.outputs]
        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in results]
        # Scratch is declared as bytes, because JAX may not allow its 64-bit types.
        types += [jax.ShapeDtypeStruct((buffer.nbytes,), np.uint8) for buffer in launch.outputs[len(results) :]]
        name = native.register(module.text(launch, host.current()), host.current())
        call = jax.ffi.ffi_call(name, types, input_output_aliases=launch.aliases)
        values.update(zip(results, call(*(values[variables[buffer]] for buffer in launch.inputs)), strict=False))
    return [values[var] for var in kernel.outputs]
