"""The benchmark programs, by suite and name."""

import pkgutil

import jax
import jax.numpy as jnp

SUITES = {
    "fusion": "benchmarks.workloads:FUSION",
    "memory": "benchmarks.workloads:MEMORY",
    "reports": "benchmarks.reports:CASES",
    "libraries": "benchmarks.libraries:CASES",
    "fields": "benchmarks.fields:CASES",
    "unseen": "benchmarks.unseen:CASES",
}


def load(suite, name, scale=1.0, dtype="float32"):
    """A function and its arguments, with `dtype` in the place of float32."""
    function, args = pkgutil.resolve_name(SUITES[suite])[name](scale)
    return function, jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, args)
