"""What stands for some primitives inside a kernel with loops, where XLA is not at hand to run them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk import compat
from jaxgk.graph.barriers import unfilled
from jaxgk.loops.expr import identity
from jaxgk.ops import pairs, rules
from jaxgk.ops.accumulations import ARG_REDUCTIONS, REDUCTIONS, SCATTERS, domain, updates_of
from jaxgk.ops.atoms import size
from jaxgk.passes.canonical import folds, linalg, order, sampling
from jaxgk.passes.canonical.steps import mapped

_PASSING = ("optimization_barrier", "random_clone", "after")
_ITERATED = ("igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta", "random_gamma_grad")


def _filled(aval: Any, value: Any, *_: Any, **__: Any) -> Any:
    return lax.full(aval.shape, value, aval.dtype)


def _of_nothing(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """For an equation that has an empty operand."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name in REDUCTIONS:
        return functools.partial(_filled, result, identity(REDUCTIONS[name], pairs.part_type(result.dtype)).constant)
    if name == "concatenate":
        return lambda *pieces, dimension: lax.concatenate([piece for piece in pieces if piece.size], dimension)
    if name == "pad":
        return lambda _, value, **__: lax.broadcast(value, result.shape)
    return (lambda operand, *_, **__: operand) if name in SCATTERS and not size(updates_of(eqn)) else None


def _piece_by_piece(aval: Any, *pieces: Any, dimension: int | None = None, axis: int = 0) -> Any:
    whole, start, along = unfilled(aval), 0, axis if dimension is None else dimension
    for piece in pieces:
        piece = lax.expand_dims(piece, [along]) if dimension is None else piece
        whole, start = lax.dynamic_update_slice_in_dim(whole, piece, start, along), start + piece.shape[along]
    return whole


def of_many_pieces(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """Each piece is written to its place by whatever computes it."""
    is_wide = eqn.primitive.name in ("concatenate", "stack") and rules.has_too_many_pieces(eqn)
    is_plain = is_wide and not pairs.is_key(eqn.outvars[0].aval.dtype)
    return functools.partial(_piece_by_piece, eqn.outvars[0].aval) if is_plain else None


def _first_best(name: str, x: Any, *, axes: tuple[int, ...], index_dtype: Any) -> Any:
    """The first NaN, or else the first best value, in two passes."""
    best = (jnp.max if name == "argmax" else jnp.min)(x, axes, keepdims=True)
    positions = lax.broadcasted_iota(np.int32, x.shape, axes[0])
    return jnp.where((x == best) | (x != x), positions, x.shape[axes[0]] - 1).min(axes).astype(index_dtype)


def _platform(target: str, *, platforms: Any) -> Any:
    named = [number for number, names in enumerate(platforms) if target in (names or ())]
    return np.int32(named[0] if named else list(platforms).index(None))


def _keeps_every_bit(eqn: JaxprEqn) -> bool:
    info = jax.dtypes.finfo(eqn.outvars[0].aval.dtype)
    return eqn.params["exponent_bits"] >= info.nexp and eqn.params["mantissa_bits"] >= info.nmant


def _element_by_element(function: Callable[..., Any], *operands: Any, **_: Any) -> Any:
    """JAX iterates a whole array until its slowest element is done."""
    arrays = jnp.broadcast_arrays(*operands)
    return mapped(function, 1)(*(x.ravel() for x in arrays)).reshape(arrays[0].shape)


def _as_a_loop(eqn: JaxprEqn) -> Callable[..., Any] | None:
    if eqn.primitive.name in _ITERATED and (function := compat.lowering_function(eqn, None)):
        return functools.partial(_element_by_element, function)
    if eqn.primitive.name in ("random_gamma", "random_poisson"):
        return sampling.on_words(eqn)
    return linalg.expansion(eqn) or folds.expansion(eqn)


def of_empty(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """Zeros, as XLA gives on the CPU. A kernel makes those for itself, and need not copy them."""
    aval = eqn.outvars[0].aval
    return functools.partial(_filled, aval, 0) if isinstance(aval.dtype, np.dtype) else None


def expansion(eqn: JaxprEqn, target: str) -> Callable[..., Any] | None:
    name = eqn.primitive.name
    if not any(map(size, eqn.outvars)) or eqn.effects:
        return None
    if not all(map(size, eqn.invars)) and (found := _of_nothing(eqn)):
        return found
    if name in _PASSING or (name == "reduce_precision" and _keeps_every_bit(eqn)):
        return lambda *operands, **_: operands[: len(eqn.outvars)]
    if name in ("empty", "empty2"):
        return of_empty(eqn)
    if name == "platform_index":
        return functools.partial(_platform, target)
    if found := of_many_pieces(eqn):
        return found
    if name in ARG_REDUCTIONS and domain(eqn).terms < 2**31:
        return functools.partial(_first_best, name)
    return _as_a_loop(eqn)


def becomes_a_loop(eqn: JaxprEqn) -> bool:
    return bool(any(map(size, eqn.outvars)) and (_as_a_loop(eqn) or order.is_by_words(eqn)))
