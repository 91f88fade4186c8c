"""Products of complex numbers and of booleans, in terms of real ones."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.ops import pairs
from jaxgk.ops.atoms import size
from jaxgk.planning import matmul
from jaxgk.planning.control.routine import BLOCKED_PRODUCT


def _of_parts(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    dot = functools.partial(lax.dot_general, dimension_numbers=dimension_numbers)
    return lax.complex(dot(a.real, b.real) - dot(a.imag, b.imag), dot(a.real, b.imag) + dot(a.imag, b.real))


def _of_counts(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    return lax.dot_general(a.astype(np.float32), b.astype(np.float32), dimension_numbers) > 0


def expansion(eqn: JaxprEqn, is_enclosed: bool) -> Callable[..., Any] | None:
    """XLA's library takes complex products well, and needs no room for their parts."""
    if eqn.primitive.name != "dot_general" or not matmul.is_full(eqn):
        return None
    dtype, *others = {atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)}
    if others or size(eqn.outvars[0]) * matmul.sides(eqn)[2] < BLOCKED_PRODUCT:
        return None
    return _of_counts if dtype == np.bool_ else _of_parts if is_enclosed and pairs.is_complex(dtype) else None
