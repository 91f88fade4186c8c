"""One value has one set of bits. Each test fails without one guard, by its result or else by the verifier."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.graph import verify
from jaxgk.passes import pipeline
from tests.fuzz.real_programs import in_a_branch, in_a_scan, in_a_while
from tests.helpers import assert_close, equations, loops_in_xla, machine, normal, only, wide

pytestmark = pytest.mark.usefixtures("sorts_in_xla")

P, Q, ONE = normal(1000), normal(1000, seed=1), np.int32(1)


def here(thunk, _):
    return thunk()


PLACES = [here, in_a_scan, in_a_while, in_a_branch]


@pytest.mark.parametrize("second", PLACES)
@pytest.mark.parametrize("first", PLACES)
@pytest.mark.parametrize(("is_rewritten", "runs_loops"), [(False, False), (True, False), (True, True)])
def test_minimum_is_found_across_loops_and_branches(first, second, is_rewritten, runs_loops):
    def function(p, q, one):
        shared = p[:, None] * q + q
        value = (lambda: p[:, None] * q + q) if is_rewritten else lambda: shared
        best = first(lambda: value().min(1, keepdims=True), one)
        return second(lambda: value() == best, one).any(1).all()

    with machine(runs_loops=runs_loops):
        assert jaxgk.optimize(function)(P, Q, ONE)


def minimum_in_a_loop(p, q):
    return jax.grad(lambda p: lax.fori_loop(0, 3, lambda _, c: c + (p[:, None] * q + q).min(1), p * 0).sum())(p)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX moves the value out of the loop itself")
@loops_in_xla()
def test_the_verifier_sees_copies_on_two_back_ends():
    def reconcile(program, _):
        return program

    passes = [reconcile if step is pipeline.reconcile else step for step in pipeline.FINISHING]
    with mock.patch.object(pipeline, "FINISHING", passes), pytest.raises(verify.BrokenInvariant, match="one back end"):
        jaxgk.explain(minimum_in_a_loop)(P, Q)


@pytest.mark.parametrize(
    "options", [{"backend": "xla"}, {"target": "gpu", "interpret": True, "backend": "kernels"}], ids=["xla", "gpu"]
)
def test_copies_agree_where_kernels_cannot_have_them_all(options):
    def function(p, q):
        product = p[:, None] * q
        value = product + q
        best = value.min(1, keepdims=True)
        # A sum over all comes between the two uses, and fmod keeps the second from a GPU's kernels.
        total = jnp.abs(product).mean() + best.mean()
        return (value == best + 0 * jnp.fmod(total, 3.0)).any(1).all()

    report = jaxgk.explain(function, **options)(P, Q)
    assert report.recomputed
    assert {kernel.backend for kernel in report.kernels if "mul" in kernel.primitives} == {"xla"}
    assert jaxgk.optimize(function, **options)(P, Q)


def sums_in(report):
    return sum(kernel.primitives.count("reduce_sum") for kernel in report.kernels)


@loops_in_xla()
def test_long_sum_is_not_copied_out_of_a_loop():
    def function(x, h):
        def step(h, _):
            sums = x.sum(0)
            return h * sums, (sums + h == sums.max()).any()

        return lax.scan(step, h, length=2)

    x = normal(5, 5000)
    with machine(cache_bytes=2**12):  # the maximum fits outside the loop, and the sums do not
        assert sums_in(jaxgk.explain(function, memory_limit="1GB")(x, x[0])) == 1


def test_long_sum_is_not_sunk_into_two_loops():
    def function(x, y, h):
        sums = (x[:, None] * y).sum(-1)
        best = lax.scan(lambda h, _: ((sums + h).max(0), None), h, length=2)[0]
        return lax.scan(lambda h, _: ((sums + h == best).max(0) * h, None), h, length=2)[0]

    with machine(memory_byte=600):
        assert sums_in(jaxgk.explain(function)(normal(700, 40), normal(700, 40), normal(700))) == 1


@pytest.mark.parametrize("options", [{}, {"enable_csr_fusion": True}])
def test_long_sum_is_not_recomputed(options):
    def function(p, q, ids):
        sums = (p[:, None] + q).sum(1) * 2
        return jax.ops.segment_max(sums, ids, 9)[ids] == sums

    args = normal(300_000), normal(5), np.arange(300_000) % 9
    assert sums_in(jaxgk.explain(function, **options)(*args)) == 1
    assert jaxgk.optimize(function, **options)(*args).sum() == 9


@loops_in_xla()
def test_short_sum_is_written_out_in_every_copy():
    def function(x, y):
        distance = ((x[:, None] - y) ** 2).sum(-1)
        best = lax.scan(
            lambda c, _: ((distance + c).min(1, keepdims=True) * 0, (distance + c).min(1)), x[:, :1] * 0, length=2
        )[1][0]
        return lax.scan(lambda c, _: (c * 0, (distance + c == best[:, None]).any(1).all()), x[:, :1] * 0, length=2)[
            1
        ].all()

    args = normal(900, 8), normal(900, 8, seed=1)
    with machine(memory_byte=60):
        assert sum("integer_pow" in kernel.primitives for kernel in jaxgk.explain(function)(*args).kernels) == 2
        assert jaxgk.optimize(function)(*args)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_checkpoint_keeps_a_product_whose_maximum_it_keeps(place):
    def function(weights, x, one):
        saved = []
        for weight in weights:
            h = x @ weight
            saved.append((h, h.max(1, keepdims=True), x @ weight.T))
            x = jnp.tanh(h - h.mean(0))
        for (h, best, sine), weight in zip(saved[::-1], weights[::-1], strict=True):
            x = jnp.tanh((x - x.mean(0)) * sine @ weight) * place(lambda h=h, best=best: h == best, one).any(1)[:, None]
        return x

    args = [normal(128, 128, seed=n) / 11 for n in range(9)], normal(1024, 128), ONE
    with only(pipeline.Strategy(None, False, 1.0)), machine(cache_bytes=2**14, tile_bytes=2**21):
        assert equations(jaxgk.explain(function, memory_limit="1GB")(*args), "after")
        got = jaxgk.optimize(function, memory_limit="1GB")(*args)
    assert np.asarray(got).any(1).all()


@pytest.mark.parametrize("is_matched", [False, True])
def test_scan_is_not_run_twice_if_its_own_maximum_is_looked_for(is_matched):
    def function(weight, h):
        def forward(carry, _):
            h = jnp.tanh(carry[0][::-1] @ weight)  # so that no tiles can cross the scan
            return (h, jnp.maximum(carry[1], h)), h

        (_, best), history = lax.scan(forward, (h, h * 0 - 1), length=64)
        return lax.scan(lambda n, h: (n + (h == (best if is_matched else 2)), None), h * 0, history, reverse=True)[0]

    args = normal(64, 64) / 7, normal(256, 64)
    with only(pipeline.Strategy(2**16, True)):
        assert (len(equations(jaxgk.explain(function, memory_limit="1GB")(*args), "scan")) == 2) == is_matched
        assert np.asarray(jaxgk.optimize(function, memory_limit="1GB")(*args)).all() == is_matched


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "largest",
    [
        lambda v: v.max(1, keepdims=True),
        lambda v: jnp.sort(v, 1)[:, -1:],
        lambda v: in_a_scan(lambda: v.max(1, keepdims=True), ONE),
    ],
)
def test_half_precision_value_is_rounded_for_all_its_users_or_none(largest, dtype):
    def function(x):
        value = jnp.tanh(x) * 3 + x
        return (value - largest(value)).astype(jnp.float32).max(1)

    assert not np.asarray(jaxgk.optimize(function)(normal(128, 128).astype(dtype))).any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_value_is_rounded_if_its_maximum_is(dtype):
    def function(x):
        value = jnp.tanh(x) * 3 + x
        best = jnp.sort(value.max(1))[-1]
        return (value - best).astype(jnp.float32).max()

    assert jaxgk.optimize(function)(normal(128, 128).astype(dtype)) == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_value_is_rounded_before_it_is_compared(dtype):
    x = normal(128, 128).astype(dtype)
    assert jaxgk.optimize(lambda x, y: (x * 3 == y).all())(x, x * np.asarray(3, dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_chain_and_its_gradient_are_rounded_once(dtype):
    function, x = jax.value_and_grad(lambda x: jnp.log(1 + jnp.exp(x)).mean()), (normal(8192) - 7).astype(dtype)
    with jax.enable_x64():
        expected = function(wide(x))[0]
    assert_close(jaxgk.optimize(function)(x)[0] / np.float32(expected), 1, 0.01)
