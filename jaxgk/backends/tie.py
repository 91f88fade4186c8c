"""Keeping XLA from merging a value with its equals, or from computing it early."""

from typing import Any

import jax.numpy as jnp
from jax import lax


def tied(value: Any, others: list[Any], salt: int) -> Any:
    """`value`, which now seems to depend on the `others`, and to differ from itself under another `salt`.

    On jax 0.10 XLA merges equations through an optimization barrier, so this is a real dependency: a select on a
    condition that is never true, since no odd square is 3 modulo 4.
    """
    odd = jnp.uint32(2 * salt + 1)
    for other in others:
        odd |= lax.convert_element_type(other[(0,) * other.ndim], jnp.uint32)
    return lax.select(odd * odd & 3 == 3, jnp.full_like(value, 1 if value.dtype == bool else 3), value)
