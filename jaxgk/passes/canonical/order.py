"""`sort` and `top_k` in terms of counting, for short rows, and of a sort of integers, for long ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.graph.words import sort_words_p
from jaxgk.loops.expr import DTYPES, I32, I64, held_as
from jaxgk.loops.index import LANES
from jaxgk.ops import pairs
from jaxgk.ops.atoms import shape, size
from jaxgk.passes.canonical.steps import mapped

ORDERS = ("sort", "top_k")
POSITION_BITS = 29


def _signed(x: Any) -> Any:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def _rising(bits: Any) -> Any:
    """Between a float's bits and an integer that rises with it, both ways."""
    return bits ^ ((bits >> 8 * bits.dtype.itemsize - 1) & np.iinfo(bits.dtype).max)


def _canonical(x: Any) -> Any:
    """To `sort`, all zeros are equal, and so are all NaNs, which come last."""
    return jnp.where(x == 0, 0, jnp.where(x != x, np.nan, x)).astype(x.dtype)


def _key(x: Any, is_total: bool = False) -> Any:
    """An int32 or int64 in the same order."""
    x = x.astype(held_as(x.dtype))
    if x.dtype.kind == "f":
        return _rising(_signed(x if is_total else _canonical(x)))
    if x.dtype.itemsize < 4:
        return x.astype(I32)
    return x if x.dtype.kind == "i" else _signed(x) ^ np.iinfo(_signed(x).dtype).min


def _from_key(key: Any, dtype: np.dtype) -> Any:
    if held_as(dtype).kind == "f":
        return lax.bitcast_convert_type(_rising(key), held_as(dtype)).astype(dtype)
    return (key ^ np.iinfo(key.dtype).min if dtype.kind == "u" and dtype.itemsize >= 4 else key).astype(dtype)


def _keys(operands: Sequence[Any]) -> list[Any]:
    return [_key(part) for x in operands for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]


def _positions(x: Any, axis: int = -1) -> Any:
    return lax.broadcasted_iota(I32, x.shape, axis % x.ndim)


def _taken(x: Any, positions: Any) -> Any:
    return jnp.take_along_axis(x, positions, -1, mode="promise_in_bounds", wrap_negative_indices=False)


def _by_counting(keys: Sequence[Any], operands: Sequence[Any], axis: int) -> list[Any]:
    """An element's rank is the number of those that come before it. It fuses, and a rank that is not read is free."""
    at = _positions(keys[0], axis)
    own, other = (functools.partial(jnp.expand_dims, axis=axis + n) for n in (1, 0))
    is_before = other(at) < own(at)
    for key in reversed(keys):
        is_before = jnp.where(is_before, other(key) <= own(key), other(key) < own(key))
    is_chosen = other(is_before.sum(axis + 1, dtype=I32)) == own(at)

    def moved(x: Any) -> Any:
        if x.dtype.kind == "c":
            return lax.complex(moved(x.real), moved(x.imag))
        bits = _signed(x.astype(held_as(x.dtype))) if x.dtype != bool else x
        bits = lax.reduce_or(jnp.where(is_chosen, other(bits), jnp.zeros((), bits.dtype)), [axis + 1])
        return bits if x.dtype == bool else lax.bitcast_convert_type(bits, held_as(x.dtype)).astype(x.dtype)

    return list(map(moved, operands))


def _packed(key: Any) -> Any:
    """An int32 key and its position in one word, which is also a positive, normal float64."""
    return ((key.astype(I64) + 3 * 2**31) << POSITION_BITS) | _positions(key).astype(I64)


def _sorted_pairs(words: Any) -> Any:
    return sort_words_p.bind(words, are_normal=True)


def _position_in(words: Any) -> Any:
    return words.astype(I32) & (2**POSITION_BITS - 1)


def _order(keys: Sequence[Any]) -> Any:
    """The stable order, by 32 bits at a time from the least significant."""
    halves = ((key,) if key.dtype == I32 else ((key >> 32).astype(I32), key.astype(I32) ^ -(2**31)) for key in keys)
    order = None
    for key in reversed([half for pair in halves for half in pair]):
        moves = _position_in(_sorted_pairs(_packed(key if order is None else _taken(key, order))))
        order = moves if order is None else _taken(order, moves)
    return order


def _restored(row: Any, ordered: Any) -> Any:
    """Gives a sorted row's zeros and NaNs their own bits again, in the order in which they came."""

    def step(state: Any, x: Any) -> Any:
        ordered, zero, nan = state
        place = jnp.where(x == 0, zero, jnp.where(x != x, nan, len(row)))
        return (
            ordered.at[place].set(x, mode="drop", wrap_negative_indices=False),
            zero + (x == 0),
            nan + (x != x),
        ), None

    return lax.scan(step, (ordered, (row < 0).sum(dtype=I32), (row == row).sum(dtype=I32)), row)[0][0]


def _values(x: Any) -> Any:
    key, held = _key(x), held_as(x.dtype)
    # The words have the result's type, so that they can be turned back in place.
    words = sort_words_p.bind(lax.bitcast_convert_type(key, held) if held.itemsize >= 4 else key)
    ordered = _from_key(_signed(words), x.dtype)
    if held.kind != "f":
        return ordered
    is_lossy = (_rising(key) != _signed(x.astype(held))).any()
    restored = mapped(_restored, x.ndim - 1)
    return lax.cond(is_lossy, restored, lambda _, ordered: ordered, x, ordered)


def _sort(*operands: Any, dimension: int, num_keys: int, **_: Any) -> list[Any]:
    if operands[0].shape[dimension] <= LANES:
        return _by_counting(_keys(operands[:num_keys]), operands, dimension)
    rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
    if len(rows) == 1 and rows[0].dtype.kind != "c":
        return [jnp.moveaxis(_values(rows[0]), -1, dimension)]
    order = _order(_keys(rows[:num_keys]))
    return [jnp.moveaxis(_taken(x, order), -1, dimension) for x in rows]


def _least(words: Any, k: int) -> Any:
    """The `k` least of some distinct words are in the `k` groups whose own least words are least."""
    *batch, length = words.shape
    groups = 1 << math.isqrt(length * k).bit_length()
    depth = -(-length // groups)
    if 2 * (groups + k * depth) <= length:
        words = jnp.pad(words, [*[(0, 0)] * len(batch), (0, groups * depth - length)], constant_values=2**62)
        columns = words.reshape(*batch, depth, groups)
        best = _sorted_pairs(columns.min(-2))[..., :k].astype(I32) & (groups - 1)
        words = _taken(words, (best[..., None, :] + groups * lax.iota(I32, depth)[:, None]).reshape(*batch, -1))
    return _sorted_pairs(words)[..., :k]


def _top_k(x: Any, *, k: int, axis: int = -1, **_: Any) -> list[Any]:
    x = jnp.moveaxis(x, axis, -1)
    key = ~_key(x, is_total=True)
    if x.shape[-1] <= LANES:
        results = [part[..., :k] for part in _by_counting([key], [x, _positions(x)], x.ndim - 1)]
    elif key.dtype == I32:
        words = _least(_packed(key), k)
        results = [_from_key(~((words >> POSITION_BITS) - 3 * 2**31).astype(I32), x.dtype), _position_in(words)]
    else:
        results = [_taken(x, order := _order([key])[..., :k]), order]
    return [jnp.moveaxis(result, -1, axis) for result in results]


def axis(eqn: JaxprEqn) -> int:
    return eqn.params.get("dimension", eqn.params.get("axis", -1))


def length(eqn: JaxprEqn) -> int:
    return shape(eqn.invars[0])[axis(eqn)]


def _with_wide_words(function: Callable[..., Any], *operands: Any, **params: Any) -> Any:
    with jax.enable_x64():
        return function(*operands, **params)


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    is_plain = all(
        size(a) and (a.aval.dtype in DTYPES or pairs.is_complex(a.aval.dtype)) for a in (*eqn.invars, *eqn.outvars)
    )
    if eqn.primitive.name not in ORDERS or not is_plain or length(eqn) >= 2**POSITION_BITS:
        return None
    return functools.partial(_with_wide_words, _sort if eqn.primitive.name == "sort" else _top_k)


def is_by_counting(eqn: JaxprEqn) -> bool:
    return bool(expansion(eqn)) and length(eqn) <= LANES


def is_by_words(eqn: JaxprEqn) -> bool:
    """Whether it needs a kernel with loops. It is expanded there, once its rows have been shared out."""
    return bool(expansion(eqn)) and length(eqn) > LANES
