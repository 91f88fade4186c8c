"""The kernels run in the truest way at hand (see `ptx.launches`), and whole programs are compiled for an H100."""

import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgk
from benchmarks.programs import reports, workloads
from jaxgk.backends.gpu import blocks, call, emulator, lanes
from jaxgk.loops.expr import F32, I32, TRUE, const
from jaxgk.loops.index import ZERO, Buffer, as_value, axis, local
from tests.backends import devices, ptx
from tests.helpers import assert_close, machine, normal, segment_sum, spec, whole, wide

needs_compiler = pytest.mark.skipif(not devices.IS_AVAILABLE, reason="needs jax-cuda13-plugin")
RNG = np.random.default_rng(0)


def softmax(xp, x):
    e = xp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def regrouped(x):
    distances = abs(x[:, None] - x).reshape(100_000, -1)
    return distances.sum(1), distances.max(1)


def binned(count):
    return lambda xp, values, ids: segment_sum(xp, values * 2, ids, count)


FAMILIES = {
    "all_row_and_column": (lambda xp, x: ((x * x).sum(), x.sum(0), (x + 1).max(), x * 2), [whole(301, 1030)]),
    "three_long_rows": (lambda xp, x: (x.sum(1), x.min(1)), [whole(3, 70_001)]),
    "row_kernel": (softmax, [normal(301, 1001)]),
    "short_rows": (softmax, [normal(5003, 10)]),
    "logsumexp": (
        lambda xp, x: xp.log(xp.exp(x - (m := x.max(1, keepdims=True))).sum(1)) + m[:, 0],
        [normal(9, 32_000)],
    ),
    "all_pairs": (lambda xp, x: xp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)).sum(1), [normal(601, 3)]),
    "few_bins": (binned(5), [whole(70_001), RNG.integers(0, 5, 70_001)]),
    "sorted_ids": (binned(9000), [whole(70_000), np.sort(RNG.integers(0, 9000, 70_000) // 100 * 100)]),
    "hot_rows": (binned(3000), [whole(9001, 20), RNG.zipf(1.3, 9001) % 3000]),
    "half_precision": (binned(3), [np.ones((6000, 7), jnp.bfloat16) / 2, np.repeat([0, 2], [4096, 1904])]),
    "gather_and_scatter": (
        lambda xp, x, a, b: segment_sum(xp, x[a], b, 700),
        [whole(700, 64), *RNG.integers(0, 700, (2, 5001))],
    ),
}


def with_kernels(program, args, **options):
    """The results, and the lane programs that made them."""
    function = jaxgk.optimize(lambda *a: program(jnp, *a), backend="kernels", **ptx.on_gpu(), **options)
    with ptx.launches() as launched:
        return function(*args), [call.args[0] for call in launched.call_args_list]


@pytest.mark.parametrize("most_blocks", [3, pytest.param(1056, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_agrees_with_float64(family, most_blocks):
    program, args = FAMILIES[family]
    with machine("gpu", max_tasks=most_blocks):
        got, kernels = with_kernels(program, args)
    assert kernels
    assert_close(got, program(np, *wide(args)), 1e-5)


def test_long_rows_get_wide_blocks_and_odd_ones_several_loads_in_flight():
    _, (kernel,) = with_kernels(softmax, [normal(3, 50_257)])
    loops = [operation for operation in kernel.body if isinstance(operation, lanes.Loop)]
    assert kernel.thread.extent == 512
    assert all(sum(isinstance(op, lanes.Load) and not op.buffer.is_local for op in loop.body) == 4 for loop in loops)
    assert loops


def test_sums_over_odd_rows_load_aligned_vectors():
    def program(xp, x, scale):
        return (x * scale).sum(1), x.max(1)

    args = whole(8, 50_257, high=100), whole(50_257, seed=1)
    with machine("gpu", cores=4):
        got, (kernel,) = with_kernels(program, args)
    loads = [op for op in blocks.operations(kernel.body) if isinstance(op, lanes.Load) and op.buffer.size > 50_257]
    assert {len(load.results) for load in loads} == {4}
    assert_close(got, program(np, *wide(args)), 0)


def test_atomic_maximum_of_floats_orders_signs_and_keeps_nan():
    x = normal(3000, 8) - np.float32([0, 9, -9, 0, 0, 0, 0, 0])
    x[7, 3], x[:, 4], x[5, 5] = np.nan, -np.inf, np.inf
    got, _ = with_kernels(lambda xp, x: (x.max(0), x.min(0)), [x])
    np.testing.assert_array_equal(got, [x.max(0), x.min(0)])


@pytest.mark.parametrize("how", ["option", "flag", "compiler_options"])
def test_deterministic_sum_has_no_atomic(how, monkeypatch):
    options = {
        "option": {"deterministic": True},
        "compiler_options": {"compiler_options": {"xla_gpu_deterministic_ops": True}},
    }
    x = whole(3000, 300)
    jax.devices()
    if how == "flag":
        monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    got, kernels = with_kernels(lambda _, x: (x.sum(0), x.sum()), [x], **options.get(how, {}))
    assert kernels and "atomic='add'" not in repr(kernels)
    assert_close(got, (x.sum(0), x.sum()))


def test_deterministic_scatter_is_sorted():
    def function(base, values, ids):
        return base.at[ids].add(values, mode="drop")

    base, values, ids = whole(9, 5), whole(400, 5), RNG.integers(0, 11, 400)
    optimized = jaxgk.optimize(function, deterministic=True, **ptx.on_gpu())
    assert "sort" in optimized.lower(base, values, ids).as_text()
    assert_close(optimized(base, values, ids), base + segment_sum(np, values, ids, 11)[:9])


@pytest.mark.parametrize(
    ("function", "shapes", "words"),
    [
        (lambda x: (x * x).sum(0), [spec(8192, 2048)], "single stream"),
        (lambda x, i: jax.ops.segment_sum(x, i, 4), [spec(10**6, dtype="int8"), spec(10**6, dtype="int32")], "atomic"),
        (lambda x: (x.sum(0), x.max(0)), [spec(2**21, 2**10)], "more than"),
        (regrouped, [spec(70_000)], "32 bits"),
        (jax.nn.softmax, [spec(256, 131_072)], "not been timed"),
        (lambda x: [total(abs(x[:, None] - x), 0) for total in (jnp.sum, jnp.max)], [spec(700)], "launch"),
    ],
)
def test_what_stays_with_xla_has_its_reason(function, shapes, words):
    (kernel,) = jaxgk.explain(function, target="gpu")(*shapes).kernels
    assert kernel.backend == "xla"
    assert words in kernel.reason


@pytest.mark.parametrize("capability", ["8.0", "gfx942"])
def test_older_card_goes_to_xla(capability):
    card = types.SimpleNamespace(compute_capability=capability)
    with mock.patch.object(call.backend, "get_default_device", lambda: card):
        (kernel,) = jaxgk.explain(jax.nn.softmax, target="gpu")(spec(4096, 4096)).kernels
    assert (kernel.backend, capability in kernel.reason) == ("xla", True)


def test_other_target_needs_interpret():
    with pytest.raises(ValueError, match="Add interpret=True"):
        jaxgk.optimize(jnp.sin, target="gpu")(1.0)
    with pytest.raises(ValueError, match="needs target"):
        jaxgk.optimize(jnp.sin, interpret=True)


@pytest.mark.parametrize("fault", ["outside", "race", "no barrier"])
def test_emulator_catches_faults(fault):
    threads = axis("thread", 128)
    out, shared, thread = Buffer("out", F32, 128), local("exchange", F32, 128), as_value(threads, I32)
    one = (const(1, F32),)
    body = {
        "outside": [lanes.Store(one, out, thread + 1, TRUE)],
        "race": [lanes.Store(one, out, thread & 1, TRUE)],
        "no barrier": [lanes.Store(one, shared, thread, TRUE), lanes.Load((lanes.register(F32),), shared, thread ^ 1)],
    }[fault]
    with pytest.raises(Exception, match=r"outside it|race"):
        jax.block_until_ready(emulator.call(lanes.Program(ZERO, threads, body, [], [out], [shared]), [], {}))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("st.global.b32 [%rd1+512], %r1;", "out of bounds"),
        ("st.global.v2.b32 [%rd1+4], {%r1, %r1};", "misaligned"),
        ("st.shared.b32 [__dynamic_shmem__0+16], %r1;", "out of bounds"),
        ("@%p1 bra $A;\nbar.sync 0;\nret;\n$A:\nbar.sync 0;", "same barrier"),
        ("@%p1 ret;\nshfl.sync.idx.b32 %r2, %r1, 0, 31, -1;", "same barrier or shuffle"),
    ],
)
def test_ptx_runner_catches_faults(code, words):
    start = "ld.param.b64 %rd1, [out];\nmov.u32 %r1, %tid.x;\nsetp.eq.b32 %p1, %r1, 0;"
    kernel = ptx.parse.kernel(f".entry faulty(.param .u64 out)\n{{\n{start}\n{code}\nret;\n}}")
    with pytest.raises(emulator.KernelFault, match=words):
        ptx.machine.run(kernel, 2, 128, [np.zeros(512, np.uint8)], 16)


@needs_compiler
@pytest.mark.slow
class TestH100:
    @staticmethod
    def temporaries(compiled):
        return compiled.memory_analysis().temp_size_in_bytes

    def test_fusion_workloads_have_our_kernels_and_few_temporaries(self):
        with_kernels = 0
        for name, build in workloads.FUSION.items():
            function, args = build()
            compiled = devices.compile_for_h100(jaxgk.optimize(function), *args)
            with_kernels += devices.our_kernels(compiled) > 0
            if name in ("nbody", "rbf_matvec_grad", "sinkhorn", "embedding_bag_grad"):
                assert (
                    self.temporaries(compiled)
                    <= self.temporaries(devices.compile_for_h100(jax.jit(function), *args)) / 10
                )
        assert with_kernels >= 6

    @pytest.mark.parametrize("name", [*workloads.MEMORY, *reports.CASES][::2])
    def test_other_workloads_compile(self, name):
        function, args = (workloads.CASES | reports.CASES)[name](0.1)
        compiled = devices.compile_for_h100(jaxgk.optimize(function), *args)
        assert jax.tree.map(np.shape, compiled.out_info) == jax.tree.map(np.shape, jax.eval_shape(function, *args))

    def test_older_card_gets_no_kernel_when_the_default_device_is_another(self):
        function = jaxgk.optimize(jax.nn.softmax, backend="kernels")
        assert not devices.our_kernels(devices.compile_for_h100(function, spec(4096, 512), major=8))

    def test_ptx_has_wide_loads_and_native_atomics(self):
        texts = []

        def dumped(*args):
            texts.append(ptx.text_of(*args))
            return ptx.call(*args)

        function = jaxgk.optimize(lambda x, i: jax.ops.segment_sum(x * 2, i, 5000), target="gpu", interpret=True)
        with mock.patch.object(emulator, "call", dumped):
            function.lower(spec(2**20, 64), spec(2**20, dtype="int32"))
        assert re.search(r"ld\.global(\.nc)?\.(v4\.[bf]32|v2\.b64)", texts[0])
        assert "red.relaxed.gpu.global.add.v4.f32" in texts[0]
        assert "atom.cas" not in texts[0]


@pytest.mark.parametrize("how", ["max", "min"])
@pytest.mark.parametrize("bins", [4, 9000])
def test_scatter_keeps_a_nan_of_either_sign_in_its_operand(how, bins):
    base, ids, values = whole(bins), np.arange(20_000) % bins, whole(20_000, seed=1)
    base[:2] = np.nan, -np.nan
    got, kernels = with_kernels(lambda _, base, ids, values: getattr(base.at[ids], how)(values), [base, ids, values])
    with np.errstate(invalid="ignore"):
        {"max": np.maximum, "min": np.minimum}[how].at(base, ids, values)
    assert kernels
    np.testing.assert_array_equal(got, base)
