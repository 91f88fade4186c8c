"""Three uses of a sliding window, each at many sides. Time should grow smoothly with the work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.draw import Draw


def bilateral(side, d):
    def smooth(image):
        padded, (rows, columns) = jnp.pad(image, side // 2, "edge"), image.shape
        near = jnp.stack([padded[y : y + rows, x : x + columns] for y, x in np.ndindex(side, side)])
        weight = jnp.exp(-((near - image) ** 2) * 20)
        return (weight * near).sum(0) / weight.sum(0)

    return smooth, (d.uniform(d.n(600), 600),)


def similarity_grad(side, d):
    def mean(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, side, side, 1), (1, 1, 1, 1), "VALID") / side**2

    def loss(a, b):
        ma, mb = mean(a), mean(b)
        spread, joint = mean(a * a) - ma**2 + mean(b * b) - mb**2, mean(a * b) - ma * mb
        return ((2 * ma * mb + 1e-2) * (2 * joint + 1e-2) / ((ma**2 + mb**2 + 1e-2) * (spread + 1e-2))).mean()

    return jax.value_and_grad(loss), (d.uniform(4, d.n(256), 256, 3), d.uniform(4, d.n(256), 256, 3))


def depthwise_grad(side, d):
    def loss(weights, x):
        return (
            lax.conv_general_dilated(x, weights, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 48) ** 2
        ).mean()

    return jax.grad(loss, (0, 1)), (d.normal(side, side, 1, 48), d.normal(4, d.n(56), 56, 48))


def _built(build, side, scale=1.0):
    return build(side, Draw(scale))


SIDES = {bilateral: range(3, 16, 2), similarity_grad: range(3, 16, 2), depthwise_grad: (3, 5, 7, 9, 11, 15, 19, 23, 31)}
CASES = {f"{f.__name__}_{n}": functools.partial(_built, f, n) for f, sides in SIDES.items() for n in sides}
