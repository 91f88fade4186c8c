"""Random programs under random options, against float64. JAXGK_EXAMPLES and JAXGK_SEED set a longer run."""

import os
from unittest import mock

import chex
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxgk
from jaxgk.backends.cpu import host
from jaxgk.passes.context import Strategy
from jaxgk.passes.memory import tile_loops
from tests import helpers
from tests.backends import ptx
from tests.fuzz import whole_programs

EXAMPLES, SEED = int(os.environ.get("JAXGK_EXAMPLES", "100")), int(os.environ.get("JAXGK_SEED", "0"))
SHARDS = 4

NAMES = st.lists(st.sampled_from(["add", "mul", "max", "reduce_sum", "gather", "scatter-add", "reshape"]), max_size=2)
OPTIONS = st.fixed_dictionaries(
    {"backend": st.sampled_from(["kernels"] * 12 + ["xla", "auto"])},
    optional={"enable_csr_fusion": st.booleans(), "enable_cluster_ops": st.just(["dot_general"])},
)
RARE_OPTIONS = st.sampled_from([{}] * 6 + [{"fusion_ops_level": 0}]) | st.one_of(
    st.just({}),
    st.fixed_dictionaries({"disable_cluster_ops": NAMES}),
    st.fixed_dictionaries({"recompute_peak_threshold": st.sampled_from([0, 1, 1000])}),
    st.fixed_dictionaries({"recompute_increment_threshold": st.sampled_from([1, 1000])}),
)
# Small programs take the paths of large ones when the machine is made to look small.
MACHINES = st.sampled_from(
    [
        {},
        {"task": 500, "launch": 10, "cache_bytes": 256},
        {"task": 500, "launch": 10, "cache_bytes": 64, "private_bytes": 64},
        {"task": 20_000, "launch": 1000, "private_bytes": 4096},
    ]
)


def examples(count, shard=0):
    settings = hypothesis.settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    return lambda test: hypothesis.seed(SEED * SHARDS + shard)(settings(test))


SEEDS, STEPS = st.integers(0, 2**32), st.lists(st.sampled_from(whole_programs.STEPS), min_size=3, max_size=10)


@pytest.mark.parametrize("shard", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(SHARDS)])
def test_cpu_results_are_exact(shard):
    kernels = []

    @examples(EXAMPLES // SHARDS, shard)
    @hypothesis.given(SEEDS, STEPS, OPTIONS, RARE_OPTIONS, MACHINES, st.sampled_from(helpers.runnable_hosts()))
    def check(seed, steps, options, rare_options, machine, processor):
        function, arguments, expected = whole_programs.build([seed, shard, len(steps)], steps)
        with jax.enable_x64(True), mock.patch.object(host, "current", lambda: processor):
            with helpers.machine(**machine):
                lowered = jaxgk.optimize(function, **options, **rare_options).lower(*arguments)
            got = lowered.compile()(*arguments)
        chex.assert_trees_all_equal(whole_programs.as_float64(got), expected)
        kernels.append(helpers.native_calls(lowered) > 0)

    check()
    assert sum(kernels) > len(kernels) / 2


@pytest.mark.slow
@pytest.mark.usefixtures("sorts_in_xla")
def test_tiled_and_checkpointed_results_are_exact():
    changed = []
    for rng in (np.random.default_rng([SEED, number]) for number in range(EXAMPLES // 5)):
        strategy = Strategy(int(rng.choice([64, 1024])), bool(rng.integers(2)), int(rng.integers(2)))
        steps = [*rng.choice(whole_programs.STEPS, 5), "outer", "product", "diamond", "reduce"]
        function, arguments, expected = whole_programs.build(rng.integers(2**32), steps)
        with jax.enable_x64(True), helpers.only(strategy):
            with mock.patch.object(tile_loops, "tiled", wraps=tile_loops.tiled) as tiled:
                lowered = jaxgk.optimize(function, backend="kernels", memory_limit="1TB").lower(*arguments)
            got = lowered.compile()(*arguments)
        chex.assert_trees_all_equal(whole_programs.as_float64(got), expected)
        changed.append(tiled.called)
    assert sum(changed) > len(changed) / 10


# The TPU interpreter's race check takes time that is quadratic in the rows of a scatter.
@pytest.mark.parametrize(("target", "longest", "dtype", "share"), [("gpu", 2311, None, 6), ("tpu", 12, "float32", 8)])
@pytest.mark.slow
def test_accelerator_results_are_exact(target, longest, dtype, share):
    kernels = []

    @examples(EXAMPLES // share)
    @hypothesis.given(SEEDS, STEPS, st.booleans(), st.sampled_from([3, 1056]))
    def check(seed, steps, deterministic, most_blocks):
        function, arguments, expected = whole_programs.build([seed, len(steps)], steps, longest, dtype)
        options = {"backend": "kernels", "target": target, "interpret": True, "deterministic": deterministic}
        options |= ptx.on_gpu() if target == "gpu" else {}
        options["enable_cluster_ops"] = ["lt", "gt", "select_n", "reduce_max", "reduce_min", "sign", "slice"]
        with jax.enable_x64(True), helpers.machine("gpu", max_tasks=most_blocks), ptx.launches():
            lowered = jaxgk.optimize(function, **options).lower(*arguments)
            got = lowered.compile()(*arguments)
        chex.assert_trees_all_equal(whole_programs.as_float64(got), expected)
        kernels.append(("callback" if options["interpret"] else "mosaic_gpu") in lowered.as_text())

    check()
    assert sum(kernels) > len(kernels) / 10
