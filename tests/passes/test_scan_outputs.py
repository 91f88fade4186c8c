import jax
import numpy as np
import pytest
from jax import lax

import jaxgk
from tests.helpers import equations, loops_in_xla, names, rewritten, spec, whole


@pytest.fixture(autouse=True)
def _loops_in_xla():
    with loops_in_xla():
        yield


def running(reverse, unroll=1):
    def program(xp, xs, factor):
        def step(total, x):
            return total + x * factor, (total, x.sum(), x > 0, total)

        return lax.scan(step, xs[0], xs, reverse=reverse, unroll=unroll)

    return program


@pytest.mark.parametrize(("reverse", "unroll"), [(False, 1), (True, 1), (True, 4)])
def test_large_stacks_are_carried_and_never_filled(reverse, unroll):
    def reference(xs, factor):
        order = slice(None, None, -1 if reverse else 1)
        totals = xs[0] + (np.cumsum(xs[order], 0)[order] - xs) * factor
        return xs[0] + xs.sum(0) * factor, (totals, xs.sum(1), xs > 0, totals)

    args = whole(31, 5000), whole(5000, seed=1)
    report = rewritten(running(reverse, unroll), *args, reference=reference, tolerance=0)
    assert names(report).count("unfilled") == 2
    compiled = jaxgk.optimize(lambda *args: running(reverse, unroll)(None, *args)).lower(*args).compile().as_text()
    assert not any("f32[31,5000]" in line.split("(")[0] for line in compiled.splitlines() if " broadcast(" in line)


@pytest.mark.parametrize(("columns", "options"), [(50, {}), (5000, {"backend": "xla"}), (5000, {"target": "gpu"})])
def test_other_scans_are_left_alone(columns, options):
    function = jax.tree_util.Partial(running(False), None)
    assert not equations(jaxgk.explain(function, **options)(spec(31, columns), spec(columns)), "unfilled")


def test_two_optimized_calls_in_one_program_share_no_stack():
    first, second = (jaxgk.optimize(jax.tree_util.Partial(running(reverse), None)) for reverse in (False, True))
    both = jax.jit(lambda *args: (first(*args)[1][0] * second(*args)[1][0]).sum())
    compiled = both.lower(spec(31, 5000), spec(5000)).compile().as_text()
    assert not any("f32[31,5000]" in line.split("(")[0] for line in compiled.splitlines() if " copy(" in line)
