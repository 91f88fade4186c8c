import math

import chex
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

from tests.helpers import run_kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES = "exp exp2 expm1 log log1p tanh sin cos tan arctan arcsin arccos sinh cosh arcsinh arccosh arctanh cbrt"
UNARY = {name: (getattr(jnp, name), getattr(np, name)) for name in NAMES.split()} | {
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "erf": (lax.erf, np.vectorize(math.erf)),
    "erfc": (lax.erfc, np.vectorize(math.erfc)),
}
SPECIALS = [0.0, -0.0, 1, -1, 2, -3, 0.5, np.inf, -np.inf, np.nan]
COUNT = 10_000


def arguments(dtype, seed=0):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    everywhere = np.exp(rng.uniform(np.log(info.tiny * 8), np.log(info.max / 2), COUNT)) * rng.choice([-1, 1], COUNT)
    ranges = [rng.uniform(-end, end, COUNT) for end in (1, 12, 1.1 * np.log(info.max))]
    near = [1 + rng.normal(0, 1e-3, COUNT), np.arange(COUNT) * np.pi / 2]
    return rng.permutation(np.concatenate([everywhere, *ranges, *near, SPECIALS])).astype(dtype)


def assert_within_4_ulp(got, exact):
    got, rounded, tiny = np.asarray(got), exact.astype(got.dtype), np.finfo(got.dtype).tiny
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    normal = finite & (abs(rounded) > 4 * tiny)
    ulps = abs(got[normal] - exact[normal]) / np.spacing(abs(rounded[normal]))
    chex.assert_scalar_in(float(ulps.max()), 0, 4)
    assert (abs(got[finite & ~normal]) <= 5 * tiny).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, dtype):
    function, reference = UNARY[name]
    x = arguments(dtype)
    with jax.enable_x64(True):
        assert_within_4_ulp(run_kernels(function, x), reference(x.astype(np.longdouble)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["power", "arctan2", "fmod"])
def test_binary(name, dtype):
    x, grid = arguments(dtype), np.meshgrid(SPECIALS, SPECIALS)
    to_the_limit = np.random.default_rng(2).uniform(-1, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    a = np.concatenate([x, abs(x), grid[0].ravel()]).astype(dtype)
    b = np.concatenate([arguments(dtype, 1), to_the_limit, grid[1].ravel()]).astype(dtype)
    with jax.enable_x64(True):
        assert_within_4_ulp(run_kernels(getattr(jnp, name), a, b), getattr(np, name)(a.astype(np.longdouble), b))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["lgamma", "digamma"])
def test_gamma_functions(name, dtype):
    """They have zeros at negative arguments, where the error is held against 1."""
    x = np.concatenate([arguments(dtype)[:1500], np.linspace(0.01, 4, 1500, dtype=dtype)])
    x = x[np.isfinite(x) & ((x > 0) | (x != x.round()))]
    with jax.enable_x64(True), mpmath.workdps(30):
        got = np.asarray(run_kernels(getattr(lax, name), x))
        function = mpmath.digamma if name == "digamma" else lambda v: mpmath.loggamma(v).real
        exact = np.array([str(function(float(v))) for v in x], np.longdouble)
    assert_within_4_ulp(got[x > 0], exact[x > 0])
    assert (abs(got - exact) <= 8 * np.finfo(dtype).eps * np.maximum(abs(exact), 1))[x < 0].all()
