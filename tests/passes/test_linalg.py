"""Small factorisations and solves in kernels, beside LAPACK's under jit and float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from tests.helpers import spec, temporaries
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
    "qr": lambda xp, a: xp.concatenate(xp.linalg.qr(a[..., :0:-1]), -2),
    "eigenvalues": lambda xp, a: xp.linalg.eigvalsh(a - a[::-1]),
    "log_determinant": lambda xp, a: xp.linalg.slogdet(a[..., ::-1])[1],
}


@pytest.mark.parametrize(("side", "dtype"), [(3, "float32"), (10, "float32"), (4, "complex64")])
@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.slow
def test_as_accurate_as_lapack_when_ill_conditioned(name, side, dtype):
    def function(a):
        return ROUTINES[name](jnp, a)

    a = matrices(70, side, 1e4, dtype)
    exact = ROUTINES[name](np, a.astype(np.result_type(a, np.float64)))
    ours, theirs = (np.linalg.norm(got - exact) for got in (without_lapack(function, a), jax.jit(function)(a)))
    assert ours <= 2 * theirs + 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("function", [jnp.linalg.cholesky, jnp.linalg.inv])
def test_batch_goes_through_all_its_steps_a_few_matrices_at_a_time(function):
    assert temporaries(jaxgk.optimize(function), spec(100_000, 4, 4)) < 2**20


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


@pytest.mark.parametrize("side", [1, 2, 5, 14])
def test_eigenvalues_at_the_edges(side):
    a = matrices(6, side, 10)
    a[1], a[2], a[3], a[4] = 0, a[2] * 1e30, a[3] * 1e-30, np.ones((side, side))
    expected = np.linalg.eigvalsh(a.astype(float))
    a[5, 0, 0] = expected[5] = np.nan
    scale = np.array([1, 1, 1e30, 1e-30, 1, 1])[:, None]
    np.testing.assert_allclose(without_lapack(jnp.linalg.eigvalsh, a) / scale, expected / scale, atol=3e-5)


@pytest.mark.parametrize(("function", "side"), [(jnp.linalg.eigh, 3), (jnp.linalg.eigvalsh, 16), (jnp.linalg.inv, 32)])
def test_eigenvectors_and_larger_matrices_stay_with_lapack(function, side):
    assert "lapack" in jaxgk.optimize(function).lower(matrices(70, side, 9)).as_text()


@pytest.mark.parametrize("shape", [(2, 50, 3), (2, 3, 6)])
def test_qr_of_huge_and_of_triangular_matrices(shape):
    a = np.random.default_rng(0).standard_normal(shape, np.float32)
    a[0], a[1] = a[0] * 1e25, np.triu(a[1])
    for got, expected in zip(without_lapack(jnp.linalg.qr, a), np.linalg.qr(a.astype(float)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
def test_reflections_applied_to_another_matrix(left, transpose):
    def function(a, c):
        reflectors, taus = jnp.linalg.qr(a, "raw")
        return lax.linalg.ormqr(reflectors.mT, taus, c, left=left, transpose=transpose)

    a, c = matrices(2, 5, 3, "complex64")[..., :3], matrices(2, 5, 9, "complex64")[..., ::-1]
    np.testing.assert_allclose(without_lapack(function, a, c), jax.jit(function)(a, c), atol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 40])
def test_tridiagonal_solve_pivots(length):
    below, diagonal, above, b = np.random.default_rng(0).standard_normal((4, 20, length), np.float32)
    diagonal[0, 0] = below[1] = diagonal[1] = 0
    args = below, diagonal, above, np.stack([b, -b], -1)
    with jax.enable_x64():
        expected = lax.linalg.tridiagonal_solve(*(x.astype(float) for x in args))
    np.testing.assert_allclose(without_lapack(lax.linalg.tridiagonal_solve, *args), expected, rtol=2e-3, atol=1e-4)


def test_gradient_of_determinants_and_inverses_runs_a_few_matrices_at_a_time():
    def energy(x):
        return ((jnp.linalg.inv(x) ** 2).sum((1, 2)) + jnp.log(jnp.linalg.det(x)) ** 2).mean()

    report = jaxgk.explain(jax.grad(energy))(jax.ShapeDtypeStruct((60_000, 3, 3), "float32"))
    assert 1.5 * report.peak_bytes_after < report.peak_bytes_before


def test_map_before_lapack_is_left_to_fuse_with_its_transposition():
    report = jaxgk.explain(lambda x: jnp.linalg.cholesky(x + 1))(jax.ShapeDtypeStruct((2000, 2000), "float32"))
    assert {kernel.reason for kernel in report.kernels} == {"fuses with its neighbours in XLA"}
