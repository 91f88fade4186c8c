"""Sends each kernel equation to its back end."""

import functools
import itertools
from collections import Counter
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxgk.backends import xla
from jaxgk.backends.cpu import call as cpu
from jaxgk.backends.cpu import host
from jaxgk.backends.gpu import call as gpu
from jaxgk.backends.tpu import call as tpu
from jaxgk.graph import compat, liveness
from jaxgk.graph.barriers import unfilled_p
from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, carries, map_bodies, nbytes, splice, trace
from jaxgk.options import Options
from jaxgk.planning import cost, sweeps
from jaxgk.planning.targets import TARGETS

_ACCELERATORS: dict[str, Any] = {"gpu": gpu, "tpu": tpu}


def device_refusal(target: str) -> str | None:
    """Why no kernels can be generated for a kind of device."""
    return host.refusal() if target == "cpu" else gpu.device_refusal() if target == "gpu" else None


def sweep_refusal(target: str, options: Options, sweep: sweeps.Sweep) -> str | None:
    """Why a back end has no kernel for a sweep. The CPU's has one for each."""
    return _ACCELERATORS[target].refusal(sweep, options) if target in _ACCELERATORS else None


def _run(whole: Kernel, number: int, reusable: list[tuple[Var, Var]], options: Options, *args: Any) -> list[Any]:
    values, kernel = dict(zip(whole.inputs, args, strict=True)), whole.clearing_its_own()
    if kernel.is_product:
        return cpu.run_product(kernel, values, reusable)
    plan = None if kernel.backend == "xla" else sweeps.plan(kernel.eqns, kernel.outputs, TARGETS[kernel.backend])
    # Recomputation may have added to a kernel since its back end accepted it.
    if plan is None or any(sweep_refusal(kernel.backend, options, sweep) for sweep in plan.sweeps):
        return xla.run(kernel, number, options, [values[var] for var in kernel.inputs])
    buffer = plan.definer.buffer
    arrays = {buffer(var): values[var] for var in kernel.inputs}
    arrays |= {buffer(result): values[operand] for operand, result, fill in whole.accumulators if fill is not None}
    pairs = [(buffer(a), buffer(b)) for a, b in reusable if a in kernel.inputs]
    readers = Counter(source for sweep in plan.sweeps for source in sweep.inputs)
    for sweep in plan.sweeps:
        avals = [plan.definer.variables[output].aval for output in sweep.outputs]
        if kernel.backend == "cpu":
            own = [(a, b) for a, b in pairs if readers[a] == 1 and a in sweep.inputs and b in sweep.outputs]
            results = cpu.run(sweep, arrays, avals, own)
        else:
            results = _ACCELERATORS[kernel.backend].run(sweep, arrays, options)
        arrays |= {b: result.reshape(aval.shape) for b, result, aval in zip(sweep.outputs, results, avals, strict=True)}
    return [arrays[buffer(var)] for var in kernel.outputs]


def expand(program: Program, options: Options) -> Program:
    """The program with each kernel's sub-jaxpr replaced by the calls that run it."""
    numbers = itertools.count(1)
    can_allocate = options.target == "cpu" and options.backend != "xla" and not host.refusal()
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

    def allocated(eqn: JaxprEqn) -> list[JaxprEqn]:
        allocate = functools.partial(cpu.allocate, eqn.outvars[0].aval)
        return splice(trace(allocate, (atom.aval for atom in eqn.invars[1:])), eqn.invars[1:], eqn.outvars, eqn)

    def visit(body: Program, owned: dict[Var, Any]) -> Program:
        """`owned` has the inputs that the body may overwrite, each with its next value if it is a carry."""
        free = dict(zip(map(id, body.eqns), liveness.dying(body, owned), strict=True))

        def visit_inner(inner: Program, holder: JaxprEqn) -> Program:
            if not compat.has_only_arrays(inner.inputs, inner.eqns):
                return inner
            if holder.primitive.name != "cond":
                return visit(inner, carries(holder, inner))
            passed = zip(inner.inputs, holder.invars[1:], strict=True)
            return visit(inner, {var: None for var, atom in passed if any(atom is dead for dead in free[id(holder)])})

        eqns = []
        for eqn in body.eqns:
            if is_kernel(eqn):
                eqns.append(expanded(eqn, liveness.reusable(eqn, free[id(eqn)], owned)))
            else:
                is_large = eqn.primitive is unfilled_p and nbytes(eqn.outvars[0]) >= cost.CACHE_BYTES // 2
                eqns += allocated(eqn) if is_large and can_allocate else [eqn]
        return map_bodies(body.with_eqns(eqns), visit_inner)

    return visit(program, {})
