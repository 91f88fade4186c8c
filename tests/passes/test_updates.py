"""Updates that hold only on a condition, or only in part of an array, copy no more than they must."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.backends.cpu.codegen import loops
from jaxgk.backends.cpu.schedule import phases
from jaxgk.graph.program import Program, evaluate
from jaxgk.loops import tree
from jaxgk.loops.index import points
from jaxgk.options import Options
from jaxgk.passes.canonical.expansions import inline
from jaxgk.passes.canonical.simplify import simplify
from jaxgk.staging.door import context_for
from tests.helpers import assert_close, kernels, run_kernels, spec, temporaries, whole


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
PLACES, CASES = np.int32([3, -1, 11, 40, -40, 5]), np.int32([1, 1, 1, 1, 0, 5])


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


def nodes(function, *args):
    plans = (kernel.plan for kernel in kernels(jaxgk.explain(function)(*args)))
    return [node for plan in plans for node in tree.nodes(phases.routine(plan).body)]


def test_mapped_while_updates_its_buffers_in_place():
    def trail(limit, cells):
        return lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, s[1].at[s[0]].add(s[0])), (0, cells))[1]

    args = np.arange(200, dtype=np.int32), whole(200, 512)
    expected = args[1] + np.where(np.arange(512) < args[0][:, None], np.arange(512), 0)
    assert_close(jaxgk.optimize(jax.vmap(trail))(*args), expected, 0)
    (loop,) = (node for node in nodes(jax.vmap(trail), *args) if isinstance(node, tree.Repeat))
    assert not any(isinstance(node, tree.Copy) and node.to.size >= 512 for node in tree.nodes(loop.body))


@pytest.mark.parametrize(("shape", "branches"), [((40, 40), 2), ((8, 8), 0)])
def test_large_carry_that_is_kept_or_replaced_takes_a_branch(shape, branches):
    def step(xp, state, x):
        now, best, sum_of_best = state
        now = now + x
        return now, xp.where(x > 1, now, best), xp.where(x <= 1, sum_of_best, sum_of_best + 2 * now)

    def function(first, xs):
        return lax.scan(lambda state, x: (step(jnp, state, x), None), (first,) * 3, xs)[0]

    first, xs = whole(*shape), whole(3000, seed=1)
    assert_close(
        jaxgk.optimize(function)(first, xs), functools.reduce(functools.partial(step, np), xs, (first,) * 3), 0
    )
    assert sum(isinstance(node, tree.Branch) for node in nodes(function, first, xs)) == branches


@pytest.mark.parametrize("shape", [(5000,), (70, 91), (400, 300), (40, 50, 33)])
def test_stencil_copies_only_its_border(shape):
    inside, before, after = ((slice(*ends),) * len(shape) for ends in ((1, -1), (0, -2), (2, None)))

    def function(u):
        return lax.fori_loop(0, 5, lambda _, u: u.at[inside].set(u[before] - u[after]), u)

    u = whole(*shape)
    expected = u.copy()
    for _ in range(5):
        expected[inside] = expected[before] - expected[after]
    assert_close(run_kernels(function, u), expected, 0)
    (loop,) = (node for node in nodes(function, u) if isinstance(node, tree.Serial))
    inner = list(tree.nodes(loop.body))
    assert (
        not any(isinstance(node, tree.Copy) for node in inner) and sum(isinstance(n, tree.Parallel) for n in inner) < 2
    )


@pytest.mark.parametrize("reads", [1, 3])
def test_gradient_of_indexing_adds_into_the_total_in_place(reads):
    def loss(table, rows):
        return lax.scan(
            lambda total, i: (total + sum(n * table[i + n].sum() for n in range(1, reads + 1)), None), 0.0, rows
        )[0]

    rows = whole(3000, dtype="int32", low=0, high=290)
    counts = sum(n * np.bincount(rows + n, minlength=300) for n in range(1, reads + 1))
    assert_close(jaxgk.optimize(jax.grad(loss))(whole(300, 64), rows), np.tile(counts[:, None], 64), 0)
    serial = [node for node in nodes(jax.grad(loss), whole(300, 64), rows) if isinstance(node, tree.Serial)]
    steps = [node for loop in serial if loop.trips == len(rows) for node in loop.body]
    assert steps and all(isinstance(node, tree.Block) and points(node.stage[0].axes) <= 64 for node in steps)


@pytest.mark.parametrize(("test", "sides"), [(jnp.equal, [False, True]), (jnp.less, [True]), (jnp.greater, [False])])
def test_masked_update_in_place_visits_only_its_rows(test, sides):
    def step(i, x):
        return jnp.where(test(jnp.arange(40)[:, None], i - 2), x + x.size + i, x).at[i, i].add(1)

    with mock.patch.object(loops, "_narrowed", wraps=loops._narrowed) as narrowed:
        found = run_kernels(lambda x: lax.fori_loop(0, 45, step, x), whole(40, 48))
    assert_close(found, lax.fori_loop(0, 45, step, jnp.array(whole(40, 48))), 0)
    assert [entry.args[2].is_upper for entry in narrowed.call_args_list] == sides


def test_an_update_that_is_made_of_its_own_array_needs_no_copy():
    def function(x):
        def step(k, x):
            return lax.dynamic_update_index_in_dim(x, (x * x[k]).sum(0) / 64, k, 0)

        return lax.fori_loop(0, 4, step, x)

    x = whole(4, 500)
    (kernel,) = kernels(jaxgk.explain(function, backend="kernels")(x))
    (loop,) = (node for node in tree.nodes(kernel.plan.body.body) if isinstance(node, tree.Serial))
    assert not any(isinstance(node, tree.Copy) for node in tree.nodes(loop.body))
    assert_close(run_kernels(function, x), jax.jit(function)(x))
