"""Products of whole numbers, which are exact in any order."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.backends.cpu import call, host
from jaxgk.backends.cpu.codegen import arithmetic, multiply
from jaxgk.backends.cpu.schedule import blocking
from jaxgk.planning import matmul
from tests.backends.guard_pages import run_against_guard_pages
from tests.helpers import (
    assert_close,
    kernels,
    machine,
    names,
    normal,
    rewritten,
    run_kernels,
    runnable_hosts,
    spec,
    whole,
)

SEEDS = range(int(os.environ.get("JAXGK_EXAMPLES", "300")) // 10)
AFTER = [
    lambda xp, y, c: y,
    lambda xp, y, c: c + y,
    lambda xp, y, c: (xp.maximum(y + c[..., :1], 0), y),
    lambda xp, y, c: (y * c).T,
    lambda xp, y, c: (y.T.reshape(-1) * 2, c.T.reshape(-1) * 3),
    lambda xp, y, c: y[::-1] + y,
    lambda xp, y, c: (y * c).sum(0),
]


def run_guarded(seed, function, *args):
    """On any processor, with chunks short enough for small sizes to have many."""
    processor = runnable_hosts()[seed % len(runnable_hosts())]
    with (
        jax.enable_x64(True),
        mock.patch.object(call, "call", run_against_guard_pages if seed % 2 else call.call),
        mock.patch.object(host, "current", lambda: processor),
        mock.patch.object(blocking, "TERMS", 20 if seed % 3 else blocking.TERMS),
        mock.patch.object(matmul, "LEAST_SPLIT", 20 if seed % 3 else matmul.LEAST_SPLIT),
        machine(task=4000 if seed % 3 else 4e6),
    ):
        with mock.patch.object(multiply, "write", wraps=multiply.write) as written:
            results = jaxgk.optimize(function, backend="kernels")(*args)
        assert written.called
        return results


@pytest.mark.parametrize("seed", SEEDS)
def test_random_contraction(seed):
    rng = np.random.default_rng(seed)
    sizes = {axis: int(rng.choice([9, 16, 21, 64, 70, 133])) for axis in "mnk"}
    sizes |= {axis: int(rng.choice([1, 1, 2, 3])) for axis in "bMNK"}
    left, right, out = ("".join(rng.permutation(list(axes))) for axes in ("bmMkK", "bnNkK", "bmMnN"))
    dtype, after = rng.choice(["float32", "float32", "float64"]), AFTER[rng.integers(len(AFTER))]
    a, b, c = (whole(*(sizes[x] for x in axes), dtype=dtype, seed=len(axes)) for axes in (left, right, out))

    def function(xp, a, b, c):
        flipped = a.T.reshape(a.shape[::-1]).T
        return after(xp, xp.einsum(f"{left},{right}->{out}", flipped, b[1:], optimize=True), c * 1)

    args = a, np.concatenate([b[:1], b]).astype("int8" if seed % 5 == 0 else dtype), c
    assert_close(run_guarded(seed, lambda *args: function(jnp, *args), *args), function(np, *args), 0)


@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.slow
def test_random_convolution_and_its_gradient(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 3))
    spatial = "HW"[:rank]
    layouts = (f"N{spatial}C", f"{spatial}IO") if seed % 4 else (f"NC{spatial}", f"OI{spatial}")
    layouts += layouts[:1]
    sizes = dict(zip("NHWCO", map(int, rng.choice([1, 3, 5, 8, 17], 5) + np.array([0, 5, 5, 0, 0])), strict=True))
    taps = sizes | {"I": sizes["C"]} | {axis: int(rng.integers(1, 4)) for axis in spatial}
    groups = int(rng.choice([1, 1, 2, 3]))
    sizes["C"], taps["O"] = sizes["C"] * groups, (taps["O"] + 1) * groups
    image, weights = whole(*(sizes[x] for x in layouts[0])), whole(*(taps[x] for x in layouts[1]))
    strides, spread, dilation = (tuple(rng.choice([1, 1, 2], rank).tolist()) for _ in range(3))
    padding = [(int(rng.integers(-1, 3)), int(rng.integers(0, 3))) for _ in spatial]

    def function(image, weights):
        result, back = jax.vjp(
            lambda x, w: lax.conv_general_dilated(x, w, strides, padding, spread, dilation, layouts, groups),
            image,
            weights,
        )
        return jax.nn.relu(result + 1), back(jnp.sign(result))

    with jax.enable_x64(True):
        expected = function(image.astype(np.float64), weights.astype(np.float64))
    assert_close(run_guarded(seed // 2, function, image, weights), expected, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_accumulates_wide(dtype):
    a, b = np.ones((16, 4096), dtype), np.ones((4096, 16), dtype)
    report = rewritten(lambda xp, a, b: a @ b, a, b, tolerance=0)
    assert [kernel.backend for kernel in report.kernels] == ["cpu"]


def test_views_and_the_map_are_in_the_kernel():
    def layer(xp, x, weight, bias):
        return xp.maximum(x.transpose(1, 0, 2).reshape(200, 96) @ weight.T + bias, 0)

    report = rewritten(layer, whole(3, 200, 32), whole(80, 96), whole(80), backend="auto")
    assert names(report) == ["kernel"]
    assert {"transpose", "dot_general", "max"} <= set(report.kernels[0].primitives)


def test_sum_in_a_loop_is_accumulated_in_place():
    def total(xs):
        return lax.scan(lambda total, x: (total + x.T @ x[:, :300], None), jnp.zeros((1000, 300)), xs)[0]

    xs = whole(4, 40, 1000)
    compiled = jaxgk.optimize(total).lower(xs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * 300 * 4 // 2
    assert_close(compiled(xs), np.einsum("sij,sik->jk", xs, xs[..., :300]), 0)


@pytest.mark.parametrize(
    ("shapes", "dtype", "options", "words"),
    [
        (((20, 20), (20, 20)), "float32", {}, "too small"),
        (((1024, 1024), (1024, 1024)), "float32", {}, "large product"),
        (((256, 64), (64, 256)), "int32", {}, "integers"),
        (((256, 64), (64, 256)), "float32", {"backend": "xla"}, "xla"),
        (((256, 64), (64, 256)), "float32", {"disable_cluster_ops": "dot_general"}, "disable_cluster_ops"),
        (((256, 64), (64, 256)), "float32", {"target": "gpu"}, "full matrix product"),
    ],
)
def test_what_xla_keeps(shapes, dtype, options, words):
    (left,) = jaxgk.explain(jnp.dot, **options)(*(spec(*shape, dtype=dtype) for shape in shapes)).left_to_xla
    assert words in left.reason


@pytest.mark.parametrize("rows", [9, 32])
def test_few_rows_stream_a_wide_matrix(rows):
    x, w = whole(rows, 333), whole(333, 1008, seed=1)
    assert_close(run_guarded(3, jnp.matmul, x, w), x @ w, 0)


@pytest.mark.parametrize(
    ("cpu", "features", "dtype", "is_ours"),
    [
        ("znver3", "+fma,+f16c,+avx2", "bfloat16", True),
        ("znver4", "+fma,+f16c,+avx2,+avx512bf16", "bfloat16", False),
        ("apple-m4", "", "float32", False),
    ],
)
def test_xla_keeps_products_for_which_the_host_has_its_own_instructions(cpu, features, dtype, is_ours):
    processor = host.Host("x86_64-linux" if features else "arm64-apple", cpu, features)
    with mock.patch.object(host, "current", lambda: processor):
        report = jaxgk.explain(jnp.dot)(spec(256, 64, dtype=dtype), spec(64, 256, dtype=dtype))
    assert len(report.kernels) == is_ours != any("own instructions" in left.reason for left in report.left_to_xla)


@pytest.mark.parametrize("rows", [9, 40])
def test_plain_operands_are_read_where_they_are(rows):
    x, w, chosen = whole(rows, 333), whole(333, 1536, seed=1), []
    with mock.patch.object(multiply, "choose", lambda *args: chosen.append(blocking.choose(*args)) or chosen[-1]):
        assert_close(run_guarded(3, jnp.matmul, x, w), x @ w, 0)
    assert (chosen[0].left_strides, chosen[0].right_stride) == ((333, 1), 1536 if rows == 9 else None)


def test_products_are_cut_for_the_cores_and_keep_their_bits():
    x, w, chosen, results = normal(700, 600), normal(600, 520, seed=1), [], []
    for processor in (host.current()._replace(cores=cores) for cores in (2, 32)):
        with (
            mock.patch.object(host, "current", lambda processor=processor: processor),
            mock.patch.object(multiply, "choose", lambda *args: chosen.append(blocking.choose(*args)) or chosen[-1]),
        ):
            results.append(run_kernels(lambda x, w: x @ w, x, w))
    assert chosen[0].tasks <= 16 and chosen[1].tasks == 64
    np.testing.assert_array_equal(*results)


def test_tall_operand_that_needs_copying_is_copied_once():
    x, w, chosen = whole(300, 1024), whole(300, 64, seed=1), []
    with mock.patch.object(multiply, "choose", lambda *args: chosen.append(blocking.choose(*args)) or chosen[-1]):
        assert_close(jaxgk.optimize(lambda x, w: x.T @ w)(x, w), x.T @ w, 0)
    assert chosen[0].items[-1] == 1 < chosen[0].tasks


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("dtype", "rows"), [("int8", 48), ("int8", 512), ("int4", 2), ("int4", 48), ("uint4", 48)])
def test_weights_are_dequantised_inside_the_product(dtype, rows, is_transposed):
    def layer(x, weight, step):
        weight = weight.astype("float32") * step
        return x @ (weight.T if is_transposed else weight)

    limits = jnp.iinfo(dtype)
    weight = np.random.default_rng(0).integers(limits.min, limits.max + 1, (514, 514))
    args = whole(rows, 514), weight.astype(jnp.dtype(dtype)), whole(514)
    compiled = jaxgk.optimize(layer).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= weight.size
    assert_close(compiled(*args), layer(*(np.asarray(array, np.float64) for array in args)), 0)


@pytest.mark.parametrize("seed", range(4))
def test_thin_products_sum_many_vectors_at_once(seed):
    processor = runnable_hosts()[seed % len(runnable_hosts())]
    query, keys = whole(3, 2, [3, 5, 6, 8][seed], 500 + 20 * seed), whole(3, 131, 2, 500 + 20 * seed, seed=1)
    with (
        mock.patch.object(host, "current", lambda: processor),
        mock.patch.object(arithmetic, "sums_across_lanes", wraps=arithmetic.sums_across_lanes) as summed,
    ):
        got = jaxgk.optimize(lambda q, k: jnp.einsum("bhgd,bshd->bshg", q, k), backend="kernels")(query, keys)
    assert summed.called
    assert_close(got, np.einsum("bhgd,bshd->bshg", query, keys), 0)


def test_product_of_booleans_is_one_of_floats():
    a, b = whole(70, 300) > 2, whole(300, 50, high=40) < -2
    report = rewritten(lambda _, a, b: a @ b, a, b, tolerance=0)
    assert any("dot_general" in kernel.primitives and kernel.backend == "cpu" for kernel in report.kernels)


def test_complex_product_in_a_loop_is_four_real_ones():
    def function(a, x):
        return lax.fori_loop(0, 2, lambda _, x: a @ x.T, x)

    a, x = whole(48, 48) + 1j * whole(48, 48, seed=1), whole(48, 48, seed=2) * np.complex64(1 - 1j)
    np.testing.assert_array_equal(run_kernels(function, a, x), a @ (a @ x.T).T)
    (kernel,) = kernels(jaxgk.explain(function, backend="kernels")(a, x))
    assert call.listings(kernel.plan)["loops.txt"].count("matrix tiles") == 4
