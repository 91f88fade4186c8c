"""Seeded arguments for programs, at any scale."""

import jax.numpy as jnp
import numpy as np


class Draw:
    def __init__(self, scale):
        self.rng, self.scale = np.random.default_rng(0), scale

    def n(self, full):
        return max(8, int(full * self.scale))

    def normal(self, *shape):
        return jnp.asarray(self.rng.standard_normal(shape, dtype=np.float32))

    def uniform(self, *shape):
        return jnp.asarray(self.rng.random(shape, dtype=np.float32))

    def index(self, bound, *shape):
        return jnp.asarray(self.rng.integers(0, bound, shape, dtype=np.int32))


def cases(*builders):
    """`CASES[name](scale)` gives a function and its arguments."""
    return {build.__name__: lambda scale=1.0, build=build: build(Draw(scale)) for build in builders}
