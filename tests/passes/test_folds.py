"""Primitives that become loops in kernels: samplers, iterated functions, and reducers of the user's own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.loops import tree
from tests.helpers import assert_close, kernels, normal, whole, wide


def in_kernels(function, *args):
    lowered = jaxgk.optimize(function, backend="kernels").lower(*args)
    assert not any(f"stablehlo.{name}" in lowered.as_text() for name in ("while", "reduce"))
    return lowered.compile()(*args)


SAMPLERS = {
    "gamma": jax.random.gamma,
    "dirichlet": lambda key, a: jax.random.dirichlet(key, a.reshape(-1, 4)),
    "poisson": jax.random.poisson,
    "binomial": lambda key, a: jax.random.binomial(key, jnp.ceil(9 * a), 0.3),
    "gamma_gradient": lambda key, a: jax.grad(lambda a: jax.random.gamma(key, a).sum())(a),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.slow
def test_samplers_draw_what_jit_draws(name):
    args = jax.random.key(0), np.exp(normal(400) * 1.5)
    assert_close(in_kernels(SAMPLERS[name], *args), jax.jit(SAMPLERS[name])(*args), 1e-3)


@pytest.mark.parametrize("function", [lax.igamma, lax.igammac, lambda a, x: lax.betainc(a, a[::-1], x / (1 + x))])
def test_incomplete_functions(function):
    a, x = np.exp(normal(2, 300))
    a[0], x[1], x[2] = np.nan, 0, -3
    with jax.enable_x64():
        expected = function(*wide((a, x)))
    np.testing.assert_allclose(in_kernels(function, a, x), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((5,), 0), ((1001,), 0), ((70, 90), 1), ((3, 777, 2), 1)])
@pytest.mark.parametrize("reverse", [False, True])
def test_running_logsumexp(shape, axis, reverse):
    x, flip = normal(*shape) * 30, (lambda x: np.flip(x, axis)) if reverse else lambda x: x
    x.flat[:2] = x.flat[-2:] = -np.inf
    got = in_kernels(lambda x: lax.cumlogsumexp(x, axis, reverse), x)
    np.testing.assert_allclose(got, flip(np.logaddexp.accumulate(flip(wide(x)), axis)), rtol=1e-6, atol=1e-6)


def test_running_logsumexp_keeps_infinity_and_nan():
    x = np.float32([0, np.inf, np.inf, 1, np.nan, 2])
    np.testing.assert_array_equal(in_kernels(lax.cumlogsumexp, x), [0, np.inf, np.inf, np.inf, np.nan, np.nan])


def first_best(old, new):
    return jax.tree.map(lambda a, b: lax.select(new[0] > old[0], b, a), old, new)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)])
def test_own_reducer_of_several_arrays(axes):
    def function(x, y):
        return lax.reduce((x, y), (-np.inf, 0), first_best, axes)

    args = whole(3, 20, 4), whole(3, 20, 4, dtype="int32", seed=1)
    chex.assert_trees_all_equal(in_kernels(function, *args), jax.jit(function)(*args))


@pytest.mark.parametrize("start", [-np.inf, 2.0])
def test_own_reducer_over_windows(start):
    def function(x):
        return lax.reduce_window(x, start, jnp.logaddexp, (3, 4), (2, 1), [(1, 1), (2, 0)], (2, 1), (1, 2))

    assert_close(in_kernels(function, normal(21, 30)), jax.jit(function)(normal(21, 30)))


def test_small_window_with_any_start_needs_no_loop():
    def function(x):
        return lax.reduce_window(x, np.float32(0), lax.max, (3, 3), (1, 1), "SAME")

    x = whole(50, 60, low=-9)
    assert_close(
        in_kernels(function, x), np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3)).max((2, 3), initial=0)
    )
    (kernel,) = kernels(jaxgk.explain(function, backend="kernels")(x))
    assert not any(isinstance(node, tree.Serial) for node in tree.nodes(kernel.plan.body.body))
