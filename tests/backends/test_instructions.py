"""Shortcuts in generated code give the plain result, and LLVM leaves them as they were written."""

from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.backends.cpu import call, host
from jaxgk.backends.cpu.runtime import compiler
from jaxgk.backends.cpu.schedule import vectorize
from jaxgk.loops import index as ix
from jaxgk.loops.expr import F32, apply
from jaxgk.loops.statement import Statement
from tests.backends.guard_pages import run_against_guard_pages
from tests.helpers import AVX2, kernels, normal, run_kernels, runnable_hosts, spec, whole


def avx2_assembly(function, *args):
    with mock.patch.object(host, "current", lambda: AVX2):
        plans = [kernel.plan for kernel in kernels(jaxgk.explain(function, backend="kernels")(*args))]
        texts = [text for plan in plans for name, text in call.listings(plan).items() if name.endswith("ll")]
    return "".join(compiler.Compilation(text, AVX2).assembly() for text in texts)


def has_masked_store(assembly):
    return any("maskmov" in line and line.endswith(")") for line in assembly.splitlines())


def test_a_select_that_keeps_old_elements_is_no_masked_store():
    def function(x, steps):
        return lax.scan(lambda x, step: (jnp.where(x < step, x * x + 1, x), None), x, steps)[0]

    assembly = avx2_assembly(function, spec(4096), spec(9))
    assert "vblendv" in assembly
    assert not has_masked_store(assembly)


def test_the_known_end_of_a_row_is_no_masked_store():
    assembly = avx2_assembly(lambda x: x[:, 1:] * x[:, :-1], spec(64, 46))
    assert "vmulps" in assembly
    assert not has_masked_store(assembly)


def test_transposes_stay_within_blocks():
    assembly = avx2_assembly(lambda x: x.T + 1, spec(64, 64))
    assert "vunpcklps" in assembly
    assert "vpermpd" not in assembly


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float32", (37, 4)), ("float32", (64, 12)), ("float64", (35, 6)), ("int16", (67, 8)), ("int8", (70, 32))],
)
@pytest.mark.parametrize("processor", dict.fromkeys(runnable_hosts()), ids=lambda processor: processor.vector_bytes)
def test_short_rows_are_read_and_written_across(dtype, shape, processor):
    def function(xp, x):
        return x.T * 2, xp.stack([x[:, n] * x[:, n - 1] for n in range(min(shape[1], 8))], 1)

    x = whole(*shape, dtype=dtype, low=-9, high=9)
    with (
        jax.enable_x64(True),
        mock.patch.object(call, "call", run_against_guard_pages),
        mock.patch.object(host, "current", lambda: processor),
    ):
        got = jaxgk.optimize(lambda x: function(jnp, x), backend="kernels")(x)
        chex.assert_trees_all_equal(jax.device_get(got), function(np, x))


def test_long_chains_run_side_by_side():
    at = ix.axis("element", 2**16)
    x = ix.load(ix.Buffer("x", F32, 2**16), at)
    statement = Statement(ix.Buffer("y", F32, 2**16), (at,), at, apply("log1p", apply("exp", x)))
    assert [loop.unroll for loop in vectorize.choose([statement], AVX2, frozenset()).loops] == [4]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_serial_division_by_a_constant_has_the_bits_of_a_division(dtype):
    info, rng, divisors = np.finfo(dtype), np.random.default_rng(0), [3, -9, 41, 0.75, 2**18 - 1, 0.1]
    sizes = np.exp(rng.uniform(np.log(info.tiny * 2**20), np.log(info.max), 50_000))
    x = np.concatenate(
        [sizes * np.sign(normal(50_000)), np.arange(999) * 41, [-0.0, np.inf, -np.inf, np.nan, info.max]]
    )
    x = x.astype(dtype)

    def function(x):  # each step waits for the one before
        def step(place, _):
            quotients = [x[place] / divisor for divisor in divisors]
            return place + 1 + (quotients[0] == 0.3), quotients

        return lax.scan(step, 0, length=len(x))[1]

    with jax.enable_x64(True), np.errstate(over="ignore"):
        assert avx2_assembly(function, x).count("vfmadd") == len(divisors) - 1
        for got, divisor in zip(map(np.asarray, run_kernels(function, x)), divisors, strict=True):
            np.testing.assert_array_equal(got, x / x.dtype.type(divisor))
            np.testing.assert_array_equal(np.signbit(got[x == 0]), np.signbit(x[x == 0] / divisor))


def test_a_padded_stencil_keeps_its_rows_and_reads_missing_ones_with_no_mask():
    def function(xp, x):
        padded = xp.pad(x, ((1, 1), (0, 0)))
        return padded[2:] * padded[:-2] + x

    x = whole(1024, 1024)
    (kernel,) = kernels(jaxgk.explain(lambda x: function(jnp, x))(x))
    assert kernel.plan.body.count == len(x)
    assert "maskmov" not in avx2_assembly(lambda x: function(jnp, x), x)
    with mock.patch.object(call, "call", run_against_guard_pages):
        np.testing.assert_array_equal(jaxgk.optimize(lambda x: function(jnp, x))(x), function(np, x))
