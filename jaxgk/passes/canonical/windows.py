"""Sliding windows in cheaper forms: pooling and convolutions of one channel at a time become shifted slices."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.graph.program import shape, size
from jaxgk.loops.expr import BOOL, DTYPES, held_as, identity
from jaxgk.ops.accumulations import COMBINERS
from jaxgk.planning import matmul

MAX_TAPS = 49
MAX_POOL = 27
_POOLS = {"reduce_window_sum": "add", "reduce_window_max": "max", "reduce_window_min": "min"}
Ints = Any  # a sequence, or an array


def _padded(x: jax.Array, how: str, padding: Sequence[Ints], dilation: Ints) -> jax.Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, x.dtype.type(identity(how, x.dtype).constant), config) if np.any(config) else x


def _taps(x: jax.Array, window: Ints, dilation: Ints, strides: Ints, counts: Ints) -> Iterator[jax.Array]:
    """For each place in the window, the element there of all the windows, of which there are `counts`."""
    for tap in np.ndindex(*window):
        start = np.multiply(tap, dilation)
        yield lax.slice(x, start.tolist(), (start + np.subtract(counts, 1) * strides + 1).tolist(), strides)


def _pool(how: str, counts: Ints, x: jax.Array, **params: Any) -> jax.Array:
    wide = _padded(x.astype(held_as(x.dtype)), how, params["padding"], params["base_dilation"])
    taps = _taps(wide, params["window_dimensions"], params["window_dilation"], params["window_strides"], counts)
    return functools.reduce(COMBINERS[how], taps).astype(x.dtype)


def _unpool(source: jax.Array, x: jax.Array, *, select_prim: Any, padding: Sequence[Ints], **params: Any) -> jax.Array:
    """Each window's `source` goes to its best element, chosen as XLA does: the first, unless a later one beats it."""
    window, strides, ones = params["window_dimensions"], params["window_strides"], [1] * x.ndim
    padded = _padded(x, "max" if select_prim is lax.ge_p else "min", padding, ones)
    best, *others = _taps(padded, window, ones, strides, source.shape)
    chosen = lax.full(source.shape, 0, np.int8)
    for number, other in enumerate(others, 1):
        stays = select_prim.bind(best, other)
        best, chosen = lax.select(stays, best, other), lax.select(stays, chosen, lax.full_like(chosen, number))
    wide, parts = source.astype(held_as(source.dtype)), []
    for number, tap in enumerate(np.ndindex(*window)):
        low = np.subtract(tap, [before for before, _ in padding])
        high = x.shape - low - np.subtract(source.shape, 1) * strides - 1
        part = lax.select(chosen == number, wide, lax.full_like(wide, 0))
        parts.append(_padded(part, "add", np.stack([low, high], 1).tolist(), strides))
    return functools.reduce(lax.add, parts).astype(source.dtype)


def _convolve(result: Any, image: jax.Array, weights: jax.Array, **params: Any) -> jax.Array:
    """Either the weights have few taps, or, as in their gradient, the result has few places."""
    of_image, of_weights, of_result = params["dimension_numbers"]
    wide = held_as(result.dtype)
    padding, dilation, strides, spread = [(0, 0)] * image.ndim, *(np.ones(image.ndim, int) for _ in range(3))
    window, counts, places = np.ones(image.ndim, int), np.array(image.shape), list(of_image[2:])
    for d, place in enumerate(places):
        padding[place] = params["padding"][d]
    dilation[places], strides[places], spread[places] = (
        params[name] for name in ("lhs_dilation", "window_strides", "rhs_dilation")
    )
    image = _padded(image.astype(wide), "add", padding, dilation.tolist())
    taps, outputs = [weights.shape[d] for d in of_weights[2:]], [result.shape[d] for d in of_result[2:]]
    weights, in_memory = weights.astype(wide), np.argsort(places)
    if _is_depthwise(result.shape, image.shape, weights.shape, params):
        window[places], counts[places] = taps, outputs
        factors = weights.transpose(*of_weights[:2], *np.take(of_weights[2:], in_memory)).reshape(
            weights.shape[of_weights[0]], -1
        )
        terms = [
            tap * lax.broadcast_in_dim(factors[:, number], tap.shape, of_image[1:2])
            for number, tap in enumerate(_taps(image, window.tolist(), spread, strides.tolist(), counts))
        ]
        total = functools.reduce(lax.add, terms).transpose(of_image)
    else:
        window[places], counts[places] = outputs, taps
        aligned = weights.transpose(np.array(of_weights)[np.argsort(of_image)])
        summed = [d for d in range(image.ndim) if d != of_image[0]]
        sums = [(tap * aligned).sum(summed) for tap in _taps(image, window.tolist(), strides, spread.tolist(), counts)]
        total = jax.numpy.stack(sums, 1).reshape(1, -1, *np.take(outputs, in_memory))
        total = total.transpose(0, 1, *(2 + np.argsort(in_memory)))
    return total.transpose(np.argsort(of_result)).astype(result.dtype)


def _is_depthwise(result: Ints, image: Ints, weights: Ints, params: dict[str, Any]) -> bool:
    of_image, of_weights, of_result = params["dimension_numbers"]
    is_one_each = image[of_image[1]] == result[of_result[1]] == params["feature_group_count"]
    return (
        is_one_each and params["batch_group_count"] == 1 and math.prod(weights[d] for d in of_weights[2:]) <= MAX_TAPS
    )


def _is_depthwise_gradient(result: Ints, image: Ints, params: dict[str, Any]) -> bool:
    of_image, _, of_result = params["dimension_numbers"]
    is_one_each = image[of_image[0]] == result[of_result[1]] == params["batch_group_count"]
    return (
        is_one_each and params["feature_group_count"] == 1 and math.prod(result[d] for d in of_result[2:]) <= MAX_TAPS
    )


def _exchanged(result: Ints, image: jax.Array, weights: jax.Array, **params: Any) -> jax.Array:
    """The image slides over the weights instead. A second derivative has a small one that is nearly all padding."""
    of_image, of_weights, of_result = params["dimension_numbers"]
    padding = []
    for d, (low, _) in enumerate(params["padding"]):
        pixels = (image.shape[of_image[d + 2]] - 1) * params["lhs_dilation"][d]
        taps = (weights.shape[of_weights[d + 2]] - 1) * params["rhs_dilation"][d]
        padding.append((result[of_result[d + 2]] - 1 - low, pixels - taps + low))
    backwards = lax.conv_general_dilated(
        weights,
        image,
        params["window_strides"],
        padding,
        params["rhs_dilation"],
        params["lhs_dilation"],
        lax.ConvDimensionNumbers(of_weights, of_image, (*of_result[1::-1], *of_result[2:])),
        precision=params["precision"] and params["precision"][::-1],
        preferred_element_type=params["preferred_element_type"],
    )
    return lax.rev(backwards, of_result[2:])


def _is_mostly_padding(eqn: JaxprEqn) -> bool:
    sides = zip(eqn.invars, eqn.params["dimension_numbers"], strict=False)
    pixels, taps = (math.prod(shape(atom)[d] for d in order[2:]) for atom, order in sides)
    return 2 * pixels <= taps and matmul.groups(eqn) == 1 and set(eqn.params["window_strides"]) == {1}


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name, params, atoms = eqn.primitive.name, eqn.params, (*eqn.invars, *eqn.outvars)
    if name not in (*_POOLS, "select_and_scatter_add", "conv_general_dilated"):
        return None
    if any(atom.aval.dtype not in DTYPES - {BOOL} or not size(atom) for atom in atoms):
        return None
    if name == "conv_general_dilated":
        image, weights, result = map(shape, atoms)
        if _is_mostly_padding(eqn):
            return functools.partial(_exchanged, result)
        is_thin = _is_depthwise(result, image, weights, params) or _is_depthwise_gradient(result, image, params)
        is_plain = all(atom.aval.dtype == atoms[0].aval.dtype for atom in atoms)
        return functools.partial(_convolve, atoms[2].aval) if is_thin and is_plain else None
    if math.prod(params["window_dimensions"]) > MAX_POOL:
        return None
    return functools.partial(_pool, _POOLS[name], shape(atoms[-1])) if name in _POOLS else _unpool
