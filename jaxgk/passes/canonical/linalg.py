"""Factorisations and solves of small matrices as loops over their columns. A batch takes each step together."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk import compat
from jaxgk.ops.atoms import shape, size
from jaxgk.passes.canonical import orthogonal
from jaxgk.passes.canonical.steps import at, mapped, put, steps

LARGEST = 32  # side; beyond it, LAPACK's blocked routines are as fast as a vector of matrices
# Operations for each element and column. Whole rows are worked on and masked, which takes more than LAPACK does.
_EFFORT = {"cholesky": 1 / 3, "eigh": 8, "qr": 2, "geqrf": 2}
WORK_PER_MATRIX, WORK_PER_CALL = 12_000, 100_000  # that fit in the time which LAPACK loses on each
_TYPES = tuple(map(np.dtype, ("f4", "f8", "c8", "c16")))


def _cholesky(a: Any, **_: Any) -> Any:
    """A matrix that is not positive definite gives NaN throughout."""
    rows = lax.iota(np.int32, a.shape[-1])

    def step(j: Any, state: Any) -> Any:
        lower, is_definite = state
        column = at(a, j, -1) - (lower * at(lower, j, -2).conj()[..., None, :]).sum(-1)
        pivot = at(column, j, -1).real
        root = lax.sqrt(pivot)[..., None]
        column = jnp.where(rows > j, column * (1 / root), jnp.where(rows == j, root, 0))
        return put(lower, column, j, -1), is_definite & (pivot > 0)

    lower, is_definite = steps(len(rows), step, (jnp.zeros_like(a), jnp.ones(a.shape[:-2], bool)))
    return jnp.where(is_definite[..., None, None], lower, complex(np.nan, np.nan) if jnp.iscomplexobj(a) else np.nan)


def _triangular_solve(a: Any, b: Any, *, left_side: bool, lower: bool, transpose_a: bool, **params: Any) -> Any:
    a = a.conj() if params["conjugate_a"] else a
    a, lower = (a.mT, not lower) if transpose_a == left_side else (a, lower)
    b, columns = b if left_side else b.mT, lax.iota(np.int32, a.shape[-1])

    def step(i: Any, x: Any) -> Any:
        row, is_known = at(a, i, -2), columns < i if lower else columns > i
        rest = at(b, i, -2) - jnp.where(is_known[:, None], row[..., None] * x, 0).sum(-2)
        return put(x, rest if params["unit_diagonal"] else rest / at(row, i, -1)[..., None], i, -2)

    x = steps(len(columns), step, jnp.zeros_like(b), reverse=not lower)
    return x if left_side else x.mT


def _exchanged(x: Any, k: Any, pivot: Any) -> tuple[Any, Any]:
    """Each matrix with its row `k` and its row `pivot` exchanged, and the new row `k`."""
    rows = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 2)
    is_pivot = rows == pivot[..., None, None]
    chosen = jnp.where(is_pivot, x, -jnp.zeros((), x.dtype)).sum(-2, dtype=x.dtype)
    return jnp.where(rows == k, chosen[..., None, :], jnp.where(is_pivot, at(x, k, -2)[..., None, :], x)), chosen


def _lu(a: Any, **_: Any) -> Any:
    """With partial pivoting. A column with no pivot is left as it is."""
    rows, columns = (lax.iota(np.int32, n) for n in a.shape[-2:])

    def step(k: Any, state: Any) -> Any:
        a, pivots, order = state
        column = at(a, k, -1)
        sizes = jnp.where(rows >= k, abs(column.real) + abs(column.imag), -1)
        is_best = (sizes == jnp.where(sizes == sizes, sizes, -1).max(-1, keepdims=True)) & (rows >= k)
        pivot = jnp.where(is_best, rows, len(rows)).min(-1)
        pivot = jnp.where((pivot == len(rows)) | jnp.isnan(at(sizes, k, -1)), k, pivot)
        (a, row), order = _exchanged(a, k, pivot), _exchanged(order[..., None], k, pivot)[0][..., 0]
        column, diagonal = at(a, k, -1), at(row, k, -1)[..., None]
        factors = jnp.where(diagonal == 0, column, column / diagonal)[..., None]
        below = jnp.where(columns == k, factors, jnp.where(columns > k, a - factors * row[..., None, :], a))
        return jnp.where(rows[:, None] > k, below, a), put(pivots, pivot, k, -1), order

    count, batch = min(a.shape[-2:]), a.shape[:-2]
    return steps(count, step, (a, jnp.zeros((*batch, count), np.int32), lax.broadcast(rows, batch)))


def _permutation(pivots: Any, *, permutation_size: int) -> Any:
    def step(k: Any, order: Any) -> Any:
        return _exchanged(order[..., None], k, at(pivots, k, -1))[0][..., 0]

    return steps(pivots.shape[-1], step, lax.broadcast(lax.iota(np.int32, permutation_size), pivots.shape[:-1]))


def _tridiagonal(below: Any, diagonal: Any, above: Any, b: Any) -> Any:
    """With partial pivoting, which gives each row of the upper factor three elements. A singular system gives NaN."""

    def eliminate(old: Any, new: Any) -> Any:
        is_kept = abs(old[0].real) + abs(old[0].imag) >= abs(new[0].real) + abs(new[0].imag)
        pivot, other = ([jnp.where(flag, *pair) for pair in zip(old, new, strict=True)] for flag in (is_kept, ~is_kept))
        _, first, second, right = (y - other[0] / pivot[0] * x for x, y in zip(pivot, other, strict=True))
        return (first, second, zero, right), pivot

    def substitute(known: Any, row: Any) -> Any:
        x = (row[3] - row[1] * known[0] - row[2] * known[1]) / row[0]
        return (x, known[0], known[2] | (row[0] == 0)), x

    zero, above = jnp.zeros((), b.dtype), jnp.where(lax.iota(np.int32, len(b)) == len(b) - 1, 0, above)
    # A last row of zeros is never the pivot, and brings the real last one out.
    later = tuple(lax.pad(x, zero, [(-1, 1, 0), *[(0, 0, 0)] * (x.ndim - 1)]) for x in (below, diagonal, above, b))
    rows = lax.scan(eliminate, (diagonal[0], above[0], zero, b[0]), later)[1]
    (_, _, is_singular), x = lax.scan(
        substitute, (jnp.zeros_like(b[0]), jnp.zeros_like(b[0]), False), rows, reverse=True
    )
    return jnp.where(is_singular, complex(np.nan, np.nan) if jnp.iscomplexobj(b) else np.nan, x)


_OF_SMALL: dict[str, Callable[..., Any]] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve, "lu": _lu}
_OF_NARROW = {name: getattr(orthogonal, name) for name in ("geqrf", "ormqr", "householder_product")}


def _is_quicker_in_lapack(eqn: JaxprEqn) -> bool:
    (*batch, _, columns), written = shape(eqn.invars[0]), size(eqn.outvars[0])
    work = _EFFORT.get(eqn.primitive.name, 1) * columns * written
    return work > math.prod(batch) * WORK_PER_MATRIX + WORK_PER_CALL


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name, params = eqn.primitive.name, eqn.params
    if name == "lu_pivots_to_permutation":
        return _permutation if params["permutation_size"] <= LARGEST else None
    if name not in (*_OF_SMALL, *_OF_NARROW, "qr", "eigh", "tridiagonal_solve"):
        return None
    if eqn.invars[0].aval.dtype not in _TYPES or not all(map(size, eqn.invars)):
        return None
    if name == "tridiagonal_solve":
        solve = mapped(_tridiagonal, len(shape(eqn.invars[0])) - 1)
        return None if params.get("perturb_singular") else lambda *operands, **_: solve(*operands)
    rows, columns = shape(eqn.invars[0])[-2:]
    if _is_quicker_in_lapack(eqn):
        return None
    if name == "qr":
        is_narrow = max(columns, shape(eqn.outvars[0])[-1]) <= LARGEST
        return compat.lowering_function(eqn, None) if is_narrow and not params["pivoting"] else None
    if name == "eigh":
        wants_values = isinstance(eqn.outvars[0], compat.DropVar) and shape(eqn.outvars[1])[-1] == rows
        return orthogonal.eigh if wants_values and rows <= LARGEST else None
    return None if columns > LARGEST else _OF_NARROW.get(name) or (_OF_SMALL[name] if rows <= LARGEST else None)
