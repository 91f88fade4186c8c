import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from tests.helpers import assert_close, equations, names, normal, rewritten, run_kernels, segment_sum, spec, whole

pytestmark = pytest.mark.usefixtures("sorts_in_xla")


def is_atomic(shape, axis, target, dtype="float32"):
    """By the target's rule alone. A generated kernel also weighs the cost."""
    x, backend = whole(*shape, dtype=dtype, low=0, high=2), "kernels" if target == "cpu" else "xla"
    report = rewritten(lambda xp, x: (x * x).sum(axis, dtype=x.dtype), x, target=target, backend=backend)
    (kernel,) = report.kernels
    assert len(equations(report, "clear")) == kernel.atomic
    return kernel.atomic


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((5, 1023), 1, False),
        ((5, 1024), 1, True),
        ((5, 7), 0, True),
        ((32, 5, 32), (0, 2), True),
        ((31, 5, 33), (0, 2), False),
    ],
)
def test_gpu_rule(shape, axis, expected):
    assert is_atomic(shape, axis, "gpu") == expected


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "expected"),
    [
        ((31, 50), 1, "float32", True),
        ((32, 50), 1, "float32", False),
        ((4, 8, 50), 2, "float32", False),
        ((1, 500, 50), 1, "float32", True),
        ((500, 50), 0, "float32", True),
        ((500, 50), 0, "int32", False),
    ],
)
def test_ascend_rule(shape, axis, dtype, expected):
    assert is_atomic(shape, axis, "tpu", dtype) == expected


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [((2000, 500), 1, False), ((2000, 500), 0, True), ((2, 500_000), 1, True), ((2000, 500), None, True)],
)
def test_cpu_splits_what_cannot_fill_the_threads_or_would_stride(shape, axis, expected):
    assert is_atomic(shape, axis, "cpu") == expected


def test_accumulator_is_an_aliased_operand_and_other_outputs_are_unchanged():
    report = rewritten(lambda xp, x: (x * 2, (x * 2).sum(0)), whole(64, 2048), target="gpu")
    clear, kernel = report.jaxpr.eqns
    ((operand, result),) = kernel.params["accumulators"]
    assert kernel.invars[operand] is clear.outvars[0]
    assert kernel.outvars[result].aval.shape == (2048,)
    assert len(kernel.outvars) == 2


def test_sum_that_is_used_inside_is_not_split():
    report = rewritten(lambda xp, x: (s := x.sum(1), x * s[:, None]), whole(64, 2048), target="gpu")
    assert [kernel.atomic for kernel in report.kernels] == [False]


def test_sum_that_another_feeds_is_not_split_on_gpu():
    report = rewritten(lambda xp, x: (x.sum(2) * 2).sum(1), whole(64, 1024, 8), target="gpu")
    assert [kernel.atomic for kernel in report.kernels] == [False]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_several_reductions_start_from_their_identities(target):
    report = rewritten(lambda xp, x: (x.sum(0), (-x - 9).max(0), (x + 9).min(0)), whole(3000, 300), target=target)
    assert [fill for eqn in equations(report, "clear") for _, fill in eqn.params["buffers"]] == [0, -np.inf, np.inf]
    assert len(report.kernels) == 1


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [("float16", "float32"), ("bfloat16", "float32"), ("float64", "float64"), ("int32", "int32")],
)
def test_accumulator_types(target, dtype, accumulator):
    def program(xp, x):
        return x.sum(0) if xp is np else lax.reduce_sum(x, [0])

    with jax.enable_x64(dtype == "float64"):
        report = rewritten(program, np.ones((4096, 512), jnp.dtype(dtype)), target=target)
    assert [var.aval.dtype for var in equations(report, "clear")[0].outvars] == [accumulator]


@pytest.mark.parametrize("target", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (lambda xp, x: (x * x).sum(0), [(2, 3, 4, 3)]),
        (lambda xp, x, y: (x * y).sum() + x, [(2, 2, 2, 256)] * 2),
        (lambda xp, x, y: (x + y) + ((x + y) ** 2).sum(), [(2, 2, 2, 256)] * 2),
    ],
)
def test_reference_cases(target, program, shapes):
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    report = rewritten(program, *args, target=target, tolerance=1e-4)
    assert report.kernels[0].atomic or len(shapes) == 1  # two terms meet in a register


def test_large_sum_is_identical_over_ten_runs():
    x = jnp.asarray(normal(1, 5120, 2560))
    assert jaxgk.explain(lambda x, s: ((x * s) ** 2).sum())(x, 0.5).kernels[0].atomic
    function = jaxgk.optimize(lambda x, s: ((x * s) ** 2).sum(), deterministic=True)
    (total,) = {function(x, 0.5).item() for _ in range(10)}
    assert_close(total, ((np.asarray(x, float) * 0.5) ** 2).sum(), 1e-6)


class TestScatter:
    BASE, IDS, UPDATES = whole(9, 16), whole(100, dtype="int32", low=0, high=9), whole(100, 16, seed=1)

    @staticmethod
    def added(xp, base, ids, updates):
        return base + segment_sum(np, updates, ids, 9) if xp is np else jnp.asarray(base).at[ids].add(updates)

    def report(self, program, **options):
        report = rewritten(program, self.BASE, self.IDS, self.UPDATES, **options)
        assert any(kernel.atomic for kernel in report.kernels)
        return names(report)

    def test_temporary_with_no_other_user_is_updated_in_place(self):
        assert self.report(lambda xp, base, *rest: self.added(xp, base * 2, *rest)) == ["kernel", "kernel"]

    def test_argument_is_copied(self):
        assert self.report(self.added) == ["copy", "kernel"]

    def test_donated_argument_is_updated_in_place(self):
        assert self.report(self.added, donate_argnums=0) == ["kernel"]

    def test_constant_is_copied(self):
        assert "copy" in self.report(lambda xp, _, *rest: self.added(xp, self.BASE, *rest))

    def test_temporary_with_another_user_is_copied(self):
        assert "copy" in self.report(lambda xp, base, *rest: (y := base * 2, self.added(xp, y, *rest)))

    def test_operand_that_the_updates_read_is_copied(self):
        assert "copy" in self.report(lambda xp, base, ids, _: self.added(xp, y := base * 2, ids, y[ids]))

    def test_segment_sum_starts_from_a_clear(self):
        assert self.report(lambda xp, _, ids, updates: segment_sum(xp, updates, ids, 9)) == ["clear", "kernel"]

    @pytest.mark.parametrize("backend", ["kernels", "xla"])
    def test_half_precision_accumulates_in_float32(self, backend):
        ids, ones = np.zeros(4096, np.int32), np.ones(4096, jnp.bfloat16)
        report = rewritten(lambda xp, v, i: segment_sum(xp, v, i, 2), ones, ids, backend=backend)
        assert equations(report, "clear")[0].outvars[0].aval.dtype == "float32"


class TestClears:
    @staticmethod
    def two_sums(xp, x):
        y = x - x.sum(0)
        return y - (y * y).max(0)

    def test_one_clear_serves_straight_line_code_and_runs_first(self):
        report = rewritten(self.two_sums, whole(300, 40), target="gpu")
        assert names(report) == ["clear", "kernel", "kernel", "kernel"]
        assert len(report.jaxpr.eqns[0].outvars) == 2

    def test_output_has_a_clear_of_its_own(self):
        report = rewritten(lambda xp, x: self.two_sums(xp, x).max(0), whole(300, 40), target="gpu")
        assert [len(eqn.outvars) for eqn in equations(report, "clear")] == [2, 1]
        assert names(report)[-2:] == ["clear", "kernel"]

    def test_each_accumulator_in_a_loop_is_cleared_in_the_body(self):
        def program(xp, x):
            def step(x):
                return self.two_sums(xp, x) % 3

            return step(step(x)) if xp is np else lax.scan(lambda x, _: (step(x), None), x, length=2)[0]

        report = rewritten(program, whole(300, 40), target="gpu")
        assert names(report) == ["scan"]
        assert [len(eqn.outvars) for eqn in equations(report, "clear")] == [1, 1]

    def test_each_branch_pools_its_own(self):
        def program(xp, x):
            return self.two_sums(xp, x) if xp is np else lax.cond(x[0, 0] < 9, lambda: self.two_sums(xp, x), lambda: x)

        report = rewritten(program, whole(300, 40), target="gpu")
        assert "clear" not in names(report)
        assert [len(eqn.outvars) for eqn in equations(report, "clear")] == [2]

    def test_pooling_does_not_raise_the_peak(self):
        def function(x, ids):
            for _ in range(3):
                x = jnp.sort(jax.ops.segment_sum(x, ids, 50_000), 0)[:100]
            return x

        report = jaxgk.explain(function, backend="kernels")(spec(100, 64), spec(100, dtype="int32"))
        assert [len(eqn.outvars) for eqn in equations(report, "clear")] == [1, 1, 1]
        assert report.peak_bytes_after <= report.peak_bytes_before

    def test_accumulator_that_feeds_a_collective_keeps_its_clear(self):
        function = jax.vmap(lambda x: lax.psum((x * x).sum(0), "i"), axis_name="i")
        x = whole(2, 3000, 64)
        assert equations(jaxgk.explain(function, target="gpu", backend="kernels")(x), "clear")
        assert_close(run_kernels(function, x), np.tile((x * x).sum((0, 1)), (2, 1)))

    def test_unknown_shapes_pool_nothing(self):
        shape = jax.export.symbolic_shape("rows, 40")
        report = jaxgk.explain(lambda x: self.two_sums(jnp, x), target="gpu")(jax.ShapeDtypeStruct(shape, "float32"))
        assert not equations(report, "clear")
        assert "symbolic" in report.left_to_xla[0].reason
