"""Where jit and eager JAX agree on a NaN, an infinity or a signed zero, so must kernels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from tests.helpers import native_calls, normal, run_kernels, wide

VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e30, -1e30, np.inf, -np.inf, np.nan]
X, Y = np.array(list(itertools.product(VALUES, repeat=2)), np.float32).T
ROWS = np.array(list(itertools.product([0.0, -0.0, -1.0, 2.0, np.inf, -np.inf, np.nan], repeat=3)), np.float32)
UNARY = "abs neg sign floor ceil round sqrt rsqrt cbrt square exp exp2 expm1 log log1p logistic tanh erf erfc erf_inv"
UNARY += " sin cos tan asin acos atan sinh cosh asinh acosh atanh reciprocal lgamma digamma"


def kinds(tree):
    """A code for each element: NaN, or else its sign and whether it is zero, finite or infinite."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    parts = [part for x in arrays for part in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))]
    x = np.concatenate([part.astype(np.float64).ravel() for part in parts])
    return np.where(np.isnan(x), 0, np.where(np.signbit(x), -1, 1) * (1 + (x != 0) + np.isinf(x)))


def check(function, *args, has_kernels=True):
    lowered = jaxgk.optimize(function, backend="kernels").lower(*args)
    assert native_calls(lowered) or not has_kernels
    got, jitted, eager = map(
        kinds, (lowered.compile()(*args), jax.jit(function)(*args), function(*map(jnp.asarray, args)))
    )
    np.testing.assert_array_equal(np.flatnonzero((got != jitted) & (jitted == eager)), [])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_one_value(name, dtype):
    is_rough = "gamma" in name and jax.__version_info__ < (0, 12)  # that XLA misses lgamma(1) and digamma(-0.0)
    check(
        getattr(lax, name),
        np.array(VALUES[:1] + VALUES[3:] if is_rough else VALUES, jnp.dtype(dtype)),
        has_kernels=name != "erf_inv",
    )


BINARY = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "rem", "max", "min", "pow", "atan2")},
    **{name: getattr(jnp, name) for name in ("logaddexp", "hypot", "mod", "floor_divide", "fmax", "copysign")},
    "clamp": lambda x, y: lax.clamp(y, x, abs(y)),
    "against_constants": lambda x, _: [
        f(*pair) for f in (lax.max, lax.min) for c in np.array([0, -0.0, np.nan], x.dtype) for pair in ((x, c), (c, x))
    ],
    "powers": lambda x, _: [x**p for p in (0.0, 1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5, 1.5, -1.5, 2.5, 3, -3)],
    "times_a_mask": lambda x, y: [x * (y > 0), (y > 0) * x, x.reshape(12, 12).T * (y > 0).reshape(12, 12).T],
    "times_a_broadcast_mask": lambda x, y: x.reshape(12, 12) * (y[:12] > 0),
    "gradient_through_a_mask": lambda x, y: jax.vjp(lambda v: v * (y > 0), y)[1](x),
    "neutral": lambda x, _: [x + 0.0, x - 0.0, 0.0 - x, x * 1, x * 0, x * -1, x / 1, x - x, x / x, x + -0.0],
}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_values(name, dtype):
    check(BINARY[name], X.astype(jnp.dtype(dtype)), Y.astype(jnp.dtype(dtype)))


def windows(start, combine):
    return lambda x: lax.reduce_window(x, start, combine, (1, 2), (1, 1), "VALID")


def scattered(how):
    return lambda x: getattr(x[:, 0].at[np.arange(x[:, 1:].size) // (x.shape[1] - 1)], how)(x[:, 1:].ravel())


ALONG_ROWS = {
    **{name: lambda x, name=name: getattr(jnp, name)(x, 1) for name in ("sum", "prod", "argmax", "argmin")},
    **{name: lambda x, name=name: getattr(lax, name)(x, 1) for name in ("cumsum", "cumprod", "cummax", "cummin")},
    **{f"scatter_{how}": scattered(how) for how in ("add", "max", "min", "multiply")},
    "window_sum": windows(0.0, lax.add),
    "window_max": windows(-np.inf, lax.max),
    "softmax": jax.nn.softmax,
    "logsumexp": lambda x: jax.nn.logsumexp(x, 1),
    "dot": lambda x: x @ jnp.ones(x.shape[1]),
    "masked_dot": lambda x: jax.vmap(jnp.dot)(x, x < 3),
}


@pytest.mark.parametrize("repeats", [1, pytest.param(3, marks=pytest.mark.slow), 23])
@pytest.mark.parametrize("name", ALONG_ROWS)
def test_reductions(name, repeats):
    check(ALONG_ROWS[name], np.tile(ROWS, (1, repeats)), has_kernels="prod" not in name and "multiply" not in name)


@pytest.mark.parametrize("repeats", [1, 3, 23])
@pytest.mark.parametrize("function", [jnp.max, jnp.min])
def test_extremum_of_a_long_row_is_that_of_its_distinct_values(function, repeats):
    """XLA's library does not order the zeros of a long one."""
    got = run_kernels(lambda x: function(x, 1), np.tile(ROWS, (1, repeats)))
    pair = lax.max if function is jnp.max else lax.min
    np.testing.assert_array_equal(kinds(got), kinds(pair(pair(*ROWS.T[:2]), ROWS[:, 2])))


COMPLEX = {
    **{name: getattr(jnp, name) for name in ("exp", "square", "abs", "conj", "negative", "log", "sqrt")},
    "quotient": lambda z: z[:, None] / z if jax.__version_info__ >= (0, 12) else 1 / z,
    "power": lambda z: abs(z[:, None] ** jnp.array([0, 1, -1, 0.5, 1j, 2 - 1j, np.inf, np.nan])),
    "whole_powers": lambda z: [z**n for n in (0, 1, 2, 3, -1, -2)],
    "equality": lambda z: ((z[:, None] == z) + 2 * (z[:, None] != z)) * 1.0,
    "conjugate_of_a_real": lambda z: lax.conj(z.real),
    "turn": lambda z: jnp.exp(1j * z.real),
    "times_itself": lambda z: z * z[::-1],
    "times_a_real": lambda z: z * z.real[::-1],
    "times_a_mask": lambda z: z * (z.real[::-1] > 0),
    "sum": lambda z: z.reshape(-1, 3).sum(1) + z[::3],
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_functions(name):
    z = np.stack([X, Y], 1).copy().view(np.complex64).ravel()
    if jax.__version_info__ < (0, 12) and name in ("exp", "abs"):  # that XLA gives NaN where C gives an infinity
        z = z[np.isfinite(X) | np.isfinite(Y)]
    check(COMPLEX[name], z)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.log(jnp.exp(x)),
        lambda x: jnp.exp(x) / jnp.exp(x - 1),
        lambda x: jnp.exp(x) * jnp.exp(1 - x),
        lambda x: jnp.exp(x) ** (1 / x),
        lambda x: jnp.log(x**x),
        lambda x: jnp.sqrt((x * 1e30) ** 2),
    ],
)
def test_overflow_that_this_xla_simplifies_away(function):
    x = np.linspace(100, 200, 8192, dtype=np.float32)
    np.testing.assert_allclose(jaxgk.optimize(function)(x), jax.jit(function)(x), rtol=1e-4)


@pytest.mark.parametrize("function", [jnp.prod, lambda x: jnp.ones(2).at[jnp.zeros(len(x), int)].multiply(x)[0]])
def test_product_does_not_overflow_in_one_lane_and_underflow_in_another(function):
    assert jaxgk.optimize(function)(np.tile(np.float32([0.25, 4]), 4096)) == 1


def test_masked_logits_give_a_finite_cross_entropy():
    logits, labels = normal(64, 512), np.arange(64) % 100
    logits[:, 256:] = -np.inf

    def loss(logits):
        return -(jax.nn.log_softmax(logits) * (labels[:, None] == jnp.arange(512))).sum(1).mean()

    with jax.enable_x64():
        expected = jax.jit(jax.value_and_grad(loss))(wide(logits))
    for got, exact in zip(run_kernels(jax.value_and_grad(loss), logits, backend="auto"), expected, strict=True):
        np.testing.assert_allclose(got, exact, rtol=1e-4, atol=1e-7, equal_nan=False)


def test_float_powers_with_constant_exponents_need_no_pow():
    x = abs(normal(8192)) + 1
    for exponent in (2.0, 3.0, 0.5, -1.0, 1.5):
        gradient = jax.grad(lambda x, exponent=exponent: (x**exponent).sum())
        assert "pow" not in {name for kernel in jaxgk.explain(gradient)(x).kernels for name in kernel.primitives}
        np.testing.assert_allclose(jaxgk.optimize(gradient)(x), exponent * wide(x) ** (exponent - 1), rtol=5e-7)
