"""The view in which the places of a sliding window are axes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgk.graph.program import lowering_through

Ints = tuple[int, ...]
Slides = tuple[
    tuple[int, int, int], ...
]  # for each axis of the window: the dimension it moves along, its length and step


def _gathered(x: Any, *, slides: Slides, first: Ints, strides: Ints, counts: Ints) -> Any:
    sides, spans = (
        [side for _, side, _ in slides],
        [(n - 1) * step + 1 for n, step in zip(counts, strides, strict=True)],
    )
    starts = [lax.full(sides, start, np.int32) for start in first]
    for axis, (dimension, _, step) in enumerate(slides):
        starts[dimension] += lax.broadcasted_iota(np.int32, sides, axis) * step
    numbers = lax.GatherDimensionNumbers(tuple(range(len(sides), len(sides) + x.ndim)), (), tuple(range(x.ndim)))
    slices = lax.gather(x, jnp.stack(starts, -1), numbers, spans, mode="clip")
    return lax.slice(slices, [0] * slices.ndim, slices.shape, [*[1] * len(sides), *strides])


windows_p = Primitive("windows")
windows_p.def_impl(_gathered)
windows_p.def_abstract_eval(lambda x, *, slides, counts, **_: ShapedArray((*(s[1] for s in slides), *counts), x.dtype))
mlir.register_lowering(windows_p, lowering_through(_gathered, multiple_results=False))


def windows(x: Any, slides: Slides, first: Ints, strides: Ints, counts: Ints) -> Any:
    """For each place in the window, the strided slice of `counts` elements that begins that far from `first`."""
    return windows_p.bind(x, slides=slides, first=first, strides=strides, counts=counts)
