"""Reductions with the user's own reducer, and `cumlogsumexp`, as loops that have vectors across the other axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.graph.program import evaluate
from jaxgk.loops.expr import DTYPES, held_as
from jaxgk.loops.index import LANES
from jaxgk.ops.accumulations import MAX_WRITTEN_OUT
from jaxgk.ops.atoms import shape, size
from jaxgk.passes.canonical.steps import at, mapped, put, steps
from jaxgk.passes.canonical.windows import places_in_windows


def _running(x: Any, start: Any, axis: int, reverse: bool) -> Any:
    """The carry is the largest term so far, and the sum of the others as a share of it. `axis` is negative."""

    def step(position: Any, state: Any) -> Any:
        (largest, rest, totals), term = state, at(x, position, axis)
        share = lax.exp(jnp.where(term == largest, 0, -abs(term - largest)))
        largest, rest = lax.max(largest, term), jnp.where(term > largest, (rest + 1) * share, rest + share)
        return largest, rest, put(totals, largest + lax.log1p(rest), position, axis)

    return steps(x.shape[axis], step, (start, jnp.zeros_like(start), jnp.zeros_like(x)), reverse)[2]


def _cumlogsumexp(narrow: Any, *, axis: int, reverse: bool) -> Any:
    x, length = narrow.astype(held_as(narrow.dtype)), narrow.shape[axis]
    block = length if x.size >= 4 * LANES * length or length <= LANES**2 else math.isqrt(length)
    count, others = -(-length // block), (*x.shape[:axis], *x.shape[axis + 1 :])
    if count == 1:
        return _running(x, jnp.full(others, -np.inf, x.dtype), axis - x.ndim, reverse).astype(narrow.dtype)

    def padded(x: Any, low: int, high: int) -> Any:
        return lax.pad(x, x.dtype.type(-np.inf), [(low, high, 0) if d == axis else (0, 0, 0) for d in range(x.ndim)])

    blocks = padded(x, 0, count * block - length).reshape(*x.shape[:axis], count, block, *x.shape[axis + 1 :])
    largest = blocks.max(axis + 1, keepdims=True)
    shares = lax.exp(jnp.where(blocks == largest, 0, blocks - largest))
    totals = _cumlogsumexp(largest.squeeze(axis + 1) + lax.log(shares.sum(axis + 1)), axis=axis, reverse=reverse)
    whole = _running(blocks, padded(totals, *((-1, 1) if reverse else (1, -1))), axis - x.ndim, reverse)
    whole = whole.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return lax.slice_in_dim(whole, 0, length, axis=axis).astype(narrow.dtype)


def _folded(reducer: Callable[..., Any], terms: Sequence[Any], starts: Sequence[Any], dims: Sequence[int]) -> Any:
    """Over the axes that the terms have before their last `dims`, in order, as XLA does."""

    def fold(totals: Any, terms: Any) -> Any:
        if terms[0].ndim == len(dims):
            return mapped(reducer, len(dims))(*totals, *terms)
        if terms[0].size <= MAX_WRITTEN_OUT * math.prod(dims):  # the terms then need no array
            return functools.reduce(fold, zip(*map(jnp.unstack, terms), strict=True), totals)
        return lax.scan(lambda totals, terms: (fold(totals, terms), None), totals, terms)[0]

    return fold([lax.broadcast(start, dims) for start in starts], terms)


def _reduce(dims: Sequence[int], *operands: Any, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> Any:
    half, count = len(operands) // 2, len(dimensions)
    terms = [jnp.moveaxis(x, sorted(dimensions), range(count)) for x in operands[:half]]
    return _folded(functools.partial(evaluate, jaxpr), terms, operands[half:], dims)


def _reduce_window(dims: Sequence[int], *operands: Any, jaxpr: Any, **params: Any) -> Any:
    """Like XLA it passes over padding, which matters if the start is not the reducer's identity."""
    half = len(operands) // 2

    def reducer(*values: Any) -> list[Any]:
        *pair, is_real = values
        return [lax.select(is_real, new, old) for new, old in zip(evaluate(jaxpr, *pair), pair, strict=False)]

    arrays = *operands[:half], jnp.ones(operands[0].shape, bool)
    terms = [places_in_windows(x, x.dtype.type(0), dims, **params) for x in arrays]
    return _folded(reducer, terms, operands[half:], dims)


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name = eqn.primitive.name
    if name not in ("cumlogsumexp", "reduce", "reduce_window") or eqn.params.get("consts"):
        return None
    if not all(size(atom) and atom.aval.dtype in DTYPES for atom in eqn.invars):
        return None
    if name == "cumlogsumexp":
        return _cumlogsumexp
    if size(eqn.outvars[0]) < LANES and size(eqn.invars[0]) > LANES**2:  # too few for vectors, and XLA may reorder it
        return None
    return functools.partial(_reduce if name == "reduce" else _reduce_window, shape(eqn.outvars[0]))
