"""A sweep as one kernel launch, and where that pays."""

import importlib
from typing import Any

import jax.numpy as jnp
from jax.extend import backend

from jaxgk.backends.gpu import blocks, emulator
from jaxgk.graph.barriers import tied
from jaxgk.loops.index import Buffer
from jaxgk.options import Options
from jaxgk.planning import cost
from jaxgk.planning.sweeps import Sweep

LEAST_CAPABILITY = 9.0


def device_refusal() -> str | None:
    """Why the card cannot run our kernels. Like Mosaic, it goes by the default device, or else assumes an H100."""
    capability = getattr(backend.get_default_device(), "compute_capability", str(LEAST_CAPABILITY))
    if capability.startswith("gfx") or float(capability) < LEAST_CAPABILITY:
        return f"is for a card of compute capability {capability}, and Mosaic GPU needs {LEAST_CAPABILITY}"
    return None


def refusal(sweep: Sweep, options: Options) -> str | None:
    for node in (node for definition in sweep.definitions for node in definition.nodes):
        if (name := node.attr if node.op == "libm" else node.op) in ("nextafter", "fmod"):
            return f"uses {name}, which Mosaic GPU lacks"
    return blocks.refusal(sweep, options.deterministic)


def run(sweep: Sweep, arrays: dict[Buffer, Any], options: Options) -> list[Any]:
    """The sweep's outputs, flat. `arrays` has its inputs, and the cleared buffers of any outputs that have one."""
    program, starts, partials = blocks.launch(sweep, options.deterministic)
    inputs, initial = [arrays[buffer].ravel() for buffer in program.inputs], {}
    for salt, (buffer, start) in enumerate(starts.items()):
        if isinstance(start, Buffer):
            operand = arrays[start].ravel()  # if the kernel also reads it, it needs a copy
            initial[buffer] = tied(operand, [operand], salt) if start in program.inputs else operand
            continue
        cleared = arrays[buffer].ravel() if buffer in arrays else jnp.full(buffer.size, start.constant, buffer.dtype)
        # XLA would fill one buffer for all accumulators that look alike and copy it, and fill large ones too early.
        initial[buffer] = tied(cleared, inputs[:1], salt) if salt or buffer.nbytes > cost.CACHE_BYTES else cleared
    # Mosaic takes a second to import, and CPU users never need it.
    call = emulator.call if options.interpret else importlib.import_module("jaxgk.backends.gpu.mosaic").call
    results = call(program, inputs, initial)
    return [
        result.reshape(program.block.extent, -1).sum(0) if buffer in partials else result
        for buffer, result in zip(program.outputs, results, strict=True)
    ]
