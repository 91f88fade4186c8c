"""What a call, a compilation and a second core cost or gain: `python -m benchmarks.overheads`."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from absl import app

import jaxgk
from benchmarks.suites import load
from jaxgk.report.memory import settled_bytes
from jaxgk.report.timing import fastest, of_call, timed

WRAPPERS = {"jit": jax.jit, "jaxgk": jaxgk.optimize}
COMPUTE_BOUND = (
    ("FUSION", "nbody"),
    ("FUSION", "rbf_matvec_grad"),
    ("fields", "kmeans_step"),
    ("MEMORY", "lm_head_grad"),
)


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def microseconds_for_a_call():
    x = jnp.ones(16)
    wrappers = WRAPPERS | {"jaxgk with a kernel": functools.partial(jaxgk.optimize, backend="kernels")}
    functions = [wrap(lambda x: x * 2 + 1) for wrap in wrappers.values()]
    batches = [of_call(lambda f: [f(x).block_until_ready() for _ in range(1000)][-1], f) for f in functions]
    return {name: round(seconds * 1e3, 2) for name, seconds in zip(wrappers, fastest(batches, 3), strict=True)}


def seconds_to_compile(wrapper, layers):
    function, (params, tokens) = load("MEMORY", "transformer_grad")
    params = params | {"layers": params["layers"][:1] * layers}
    return round(timed(lambda: WRAPPERS[wrapper](function).lower(params, tokens).compile())[0], 1)


def seconds_on(cores, suite, name):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    function, args = load(suite, name)
    return fastest([of_call(jaxgk.optimize(function), *args)], 4)[0]


def growth_over_dropped_compilations(wrapper):
    """In MiB, over 2,000 that follow 600 which fill JAX's caches."""
    x, sizes = np.ones((100, 100), np.float32), []
    for factors in (range(600), range(600, 2600)):
        for factor in factors:
            WRAPPERS[wrapper](lambda x, c=factor / 7: jnp.exp(x * c - x.max(0)).sum(1))(x).block_until_ready()
        sizes.append(settled_bytes())
    return round((sizes[1] - sizes[0]) / 2**20, 1)


def main(_):
    print("Microseconds for a call:", apart(microseconds_for_a_call), flush=True)
    for wrapper in WRAPPERS:
        times = {layers: apart(seconds_to_compile, wrapper, layers) for layers in (6, 12, 24, 48)}
        print(f"Seconds for {wrapper} to compile a transformer, by layers:", times, flush=True)
    gains = {name: round(apart(seconds_on, 1, s, name) / apart(seconds_on, 2, s, name), 2) for s, name in COMPUTE_BOUND}
    print("Two cores against one:", gains, flush=True)
    print("MiB of growth:", {wrapper: apart(growth_over_dropped_compilations, wrapper) for wrapper in WRAPPERS})


if __name__ == "__main__":
    app.run(main)
