import functools

import jax
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_close, fused, rewritten, run_kernels, whole

KINDS = {lax.cumsum: np.add, lax.cumprod: np.multiply, lax.cummax: np.maximum, lax.cummin: np.minimum}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("function", "shape", "axis", "dtype"),
    [
        (lax.cumsum, (3, 5000), 1, "float32"),
        (lax.cumsum, (67, 20), 0, "int32"),
        (lax.cumsum, (1, 17, 3), 1, "float32"),
        (lax.cumprod, (5, 16), 1, "int32"),
        (lax.cummax, (300,), 0, "int8"),
        (lax.cummin, (2, 33, 17), 1, "bfloat16"),
    ],
)
@pytest.mark.slow
def test_prefixes_are_exact_and_fused(function, shape, axis, dtype, reverse):
    def reference(x):
        flip = (lambda a: np.flip(a, axis)) if reverse else (lambda a: a)
        return flip(KINDS[function].accumulate(flip(x), axis))

    report = rewritten(
        lambda _, x: function(x, axis, reverse), whole(*shape, dtype=dtype), reference=reference, tolerance=0
    )
    assert "select_n" in fused(report)


def test_a_later_nan_or_infinity_does_not_reach_back():
    x = np.ones(100, np.float32)
    x[37], x[70] = np.inf, np.nan
    assert_close(run_kernels(lax.cumsum, x), np.cumsum(x.astype(float)), 0)


def test_half_precision_does_not_stall():
    assert run_kernels(lax.cumsum, np.ones(4096, "bfloat16"))[-1] == 4096


@pytest.mark.parametrize("reverse", [False, True])
def test_short_running_product_of_floats_keeps_its_order(reverse):
    function = functools.partial(lax.cumprod, axis=0, reverse=reverse)
    x = np.tile(np.float32([[1e30], [1e-30], [1e-30], [1e30], [1e30], [0], [1e30]]), 40)
    np.testing.assert_allclose(run_kernels(function, x), jax.jit(function)(x), 1e-6)
