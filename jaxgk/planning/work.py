"""The cost model's estimate for whole equations and programs."""

import math
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxgk.graph import liveness
from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, bodies, nbytes, shape, size
from jaxgk.ops import accumulations
from jaxgk.ops.rules import VIEWS
from jaxgk.planning import cost


def of_equation(eqn: JaxprEqn) -> float:
    """Its arithmetic alone."""
    name = eqn.primitive.name
    if is_kernel(eqn):
        return sum(map(of_equation, Kernel.of(eqn).eqns))
    if (
        name in VIEWS
        or name in ("after", "unfilled", "stop_gradient")
        or not eqn.outvars
        or not hasattr(eqn.outvars[0].aval, "shape")
    ):
        return 0
    if inner := bodies(eqn):
        return eqn.params.get("length", 1) * max(map(of_program, inner))
    points = size(eqn.outvars[0])
    if name in accumulations.REDUCTIONS:
        return points * accumulations.domain(eqn).terms
    if name in accumulations.SCATTERS:
        return size(accumulations.updates_of(eqn)) * cost.RANDOM_ACCESS / 4
    if name == "conv_general_dilated":
        weights = shape(eqn.invars[1])
        return 1.5 * points * math.prod(weights) / weights[eqn.params["dimension_numbers"].rhs_spec[0]]
    return points * (cost.RANDOM_ACCESS * 4 if accumulations.refusal(eqn) else cost.operation(name))


def of_program(program: Program) -> float:
    """With its calls, its reads and its temporaries."""
    running = [eqn for eqn in program.eqns if eqn.primitive.name not in VIEWS and not bodies(eqn)]
    products = (e for e in running if e.primitive.name == "dot_general" or (is_kernel(e) and Kernel.of(e).is_product))
    reads = sum(cost.traffic(nbytes(atom)) for eqn in products for atom in eqn.invars)
    temporaries = sum(cost.keeping(nbytes(span.var)) for span in liveness.temporaries(program)) / 2
    return sum(map(of_equation, program.eqns)) + cost.LAUNCH * len(running) + reads + temporaries


def of_jaxpr(jaxpr: Any) -> float:
    """The arithmetic of a jaxpr that may still have calls in it."""
    total = 0.0
    for eqn in jaxpr.eqns:
        inner = [] if eqn.primitive.name in accumulations.SCATTERS else list(jaxprs_in_params(eqn.params))
        total += eqn.params.get("length", 1) * sum(map(of_jaxpr, inner)) if inner else of_equation(eqn)
    return total
