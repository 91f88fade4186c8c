import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from benchmarks.programs import memory, reports, workloads
from jaxgk.graph.program import as_text
from jaxgk.passes.context import Strategy
from jaxgk.passes.memory.tile_loops import is_tile_loop
from tests.backends import devices
from tests.helpers import (
    assert_close,
    equations,
    kernels,
    loops_in_xla,
    machine,
    normal,
    only,
    rewritten,
    spec,
    temporaries,
    whole,
    wide,
)

MIB = 2**20


def tile_loops(report):
    return [eqn for eqn in equations(report, "scan") if is_tile_loop(eqn)]


def planned(function, *args, tolerance=2e-4, **options):
    """The report, after checking the results against plain JAX in float64."""
    got = jaxgk.optimize(function, **options)(*args)
    with jax.enable_x64(True):
        expected = jax.tree.leaves(jax.jit(function)(*wide(args)))
    for one, exact in zip(jax.tree.leaves(got), expected, strict=True):
        scale = max(float(np.abs(exact).max()), 1e-30)
        assert_close(np.asarray(one, np.float64) / scale, np.asarray(exact) / scale, tolerance)
    return jaxgk.explain(function, **options)(*args)


@pytest.mark.parametrize("name", workloads.MEMORY)
@pytest.mark.slow
def test_defaults_save_memory_through_products(name):
    function, args = workloads.MEMORY[name](0.267)  # an odd size, so that tiles leave a remainder
    report = planned(function, *args)
    assert tile_loops(report)
    assert any(kernel.backend == "cpu" for kernel in report.kernels)
    assert 3 * report.peak_bytes_after < report.peak_bytes_before


def test_tiles_nest_and_compute_their_own_masks():
    report = jaxgk.explain(workloads.MEMORY["attention_grad"](0.01)[0])(*[spec(4, 4096, 64)] * 3)
    assert len(tile_loops(report)) >= 2
    assert report.peak_bytes_after < 1.75 * 4096 * 4096  # the whole mask alone would add 4096 * 4096


def through(operation):
    return lambda x, w: (operation(jnp.tanh(x @ w)) @ w.T).sum(0)


@pytest.mark.parametrize(
    "operation",
    [
        lambda h: jnp.sort(h, 1),
        lambda h: jnp.cumsum(h, 1),
        lambda h: h[:, jnp.arange(h.shape[1]) * 7 % 100],
        lambda h: h.at[:, jnp.arange(300) % 11].add(h[:, :300]),
        lambda h: lax.conv(h[:, None], jnp.ones((1, 1, 3), h.dtype), (1,), "SAME")[:, 0],
        lambda h: lax.reduce_window(h, -jnp.inf, lax.max, (1, 3), (1, 1), "SAME"),
        lambda h: h * lax.top_k(h, 3)[0][:, -1:],
    ],
    ids=["sort", "cumsum", "gather", "scatter", "convolution", "window", "top_k"],
)
@pytest.mark.usefixtures("sorts_in_xla")
def test_axis_runs_through(operation):
    report = planned(through(operation), normal(1001, 24), normal(24, 700) / 5, memory_limit="1MiB")
    assert tile_loops(report)


def test_scratch_of_a_sort_is_tiled():
    assert tile_loops(planned(lambda x: jnp.sort(x[:, None] * x, 1).mean(0), normal(1500), memory_limit="1MiB"))


def test_loss_between_forward_and_backward_makes_two_loops():
    gradient = jax.grad(lambda w, x: jnp.sqrt((jnp.tanh(x @ w) ** 2).mean()))
    report = planned(gradient, normal(24, 900) / 5, normal(2001, 24), memory_limit="1MiB")
    assert len(tile_loops(report)) >= 2


@pytest.mark.parametrize(
    ("largest", "comparison"),
    [
        (lambda h: h.max(1), "eq"),
        (lambda h: (h * (h >= lax.top_k(h, 3)[0][:, -1:])).sum(1), "ge"),
        (lambda h: (h * (h == -(-h).min(1, keepdims=True))).sum(1), "eq"),
    ],
)
@pytest.mark.slow
def test_value_is_matched_with_its_own_elements_in_one_loop_only(largest, comparison):
    gradient = jax.grad(lambda w, x: jnp.sqrt(largest(jnp.tanh(x @ w)).mean()))
    loops = tile_loops(planned(gradient, normal(24, 900) / 9, normal(2001, 24), memory_limit="4MiB"))
    assert [f" {comparison} " in as_text(loop.params["jaxpr"]) for loop in loops] == [True, False]


def test_rectifier_between_two_loops_needs_no_stored_mask():
    gradient = jax.grad(lambda w, x: jnp.sqrt(jnp.maximum(x @ w, 0).mean()))
    assert tile_loops(planned(gradient, whole(24, 900) + np.float32(0.125), whole(2001, 24), memory_limit="1MiB"))


def test_random_bits_do_not_change():
    def function(x, w):
        hidden = jnp.tanh(x @ w)
        return jnp.where(jax.random.bits(jax.random.key(0), (len(x), 1), "uint32") % 2 == 0, hidden, 0) @ w.T

    assert tile_loops(planned(function, normal(2001, 24), normal(24, 900) / 5, memory_limit="1MiB"))


@pytest.mark.parametrize("scale", [1.0, 0.99833])  # 599 steps is prime
def test_long_scan_runs_in_segments(scale):
    function, args = reports.CASES["wave_rollout_grad"](scale)
    report = planned(function, *args, tolerance=1e-3)
    assert 6 * temporaries(jaxgk.optimize(function), *args) < temporaries(jax.jit(function), *args)
    assert len(equations(report, "scan")) > 2


@pytest.mark.slow
def test_network_with_batch_statistics_is_checkpointed():
    function, (weights, x) = memory.batch_statistics_grad(1 / 8)
    limit = temporaries(jax.jit(function), weights[:16], x) // 3
    report = planned(function, weights[:16], x, memory_limit=limit, tolerance=1e-3)
    assert equations(report, "after")


def test_savings_survive_a_gradient_taken_outside():
    def loss(hidden, weight):
        return jax.nn.logsumexp(hidden @ weight, 1).mean()

    args = normal(2048, 32), normal(32, 8000) / 9
    _, pullback = jax.vjp(jaxgk.optimize(loss), *args)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) < 2 * MIB
    outside = jax.jit(jax.grad(jaxgk.optimize(loss), (0, 1)))
    assert temporaries(outside, *args) < 2048 * 8000
    assert_close(outside(*args), jax.grad(loss, (0, 1))(*args))


def test_kernel_matrix_that_jit_cannot_hold_is_planned_small():
    function, _ = memory.kernel_smoother(0.001)
    report = jaxgk.explain(function)(spec(200_000, 16), spec(200_000, 16))
    assert report.peak_bytes_after < 10**9 < 10**11 < report.peak_bytes_before


def test_limit_that_cannot_be_met_names_the_least_and_the_line():
    def function(x):
        return jnp.fft.rfft(jnp.sort(x * 2, None)).real.sum()

    with pytest.raises(jaxgk.MemoryLimitError, match=r"(?s)memory_limit=1 KiB.*test_memory.py:\d+") as caught:
        jaxgk.optimize(function, memory_limit="1 KiB")(normal(500, 500))
    least = caught.value.least_bytes
    assert jaxgk.explain(function, memory_limit=least)(spec(500, 500)).peak_bytes_after <= least


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("2GiB", 2**31),
        ("2 gib", 2**31),
        ("500 mb", 5 * 10**8),
        ("1.5G", 15 * 10**8),
        (2e9, 2 * 10**9),
        (np.int64(7), 7),
    ],
)
def test_sizes_are_read(limit, expected):
    assert jaxgk.options.parse({"memory_limit": limit})[0].memory_limit == expected


@pytest.mark.parametrize("limit", ["lots", "1,5 GB", "-2GB", -1, "", [1]])
def test_what_is_not_a_size_is_refused(limit):
    with pytest.raises((ValueError, TypeError), match=re.escape('such as "2GiB"')):
        jaxgk.optimize(jnp.sin, memory_limit=limit)


@pytest.mark.skipif(not devices.IS_AVAILABLE, reason="needs jax-cuda13-plugin")
@pytest.mark.parametrize("name", ["lm_head_grad", "attention_grad"])
@pytest.mark.slow
def test_limit_holds_in_the_h100_compile(name):
    function, args = workloads.MEMORY[name]()
    limit = devices.compile_for_h100(jax.jit(function), *args).memory_analysis().temp_size_in_bytes // 8
    compiled = devices.compile_for_h100(jaxgk.optimize(function, memory_limit=limit), *args)
    assert compiled.memory_analysis().temp_size_in_bytes <= limit


@pytest.mark.slow
@loops_in_xla()
def test_keys_and_constants_pass_through_checkpoints_and_segments():
    table = normal(256)
    shift = jax.jit(lambda x: x + table)

    def loss(weights, x, key):
        for weight in weights:
            key, used = jax.random.split(key)
            h = jnp.where(jax.random.bits(used, x.shape, "uint32") % 4 > 0, x @ weight, 0)
            x = jnp.tanh((h - h.mean(0)) / h.std(0))
        return lax.scan(lambda x, _: (jnp.sin(shift(x)), None), x, length=40)[0].sum()

    gradient, args = (
        jax.grad(loss),
        ([normal(256, 256, seed=n) / 16 for n in range(9)], normal(1024, 256), jax.random.key(0)),
    )
    with only(Strategy(2**22, True, 1.0, True)):
        assert equations(jaxgk.explain(gradient, memory_limit="1GB")(*args), "after")
        results = jaxgk.optimize(gradient, memory_limit="1GB")(*args)
    for got, expected in zip(results, jax.jit(gradient)(*args), strict=True):
        assert np.linalg.norm(got - expected) < 1e-3 * np.linalg.norm(expected)


def test_tiles_of_a_chain_of_products_are_one_kernel_which_layers_share():
    def network(xp, x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = xp.tanh(x @ up) @ down / 64
            x = x - x.mean(0)
        return x

    weights = [normal(32, 512, seed=n).T if n % 2 else normal(32, 512, seed=n) for n in range(8)]
    with machine(tile_bytes=2**17, fresh_bytes=2**18, cache_bytes=2**15, launch=2e3):
        report = rewritten(network, normal(1024, 32), *weights, backend="auto", tolerance=1e-3)
    chains = [kernel for kernel in kernels(report) if kernel.primitives.count("dot_general") == 2]
    assert len(chains) == 4 and len({id(kernel.plan.body) for kernel in chains}) <= 2
