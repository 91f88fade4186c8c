"""Cumulative sums and their kin as masked reductions over short blocks, which fuse like any others."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.loops.expr import BOOL, DTYPES, held_as, identity
from jaxgk.loops.index import LANES, SHORT
from jaxgk.ops.accumulations import COMBINERS, REDUCERS, must_keep_order
from jaxgk.ops.atoms import shape, size

_KINDS = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


def _padded(x: jax.Array, how: str, axis: int, low: int, high: int) -> jax.Array:
    config = [(low, high, 0) if d == axis else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, x.dtype.type(identity(how, x.dtype).constant), config) if low or high else x


def _prefixes(x: jax.Array, how: str, axis: int, reverse: bool) -> jax.Array:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    block = SHORT if math.prod(after) >= LANES else LANES  # a vector, unless those run across the axis
    if length <= (LANES if how == "mul" else block):
        pairs = (*before, length, length, *after)
        terms = lax.broadcast_in_dim(x, pairs, [d + (d > axis) for d in range(x.ndim)])
        term, result = (lax.broadcasted_iota(np.int32, pairs, d) for d in (axis, axis + 1))
        neutral = lax.full(pairs, identity(how, x.dtype).constant, x.dtype)
        return REDUCERS[how](lax.select(term >= result if reverse else term <= result, terms, neutral), (axis,))
    count = -(-length // block)
    blocks = _padded(x, how, axis, 0, count * block - length).reshape(*before, count, block, *after)
    totals = _prefixes(REDUCERS[how](blocks, (axis + 1,)), how, axis, reverse)
    earlier = _padded(totals, how, axis, *((-1, 1) if reverse else (1, -1)))
    whole = COMBINERS[how](_prefixes(blocks, how, axis + 1, reverse), lax.expand_dims(earlier, (axis + 1,)))
    return lax.slice_in_dim(whole.reshape(*before, count * block, *after), 0, length, axis=axis)


def _cumulative(how: str, x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    return _prefixes(x.astype(held_as(x.dtype)), how, axis, reverse).astype(x.dtype)


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    how = _KINDS.get(eqn.primitive.name)
    if how is None or eqn.outvars[0].aval.dtype not in DTYPES - {BOOL} or not size(eqn.outvars[0]):
        return None
    if must_keep_order(eqn) and shape(eqn.outvars[0])[eqn.params["axis"]] > LANES:  # only one block is done in order
        return None
    return functools.partial(_cumulative, how)
