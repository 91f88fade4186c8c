"""Hands a kernel's equations to XLA, on any platform, in such a way that its recomputation is not undone."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgk.ir.kernel import Kernel
from jaxgk.ir.program import Program, evaluate, producers


def _never(arrays: list[Any], salt: int) -> Any:
    """False, but only known to be so once the arrays exist: no odd square is 3 modulo 4."""
    odd = jnp.uint32(2 * salt + 1)
    for array in arrays:
        odd |= lax.convert_element_type(array[(0,) * array.ndim], jnp.uint32)
    return odd * odd & 3 == 3


def run(kernel: Kernel, number: int, *args: Any) -> list[Any]:
    """Traces the program's `number`-th kernel.

    XLA would merge recomputed equations with the originals, and on jax 0.10 it does so through an optimization
    barrier. So their operands pass through a select that depends on the kernel's other operands. That also stops
    them from being scheduled early.
    """
    values = dict(zip(kernel.inputs, map(jnp.asarray, args), strict=True))
    sources = kernel.sources_of([var for var in producers(kernel.eqns) if var in kernel.recomputed])
    if sources:
        later = [value for var, value in values.items() if var not in sources]
        never = _never(later or [values[sources[0]]], number)
        values |= {var: lax.select(never, jnp.zeros_like(values[var]), values[var]) for var in sources}
    return evaluate(Program(kernel.inputs, kernel.eqns, kernel.outputs).to_jaxpr(), *values.values())
