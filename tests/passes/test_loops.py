"""Loops as kernels. The fuzzer has their values; here is what is done to them, and what a running loop allows."""

import logging
import signal
import subprocess
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.loops import tree
from tests.helpers import assert_close, kernels, native_calls, normal, spec, temporaries, whole


def whole_loop(function, *args):
    """The results, from one native call under default options."""
    lowered = jaxgk.optimize(function).lower(*args)
    assert native_calls(lowered) == 1 and "stablehlo.while" not in lowered.as_text()
    return lowered.compile()(*args)


def nodes(function, *args):
    return [node for kernel in kernels(jaxgk.explain(function)(*args)) for node in tree.nodes(kernel.plan.body.body)]


def collatz(n):
    return lax.while_loop(
        lambda s: s[0] > 1, lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
    )[1]


@pytest.mark.parametrize("width", [1, 63, 64, 65, 5000])
def test_no_width_is_left_out(width):
    def step(xp, x, u):
        return xp.tanh(x - x.mean()) + u

    x, us = normal(width), normal(500, width, seed=1)
    expected = x.astype(float)
    for u in us:
        expected = step(np, expected, u)
    assert_close(
        whole_loop(lambda x, us: lax.scan(lambda x, u: (step(jnp, x, u), None), x, us)[0], x, us), expected, 1e-3
    )


def test_mapped_loop_takes_a_few_problems_at_a_time(caplog):
    caplog.set_level(logging.DEBUG, "jaxgk")
    starts = np.arange(1, 30_002, dtype=np.int32)
    chex.assert_trees_all_equal(whole_loop(jax.vmap(collatz), starts), jax.vmap(collatz)(starts))
    assert "of its 30001 problems at a time" in caplog.text
    assert any(isinstance(node, tree.Serial) and node.tasks > 1 for node in nodes(jax.vmap(collatz), starts))


def test_wide_problems_take_tiles_whose_steps_stay_in_cache():
    def there_and_back(x):
        def smooth(before, now):
            return (value := jnp.tanh(before + now)), value

        stack = lax.scan(smooth, x[0], x)[1]
        return lax.scan(smooth, x[0], stack, reverse=True)[0]

    x = spec(100, 200, 160)
    assert temporaries(jaxgk.optimize(there_and_back), x) < temporaries(jax.jit(there_and_back), x) / 2


def test_loop_is_not_cut_where_each_tile_would_repeat_most_of_it(caplog):
    def function(matrix, xs):
        def step(state, x):
            vector = jnp.tanh(matrix @ state[0])
            return (vector, state[1] + x[:, None] * vector), None

        return lax.scan(step, (matrix[0], jnp.zeros((64, 128))), xs)[0][1]

    caplog.set_level(logging.DEBUG, "jaxgk")
    assert kernels(jaxgk.explain(function)(spec(128, 128), spec(5000, 64)))
    assert "problems at a time" not in caplog.text


def test_stencil_swaps_two_buffers():
    def function(x):
        return lax.fori_loop(0, 9, lambda _, x: jnp.roll(x, 1, 0) - jnp.roll(x, -1, 1), x)

    x = whole(600, 600)
    chex.assert_trees_all_equal(whole_loop(function, x), function(x))
    assert any(isinstance(node, tree.Swap) for node in nodes(function, x))
    assert temporaries(jaxgk.optimize(function), x) <= x.nbytes + 4096


def test_scatter_into_whole_numbers_that_follow_from_the_counter():
    def function(x):
        return lax.fori_loop(0, 900, lambda n, x: x + (jnp.arange(4) * n).at[x[0] % 4].add(1), x)

    x = np.int32([1, 2, 3, 4])
    chex.assert_trees_all_equal(whole_loop(function, x), jax.jit(function)(x))


def test_keys_in_a_loop_give_jits_bits():
    def step(key, _):
        key, first, second = jax.random.split(key, 3)
        return key, (jax.random.bits(first, (5,)), jax.random.randint(jax.random.fold_in(second, 7), (), 0, 99))

    def function(key):
        return lax.scan(step, key, length=300)[1]

    chex.assert_trees_all_equal(whole_loop(function, jax.random.key(1)), jax.jit(function)(jax.random.key(1)))


def test_loop_with_an_effect_stays_whole_with_xla_and_keeps_its_order():
    seen = []

    def step(x, n):
        jax.debug.callback(lambda n: seen.append(int(n)), n, ordered=True)
        return jnp.tanh(x - x.mean()), None

    def function(x):
        return lax.scan(step, x, jnp.arange(20))[0]

    jaxgk.optimize(function)(normal(64))
    jax.effects_barrier()
    assert seen == list(range(20))
    assert ("scan", "has side effects") in [
        (left.name, left.reason) for left in jaxgk.explain(function)(spec(64)).left_to_xla
    ]


def test_unknown_operation_leaves_a_small_loop_with_no_call():
    def function(x):
        return lax.fori_loop(0, 999, lambda _, x: jnp.tanh(jnp.fft.irfft(jnp.fft.rfft(x)) - x.mean()), x)

    assert not native_calls(jaxgk.optimize(function).lower(spec(64)))
    assert any("holds fft" in left.reason for left in jaxgk.explain(function)(spec(64)).left_to_xla)


def calling(python):
    def step(n, x):
        return lax.cond(n % 100 == 99, lambda: jax.pure_callback(python, x, x), lambda: x + x.max() * 0 + 1)

    return lambda x: lax.fori_loop(0, 300, step, x)


def test_callback_runs_from_a_kernel_only_when_its_branch_does():
    seen = []
    got = whole_loop(calling(lambda x: seen.append(float(x[0])) or np.zeros_like(x)), np.zeros(9, np.float32))
    assert_close(got, np.zeros(9))
    assert seen == [99, 99, 99]


def test_error_in_a_callback_reaches_the_caller():
    def python(x):
        raise ValueError("the step is too small")

    with pytest.raises(Exception, match="the step is too small"):
        jax.block_until_ready(whole_loop(calling(python), np.zeros(9, np.float32)))


ENDLESS = """
import os, signal, sys, jax, jax.numpy as jnp, jaxgk
signal.signal(signal.SIGINT, signal.default_int_handler)
def spin(x):
    return jax.lax.while_loop(lambda x: x.sum() < 1e9, lambda x: jnp.sin(x) + x.mean() / 2, x)
run = {"jit": jax.jit, "jaxgk": jaxgk.optimize}[sys.argv[1]](spin).lower(jnp.ones(3000)).compile()
assert ("jaxgk_kernel" in run.as_text()) == (sys.argv[1] == "jaxgk")
try:
    print(flush=True)
    run(jnp.ones(3000)).block_until_ready()
except KeyboardInterrupt:
    os._exit(3)
"""


@pytest.mark.slow
def test_endless_loop_is_no_harder_to_interrupt_than_under_jit():
    def is_interrupted(wrap):
        with subprocess.Popen([sys.executable, "-c", ENDLESS, wrap], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            try:
                return child.wait(10) == 3
            except subprocess.TimeoutExpired:
                child.kill()
                return False

    assert is_interrupted("jaxgk") or not is_interrupted("jit")


@pytest.mark.parametrize(("steps", "is_long"), [(100, False), (100_000, True)])
def test_only_a_long_kernel_is_handed_to_another_thread(steps, is_long):
    function = jaxgk.optimize(lambda x: lax.fori_loop(0, steps, lambda _, x: jnp.sin(x), x), backend="kernels")
    compiled = function.lower(jnp.ones(300)).compile()
    assert "jaxgk_kernel" in compiled.as_text()
    assert (compiled.cost_analysis().get("flops", 0) >= 1000) == is_long


def test_many_steps_on_scalars_stay_on_the_callers_thread():
    function = jaxgk.optimize(lambda x: lax.fori_loop(0, 100_000, lambda i, x: (x >> 1) ^ i, x))
    assert function.lower(3).compile().cost_analysis().get("flops", 0) < 1000
