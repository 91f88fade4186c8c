import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgk
from benchmarks.programs import libraries, reports, workloads
from jaxgk.report import agreement
from tests.helpers import assert_close, native_calls, normal


def check(function, args, **options):
    lowered, jitted = jaxgk.optimize(function, **options).lower(*args), jax.jit(function)
    assert native_calls(lowered)
    exact = lambda: agreement.in_float64(jitted, args, {})  # noqa: E731
    assert agreement.judge(lowered.compile()(*args), jitted(*args), exact)[1]


@pytest.mark.parametrize("name", [*workloads.FUSION, *reports.CASES])
@pytest.mark.slow
def test_workload_agrees_at_an_odd_size(name):
    check(*(workloads.CASES | reports.CASES)[name](0.0371), backend="kernels")


@pytest.mark.parametrize("name", ["jraph_gat", "bcoo_spmm_grad", "bcsr_cg_solve"])
@pytest.mark.slow
def test_library_program_agrees(name):
    for module in ("flax.linen", "optax", "jraph", "diffrax", "scipy"):
        pytest.importorskip(module)
    check(*libraries.CASES[name](0.13))


@pytest.mark.slow
def test_training_follows_the_loss_curve_of_jit():
    nn, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")
    model = nn.Sequential([nn.Dense(64), nn.LayerNorm(), nn.gelu, nn.Dense(10)])
    x, optimizer = normal(256, 20), optax.adamw(1e-3)
    labels = (x @ normal(20, 10, seed=1)).argmax(1)

    def step(params, state):
        loss, gradient = jax.value_and_grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(model.apply(p, x), labels).mean()
        )(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, loss

    def curve(compiled):
        params = model.init(jax.random.key(0), jnp.asarray(x))
        state, losses = optimizer.init(params), []
        assert compiled is not ours or native_calls(compiled.lower(params, state))
        for _ in range(200):
            params, state, loss = compiled(params, state)
            losses.append(loss)
        return np.array(losses)

    ours = jaxgk.optimize(step, donate_argnums=(0, 1))
    expected = curve(jax.jit(step))
    assert expected[-1] < expected[0] / 3
    assert_close(curve(ours), expected, 1e-3)
