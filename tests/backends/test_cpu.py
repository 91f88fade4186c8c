"""What generated code must do on any processor, and must never do to memory."""

import gc
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxgk
from jaxgk.backends.cpu import call, host, native
from jaxgk.backends.cpu.runtime import compiler
from jaxgk.backends.cpu.schedule import reuse
from jaxgk.backends.cpu.schedule.vectorize import Loop, Schedule
from jaxgk.loops import index as ix
from jaxgk.loops.expr import F32, apply
from jaxgk.loops.statement import Statement
from tests.backends.guard_pages import run_against_guard_pages
from tests.fuzz import whole_programs
from tests.helpers import assert_close, kernels, machine, native_calls, normal, run_kernels, runnable_hosts, spec, whole


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXGK_EXAMPLES", "300")) // 8))
@pytest.mark.slow
def test_no_access_leaves_its_buffer(seed):
    rng = np.random.default_rng(seed)
    function, args, expected = whole_programs.build(seed, rng.choice(whole_programs.STEPS, 7))
    processor = runnable_hosts()[seed % len(runnable_hosts())]
    with np.errstate(over="ignore"):
        wild = [
            np.where(rng.random(a.shape) < 0.3, rng.integers(-(2**31), 2**31, a.shape), a).astype(a.dtype) for a in args
        ]
    with (
        jax.enable_x64(True),
        mock.patch.object(call, "call", run_against_guard_pages),
        mock.patch.object(host, "current", lambda: processor),
        machine(task=[500, 4e6][seed % 2], private_bytes=[64, 4096, 2**22][seed % 3]),
    ):
        optimized = jaxgk.optimize(function, backend="kernels")
        assert_close(optimized(*args), expected, 0)
        jax.block_until_ready(optimized(*wild))


@pytest.mark.slow
def test_array_past_2_to_the_31_elements():
    rows, columns = 2**15 + 3, 2**16
    x = jax.jit(lambda: jnp.zeros((rows, columns), jnp.int8).at[-1, -2].set(5).at[-2, 1].set(7))()
    total, tail, picked = run_kernels(
        lambda x, i: (x.sum(dtype="int32"), x.max(1)[-3:], x[i, i * 0 + columns - 2]), x, jnp.array([0, rows - 1])
    )
    assert_close((total, tail, picked), (12, np.array([0, 7, 5]), np.array([0, 5])))


def test_long_rows_stay_off_the_stack():
    def function(x):
        middle = (x * x).sum(1)  # 4 MB for each row
        return (x * middle[:, None]).sum(2)

    x = whole(3, 5, 2**20)
    with mock.patch.object(native, "load", wraps=native.load) as load:
        got = run_kernels(function, x)
    assert_close(got, function(x.astype(float)), 1e-4)
    for text in (text for entry in load.call_args_list for text in entry.args[0]):
        arrays = [line.split("[")[1].split(" x")[0] for line in text.splitlines() if "alloca [" in line]
        assert 8 * sum(map(int, arrays)) < 2**20


@pytest.mark.slow
def test_bits_are_the_same_on_one_core():
    code = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import hashlib, jax, jaxgk, numpy as np
rng = np.random.default_rng(0)
x, ids = rng.standard_normal((100_000, 64), np.float32), rng.integers(0, 30_000, 100_000)
def looped(x):
    return jax.lax.fori_loop(0, 3, lambda _, x: jax.numpy.tanh(x - x.mean()), x)
@jaxgk.optimize
def function(x, i):
    sums = x.sum(0), (x * 1e-38).sum(1), jax.ops.segment_sum(x, i, 30_000), x.var()
    return *sums, looped(x[:9000]), jax.vmap(looped)(x)
print(hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in function(x, ids))).hexdigest())
"""
    digests = {subprocess.check_output([sys.executable, "-c", code, cores]) for cores in ("1", "64")}
    assert len(digests) == 1


@pytest.mark.parametrize("seed", range(6))
def test_kernels_compile_for_aarch64(seed):
    function, args, _ = whole_programs.build(seed, ["elementary", "gather", "reduce", "view", "scatter", "convert"])
    arm, compiled = host.Host("aarch64-unknown-linux-gnu", "neoverse-n1", ""), []

    def load(texts, processor, *_):
        compiled.extend(compiler.Compilation(text, processor).assembly() for text in texts)
        return native.Lease("unlinked")

    with (
        jax.enable_x64(True),
        mock.patch.object(host, "current", lambda: arm),
        mock.patch.multiple(native, load=load, finish=lambda _: None),
    ):
        jaxgk.optimize(function, backend="kernels").lower(*args)
    assert any(".4s" in code or ".2d" in code for code in compiled)


def test_kernels_for_another_processor_have_other_names():
    texts = set()
    for processor in set(runnable_hosts()):
        with mock.patch.object(host, "current", lambda processor=processor: processor):
            texts.add(jaxgk.optimize(lambda x: x * x, backend="kernels").lower(spec(3)).as_text())
    assert len(texts) == len(set(runnable_hosts()))


@pytest.mark.parametrize(
    ("name", "stand_in", "words"),
    [
        ("current", lambda: host.Host("riscv64-linux-gnu", "sifive", ""), "sifive"),
        ("_ffi_major", lambda: 1, "version 1"),
    ],
)
def test_unknown_host_goes_to_xla(name, stand_in, words):
    x = normal(300, 300)
    with mock.patch.object(host, name, stand_in):
        (kernel,) = jaxgk.explain(jax.nn.softmax)(x).kernels
        lowered = jaxgk.optimize(lambda x: jax.nn.softmax(x)).lower(x)
    assert (kernel.backend, words in kernel.reason, native_calls(lowered)) == ("xla", True, 0)
    assert_close(lowered.compile()(x), jax.nn.softmax(x))


class TestKernelLifetime:
    X = whole(300, 300)

    def lowered(self, factor):
        """A program with a kernel of its own, and that kernel's name."""
        lowered = jaxgk.optimize(lambda x: (x * factor).sum(0), backend="kernels").lower(self.X)
        return lowered, re.search(r'kernel = "(\w+)"', lowered.as_text())[1]

    def loaded_after_another(self):
        gc.collect()
        self.lowered(-1.0)
        return set(native._loader().kernels)

    def test_kernel_stays_from_lowering_until_the_executable_is_dropped(self):
        lowered, name = self.lowered(101.0)
        assert name in self.loaded_after_another()
        executable = lowered.compile().runtime_executable()
        del lowered
        assert name in self.loaded_after_another()
        results = executable.execute_sharded([jnp.asarray(self.X)]).disassemble_into_single_device_arrays()
        assert_close(results, [101.0 * self.X.sum(0)])
        del executable
        jax.block_until_ready(jnp.ones(10**6) + 1)  # XLA's threads let go of their last task
        assert name not in self.loaded_after_another()

    def test_calls_in_flight_outlive_their_functions(self):
        x = jnp.ones((2000, 2000))
        busy = jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, y: y @ x / 2000, x))(x)
        results = []
        for factor in range(2, 8):
            results.append(jaxgk.optimize(lambda x, factor=factor: (x * factor).max(0)[0])(busy))
            gc.collect()
        assert_close(results, list(range(2, 8)))

    def test_stored_executable_needs_its_function_lowered(self):
        lowered, name = self.lowered(103.0)
        stored = serialize_executable.serialize(lowered.compile())
        del lowered
        assert name not in self.loaded_after_another()
        with pytest.raises(jax.errors.JaxRuntimeError, match="Lower the function again"):
            serialize_executable.deserialize_and_load(*stored)
        _kept = self.lowered(103.0)
        assert_close(serialize_executable.deserialize_and_load(*stored)(self.X), 103.0 * self.X.sum(0))


def test_softmax_computes_its_exponential_once():
    x = normal(64, 4096)
    with mock.patch.object(native, "load", wraps=native.load) as load:
        got = run_kernels(jax.nn.softmax, x)
    assert_close(got * 4096, np.exp(x.astype(float)) / np.exp(x.astype(float)).mean(1, keepdims=True))
    with mock.patch.object(native, "load", wraps=native.load) as twice, mock.patch.object(reuse, "KEPT_BYTES", 0):
        run_kernels(lambda x: jax.nn.softmax(x), x)
    assert load.call_args.args[0][0].count("@llvm.fma") < twice.call_args.args[0][0].count("@llvm.fma")


@pytest.mark.parametrize("is_outside", [False, True])
def test_value_of_a_row_is_not_computed_again_by_an_outer_loop(is_outside):
    slot, column = ix.axis("slot", 512), ix.axis("column", 40)
    value = apply("tanh", ix.load(ix.Buffer("y", F32, 512), slot)) * ix.as_value(column, F32)
    stage = [Statement(ix.Buffer("total", F32, 40), (slot, column), column, value, combine="add")]
    loops = (Loop(column, 8), Loop(slot))[:: 1 if is_outside else -1]
    *early, last = reuse.hoisted(stage, Schedule(slot, 8, loops), slot, "kept")
    assert (len(early), any(node.op == "tanh" for node in last[0].nodes)) == (is_outside, not is_outside)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "bfloat16"])
@pytest.mark.parametrize("width", [5, 100])
def test_narrow_elements_are_loaded_in_whole_vectors_that_stay_inside(dtype, width):
    def program(xp, x):
        return xp.roll(x, 1, 1) + xp.pad(x, 2)[3:-1, :-4] + xp.roll(x[:, ::-1], 2, 1)

    x, processor = whole(3, width, dtype=dtype, low=0), runnable_hosts()[-1]
    with mock.patch.object(host, "current", lambda: processor):
        with mock.patch.object(call, "call", run_against_guard_pages):
            assert_close(jaxgk.optimize(lambda x: program(jnp, x), backend="kernels")(x), program(np, x), 0)
        (kernel,) = kernels(jaxgk.explain(lambda x: program(jnp, x), backend="kernels")(x))
        assert "masked.load" not in call.listings(kernel.plan)["ll"]


def test_long_phases_of_a_loop_are_modules_of_their_own():
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x / jnp.exp(x.T).sum(0)), x)

    (kernel,) = kernels(jaxgk.explain(function)(spec(500, 500)))
    listings = call.listings(kernel.plan)
    assert re.search(r"define void (@phase\w+)", listings["1.ll"])[1] in listings["ll"]
