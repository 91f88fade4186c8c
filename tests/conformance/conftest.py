"""Runs every case with the cost model deciding, and again with kernels for everything eligible."""

import functools
import os

import pytest

import jaxgk

with_kernels = functools.partial(jaxgk.optimize, backend="kernels")
UNDER_TEST = {"auto": "jaxgk:optimize", "kernels": "tests.conformance.conftest:with_kernels"}
if "OPTIMIZE" in os.environ:
    UNDER_TEST = {"chosen": os.environ["OPTIMIZE"]}


@pytest.fixture(scope="module", autouse=True, params=UNDER_TEST.values(), ids=UNDER_TEST.keys())
def function_under_test(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTIMIZE", request.param)  # for the cases that start another process
        patch.setattr(request.module, "optimize", request.module.pkgutil.resolve_name(request.param))
        yield
