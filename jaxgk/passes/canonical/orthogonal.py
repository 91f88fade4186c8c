"""QR by Householder reflections, with LAPACK's signs, and eigenvalues by Jacobi rotations."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgk.passes.canonical.steps import at, mapped, put, steps

MAX_SWEEPS = 40  # convergence is quadratic, and takes under ten


def _largest_part(x: Any, axis: Any) -> Any:
    """To divide by, so that squares neither overflow nor vanish."""
    largest = jnp.maximum(abs(x.real), abs(x.imag)).max(axis, keepdims=True)
    return jnp.where(largest == 0, 1, largest)


def _over(x: Any, real: Any) -> Any:
    return lax.complex(x.real / real, x.imag / real) if jnp.iscomplexobj(x) else x / real


def _squared(x: Any) -> Any:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def _reflected(c: Any, vector: Any, tau: Any) -> Any:
    weights = tau[..., None] * (vector.conj()[..., None] * c).sum(-2)
    return c - vector[..., None] * weights[..., None, :]


def geqrf(a: Any) -> Any:
    rows, columns = (lax.iota(np.int32, n) for n in a.shape[-2:])

    def step(j: Any, state: Any) -> Any:
        a, taus = state
        column = jnp.where(rows >= j, at(a, j, -1), 0)
        alpha, scale = at(column, j, -1)[..., None], _largest_part(column, -1)
        beta = -jnp.copysign(scale * lax.sqrt(_squared(_over(column, scale)).sum(-1, keepdims=True)), alpha.real)
        is_done = ((column == 0) | (rows == j)).all(-1, keepdims=True) & (alpha.imag == 0)
        tau = jnp.where(is_done, 0, _over(beta - alpha, beta))[..., 0]
        vector = jnp.where(rows == j, 1, jnp.where(is_done | (rows < j), 0, column / (alpha - beta)))
        own = jnp.where(rows == j, jnp.where(is_done, alpha, beta), vector)[..., None]
        changed = jnp.where(columns == j, own, _reflected(a, vector, tau.conj()))
        return jnp.where((rows[:, None] >= j) & (columns >= j), changed, a), put(taus, tau, j, -1)

    count = min(a.shape[-2:])
    return steps(count, step, (a, jnp.zeros((*a.shape[:-2], count), a.dtype)))


def ormqr(a: Any, taus: Any, c: Any, *, left: bool, transpose: bool) -> Any:
    if not left:
        return ormqr(a, taus, c.conj().mT, left=True, transpose=not transpose).conj().mT
    rows = lax.iota(np.int32, a.shape[-2])

    def step(j: Any, c: Any) -> Any:
        vector = jnp.where(rows > j, at(a, j, -1), jnp.where(rows == j, 1, 0))
        return _reflected(c, vector, at(taus.conj() if transpose else taus, j, -1))

    return steps(taus.shape[-1], step, c, reverse=not transpose)


def householder_product(a: Any, taus: Any) -> Any:
    identity = jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype)
    return ormqr(a, taus, jnp.broadcast_to(identity, a.shape), left=True, transpose=False)


def _diagonal(a: Any) -> Any:
    return lax.slice(a.ravel(), [0], [a.size], [len(a) + 1])


def _rotated(a: Any) -> Any:
    """Zeroes the element between row k and row k + half, for each k at once. Then all rows but one move on a place."""
    half = len(a) // 2
    top, between, bottom = map(_diagonal, (a[:half, :half], a[:half, half:], a[half:, half:]))
    gap, size = (bottom.real - top.real) / 2, _squared(between)
    slope = jnp.where(size == 0, 0, 1 / (gap + jnp.copysign(lax.sqrt(gap * gap + size), gap)))
    cosine = lax.rsqrt(1 + slope * slope * size)
    sine = between * (slope * cosine)

    def turned(x: Any, sine: Any) -> Any:
        upper, lower = cosine[:, None] * x[:half], cosine[:, None] * x[half:]
        return jnp.concatenate([upper - sine[:, None] * x[half:], lower + sine.conj()[:, None] * x[:half]])

    def moved(x: Any) -> Any:
        pieces = x[:1], x[half : half + 1], x[1 : half - 1], x[half + 1 :], x[half - 1 : half]
        return jnp.concatenate(pieces) if half > 1 else x

    rows, columns = (lax.broadcasted_iota(np.int32, a.shape, d) for d in (0, 1))
    is_zeroed = (rows == columns + half) | (columns == rows + half)  # exactly, or rounding would never let it end
    return moved(moved(jnp.where(is_zeroed, 0, turned(turned(a, sine).T, sine.conj()))).T)


def _eigenvalues(a: Any) -> Any:
    side, scale = len(a), _largest_part(a, (0, 1))
    a = jnp.pad(_over(a, scale), (0, side % 2))
    is_diagonal = jnp.eye(len(a), dtype=bool)

    def goes_on(state: Any) -> Any:
        rest = jnp.where(is_diagonal, 0, _squared(state[1])).sum()
        return (state[0] < MAX_SWEEPS) & (rest > np.finfo(a.dtype).eps ** 2 / 4)

    def sweep(state: Any) -> Any:
        return state[0] + 1, steps(len(a) - 1, lambda _, a: _rotated(a), state[1])

    values = _diagonal(lax.while_loop(goes_on, sweep, (0, a))[1])[:side].real
    return jnp.where(jnp.isfinite(a).all(), jnp.sort(values) * scale[0], np.nan)


def eigh(a: Any, *, lower: bool, **_: Any) -> Any:
    """For an equation whose vectors nothing reads. Their signs would not be LAPACK's."""
    rows, columns = (lax.broadcasted_iota(np.int32, a.shape, a.ndim + d) for d in (-2, -1))
    whole = jnp.where(rows == columns, a.real, jnp.where((rows > columns) == lower, a, a.conj().mT))
    return a, mapped(_eigenvalues, a.ndim - 2)(whole)
