"""A choice between an array and its update becomes an update in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.graph.program import Program, evaluate
from jaxgk.options import Options
from jaxgk.passes.canonical.expansions import inline
from jaxgk.passes.canonical.simplify import simplify
from jaxgk.staging.door import context_for
from tests.helpers import assert_close, run_kernels, spec, temporaries, whole


def twice(x, i):
    once = x.at[i].add(5)
    return once.at[i - 1].set(once[i] + once[0])


UPDATES = {
    "set": lambda x, i: x.at[i].set(7),
    "clipped": lambda x, i: x.at[jnp.stack([i, i + 1])].add(1, mode="clip"),
    "column": lambda x, i: x.at[:, i].max(2),
    "slice": lambda x, i: lax.dynamic_update_slice(x, x[:2, :3] + 9, (i, i)),
    "twice": twice,
}
CHOICES = {
    "where": lambda update, x, i, p: jnp.where(p > 0, update(x, i), x),
    "both": lambda update, x, i, p: jnp.where(p > 0, x.at[i + 2, 1].mul(3), update(x, i)),
    "nested": lambda update, x, i, p: jnp.where(p > 0, jnp.where(p > 1, x, update(x, i)), x),
    "switch": lambda update, x, i, p: lax.select_n(p, x, update(x, i), x.at[i, 0].set(1)),
}
PLACES, CASES = np.int32([3, -1, 11, 40, -40, 5]), np.int32([1, 1, 1, 1, 0, 2])


def selects_whole_arrays(function, *args):
    """After checking the simplified program against the original."""
    context = context_for(Options(), "cpu")
    program = simplify(inline(Program.of(jax.make_jaxpr(function)(*args)), context), context)
    assert_close(jax.jit(lambda *args: evaluate(program.to_jaxpr(), *args))(*args), jax.jit(function)(*args), 0)
    return any(e.primitive.name == "select_n" and e.outvars[0].aval.size >= args[0].size for e in program.eqns)


@pytest.mark.parametrize(
    ("update", "choice"), [*((u, "where") for u in UPDATES), *(("twice", c) for c in [*CHOICES][1:])]
)
def test_one_condition(update, choice):
    def function(x):
        return [
            CHOICES[choice](UPDATES[update], x, *pair) for pair in zip(*map(jnp.asarray, (PLACES, CASES)), strict=True)
        ]

    assert not selects_whole_arrays(function, whole(12, 12))


@pytest.mark.parametrize("update", UPDATES)
def test_a_condition_for_each_problem(update):
    function = jax.vmap(lambda x, i, p: lax.cond(p == 1, UPDATES[update], lambda x, _: x, x, i))
    args = whole(6, 12, 12), PLACES, CASES
    assert selects_whole_arrays(function, *args) == (update == "twice")
    assert_close(run_kernels(function, *args), jax.jit(function)(*args), 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: (y := x.at[2].set(7), jnp.where(p, y, x)),
        lambda x, p: (lambda y: (y[2], jnp.where(p, y.at[3].set(1), x)))(x.at[2].set(7)),
        lambda x, p: jnp.where(x > 0, x.at[2].set(7), x),
        lambda x, p: jnp.where(p, x.at[2].set(7), -x),
        lambda x, p: (lambda y: jnp.where(y[2, 0] < 0, y, x))(x.at[2].set(7)),
    ],
)
def test_select_stays_where_the_update_is_needed_or_the_arrays_differ(function):
    assert selects_whole_arrays(function, whole(12, 12), np.False_)


def test_loop_needs_no_second_table():
    def function(table, rows):
        return lax.scan(lambda t, row: (jnp.where(row[0] > 0, t.at[row.argmax()].add(row), t), None), table, rows)[0]

    assert temporaries(jaxgk.optimize(function), spec(4096, 64), spec(1000, 64)) < 4096
