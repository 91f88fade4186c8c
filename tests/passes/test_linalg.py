"""Small factorisations and solves in kernels, beside LAPACK's under jit and float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from tests.test_special_values import kinds


def without_lapack(function, *args):
    lowered = jaxgk.optimize(function, backend="kernels").lower(*args)
    assert "lapack" not in lowered.as_text() and "stablehlo.while" not in lowered.as_text()
    return lowered.compile()(*args)


def matrices(count, side, condition, dtype="float32"):
    """Hermitian and positive definite."""
    parts = np.random.default_rng(side).standard_normal((2, count, side, side))
    turns = np.linalg.qr(parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0])[0]
    return ((turns * np.geomspace(1, condition, side)) @ turns.conj().mT).astype(dtype)


ROUTINES = {
    "cholesky": lambda xp, a: xp.linalg.cholesky(a),
    "inverse": lambda xp, a: xp.linalg.inv(a[..., ::-1]),
    "solve": lambda xp, a: xp.linalg.solve(a[..., ::-1], xp.ones_like(a[..., :1])),
    "log_determinant": lambda xp, a: xp.linalg.slogdet(a[..., ::-1])[1],
}


@pytest.mark.parametrize(("side", "dtype"), [(3, "float32"), (12, "float32"), (4, "complex64")])
@pytest.mark.parametrize("name", ROUTINES)
def test_as_accurate_as_lapack_when_ill_conditioned(name, side, dtype):
    def function(a):
        return ROUTINES[name](jnp, a)

    a = matrices(70, side, 1e4, dtype)
    exact = ROUTINES[name](np, a.astype(np.result_type(a, np.float64)))
    ours, theirs = (np.linalg.norm(got - exact) for got in (without_lapack(function, a), jax.jit(function)(a)))
    assert ours <= 2 * theirs + 1e-6 * np.linalg.norm(exact)


def test_pivots_are_lapacks():
    a = np.random.default_rng(0).standard_normal((50, 7, 5), np.float32)
    for got, expected in zip(without_lapack(lax.linalg.lu, a), jax.jit(lax.linalg.lu)(a), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("flags", range(0, 32, 3))
def test_forms_of_triangular_solve(flags):
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    params = {name: bool(flags >> n & 1) for n, name in enumerate(names)}
    a, b = matrices(3, 4, 3, "complex64"), matrices(3, 4, 9, "complex64")[..., ::-1]
    got = without_lapack(lambda a, b: lax.linalg.triangular_solve(a, b, **params), a, b)
    np.testing.assert_allclose(got, lax.linalg.triangular_solve(a, b, **params), rtol=1e-4, atol=1e-4)


def test_what_is_not_definite_gives_nan_and_spares_its_neighbours():
    a = matrices(4, 3, 10)
    a[1], a[2, 2, 2] = 0, -1
    np.testing.assert_array_equal(kinds(without_lapack(jnp.linalg.cholesky, a)), kinds(jnp.linalg.cholesky(a)))


def test_singular_and_nan_matrices_give_no_finite_inverse():
    a = matrices(4, 4, 10)
    a[1], a[2, :, 1], a[3, 1, 2] = 0, 0, np.nan

    def function(a):
        return jnp.isfinite(jnp.linalg.inv(a)).all((1, 2)), jnp.linalg.slogdet(a)[1]

    np.testing.assert_array_equal(kinds(without_lapack(function, a)), kinds(jax.jit(function)(a)))
