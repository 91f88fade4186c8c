import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

import jaxgk
from jaxgk.graph.kernel import is_kernel
from jaxgk.graph.program import Program, evaluate
from jaxgk.options import Options
from jaxgk.passes import pipeline
from jaxgk.passes.context import Strategy
from jaxgk.passes.fusion import cluster
from jaxgk.planning.targets import TARGETS
from jaxgk.staging.door import context_for
from tests.helpers import (
    assert_close,
    equations,
    fused,
    loops_in_xla,
    names,
    normal,
    rewritten,
    run_kernels,
    segment_sum,
    spec,
    whole,
)

pytestmark = pytest.mark.usefixtures("sorts_in_xla")

X = normal(40, 24)


def mixed(xp, x):
    return xp.sin(xp.exp(x) * x).sum(1), (x + 1).max(1)


@pytest.mark.parametrize(
    ("target", "level", "expected"),
    [
        ("cpu", 0, {"exp", "mul", "add", "sin"}),
        ("cpu", 1, {"exp", "mul", "add", "sin", "reduce_sum", "reduce_max"}),
        ("gpu", 0, {"exp", "mul", "add", "sin"}),
        ("gpu", 1, {"exp", "mul", "add", "sin", "reduce_sum", "reduce_max"}),
        ("tpu", 0, {"exp", "mul", "add"}),
        ("tpu", 1, {"exp", "mul", "add", "reduce_sum"}),
    ],
)
def test_table_goes_by_target_and_level(target, level, expected):
    assert fused(rewritten(mixed, X, target=target, fusion_ops_level=level, tolerance=1e-4)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"enable_cluster_ops": ["reduce_max"]}, {"exp", "mul", "add", "sin", "reduce_max"}),
        ({"disable_cluster_ops": "sin, add"}, {"exp", "mul"}),
        (
            {"enable_cluster_ops": ["reduce_max"], "disable_cluster_ops": [lax.reduce_max_p]},
            {"exp", "mul", "add", "sin"},
        ),
        ({"enable_cluster_ops_only": ["exp"], "disable_cluster_ops": ["exp"], "enable_cluster_ops": ["mul"]}, {"exp"}),
        ({"enable_cluster_ops_only": []}, {"exp", "mul", "add", "sin"}),
    ],
)
def test_options_edit_the_table(options, expected):
    assert fused(rewritten(mixed, X, fusion_ops_level=0, tolerance=1e-4, **options)) == expected


@pytest.mark.parametrize(
    ("columns", "target", "options", "is_fused"),
    [
        (8, "cpu", {}, True),
        (9, "cpu", {}, False),
        (9, "gpu", {}, False),
        (9, "tpu", {}, True),
        (9, "cpu", {"enable_cluster_ops": ["dot_general"]}, True),
    ],
)
def test_only_thin_products_are_clustered(columns, target, options, is_fused):
    report = rewritten(lambda xp, x, w: (x + 1) @ w, whole(40, 24), whole(24, columns), target=target, **options)
    assert any({"add", "dot_general"} <= set(kernel.primitives) for kernel in report.kernels) == is_fused


def test_path_that_leaves_and_comes_back_drops_the_producer_and_its_ancestors():
    def program(xp, x):
        y = xp.exp(abs(x))
        return xp.tanh(xp.sort(y, 1)) * y

    report = rewritten(program, X, recompute_peak_threshold=0)
    assert [kernel.primitives for kernel in report.kernels] == [["abs", "exp"], ["tanh", "mul"]]


def test_path_that_leaves_for_good_blocks_nothing():
    def program(xp, x):
        y = xp.exp(x)
        return xp.sort(xp.sort(y, 0), 1), y * 2

    assert [kernel.primitives for kernel in rewritten(program, X).kernels] == [["exp", "mul"]]


def test_two_merges_that_are_each_safe_do_not_make_a_cycle_together():
    def program(xp, x):
        a, b = xp.exp(x), xp.tanh(x)
        return a + xp.sort(b, 0), b + xp.sort(a, 0)

    assert fused(rewritten(program, X)) == {"exp", "tanh", "add"}


def test_readers_of_one_large_array_share_a_kernel():
    report = rewritten(lambda xp, x: (x.sum(0), x.max(0)), whole(600, 64))
    assert len(report.kernels) == 1


def test_keep_stops_fusion_and_recomputation():
    def program(xp, x):
        y = x * 2 if xp is np else jaxgk.keep({"y": x * 2})["y"]
        return xp.sort(y + 1, 0) + y

    report = rewritten(program, X, recompute_peak_threshold=1)
    assert report.kernels[0].primitives == ["mul"]
    assert all("mul" not in kernel.primitives for kernel in report.kernels[1:])
    assert any("keep" in item.reason for item in report.left_to_xla)


def test_keep_is_the_identity_under_transformations():
    def loss(x):
        return (jaxgk.keep(x * 2) ** 2).sum()

    assert_close(jaxgk.optimize(jax.vmap(jax.grad(loss)))(X), 8 * X)
    assert_close(jaxgk.keep(X), X)


@loops_in_xla()
def test_cluster_stays_inside_its_body():
    def program(xp, x):
        if xp is np:
            return np.tanh(np.tanh(x * 2)) + 1
        return lax.scan(lambda c, _: (jnp.tanh(c), None), x * 2, length=2)[0] + 1

    report = rewritten(program, X)
    assert names(report) == ["kernel", "scan", "kernel"]
    assert sorted(kernel.primitives for kernel in report.kernels) == [["add"], ["mul"], ["tanh"]]


def test_effects_keep_their_order_and_block_no_fusion():
    log = []

    def function(x):
        y = x * 2
        jax.debug.callback(lambda: log.append("first"), ordered=True)
        z = y + 1
        jax.debug.callback(lambda _: log.append("second"), z, ordered=True)
        jax.debug.callback(lambda: log.append("third"), ordered=True)
        return jnp.tanh(z)

    assert [k.primitives for k in jaxgk.explain(function, backend="kernels")(X).kernels] == [["mul", "add", "tanh"]]
    assert_close(run_kernels(function, X), np.tanh(X * 2 + 1))
    jax.effects_barrier()
    assert log == ["first", "second", "third"]


def test_clusters_merge_again_and_a_lone_one_is_not_wrapped():
    program = Program.of(jax.make_jaxpr(lambda x: jnp.exp(x).sum(1) * 2)(X))
    low, high = (context_for(Options(fusion_ops_level=level), "cpu") for level in (0, 1))
    twice = cluster.cluster(cluster.cluster(program, low), high)
    assert [eqn.params["name"] for eqn in twice.eqns] == ["exp_reduce_sum_mul"]
    assert cluster.cluster(twice, high).eqns[0] is twice.eqns[0]
    assert_close(evaluate(twice.to_jaxpr(), X), np.exp(X).sum(1) * 2)


def test_lone_assignment_is_not_wrapped():
    def function(x, y, i):
        return lax.dynamic_update_slice(x, y, (i, i))

    report = jaxgk.explain(function, backend="kernels")(X, X[:3, :3], np.uint32(2))
    assert names(report) == ["dynamic_update_slice"]


@pytest.mark.parametrize("target", TARGETS)
def test_reduction_needed_across_tasks_ends_its_kernel(target):
    x, y = normal(2, 2, 2, 256), normal(2, 2, 2, 256, seed=1)
    report = rewritten(lambda xp, x, y: (x * y).sum() + x, x, y, target=target, tolerance=1e-4)
    assert [(kernel.atomic, "reduce_sum" in kernel.primitives) for kernel in report.kernels] == [
        (True, True),
        (False, False),
    ]


def test_reduction_over_a_row_stays_with_its_users():
    def softmax(xp, x):
        e = xp.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    assert len(rewritten(softmax, normal(300, 700)).kernels) == 1


def test_every_pass_leaves_a_valid_program_with_the_same_values():
    def program(xp, x, ids):
        y = xp.tanh(x) * 2
        rows = segment_sum(xp, y - y.sum(0), ids, 7)
        return xp.sort(y, 0) * y + rows[ids], (y * y).sum()

    ids = whole(40, dtype="int32", low=0, high=7)
    written = Program.of(jax.make_jaxpr(lambda *args: program(jnp, *args))(X, ids))
    for target in TARGETS:
        context = context_for(Options(backend="kernels", recompute_peak_threshold=1), target)
        programs = list(pipeline.planner(written, context)(Strategy()).values())
        assert any(map(is_kernel, programs[-1].eqns))
        for step in programs:
            core.check_jaxpr(step.to_jaxpr().jaxpr)
            assert_close(evaluate(step.to_jaxpr(), X, ids), program(np, X.astype(float), ids), 1e-4)


class TestRegister:
    @pytest.fixture
    def scaled_square(self):
        primitive = core.Primitive("scaled_square")
        primitive.def_abstract_eval(lambda x, scale: x)
        rule = mlir.lower_fun(lambda x, scale: x * x * scale, multiple_results=False)
        mlir.register_lowering(primitive, lambda *args, **params: rule(*args, **params))  # which hides the function
        return primitive

    @staticmethod
    def program(primitive):
        return lambda xp, x: (3 * (x + 1) ** 2 if xp is np else primitive.bind(x + 1, scale=3)).sum(1)

    def test_primitive_that_is_lowered_through_a_function_needs_no_registering(self, scaled_square):
        mlir.register_lowering(scaled_square, mlir.lower_fun(lambda x, scale: x * x * scale, multiple_results=False))
        assert len(rewritten(self.program(scaled_square), X).kernels) == 1

    def test_primitive_fuses_once_registered(self, scaled_square):
        assert len(rewritten(self.program(scaled_square), X).kernels) == 2
        jaxgk.register(scaled_square, lambda x, scale: jnp.square(x) * scale)
        assert len(rewritten(self.program(scaled_square), X).kernels) == 1

    @pytest.mark.parametrize("options", [{"disable_cluster_ops": ["scaled_square"]}, {"target": "tpu"}])
    def test_registered_primitive_obeys_the_table(self, scaled_square, options):
        jaxgk.register(scaled_square, lambda x, scale: x * x * scale)
        assert equations(rewritten(self.program(scaled_square), X, **options), "scaled_square")

    def test_wrong_result_type_is_named(self, scaled_square):
        jaxgk.register(scaled_square, lambda x, scale: x.sum())
        with pytest.raises(TypeError, match=r"scaled_square returns \[\(\(\), 'float32'\)\]"):
            jaxgk.explain(lambda x: scaled_square.bind(x, scale=1))(X)

    def test_wrong_arguments_are_named(self, scaled_square):
        with pytest.raises(TypeError, match="Primitive"):
            jaxgk.register("scaled_square", abs)
        with pytest.raises(TypeError, match="function"):
            jaxgk.register(scaled_square, None)


def test_dump_has_each_pass_and_each_cluster(tmp_path):
    def function(x):
        return jnp.exp(x).sum(0)

    function.__name__ = "../<odd>"
    for _ in range(2):
        jaxgk.optimize(function, dump_dir=tmp_path / "new", backend="kernels").lower(spec(50, 50))
        jax.clear_caches()
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["odd.0", "odd.1"]
    folder = tmp_path / "new/odd.0"
    steps = ["input", *(step.__name__ for step in (*pipeline.CANONICAL, *pipeline.FUSING, *pipeline.FINISHING))]
    assert {path.name for path in folder.iterdir()} == {
        "clusters.txt",
        "kernels",
        *(f"{n}_{s}.txt" for n, s in enumerate(steps)),
    }
    assert re.match(
        r"exp_reduce_sum\n  exp -> float32\[50,50\]  .*test_cluster.py:\d+\n", (folder / "clusters.txt").read_text()
    )


@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_reductions_over_differences_share_one_sweep(reduction):
    def program(xp, x):
        return [getattr(xp.diff(x, axis=axis) - 9, reduction)() for axis in range(3)]

    assert len(rewritten(program, whole(64, 70, 65), tolerance=0).kernels) == 1
