"""Time, memory and agreement beside `jax.jit`, on JAX's default device: `python -m benchmarks.run --suite fusion`."""

import json
import multiprocessing
import pkgutil
import statistics
from concurrent.futures import ProcessPoolExecutor

import jax
from absl import app, flags
from tabulate import tabulate

import jaxgk
from benchmarks.suites import SUITES, load

SUITE = flags.DEFINE_enum("suite", "fusion", list(SUITES), "The programs to run.")
ONLY = flags.DEFINE_list("only", None, "Names of programs.")
SCALE = flags.DEFINE_float("scale", 1.0, "Multiplies each program's leading size.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "float64", "bfloat16"], "Replaces float32 in the arguments.")
OPTIONS = flags.DEFINE_string("options", "{}", "Keywords for jaxgk.optimize, as JSON.")


def measure(suite, name, scale, dtype="float32", options=None):
    with jax.enable_x64(dtype == "float64"):
        function, args = load(suite, name, scale, dtype)
        return jaxgk.compare(function, **options or {})(*args)


def table(results):
    rows = [
        (
            name,
            *(f"{m.seconds * 1e3:.3g}" for m in (r.jit, r.jaxgk)),
            f"{r.speedup:.2f}",
            *(m.peak_bytes // 2**20 for m in (r.jit, r.jaxgk)),
            *(f"{m.first_call_seconds:.2f}" for m in (r.jit, r.jaxgk)),
            "yes" if r.agrees else "NO",
        )
        for name, r in results.items()
    ]
    headers = ["", "jit ms", "jaxgk ms", "speed", "jit MiB", "jaxgk MiB", "jit first s", "jaxgk first s", "agrees"]
    speed = statistics.geometric_mean(r.speedup for r in results.values())
    memory = statistics.geometric_mean(r.memory_ratio for r in results.values())
    return f"{tabulate(rows, headers, 'github')}\n\nGeometric means: {speed:.2f}x the speed, {memory:.1f}x less memory"


def main(_):
    names = ONLY.value or list(pkgutil.resolve_name(SUITES[SUITE.value]))
    settings = SCALE.value, DTYPE.value, json.loads(OPTIONS.value)
    # Each program gets a process of its own, so that none inherits another's heap.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = {name: pool.submit(measure, SUITE.value, name, *settings).result() for name in names}
    print(table(results))
    return not all(result.agrees for result in results.values())


if __name__ == "__main__":
    app.run(main)
