"""Updates are in place wherever jit's are."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from tests.helpers import assert_close, native_calls, normal, spec, temporaries, whole, wide

SIDE = 1024
ARRAY_BYTES = SIDE * SIDE * 4


def momentum(state, x):
    weights, velocity = state
    return weights - 0.1 * velocity, 0.9 * velocity + x  # each result needs the other's old value gone last


def trained(state, x):
    first, second = jax.grad(lambda ws: (jnp.tanh(x[:8] @ ws[0]) @ ws[1]).sum())(state)
    return state[0] - 0.1 * first, state[1] - 0.1 * second


STEPS = {
    "momentum": momentum,
    "crossed": lambda s, x: (s[1] * x + s[0], s[0] * s[1]),
    "row_statistics": lambda s, x: (jax.nn.softmax(s[0]), s[1] - s[0].mean(1, keepdims=True)),
    "column_statistics": lambda s, x: (s[0] - s[0].mean(0), s[1] * jnp.abs(s[0]).max()),
    "through_reshapes": lambda s, x: tuple(jnp.tanh(a.reshape(-1, 4) * 2).reshape(a.shape) for a in s),
    "gradient_step": trained,
    "few_rows": lambda s, x: tuple(t.at[jnp.arange(5) * 7].add(0.1 * t[jnp.arange(5) * 3] * x[:5]) for t in s),
    "old_and_new_row": lambda s, x: (t := s[0].at[3].set(x[0]), s[1].at[1].add(t[3] - s[0][3])),
    "in_a_branch": lambda s, x: lax.cond(x[0, 0] > 0, momentum, lambda s, _: s, s, x),
}


def directly(wrap, step):
    return wrap(step, donate_argnums=0)


def under_jit(wrap, step):
    return jax.jit(jax.jit(lambda *args: wrap(step)(*args)), donate_argnums=0)


def looped(wrap, step):
    return wrap(lambda s, x: lax.fori_loop(0, 3, lambda _, s: step(s, x), s), donate_argnums=0)


def in_an_outer_loop(wrap, step):
    return jax.jit(lambda s, x: lax.scan(lambda s, _: (wrap(step)(s, x), None), s, length=3)[0], donate_argnums=0)


@pytest.mark.parametrize("around", [directly, under_jit, looped, in_an_outer_loop])
@pytest.mark.parametrize("name", STEPS)
def test_no_array_is_copied(name, around):
    args = (normal(SIDE, SIDE) / 30, normal(SIDE, SIDE, seed=1) / 30), abs(normal(SIDE, SIDE, seed=2)) / 30
    ours, theirs = (around(wrap, STEPS[name]) for wrap in (jaxgk.optimize, jax.jit))
    lowered = ours.lower(*args)
    assert native_calls(lowered) or name == "old_and_new_row"
    allowed = temporaries(theirs, *args) if name in ("in_a_branch", "old_and_new_row") else 0
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= allowed + ARRAY_BYTES // 2
    with jax.enable_x64():
        expected = theirs(*jax.tree.map(jnp.array, wide(args)))
    assert_close(ours(*jax.tree.map(jnp.array, args)), expected, 1e-4)


STILL_READ = {
    "by_its_own_scatter": lambda x, w, ids: x.at[ids].add(x[::-1] * 2),
    "by_another_scatter": lambda x, w, ids: [x.at[ids].add(n * w) for n in (1, 2, 3)],
    "as_a_factor": lambda x, w, ids: x @ w + x,
    "transposed_after_a_product": lambda x, w, ids: w @ w + x.T,
}


@pytest.mark.parametrize("name", STILL_READ)
def test_operand_is_not_overwritten_while_it_is_read(name):
    function, args = STILL_READ[name], (whole(400, 400), whole(400, 400, seed=1), np.arange(400) * 7 % 399)
    lowered = jaxgk.optimize(function, donate_argnums=0).lower(*args)
    assert native_calls(lowered)
    chex.assert_trees_all_equal(lowered.compile()(*map(jnp.array, args)), jax.jit(function)(*args))


def test_explain_predicts_the_copy_that_donation_forces():
    def flipped(x):
        return x[::-1] * 2

    assert jaxgk.explain(flipped)(spec(SIDE, SIDE)).peak_bytes_after == 0
    predicted = jaxgk.explain(flipped, donate_argnums=0)(spec(SIDE, SIDE)).peak_bytes_after
    assert predicted == temporaries(jaxgk.optimize(flipped, donate_argnums=0), spec(SIDE, SIDE)) == ARRAY_BYTES


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("around", [lambda f: f, jax.vmap])
def test_few_half_precision_updates_neither_stall_nor_copy(dtype, around):
    add = jaxgk.optimize(around(lambda table, ids, rows: table.at[ids].add(rows)), donate_argnums=0)
    batch = (2,) if around is jax.vmap else ()
    table, ids = np.zeros((*batch, 500_000, 8), dtype), whole(*batch, 4096, dtype="int32", low=5, high=7)
    ids[..., :7] = 9
    expected = np.apply_along_axis(np.bincount, -1, ids, minlength=500_000)[..., None] + np.zeros(8)
    args = table, ids, np.ones((*batch, 4096, 8), dtype)
    assert temporaries(add, *args) < table.nbytes // 4
    chex.assert_trees_all_equal(np.asarray(add(*map(jnp.array, args))), expected.astype(dtype))


def test_independent_large_values_are_not_all_made_first():
    def layers(x, weights):
        for weight in weights:
            x = jnp.tanh(x @ jnp.exp(weight.astype(jnp.float32) / 99))
        return x

    args = spec(48, SIDE), [spec(SIDE, SIDE, dtype="int8")] * 8
    assert temporaries(jaxgk.optimize(layers), *args) < 2 * ARRAY_BYTES
