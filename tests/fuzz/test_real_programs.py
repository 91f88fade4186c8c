"""Random programs on real floats under default options. JAXGK_EXAMPLES and JAXGK_SEED set a longer run."""

import logging
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgk
from tests import helpers
from tests.fuzz import real_programs

EXAMPLES, SEED = int(os.environ.get("JAXGK_EXAMPLES", "60")), int(os.environ.get("JAXGK_SEED", "0"))
BATCH = 5
TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 3e-2, "bfloat16": 2e-1}
# Without XLA's libraries, which drop NaN from a long maximum on some versions.
PLAINLY = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_backend_optimization_level": 0}
# Most programs get the real machine. The rest take the paths of programs a hundred times their size.
MACHINES = [{}] * 3 + [{"cache_bytes": 8192, "fresh_bytes": 2**17, "tile_bytes": 2**16, "task": 4e4, "launch": 2e3}]
PASSES = ["computed before the loop", "computed inside a loop", "is a kernel", "is recomputed", "Tiles around"]


def compiled(function, args, rng):
    """With donation or a limit now and then. A limit must be kept, or else the least that is offered."""
    donated = [n for n, arg in enumerate(args) if arg.ndim == 2 and rng.random() < 0.5] if rng.random() < 0.3 else []
    limit = int(2 ** rng.uniform(16, 23)) if rng.random() < 0.05 else None
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of donations that no result can use
        try:
            lowered = jaxgk.optimize(function, donate_argnums=donated, memory_limit=limit).lower(*args)
        except jaxgk.MemoryLimitError as error:
            limit = error.least_bytes
            lowered = jaxgk.optimize(function, donate_argnums=donated, memory_limit=limit).lower(*args)
    result = lowered.compile()
    assert limit is None or result.memory_analysis().temp_size_in_bytes <= limit
    return result


def errors(got, exact):
    got, exact = np.asarray(got, np.float64), np.asarray(exact, np.float64)
    scale = max(np.abs(exact[np.isfinite(exact)]).max(initial=0), 1)
    with np.errstate(invalid="ignore"):
        is_same = (got == exact) | (np.isnan(got) & np.isnan(exact))
        return np.where(is_same, 0, np.nan_to_num(np.abs(got - exact) / scale, nan=np.inf, posinf=np.inf))


def check(seed):
    rng, (function, args, dtype) = np.random.default_rng([*seed, 1]), real_programs.build(seed)
    with jax.enable_x64(dtype == "float64"), helpers.machine(**MACHINES[rng.integers(len(MACHINES))]):
        floats, claims = compiled(function, args, rng)(*map(jnp.array, args))
        # XLA, which keeps the smallest programs, can also round one value in two ways.
        assert all(claims) or not all(jax.jit(function)(*args)[1]), f"program {seed} loses an extremum"
    with jax.enable_x64():
        widened = [arg.astype(np.float64) if arg.dtype == dtype else arg for arg in args]
        exact = jax.jit(lambda *args: function(*args)[0], compiler_options=PLAINLY)(*widened)
    for number, (got, expected) in enumerate(zip(floats, exact, strict=True)):
        assert got.shape == expected.shape
        if (error := errors(got, expected).max()) > TOLERANCES[dtype]:  # then it must be as hard for jit
            with jax.enable_x64(dtype == "float64"):
                theirs = jax.jit(function, compiler_options=PLAINLY)(*args)[0][number]
            assert error <= 2 * errors(theirs, expected).max(), f"program {seed} is off by {error}"


@pytest.mark.parametrize(
    "batch", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(EXAMPLES // BATCH)]
)
def test_programs_agree_with_float64(batch):
    for number in range(batch * BATCH, (batch + 1) * BATCH):
        check([SEED, number])
    jax.clear_caches()


@pytest.mark.slow
def test_the_programs_reach_every_pass(caplog):
    caplog.set_level(logging.DEBUG, "jaxgk")
    for number in range(30):
        function, args, dtype = real_programs.build([0, number])
        with jax.enable_x64(dtype == "float64"), helpers.machine(**MACHINES[-(number % 2)]):
            jaxgk.explain(function)(*args)
    assert [words for words in PASSES if words not in caplog.text] == []
