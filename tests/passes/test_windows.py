import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.graph.program import as_text
from tests.helpers import assert_close, run_kernels, whole, wide

SEEDS = range(int(os.environ.get("JAXGK_EXAMPLES", "300")) // 25)


def check(function, *args):
    """The function and its gradient are all in kernels, and exactly XLA's in float64."""

    def both(*args):
        result, back = jax.vjp(function, *args)
        return result, back(jnp.arange(result.size, dtype=result.dtype).reshape(result.shape) % 5)

    left = {item.name for item in jaxgk.explain(both, backend="kernels")(*args).left_to_xla}
    assert not any(word in name for name in left for word in ("_window", "scatter", "conv_"))
    with jax.enable_x64(True):
        expected = jax.jit(both)(*wide(args))
    assert_close(run_kernels(both, *args), expected, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    start, combine = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)][seed % 3]
    window, strides = ([1, *rng.integers(1, 4 + 3 * (seed % 4 == 0), 2).tolist(), 1] for _ in range(2))
    order, x = rng.permutation(4), whole(3, 11, 14, 17, seed=seed)
    if seed % 2:
        x[0, 3, 4], x[1, 2:6, 2:6] = np.nan, start
    window, strides, padding = np.take(window, order), np.take(strides, order), rng.choice(["SAME", "VALID"])
    check(
        lambda x: lax.reduce_window(x, start, combine, window.tolist(), strides.tolist(), padding), x.transpose(order)
    )


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.slow
def test_convolution_of_each_channel(seed):
    rng = np.random.default_rng(seed)
    layouts = [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("WCNH", "HOWI", "CHWN")][seed % 3]
    sizes = {"N": int(rng.integers(1, 4)), "H": 12, "W": 19, "C": int(rng.choice([1, 5, 16]))}
    taps = {"I": 1, "O": sizes["C"], "H": int(rng.integers(1, 5)), "W": int(rng.integers(2, 9))}
    strides, spread, dilation = (rng.choice([1, 1, 2], 2).tolist() for _ in range(3))
    padding = rng.integers(-1, 3, (2, 2)).tolist()
    check(
        lambda x, w: lax.conv_general_dilated(x, w, strides, padding, spread, dilation, layouts, sizes["C"]),
        whole(*(sizes[axis] for axis in layouts[0])),
        whole(*(taps[axis] for axis in layouts[1])),
    )


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_small_image_slides_over_large_weights(seed):
    rng = np.random.default_rng(seed)
    layouts = [("NHWC", "HWIO", "NHWC"), ("HWNC", "OHWI", "CHWN"), ("NCHW", "OIHW", "NCHW")][seed % 3]
    sizes, taps = {"N": 3, "H": 3, "W": 2, "C": 5}, {"O": 9, "H": 7, "W": 6, "I": 5}
    spread, dilation = (rng.choice([1, 1, 2], 2).tolist() for _ in range(2))
    padding = rng.integers(7, 15, (2, 2)).tolist()

    def function(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), padding, spread, dilation, layouts)

    args = whole(*(sizes[axis] for axis in layouts[0])), whole(*(taps[axis] for axis in layouts[1]))
    assert " rev" in as_text(jaxgk.explain(function, backend="kernels")(*args).jaxpr)
    with jax.enable_x64(True):
        expected = function(*wide(args))
    assert_close(run_kernels(function, *args), expected, 0)
