import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgk
from tests.helpers import assert_close, normal, run_kernels, segment_sum

Z, W = (normal(70, 90, seed=seed).view(np.complex64) for seed in (0, 1))
IDS = np.random.default_rng(0).integers(0, 70, 70)


def parts(tree):
    return [part(np.asarray(leaf)) for leaf in jax.tree.leaves(tree) for part in (np.real, np.imag)]


@pytest.mark.parametrize(
    "program",
    [
        lambda xp, z, w: (z * w.conj() + 2j - z).sum(0),
        lambda xp, z, w: xp.exp(1j * z.real) * abs(w),
        lambda xp, z, w: xp.where(z.imag > 0, z[IDS].T.T * z, -w[0]),
        lambda xp, z, w: xp.concatenate([z, w * w], 1).reshape(-1)[::3] * (1 - 1j),
        lambda xp, z, w: (xp.log(z / w) + xp.sqrt(z) + z ** (w / 9) + (z + 9) ** -3, z[:3] @ w.T),
        lambda xp, z, w: xp.fft.fft(z * w) * z,
        lambda xp, z, w: segment_sum(xp, (z * w).real, IDS, 70) + 1j * segment_sum(xp, (z * w).imag, IDS, 70),
    ],
)
def test_complex_arithmetic_fuses(program):
    def function(z, w):
        return program(jnp, z, w)

    report = jaxgk.explain(function, backend="kernels")(Z, W)
    assert not {"mul", "exp", "abs", "add", "div", "log", "pow", "dot_general"} & {
        item.name for item in report.left_to_xla
    }
    assert_close(parts(run_kernels(function, Z, W)), parts(program(np, Z.astype(complex), W.astype(complex))), 1e-4)


def test_complex_scatter_and_gradient():
    def loss(z, w):
        return (abs(jax.ops.segment_sum(z[IDS] * w, IDS, 70)) ** 2).sum()

    assert_close(parts(run_kernels(jax.grad(loss), Z, W)), parts(jax.grad(loss)(Z, W)), 1e-3)


@np.errstate(over="ignore")
def test_special_values_are_those_of_jit():
    values = np.float32([0, 1, -2, 88.9, 3e38, np.inf, -np.inf, np.nan])
    z = np.stack(np.meshgrid(values, values), -1).view(np.complex64).ravel()
    finite = z[np.isfinite(z) & (abs(z.imag) < 99)]
    for function, x in ((lambda z: abs(z * 1 + 0), finite), (jnp.exp, finite)):
        for got, expected in zip(parts(run_kernels(function, x)), parts(jax.jit(function)(x)), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5)
    # An infinite part beside a NaN has an infinite size, which XLA gets wrong on jax 0.10.
    np.testing.assert_allclose(run_kernels(jnp.abs, z), np.hypot(z.real, z.imag), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_sizes_neither_overflow_nor_underflow(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(info.tiny * 2**30), np.log(info.max), 9000))
    z = np.append(sizes * np.exp(1j * rng.uniform(0, 7, 9000)), [info.max, info.tiny * 1j, 3 + 4j]).astype(dtype)
    with jax.enable_x64(True):
        got = np.asarray(run_kernels(jnp.abs, z))
    np.testing.assert_allclose(got, abs(z.astype(np.clongdouble)), rtol=1.5 * info.eps)
    assert list(got[-3:]) == [info.max, info.tiny, 5]
