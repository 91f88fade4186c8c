"""What the expansions into loops share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


def at(x: Any, position: Any, axis: int) -> Any:
    return lax.dynamic_index_in_dim(x, position, x.ndim + axis, keepdims=False, allow_negative_indices=False)


def put(x: Any, value: Any, position: Any, axis: int) -> Any:
    return lax.dynamic_update_index_in_dim(x, value, position, x.ndim + axis, allow_negative_indices=False)


def steps(count: int, step: Callable[[Any, Any], Any], state: Any, reverse: bool = False) -> Any:
    return lax.scan(lambda state, n: (step(n, state), None), state, lax.iota(np.int32, count), reverse=reverse)[0]


def mapped(function: Callable[..., Any], times: int) -> Callable[..., Any]:
    """Over so many leading axes. A loop in the function then stops for each problem by itself."""
    return mapped(jax.vmap(function), times - 1) if times else function
