import os
import warnings
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import pytest

import jaxgk
from jaxgk.backends.cpu import call
from jaxgk.backends.cpu.schedule import borders
from jaxgk.passes.control import branches
from tests.backends.guard_pages import run_against_guard_pages
from tests.fuzz.loop_programs import program
from tests.helpers import machine

COUNT = int(os.environ.get("JAXGK_EXAMPLES", "300")) // 10


@mock.patch.object(borders, "LEAST_BYTES", 8)
@mock.patch.object(branches, "LEAST_BYTES", 8)
def check(seed):
    function, args, donated = program(seed)
    expected = jax.jit(function)(*args)
    # Small tasks and caches give these small programs threads, sweeps and tiles.
    sizes = {"task": 2e4, "launch": 1e3, "cache_bytes": 2**14} if seed % 2 else {}
    guard = mock.patch.object(call, "call", run_against_guard_pages if seed % 5 == 0 else call.call)
    with machine(**sizes), guard, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated")
        lowered = jaxgk.optimize(function, backend="kernels", donate_argnums=donated).lower(*args)
    assert "stablehlo.while" not in lowered.as_text()
    chex.assert_trees_all_equal(lowered.compile()(*map(jnp.array, args)), expected)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 10)) for n in range(COUNT)])
def test_loops_give_what_jit_gives(seed):
    check(seed)
