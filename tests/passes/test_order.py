"""Sorts give jit's bits: its order of ties, signed zeros and NaNs."""

from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.backends.cpu import call, host
from tests.backends.guard_pages import run_against_guard_pages
from tests.helpers import machine, normal, runnable_hosts, spec, temporaries, whole


def bits(tree):
    """A NaN in half precision passes through float32, and may not keep its own."""
    leaves = (jnp.where(x != x, np.nan, x) if x.dtype == jnp.bfloat16 else x for x in jax.tree.leaves(tree))
    return [np.ascontiguousarray(leaf).view(np.uint8) for leaf in leaves]


def check(function, *args):
    lowered = jaxgk.optimize(function, backend="kernels").lower(*args)
    assert "stablehlo.sort" not in lowered.as_text() and "top_k" not in lowered.as_text()
    chex.assert_trees_all_equal(bits(lowered.compile()(*args)), bits(jax.jit(function)(*args)))


def awkward(*shape, dtype="float32", seed=0):
    """With many ties, and the extremes of the type."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype.kind == "c":
        return np.stack([awkward(*shape, seed=n) for n in (1, 2)], -1).view(dtype)[..., 0]
    if jnp.issubdtype(dtype, np.floating):
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf]
    else:
        special = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    plain = (rng.standard_normal(shape) * 20).round().astype(int).astype(dtype)
    return np.where(rng.random(shape) < 0.2, rng.choice(np.array(special, dtype), shape), plain)


TYPES = ["float32", "float64", "bfloat16", "int8", "int32", "uint32", "int64", "uint64", "bool", "complex64"]


@pytest.mark.parametrize("length", [7, 131])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type(dtype, length):
    with jax.enable_x64():
        check(lambda x: (jnp.sort(x), jnp.argsort(x)), awkward(3, length, dtype=dtype))


@pytest.mark.parametrize(("number", "length"), list(enumerate([2, 16, 17, 64, 257, 1000, 4099, 70_001])))
def test_lengths_stay_inside_their_buffers(number, length):
    processor = runnable_hosts()[number % len(runnable_hosts())]
    with (
        mock.patch.object(call, "call", run_against_guard_pages),
        mock.patch.object(host, "current", lambda: processor),
    ):
        check(lambda x: (jnp.sort(x), jnp.argsort(x, descending=True)), awkward(length))


@pytest.mark.parametrize("rows", [1, 3, 50])
def test_threads_share_rows_or_parts_of_them(rows):
    with machine(task=2e4):
        check(jnp.sort, normal(rows, 100_003 // rows))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_several_keys_and_operands(axis):
    operands = whole(40, 9, 33), awkward(40, 9, 33), whole(40, 9, 33, dtype="int8", seed=1)
    check(lambda *xs: lax.sort(xs, axis, num_keys=2), *operands)


@pytest.mark.parametrize(("length", "k"), [(9, 4), (100, 1), (100, 100), (5003, 8)])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_top_k(length, k, dtype):
    check(lambda x: lax.top_k(x, k), awkward(5, length, dtype=dtype))


def test_sort_in_a_loop_and_its_gradient():
    def function(x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.sort(x * jnp.arange(-20, 20)), x)

    check(jax.grad(lambda x: function(x)[:, ::3].sum()), whole(6, 40))


def test_shuffle_is_jits():
    check(lambda key: jax.random.permutation(key, 5000), jax.random.key(3))


def test_a_long_sort_needs_no_temporary():
    assert temporaries(jaxgk.optimize(jnp.sort), spec(10**6)) < 2**16
