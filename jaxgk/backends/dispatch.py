"""Sends each kernel equation to its back end."""

import functools
import itertools

from jax.extend.core import JaxprEqn, Var

from jaxgk.backends import xla
from jaxgk.backends.cpu import call, host
from jaxgk.ir import liveness
from jaxgk.ir.kernel import Kernel, is_kernel
from jaxgk.ir.program import Program, carries, map_bodies, trace


def refusal(target: str) -> str | None:
    """Why no kernels can be generated for a target."""
    return host.refusal() if target == "cpu" else f"kernels are not generated for {target}"


def expand(program: Program) -> Program:
    """The program in JAX's own primitives, with foreign calls for generated kernels."""
    numbers = itertools.count()

    def expanded(eqn: JaxprEqn, reusable: list[tuple[Var, Var]]) -> JaxprEqn:
        kernel = Kernel.of(eqn).clearing_its_own()
        if kernel.backend == "cpu":
            run = functools.partial(call.run, kernel, [pair for pair in reusable if pair[0] in kernel.inputs])
        else:
            run = functools.partial(xla.run, kernel, next(numbers))
        jaxpr = trace(run, (var.aval for var in kernel.inputs)).to_jaxpr()
        return eqn.replace(invars=kernel.inputs, params={"jaxpr": jaxpr})

    def visit(body: Program, holder: JaxprEqn | None = None) -> Program:
        reusable = liveness.reusable(body, carries(holder, body) if holder else {})
        eqns = (expanded(eqn, reusable[n]) if is_kernel(eqn) else eqn for n, eqn in enumerate(body.eqns))
        return map_bodies(body.with_eqns(eqns).pruned(), visit)

    return visit(program)
