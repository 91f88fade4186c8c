"""Sends each kernel equation to its back end."""

import functools
import itertools
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jaxgk.backends import xla
from jaxgk.backends.cpu import call as cpu
from jaxgk.backends.cpu import host
from jaxgk.backends.gpu import call as gpu
from jaxgk.backends.tpu import call as tpu
from jaxgk.ir import liveness, sweeps
from jaxgk.ir.kernel import Kernel, is_kernel
from jaxgk.ir.program import Program, carries, map_bodies, trace
from jaxgk.ir.targets import TARGETS
from jaxgk.options import Options

_ACCELERATORS: dict[str, Any] = {"gpu": gpu, "tpu": tpu}


def device_refusal(target: str) -> str | None:
    """Why no kernels can be generated for a kind of device."""
    return host.refusal() if target == "cpu" else gpu.device_refusal() if target == "gpu" else None


def sweep_refusal(target: str, options: Options, sweep: sweeps.Sweep) -> str | None:
    """Why a back end has no kernel for a sweep. The CPU's has one for each."""
    return _ACCELERATORS[target].refusal(sweep, options) if target in _ACCELERATORS else None


def _run(whole: Kernel, number: int, reusable: list[tuple[Var, Var]], options: Options, *args: Any) -> list[Any]:
    values, kernel = dict(zip(whole.inputs, args, strict=True)), whole.clearing_its_own()
    plan = None if kernel.backend == "xla" else sweeps.plan(kernel.eqns, kernel.outputs, TARGETS[kernel.backend])
    # Recomputation may have added to a kernel since its back end accepted it.
    if plan is None or any(sweep_refusal(kernel.backend, options, sweep) for sweep in plan.sweeps):
        return xla.run(kernel, number, options, [values[var] for var in kernel.inputs])
    buffer = plan.definer.buffer
    arrays = {buffer(var): values[var] for var in kernel.inputs}
    arrays |= {buffer(result): values[operand] for operand, result, fill in whole.accumulators if fill is not None}
    pairs = [(buffer(a), buffer(b)) for a, b in reusable if a in kernel.inputs and len(plan.sweeps) == 1]
    for sweep in plan.sweeps:
        avals = [plan.definer.variables[output].aval for output in sweep.outputs]
        if kernel.backend == "cpu":
            results = cpu.run(sweep, arrays, [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals], pairs)
        else:
            results = _ACCELERATORS[kernel.backend].run(sweep, arrays, options)
        arrays |= {b: result.reshape(aval.shape) for b, result, aval in zip(sweep.outputs, results, avals, strict=True)}
    return [arrays[buffer(var)] for var in kernel.outputs]


def expand(program: Program, options: Options) -> Program:
    """The program with each kernel's sub-jaxpr replaced by the calls that run it."""
    numbers = itertools.count(1)

    known: dict[Any, Any] = {}  # the layers of a deep network have the same kernels

    def expanded(eqn: JaxprEqn, reusable: list[tuple[Var, Var]]) -> JaxprEqn:
        kernel = Kernel.of(eqn)
        number = next(numbers) if kernel.backend == "xla" and kernel.recomputed else 0
        key = kernel.structure(), number, tuple((eqn.invars.index(a), eqn.outvars.index(b)) for a, b in reusable)
        if key not in known:
            known[key] = trace(
                functools.partial(_run, kernel, number, reusable, options), (var.aval for var in eqn.invars)
            ).to_jaxpr()
        return eqn.replace(params={"jaxpr": known[key]}, effects=known[key].effects)

    def visit(body: Program, holder: JaxprEqn | None = None) -> Program:
        reusable = liveness.reusable(body, carries(holder, body) if holder else {})
        eqns = (expanded(eqn, reusable[n]) if is_kernel(eqn) else eqn for n, eqn in enumerate(body.eqns))
        return map_bodies(body.with_eqns(eqns), visit)

    return visit(program)
