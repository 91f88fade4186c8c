"""Everything that needs a real GPU, in under 8 minutes: `python -m benchmarks.gpu`.

It checks each kernel family against float64, runs the conformance suite, and times jaxgk beside jit.
`--rehearse` runs the same steps, small, through the CPU twins of the lane operations.
"""

import os
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from tabulate import tabulate

import jaxgk
from benchmarks.programs import workloads
from benchmarks.suites import load
from tests.backends.test_gpu import FAMILIES
from tests.helpers import assert_close, wide

REHEARSE = flags.DEFINE_bool("rehearse", False, "Run without a GPU. The times then mean nothing.")
SECONDS = flags.DEFINE_integer("seconds", 450, "After this, what has not started is listed as not run.")
SCALES = dict.fromkeys(workloads.FUSION, 8) | dict.fromkeys(("nbody", "rbf_matvec_grad", "sinkhorn"), 4)
CONTENDED = ("sorted_segment_sum_f16", "small_embedding_grad_bf16")


def check_families(options):
    for name, (program, args) in FAMILIES.items():
        for deterministic in (False, True):
            function = jaxgk.optimize(
                lambda *a, p=program: p(jnp, *a), backend="kernels", deterministic=deterministic, **options
            )
            assert_close(function(*args), program(np, *wide(args)), 1e-4)
        print(f"{name}: agrees with float64", flush=True)


def bandwidth(options, rows):
    """Of a streaming kernel, as a share of a copy's."""
    x = jnp.ones((rows, 4096))
    copy = jaxgk.compare(lambda x: x + 1, backend="xla")(x).jit.seconds
    stream = jaxgk.compare(lambda x: ((x * x).sum(0), x.max()), backend="kernels", **options)(x).jaxgk.seconds
    print(f"Streaming kernel: {x.nbytes / stream / 1e9:.0f} GB/s, {copy / 2 / stream:.0%} of a copy's bandwidth")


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
    deadline, options = time.monotonic() + SECONDS.value, {"target": "gpu", "interpret": REHEARSE.value}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the conformance suite shares the card
    if not REHEARSE.value and jax.default_backend() != "gpu":
        raise app.UsageError("JAX finds no GPU. Pass --rehearse to run without one.")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    check_families(options)
    suite = [sys.executable, "-m", "pytest", "-q", "tests/conformance", "-k", "kernels and not four_devices"]
    suite += ["--collect-only"] if REHEARSE.value else ["-n", "auto", "--maxprocesses", "8"]
    status = subprocess.run(suite, timeout=SECONDS.value / 2, check=False).returncode
    shrink = 0.001 if REHEARSE.value else 1
    bandwidth(options, int(2**17 * shrink))
    for group, scales in (("reports", dict.fromkeys(CONTENDED, 4)), ("FUSION", SCALES)):
        results = {
            n: measure(group, n, s * shrink, options=options) for n, s in scales.items() if time.monotonic() < deadline
        }
        print(table(results) if results else "", f"Not run: {sorted(scales.keys() - results.keys())}", sep="\n")
        status |= not all(result.agrees for result in results.values())
    return status


if __name__ == "__main__":
    app.run(main)
