"""Programs for the memory planner that have no axis to tile, or that jit cannot run at all.

`CASES[name](scale)` gives `(fn, args)`, as in `workloads.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np


def _normal(rng, *shape, std=1.0):
    return jnp.asarray(rng.standard_normal(shape, dtype=np.float32) * np.float32(std))


def batch_statistics_grad(scale=1.0):
    """24 layers that each normalise over the batch and mix the features."""

    def loss(weights, x):
        for weight in weights:
            h = x @ weight
            x = x + jax.nn.gelu((h - h.mean(0)) * jax.lax.rsqrt(h.var(0) + 1e-5))
        return (x**2).mean()

    rng = np.random.default_rng(0)
    weights = [_normal(rng, 256, 256, std=0.06) for _ in range(24)]
    return jax.grad(loss), (weights, _normal(rng, max(8, int(8192 * scale)), 256))


def kernel_smoother(scale=1.0):
    """A kernel matrix on 200,000 points, 160 GB in float32, applied to 16 columns."""

    def smooth(x, values):
        kernel = jnp.exp(x @ x.T - (x**2).sum(1)[:, None] / 2 - (x**2).sum(1) / 2)
        return kernel @ values / kernel.sum(1, keepdims=True)

    rng, points = np.random.default_rng(0), max(8, int(200_000 * scale))
    return smooth, (_normal(rng, points, 16, std=0.4), _normal(rng, points, 16))


CASES = {build.__name__: build for build in (batch_statistics_grad, kernel_smoother)}
