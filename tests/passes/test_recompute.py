import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from tests.helpers import (
    assert_close,
    equations,
    names,
    normal,
    rewritten,
    run_kernels,
    segment_sum,
    spec,
    whole,
)

pytestmark = pytest.mark.usefixtures("sorts_in_xla")

X = normal(32, 16)
EDGE = X.nbytes


def long_lived(xp, x):
    y = xp.exp(x)
    return xp.sort(y, 0) * y


def recomputed(report):
    return [value.primitive for value in report.recomputed]


@pytest.mark.parametrize(
    ("increment", "peak", "is_recomputed"),
    [
        (EDGE - 1, 0, True),
        (EDGE, 0, False),
        (0, EDGE - 1, True),
        (0, EDGE, False),
        (EDGE - 1, 10 * EDGE, True),
        (10 * EDGE, EDGE - 1, True),
        (EDGE, EDGE, False),
        (0, 0, False),
    ],
)
def test_long_lived_edge_goes_by_the_smaller_threshold(increment, peak, is_recomputed):
    report = rewritten(long_lived, X, recompute_increment_threshold=increment, recompute_peak_threshold=peak)
    assert recomputed(report) == ["exp"] * is_recomputed
    assert ("exp" in report.kernels[-1].primitives) == is_recomputed


@pytest.mark.parametrize(
    ("increment", "peak", "is_recomputed"),
    [(1, 0, False), (1, EDGE, False), (0, EDGE - 1, True), (EDGE, EDGE - 1, True)],
)
def test_short_lived_edge_goes_by_the_peak_threshold_alone(increment, peak, is_recomputed):
    def program(xp, x):
        y = xp.exp(x)  # an output, so it is stored, and read from the far end, so by another kernel
        return y, y[::-1, ::-1] * 2

    report = rewritten(program, X, recompute_increment_threshold=increment, recompute_peak_threshold=peak)
    assert len(report.kernels) == 2
    assert recomputed(report) == ["exp"] * is_recomputed


@pytest.mark.parametrize(("threshold", "is_recomputed"), [(EDGE - 64 - 1, True), (EDGE - 64, False)])
def test_saving_is_less_the_inputs_that_would_be_dead(threshold, is_recomputed):
    def program(xp, x):
        dead = xp.sort(x[0])  # 64 bytes
        y, unrelated = xp.exp(x + dead), xp.sort(x, 1) + dead
        return xp.sort(y + unrelated, 0) * y

    report = rewritten(program, X, recompute_increment_threshold=threshold)
    assert recomputed(report) == ["add", "exp"] * is_recomputed


def test_input_that_the_user_has_anyway_costs_nothing_and_is_shared():
    def program(xp, x):
        shared = xp.sort(x, 1)
        y = xp.exp(shared)
        return xp.sort(y, 0) * y + shared

    report = rewritten(program, X, recompute_increment_threshold=EDGE - 1)
    assert recomputed(report) == ["exp"]
    assert len(equations(report, "kernel")[-1].invars) == 2


def test_source_with_a_sum_is_not_recomputed():
    def program(xp, x):
        y = x - x.sum(1, keepdims=True)
        return xp.sort(y, 0) * y

    assert not rewritten(program, X, recompute_peak_threshold=1).recomputed


def test_user_must_be_a_cluster():
    def program(xp, x):
        y = xp.exp(x)
        return xp.sort(y, 0) @ y.T

    assert not rewritten(program, normal(32, 32), recompute_peak_threshold=1, tolerance=1e-4).recomputed


def test_only_what_the_edge_needs_is_cloned_and_the_dead_output_goes():
    def program(xp, x):
        y = xp.exp(x)
        return xp.sort(xp.tanh(y), 0) * y

    report = rewritten(program, X, recompute_increment_threshold=1)
    assert [kernel.primitives for kernel in report.kernels] == [["exp", "tanh"], ["exp", "mul"]]
    assert len(equations(report, "kernel")[0].outvars) == 1


def test_second_round_takes_the_edge_that_the_first_exposes():
    def chained(xp, x):
        first = xp.exp(x)
        second = xp.tanh(first) * xp.sort(first[0])
        return xp.sort(second, 0) * second + xp.sort(xp.sort(first, 0), 1).max()

    report = rewritten(chained, X, recompute_increment_threshold=1)
    assert {"exp", "tanh"} <= set(report.kernels[-1].primitives)


class TestCostModel:
    def test_large_cheap_value_is_not_kept(self):
        report = rewritten(long_lived, normal(1024, 512), backend="auto")
        assert recomputed(report) == ["exp"]

    def test_small_value_is_kept(self):
        assert not rewritten(long_lived, X).recomputed

    def test_costly_value_is_kept(self):
        def function(x):
            y = x
            for _ in range(8):
                y = jnp.sin(y) ** x
            return jnp.sort(y, 0) * y

        assert not jaxgk.explain(function)(spec(1024, 512)).recomputed

    def test_short_sum_is_recomputed_so_that_no_pair_matrix_exists(self):
        def program(xp, x):
            distance = ((x[:, None] - x[None]) ** 2).sum(-1)
            return (distance - distance.max()).sum(1)

        report = rewritten(program, whole(700, 3), backend="auto")
        assert "reduce_sum" in recomputed(report)
        assert report.peak_bytes_after < 10_000 < 700 * 700 * 4 < report.peak_bytes_before

    @pytest.mark.parametrize("kind", ["scan", "while"])
    def test_large_constant_of_a_loop_is_computed_in_its_body(self, kind):
        def program(xp, x):
            cost = abs(x[:, None] - x[None])

            def step(v):
                return (cost + v).min(1) + (cost - v).max(1)

            if xp is np:
                return step(step(x))
            if kind == "scan":
                return lax.scan(lambda v, _: (step(v), None), x, length=2)[0]
            return lax.while_loop(lambda c: c[1] < 2, lambda c: (step(c[0]), c[1] + 1), (x, 0))[0]

        assert rewritten(program, whole(1100), backend="auto").peak_bytes_after < 100_000


class TestSparseRound:
    IDS = whole(200, dtype="int32", low=0, high=9)
    OFF = {"recompute_peak_threshold": 0}  # noqa: RUF012

    @staticmethod
    def edge_softmax(xp, x, ids):
        edges = xp.exp(x[ids])
        return edges / segment_sum(xp, edges, ids, 9)[ids]

    @pytest.mark.parametrize("enabled", [False, True])
    def test_values_beside_a_segment_sum_are_recomputed_whatever_their_size(self, enabled):
        report = rewritten(self.edge_softmax, normal(9), self.IDS, enable_csr_fusion=enabled, **self.OFF)
        assert ({"gather", "exp"} <= set(recomputed(report))) == enabled

    @pytest.mark.parametrize("enabled", [False, True])
    def test_outputs_of_a_division_by_a_row_value_are_recomputed(self, enabled):
        def program(xp, edges, rows, ids):
            scaled = xp.exp(edges)
            share = scaled / rows[ids]
            return xp.sort(share + 1) * share + scaled

        report = rewritten(program, normal(200), abs(normal(9)) + 1, self.IDS, enable_csr_fusion=enabled, **self.OFF)
        assert ("div" in recomputed(report)) == enabled

    def test_cost_model_recomputes_large_gathers_unless_the_round_is_off(self):
        def function(x, ids):
            return self.edge_softmax(jnp, x, ids)

        shapes = spec(9, 64), spec(100_000, dtype="int32")
        assert "gather" in recomputed(jaxgk.explain(function)(*shapes))
        assert "gather" not in recomputed(jaxgk.explain(function, enable_csr_fusion=False)(*shapes))

    @pytest.mark.parametrize("layout", ["BCOO", "BCSR"])
    def test_sparse_products_expand_and_fuse(self, layout):
        sparse = pytest.importorskip("jax.experimental.sparse")
        dense, x = whole(30, 40) * (whole(30, 40, seed=1) > 1), whole(40, 16)
        matrix = getattr(sparse, layout).fromdense(dense)

        def function(matrix, x):
            return matrix @ (x + 1)

        report = jaxgk.explain(function, backend="kernels")(matrix, x)
        assert {"gather", "scatter-add"} <= set(report.kernels[-1].primitives)
        assert not any("dot_general" in name for name in names(report))
        assert_close(run_kernels(function, matrix, x), dense.astype(float) @ (x + 1))


@pytest.mark.parametrize("backend", ["xla", "kernels"])
def test_recomputation_survives_xla(backend):
    def function(x, w):
        saved, y = [jnp.exp(x * (layer + 1) / 8) for layer in range(6)], x
        for value in saved:
            y = jnp.tanh((y * value) @ w)
        for value in reversed(saved):
            y = jnp.tanh((y * value) @ w)
        return y

    x, w = normal(2048, 32), normal(32, 32) / 20

    def compiled(threshold):
        return jaxgk.optimize(function, backend=backend, recompute_increment_threshold=threshold).lower(x, w).compile()

    kept, again = compiled(0), compiled(1)
    assert again.memory_analysis().temp_size_in_bytes <= kept.memory_analysis().temp_size_in_bytes - 2 * x.nbytes
    if backend == "xla":
        counts = [len(re.findall(r" exponential\(", c.as_text())) for c in (kept, again)]
        assert counts[0] < counts[1]
    assert_close(again(x, w), jax.jit(function)(x, w), 1e-4)
