import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgk
from jaxgk.passes import pipeline
from tests.helpers import assert_close, equations, fused, names, normal, rewritten, run_kernels, spec, whole


def test_calls_are_inlined_and_equal_values_merged():
    def program(xp, x):
        exp = np.exp if xp is np else jax.jit(lambda x: jax.nn.relu(jnp.exp(x)))
        return exp(x.sum(1, keepdims=True) / 2) + exp((x.sum(1) / 2)[:, None])

    (kernel,) = rewritten(program, normal(30, 20)).kernels
    assert [kernel.primitives.count(name) for name in ("reduce_sum", "div", "exp")] == [1, 1, 1]


def test_sparse_gradient_is_scattered_into_the_dense_one():
    def loss(x, ids):
        return (x * x).sum() + x[ids].sum()

    x, ids = whole(500), np.array([3, 3, 7], np.int32)
    report = jaxgk.explain(jax.grad(loss), backend="kernels")(x, ids)
    assert "clear" not in names(report)
    assert_close(run_kernels(jax.grad(loss), x, ids), 2 * x + np.bincount(ids, minlength=500))


def test_checkpoint_under_a_gradient_is_kept_and_its_body_optimized():
    gradient, x = jax.grad(lambda x: jax.checkpoint(lambda x: jnp.tanh(jnp.exp(x)))(x).sum()), normal(100)
    (checkpoint,) = equations(jaxgk.explain(gradient, backend="kernels")(x), "remat2")
    assert [eqn.primitive.name for eqn in checkpoint.params["jaxpr"].eqns] == ["kernel"]
    e = np.exp(x.astype(float))
    assert_close(run_kernels(gradient, x), e * (1 - np.tanh(e) ** 2))


@pytest.mark.slow
def test_long_chain_reaches_no_recursion_limit():
    def program(xp, x):
        for step in range(1500):
            x = xp.maximum(x - 1, step % 7)
        return x

    assert len(rewritten(program, whole(64, high=2000)).kernels) > 1


def test_program_past_the_limit_is_refused_without_inlining_it():
    function = jnp.sin
    for _ in range(30):
        function = jax.jit(lambda x, f=function: f(f(x)))
    with pytest.raises(ValueError, match=f"accepts {pipeline.MAX_EQUATIONS:,}"):
        jaxgk.explain(function)(spec(4))


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_random_bits_fuse_and_do_not_change(dtype):
    def function(key):
        return jax.random.bits(key, (99, 101), dtype), jax.random.bernoulli(key, 0.3, (99, 101)).sum(0)

    with jax.enable_x64(dtype == "uint64"):
        key = jax.random.key(3)
        assert not equations(jaxgk.explain(function)(key), "random_bits")
        chex.assert_trees_all_equal(run_kernels(function, key), jax.jit(function)(key))


def test_normal_samples_fuse():
    def function(key):
        return jax.random.normal(key, (100_001,))

    assert not equations(jaxgk.explain(function)(jax.random.key(0)), "erf_inv")
    assert_close(run_kernels(function, jax.random.key(0)), jax.jit(function)(jax.random.key(0)))


def test_neutral_operands_are_dropped():
    report = rewritten(lambda xp, x: xp.tanh((xp.zeros(x.shape, x.dtype) + x * 1 - 0) / 1) + (0 - x), whole(9, 5))
    assert sorted(name for kernel in report.kernels for name in kernel.primitives) == ["add", "sub", "tanh"]


@pytest.mark.parametrize(("order", "is_folded"), [((2, 0, 1), True), ((2, 1, 0), False)])
def test_transpose_goes_into_a_product_unless_it_reorders_the_result(order, is_folded):
    report = rewritten(lambda xp, x, w: xp.tensordot(x.transpose(order), w, (0, 0)), whole(3, 4, 5), whole(5, 6))
    assert ("transpose" not in fused(report)) == is_folded


@pytest.mark.parametrize("is_computed", [False, True])
def test_many_computed_pieces_are_written_straight_to_their_places(is_computed):
    def program(xp, *pieces):
        return xp.concatenate([xp.tanh(piece) if is_computed else piece for piece in pieces], 1)

    report = rewritten(program, *(normal(9000, 2 + n % 3, seed=n) for n in range(12)), backend="auto")
    assert bool(equations(report, "concatenate")) != is_computed


def test_gradient_of_a_tied_embedding_has_no_transpose():
    def loss(table, ids):
        return jnp.tanh(table[ids] @ table.T).sum()

    report = jaxgk.explain(jax.grad(loss))(spec(900, 40), spec(2, 30, dtype="int32"))
    assert "transpose" not in [eqn.primitive.name for eqn in report.jaxpr_before.eqns]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_one_step_is_no_loop(reverse):
    def function(x, rows):
        return jax.lax.scan(lambda x, row: (x * row, (x + row, row.sum())), x, rows, reverse=reverse)

    x, rows = normal(30, 20), normal(1, 20, seed=1)
    assert not any("scan" in kernel.name for kernel in jaxgk.explain(function, backend="kernels")(x, rows).kernels)
    got = run_kernels(function, x, rows)
    chex.assert_trees_all_equal_shapes(got, jax.eval_shape(function, x, rows))
    assert_close(got, (x * rows, ((x + rows)[None], rows.sum(1))))


def test_an_empty_array_is_filled_by_the_kernel_that_updates_it():
    def function(x):
        return jax.lax.empty(x.shape, x.dtype).at[:, 0].set(x[:, 1])

    x = normal(20_000, 64)
    assert "empty" not in names(jaxgk.explain(function)(x))
    assert_close(jaxgk.optimize(function)(x), np.pad(x[:, 1:2], ((0, 0), (0, 63))), 0)
