"""Sliding windows as axes: pooling and convolutions of one channel at a time become sums over a window's places."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.graph.windows import windows
from jaxgk.loops.expr import BOOL, DTYPES, held_as, identity
from jaxgk.ops.accumulations import REDUCERS
from jaxgk.ops.atoms import shape, size
from jaxgk.planning import matmul

_POOLS = {"reduce_window_sum": "add", "reduce_window_max": "max", "reduce_window_min": "min"}
Ints = Any  # a sequence, or an array


def _filled_out(x: jax.Array, fill: Any, padding: Sequence[Ints], dilation: Ints) -> jax.Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, fill, config) if np.any(config) else x


def _padded(x: jax.Array, how: str, padding: Sequence[Ints], dilation: Ints) -> jax.Array:
    return _filled_out(x, x.dtype.type(identity(how, x.dtype).constant), padding, dilation)


def _taps(x: jax.Array, window: Ints, dilation: Ints, strides: Ints, counts: Ints) -> jax.Array:
    """For each place in the window, the element there of all the windows, of which there are `counts`.

    The result has an axis for each dimension of the window that is longer than 1, and then those of `x`.
    """
    sliding = [d for d in range(x.ndim) if window[d] > 1]
    slides = tuple((d, int(window[d]), int(dilation[d])) for d in sliding)
    return windows(x, slides, *(tuple(map(int, numbers)) for numbers in ([0] * x.ndim, strides, counts)))


def places_in_windows(x: jax.Array, fill: Any, counts: Ints, **params: Any) -> jax.Array:
    """The taps of a `reduce_window` with these parameters."""
    padded = _filled_out(x, fill, params["padding"], params["base_dilation"])
    return _taps(padded, params["window_dimensions"], params["window_dilation"], params["window_strides"], counts)


def _pool(how: str, counts: Ints, x: jax.Array, **params: Any) -> jax.Array:
    wide = x.astype(held_as(x.dtype))
    taps = places_in_windows(wide, wide.dtype.type(identity(how, wide.dtype).constant), counts, **params)
    return REDUCERS[how](taps, range(taps.ndim - x.ndim)).astype(x.dtype)


def _places(sides: Ints, dims: Sequence[int]) -> jax.Array:
    """The number of each place of a window whose axes are the first of `dims`."""
    numbers = (lax.broadcasted_iota(np.int32, dims, n) * math.prod(sides[n + 1 :]) for n in range(len(sides)))
    return sum(numbers, lax.full(dims, 0, np.int32))


def _chosen(taps: jax.Array, count: int, how: str) -> jax.Array:
    """Each window's best place, as XLA finds it: the first, unless a later one beats it. A NaN starts it afresh."""
    axes, places = range(count), _places(taps.shape[:count], taps.shape)
    last = math.prod(taps.shape[:count]) - 1
    counts = places > lax.expand_dims(lax.reduce_max(jnp.where(taps != taps, places, -1), axes), axes)
    best = REDUCERS[how](jnp.where(counts, taps, taps.dtype.type(identity(how, taps.dtype).constant)), axes)
    chosen = lax.reduce_min(jnp.where(counts & (taps == lax.expand_dims(best, axes)), places, last), axes)
    return chosen.astype(np.min_scalar_type(-last - 1))


def _unpool(source: jax.Array, x: jax.Array, *, select_prim: Any, padding: Sequence[Ints], **params: Any) -> jax.Array:
    """Each window's `source` goes to its best element.

    Element `q * stride + r` is at place `r + u * stride` of window `q - u`, so it sums over `u`.
    """
    window, strides, ones = np.array(params["window_dimensions"]), np.array(params["window_strides"]), [1] * x.ndim
    how, low = "max" if select_prim is lax.ge_p else "min", np.array([before for before, _ in padding])
    taps = _taps(_padded(x, how, padding, ones), window, ones, strides, source.shape)
    chosen = _chosen(taps, taps.ndim - x.ndim, how)
    overlaps, periods = -(-window // strides), -(-(low + x.shape) // strides)
    margins = np.stack([overlaps - 1, periods - source.shape], 1).tolist()
    wide, chosen = (
        _taps(_padded(array, "add", margins, ones), overlaps, ones, ones, periods)
        for array in (source.astype(held_as(source.dtype)), chosen)
    )
    count, overlapping = wide.ndim - x.ndim, np.flatnonzero(overlaps > 1).tolist()
    dims = (*wide.shape[:count], *np.stack([periods, strides], 1).ravel().tolist())
    number, is_real = lax.full(dims, 0, np.int32), lax.full(dims, True)
    for d in range(x.ndim):
        place = lax.broadcasted_iota(np.int32, dims, count + 2 * d + 1)
        if d in overlapping:
            place += (int(overlaps[d]) - 1 - lax.broadcasted_iota(np.int32, dims, overlapping.index(d))) * int(
                strides[d]
            )
        number = number * int(window[d]) + place
        is_real = is_real & (place < window[d]) if window[d] % strides[d] else is_real
    wide, chosen = (lax.broadcast_in_dim(a, dims, [*range(count), *range(count, len(dims), 2)]) for a in (wide, chosen))
    total = lax.reduce_sum(jnp.where(is_real & (chosen == number), wide, 0), range(count))
    return lax.slice(total.reshape(periods * strides), low.tolist(), (low + x.shape).tolist()).astype(source.dtype)


def _convolve(result: Any, image: jax.Array, weights: jax.Array, **params: Any) -> jax.Array:
    """The window's places are the weights', or, as in their gradient, the result's."""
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
    sides, outputs = [weights.shape[d] for d in of_weights[2:]], [result.shape[d] for d in of_result[2:]]
    weights, in_memory = weights.astype(wide), np.argsort(places)
    if _is_depthwise(result.shape, image.shape, params):
        window[places], counts[places] = sides, outputs
        taps = _taps(image, window, spread, strides, counts)
        count = taps.ndim - image.ndim
        factors = weights.transpose(*np.take(of_weights[2:], in_memory), *of_weights[:2]).reshape(
            *taps.shape[:count], -1
        )
        factors = lax.broadcast_in_dim(factors, taps.shape, (*range(count), count + of_image[1]))
        total = lax.reduce_sum(taps * factors, range(count)).transpose(of_image)
    else:
        window[places], counts[places] = outputs, sides
        taps = _taps(image, window, strides, spread, counts)
        count, aligned = taps.ndim - image.ndim, weights.transpose(np.array(of_weights)[np.argsort(of_image)])
        sums = lax.reduce_sum(taps * aligned, [count + d for d in range(image.ndim) if d != of_image[0]])
        total = sums.reshape(1, *np.take(outputs, in_memory), -1).transpose(0, -1, *(1 + np.argsort(in_memory)))
    return total.transpose(np.argsort(of_result)).astype(result.dtype)


def _is_depthwise(result: Ints, image: Ints, params: dict[str, Any]) -> bool:
    of_image, _, of_result = params["dimension_numbers"]
    return (
        image[of_image[1]] == result[of_result[1]] == params["feature_group_count"] and params["batch_group_count"] == 1
    )


def _is_depthwise_gradient(result: Ints, image: Ints, params: dict[str, Any]) -> bool:
    of_image, _, of_result = params["dimension_numbers"]
    return (
        image[of_image[0]] == result[of_result[1]] == params["batch_group_count"] and params["feature_group_count"] == 1
    )


def as_grid(starts: Sequence[Sequence[int]]) -> tuple[tuple[int, int, int], ...] | None:
    """The slides that go through some points in order, if there are any."""
    points, slides = np.array(starts), list[tuple[int, int, int]]()
    while len(points) > 1:
        step = points[1] - points[0]
        is_off = (points != points[0] + np.arange(len(points))[:, None] * step).any(1)
        count = int(is_off.argmax()) or len(points)
        if np.count_nonzero(step) != 1 or len(points) % count:
            return None
        if (np.diff(points.reshape(-1, count, len(step)), axis=1) != step).any():
            return None
        slides.insert(0, (int(np.flatnonzero(step)[0]), count, int(step.sum())))
        points = points[::count]
    return tuple(slides)


def stacked_slices(x: jax.Array, slides: tuple, first: tuple, strides: tuple, dims: tuple, axis: int) -> jax.Array:
    """Slices of one array whose starts make a grid, stacked along a new axis."""
    return jnp.moveaxis(windows(x, slides, first, strides, dims).reshape(-1, *dims), 0, axis)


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
        image, _, result = map(shape, atoms)
        if _is_mostly_padding(eqn):
            return functools.partial(_exchanged, result)
        is_thin = _is_depthwise(result, image, params) or _is_depthwise_gradient(result, image, params)
        is_plain = all(atom.aval.dtype == atoms[0].aval.dtype for atom in atoms)
        return functools.partial(_convolve, atoms[2].aval) if is_thin and is_plain else None
    return functools.partial(_pool, _POOLS[name], shape(atoms[-1])) if name in _POOLS else _unpool
