"""Factorisations and solves of small matrices as loops over their columns. A batch takes each step together."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.ops.atoms import shape

LARGEST = 32  # side; beyond it, LAPACK's blocked routines are as fast as a vector of matrices
_TYPES = tuple(map(np.dtype, ("f4", "f8", "c8", "c16")))


def _at(x: Any, position: Any, axis: int) -> Any:
    return lax.dynamic_index_in_dim(x, position, x.ndim + axis, keepdims=False, allow_negative_indices=False)


def _with(x: Any, value: Any, position: Any, axis: int) -> Any:
    return lax.dynamic_update_index_in_dim(x, value, position, x.ndim + axis, allow_negative_indices=False)


def _steps(count: int, step: Callable[[Any, Any], Any], state: Any, reverse: bool = False) -> Any:
    return lax.scan(lambda state, n: (step(n, state), None), state, lax.iota(np.int32, count), reverse=reverse)[0]


def _cholesky(a: Any, **_: Any) -> Any:
    """A matrix that is not positive definite gives NaN throughout."""
    rows = lax.iota(np.int32, a.shape[-1])

    def step(j: Any, state: Any) -> Any:
        lower, is_definite = state
        column = _at(a, j, -1) - (lower * _at(lower, j, -2).conj()[..., None, :]).sum(-1)
        pivot = _at(column, j, -1).real
        root = lax.sqrt(pivot)[..., None]
        column = jnp.where(rows > j, column * (1 / root), jnp.where(rows == j, root, 0))
        return _with(lower, column, j, -1), is_definite & (pivot > 0)

    lower, is_definite = _steps(len(rows), step, (jnp.zeros_like(a), jnp.ones(a.shape[:-2], bool)))
    return jnp.where(is_definite[..., None, None], lower, complex(np.nan, np.nan) if jnp.iscomplexobj(a) else np.nan)


def _triangular_solve(a: Any, b: Any, *, left_side: bool, lower: bool, transpose_a: bool, **params: Any) -> Any:
    a = a.conj() if params["conjugate_a"] else a
    a, lower = (a.mT, not lower) if transpose_a == left_side else (a, lower)
    b, columns = b if left_side else b.mT, lax.iota(np.int32, a.shape[-1])

    def step(i: Any, x: Any) -> Any:
        row, is_known = _at(a, i, -2), columns < i if lower else columns > i
        rest = _at(b, i, -2) - jnp.where(is_known[:, None], row[..., None] * x, 0).sum(-2)
        return _with(x, rest if params["unit_diagonal"] else rest / _at(row, i, -1)[..., None], i, -2)

    x = _steps(len(columns), step, jnp.zeros_like(b), reverse=not lower)
    return x if left_side else x.mT


def _exchanged(x: Any, k: Any, pivot: Any) -> tuple[Any, Any]:
    """Each matrix with its row `k` and its row `pivot` exchanged, and the new row `k`."""
    rows = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 2)
    is_pivot = rows == pivot[..., None, None]
    chosen = jnp.where(is_pivot, x, -jnp.zeros((), x.dtype)).sum(-2, dtype=x.dtype)
    return jnp.where(rows == k, chosen[..., None, :], jnp.where(is_pivot, _at(x, k, -2)[..., None, :], x)), chosen


def _lu(a: Any, **_: Any) -> Any:
    """With partial pivoting. A column with no pivot is left as it is."""
    rows, columns = (lax.iota(np.int32, n) for n in a.shape[-2:])

    def step(k: Any, state: Any) -> Any:
        a, pivots, order = state
        column = _at(a, k, -1)
        sizes = jnp.where(rows >= k, abs(column.real) + abs(column.imag), -1)
        is_best = (sizes == jnp.where(sizes == sizes, sizes, -1).max(-1, keepdims=True)) & (rows >= k)
        pivot = jnp.where(is_best, rows, len(rows)).min(-1)
        pivot = jnp.where((pivot == len(rows)) | jnp.isnan(_at(sizes, k, -1)), k, pivot)
        (a, row), order = _exchanged(a, k, pivot), _exchanged(order[..., None], k, pivot)[0][..., 0]
        column, diagonal = _at(a, k, -1), _at(row, k, -1)[..., None]
        factors = jnp.where(diagonal == 0, column, column / diagonal)[..., None]
        below = jnp.where(columns == k, factors, jnp.where(columns > k, a - factors * row[..., None, :], a))
        return jnp.where(rows[:, None] > k, below, a), _with(pivots, pivot, k, -1), order

    count, batch = min(a.shape[-2:]), a.shape[:-2]
    return _steps(count, step, (a, jnp.zeros((*batch, count), np.int32), lax.broadcast(rows, batch)))


def _permutation(pivots: Any, *, permutation_size: int) -> Any:
    def step(k: Any, order: Any) -> Any:
        return _exchanged(order[..., None], k, _at(pivots, k, -1))[0][..., 0]

    return _steps(pivots.shape[-1], step, lax.broadcast(lax.iota(np.int32, permutation_size), pivots.shape[:-1]))


_ROUTINES = {"cholesky": _cholesky, "triangular_solve": _triangular_solve, "lu": _lu}


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name = eqn.primitive.name
    if name == "lu_pivots_to_permutation":
        return _permutation if eqn.params["permutation_size"] <= LARGEST else None
    if name not in _ROUTINES or eqn.invars[0].aval.dtype not in _TYPES or max(shape(eqn.invars[0])[-2:]) > LARGEST:
        return None
    return _ROUTINES[name]
