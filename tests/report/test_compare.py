import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgk
from jaxgk.report import agreement, memory, progress
from jaxgk.report.comparison import Comparison, Measurement
from jaxgk.staging import door
from tests.helpers import normal, spec


def test_time_memory_and_agreement_are_measured():
    def pairs(x, scale):
        distance = jnp.exp(-abs(x[:, None] - x[None]) * scale)
        return distance.sum(0), jnp.sort(x), (distance * distance).max(1)

    result = jaxgk.compare(pairs, static_argnums=1, donate_argnums=0)(normal(3000), 2.0)
    assert result.agrees
    assert result.jit.peak_bytes > 3000 * 3000 * 4 * 0.8 > 4 * result.jaxgk.peak_bytes
    assert result.speedup == result.jit.seconds / result.jaxgk.seconds
    assert json.loads(json.dumps(result.to_dict()))["memory_ratio"] > 4
    assert "results agree" in str(result)


@pytest.mark.parametrize(
    ("got", "expected", "exact", "agrees"),
    [
        ([1.0, np.nan], [1.00001, np.nan], None, True),
        ([1.0, 2.0], [1.0, 2.1], [1.0, 2.1], False),
        ([1.0, 2.0], [1.0, np.nan], [1.0, np.nan], False),
        ([1.0, 2.0], [1.0, 256.0], [1.0, 2.0], True),  # jit is the one that is wrong
    ],
)
def test_agreement(got, expected, exact, agrees):
    assert agreement.judge(np.float32(got), np.float32(expected), lambda: np.float64(exact))[1] == agrees


def test_keys_and_integers_must_be_equal():
    assert agreement.judge([jax.random.key(0), np.int32(1)], [jax.random.key(0), np.int32(1)], list) == (0, True)
    assert not agreement.judge(jax.random.key(0), jax.random.key(1), lambda: None)[1]


def test_abstract_arguments_are_refused():
    with pytest.raises(TypeError, match="needs arrays"):
        jaxgk.compare(jnp.sin)(spec(3))


@pytest.mark.parametrize(
    "program", [lambda x: jnp.sort(x[:, None] * x, 1)[:, 0], lambda x: jax.nn.softmax(x[:, None] * x).max(1)]
)
def test_baseline_that_would_not_fit_is_not_run(program, monkeypatch):
    monkeypatch.setattr(memory, "_available", lambda: 4 * 2**20)
    result = jaxgk.compare(program)(normal(1200))
    assert (result.jit, result.speedup, result.memory_ratio, result.agrees) == (None, None, None, None)
    assert result.jaxgk.seconds > 0
    assert "jax.jit was not run, since it is predicted to need" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["jit"] is None


def test_baseline_that_runs_out_of_memory_is_reported(monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(memory, "why_too_large", exhausted)
    assert jaxgk.compare(jnp.sin)(normal(9)).why_no_jit == "it ran out of memory"


@pytest.mark.parametrize(("quiet", "is_shown"), [(0.01, True), (600, False)])
def test_progress_shows_only_on_long_work(quiet, is_shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    jaxgk.compare(jnp.sin)(normal(9))
    assert ("sin: measuring memory (step 3/5" in capsys.readouterr().err) == is_shown


def test_limits_must_be_a_list_of_sizes():
    with pytest.raises(TypeError, match="must be a list of sizes"):
        jaxgk.compare(jnp.sin, memory_limits="2GB")
    with pytest.raises(ValueError, match="not 'lots'"):
        jaxgk.compare(jnp.sin, memory_limits=["lots"])


def test_both_sides_are_given_donations_and_the_caller_keeps_its_arrays():
    x = jnp.ones((2048, 2048))
    optimized = jaxgk.optimize(lambda scale, x: x[::-1] * scale, static_argnums=0, donate_argnames="x")
    result = jaxgk.compare(optimized)(2.0, x)
    assert result.agrees and not x.is_deleted()
    assert 0.9 * x.nbytes < result.jit.peak_bytes < 1.5 * x.nbytes  # the copy that only a donation forces


@pytest.mark.slow
def test_baseline_has_no_kernels_even_if_the_function_calls_an_optimized_one():
    inner = jaxgk.optimize(lambda x: jnp.sort(x[:, None] * x, 1).sum(0), memory_limit="4MiB")
    result = jaxgk.compare(lambda x: inner(x) + 1)(normal(2000))
    assert result.jit.peak_bytes > 2000 * 2000 * 4 * 0.9 > 2 * result.jaxgk.peak_bytes


@pytest.mark.parametrize(("system_seconds", "is_noted"), [(0.06, True), (0.02, False)])
def test_gain_that_is_mostly_the_allocators_is_called_so(system_seconds, is_noted):
    theirs, ours = Measurement(0.1, 1, 2**28, system_seconds), Measurement(0.02, 1, 0)
    text = str(Comparison("f", theirs, ours, "resident", 0.0, True, None, []))
    assert ("allocator" in text, "expect about 2.0x" in text) == (is_noted, is_noted)


def test_profile_has_kernels_and_operations_of_xla_with_their_floors():
    def function(x):
        x = jax.lax.scan(lambda x, _: (jnp.fft.irfft(jnp.fft.rfft(jax.nn.softmax(x))), None), x, length=3)[0]
        return jnp.tanh(x).sum(1)

    report = jaxgk.compare(function)(jnp.ones((2000, 512)))
    by_name = {(operation.name, operation.is_kernel, operation.calls): operation for operation in report.profile}
    assert {("tanh_reduce_sum", True, 1), ("fft", False, 3)} <= by_name.keys()
    assert not {"while", "scan"} & {operation.name for operation in report.profile}
    kernel = by_name["tanh_reduce_sum", True, 1]
    assert kernel.floor_seconds > 0 and kernel.source_lines[0].startswith(__file__)
    assert "where the time goes" in str(report) and report.to_dict()["profile"]


def test_there_is_no_profile_inside_the_users_own(tmp_path):
    with jax.profiler.trace(tmp_path):
        assert jaxgk.compare(jnp.tanh)(jnp.ones(9)).profile == []


def test_half_precision_widens_the_tolerance_of_only_the_results_that_depend_on_it():
    def mixed(x):
        return jax.jit(lambda x: ((x.astype(jnp.bfloat16) * 3).astype(jnp.float32), jnp.sin(x)))(x)

    coarse, expected = agreement.coarse_results(jax.make_jaxpr(mixed)(1.0)), list(np.float32([1, 1]))
    verdicts = [
        agreement.judge(list(got), expected, lambda: None, coarse)[1] for got in np.float32([[1.01, 1], [1, 1.01]])
    ]
    assert verdicts == [True, False]


def test_the_first_call_plans_a_function_that_has_run_before():
    def function(x):
        return jnp.tanh(x).sum(0)

    def meter(results, real=memory.meter):  # which comes just after the first calls
        assert rewrite.called
        return real(results)

    jaxgk.optimize(function)(x := normal(300, 200))
    with mock.patch.object(door, "rewrite", wraps=door.rewrite) as rewrite, mock.patch.object(memory, "meter", meter):
        assert jaxgk.compare(function)(x).agrees
