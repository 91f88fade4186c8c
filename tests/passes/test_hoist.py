import logging

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgk
from jaxgk.graph.kernel import Kernel
from tests.helpers import equations, loops_in_xla, normal, rewritten, spec


@pytest.fixture(autouse=True)
def _loops_in_xla():
    with loops_in_xla():
        yield


def looped(kind, step):
    def program(xp, a, h):
        if xp is np:
            return step(xp, a, step(xp, a, h))
        if kind == "scan":
            return lax.scan(lambda h, _: (step(xp, a, h), None), h, length=2)[0]
        return lax.while_loop(lambda c: c[1] < 2 + 0 * a.argmax(), lambda c: (step(xp, a, c[0]), c[1] + 1), (h, 0))[0]

    return program


def in_body(report, kind):
    (loop,) = equations(report, kind)
    eqns = loop.params["jaxpr" if kind == "scan" else "body_jaxpr"].eqns
    return {name for eqn in eqns if eqn.primitive.name == "kernel" for name in Kernel.of(eqn).primitives}


@pytest.mark.parametrize("kind", ["scan", "while"])
@pytest.mark.parametrize(
    ("step", "name", "stays"),
    [
        (lambda xp, a, h: h * xp.exp(-abs(a)).T + a, "exp", False),
        (lambda xp, a, h: h - a.sum(0), "reduce_sum", False),
        (lambda xp, a, h: h * -a, "neg", True),
        (lambda xp, a, h: xp.exp(-abs(h * a)), "exp", True),
        (lambda xp, a, h: (xp.tanh(a[:, :, None] - a) * h).mean(0), "tanh", True),
    ],
    ids=["costly", "reduction", "cheap", "varying", "larger"],
)
def test_what_leaves_a_loop(kind, step, name, stays):
    report = rewritten(looped(kind, step), normal(80, 80), normal(80, 80, seed=1), tolerance=1e-4)
    assert (name in in_body(report, kind)) == stays


@pytest.mark.parametrize(("options", "stays"), [({}, False), ({"memory_limit": "1GB"}, True)])
def test_large_values_stay_under_a_limit(options, stays):
    program = looped("scan", lambda xp, a, h: h * xp.tanh(a))
    assert ("tanh" in in_body(rewritten(program, normal(600, 600), normal(600, 600), **options), "scan")) == stays


@pytest.mark.parametrize(("function", "is_sunk"), [(jnp.abs, True), (jnp.log, False)])
def test_only_a_cheap_constant_is_computed_again_in_each_step(function, is_sunk, caplog):
    def iterated(x):
        table = function(x[:, None] - x)
        return lax.fori_loop(0, 9, lambda _, v: (table + v).max(1), x)

    caplog.set_level(logging.DEBUG, "jaxgk")
    jaxgk.explain(iterated)(spec(1000))
    assert ("computed inside a loop" in caplog.text) == is_sunk
