"""A sweep as one call of native code."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgk.backends.cpu import host, module, native, phases
from jaxgk.ir.index import Buffer
from jaxgk.ir.sweeps import Sweep


def run(
    sweep: Sweep, arrays: dict[Buffer, Any], types: Sequence[Any], reusable: list[tuple[Buffer, Buffer]]
) -> list[Any]:
    """The sweep's outputs, of the given `types`. `reusable` inputs may become the outputs that they are paired with."""
    launch = phases.launch(sweep, reusable)
    # Scratch is declared as bytes, because JAX may not allow its 64-bit types.
    scratch = [jax.ShapeDtypeStruct((buffer.nbytes,), np.uint8) for buffer in launch.outputs[len(types) :]]
    name = native.register(module.text(launch, host.current()), host.current())
    call = jax.ffi.ffi_call(name, [*types, *scratch], input_output_aliases=launch.aliases)
    return list(call(*(arrays[buffer] for buffer in launch.inputs))[: len(types)])
