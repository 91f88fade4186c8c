"""The cost model's estimate for whole equations and programs."""

import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxgk.graph import liveness
from jaxgk.graph.kernel import Kernel, contents, is_kernel
from jaxgk.graph.program import Program, bodies, nested
from jaxgk.ops import accumulations
from jaxgk.ops.atoms import nbytes, shape, size
from jaxgk.ops.table import CALLED_BY_XLA, ELEMENTWISE, PLUMBING, VIEWS
from jaxgk.planning import cost
from jaxgk.planning.cost import CostModel

USUAL_TRIPS = 16  # of a loop whose own number is not known
SCALAR_IN_XLA = 16  # what XLA may spend on an element, since it does not always use vectors
SORT_IN_XLA = 4  # times the cost of our own, since it calls a comparator


def trips(eqn: JaxprEqn) -> int:
    return eqn.params.get("length", USUAL_TRIPS if eqn.primitive.name == "while" else 1)


def of_equation(eqn: JaxprEqn, costs: CostModel) -> float:
    """Its arithmetic alone."""
    name = eqn.primitive.name
    if is_kernel(eqn):
        return sum([of_equation(inner, costs) for inner in Kernel.of(eqn).eqns])
    if (
        name in VIEWS
        or name in (*PLUMBING, "stop_gradient")
        or not eqn.outvars
        or not hasattr(eqn.outvars[0].aval, "shape")
    ):
        return 0
    if inner := bodies(eqn):
        return trips(eqn) * max([of_program(body, costs) for body in inner])
    points = size(eqn.outvars[0])
    if name in accumulations.REDUCTIONS:
        return points * accumulations.domain(eqn).terms
    if name in accumulations.SCATTERS:
        return size(accumulations.updates_of(eqn)) * costs.random_access / 4
    if name in ("sort", "top_k"):
        return size(eqn.invars[0]) * costs.random_access * 4
    if name == "conv_general_dilated":
        weights = shape(eqn.invars[1])
        return 1.5 * points * math.prod(weights) / weights[eqn.params["dimension_numbers"].rhs_spec[0]]
    return points * (costs.random_access * 4 if accumulations.refusal(eqn) else cost.operation(name))


def of_program(program: Program, costs: CostModel) -> float:
    """With its calls, its reads and its temporaries."""
    running = [eqn for eqn in program.eqns if eqn.primitive.name not in VIEWS and not bodies(eqn)]
    products = (e for e in running if e.primitive.name == "dot_general" or (is_kernel(e) and Kernel.of(e).is_product))
    reads = sum(costs.traffic(nbytes(atom)) for eqn in products for atom in eqn.invars)
    stored = (span for span in liveness.temporaries(program) if span.eqn.primitive.name not in ELEMENTWISE | VIEWS)
    temporaries = sum(costs.keeping(nbytes(span.var)) for span in stored) / 2  # maps will be fused, if they are not yet
    return sum([of_equation(eqn, costs) for eqn in program.eqns]) + costs.launch * len(running) + reads + temporaries


def of_jaxpr(jaxpr: Any, costs: CostModel) -> float:
    """The arithmetic of a jaxpr that may still have calls in it."""
    total = 0.0
    for eqn in jaxpr.eqns:
        inner = [] if eqn.primitive.name in accumulations.SCATTERS else list(jaxprs_in_params(eqn.params))
        total += (
            eqn.params.get("length", 1) * sum([of_jaxpr(body, costs) for body in inner])
            if inner
            else of_equation(eqn, costs)
        )
    return total


def repays_a_call(eqns: Iterable[JaxprEqn], price: float, costs: CostModel) -> bool:
    """Whether there is so much work that a kernel could save the time that calling it takes."""
    total = 0.0
    for eqn in (eqn for eqn in eqns if eqn.primitive.name not in VIEWS):
        moved = (
            size(accumulations.updates_of(eqn))
            if eqn.primitive.name in accumulations.SCATTERS
            else size(eqn.outvars[0])
        )
        total += of_equation(eqn, costs) + SCALAR_IN_XLA * moved
    return total >= price


def of_steps(program: Program, costs: CostModel) -> float:
    """What XLA spends on a program with loops, at the least."""
    total = 0.0
    for eqn in program.eqns:
        inner = sum(of_steps(body, costs) for body in bodies(eqn))
        if eqn.primitive.name == "while" and shape(bodies(eqn)[0].outputs[0]):  # each step selects every carry
            inner += sum(costs.traffic(nbytes(var)) for var in eqn.outvars)
        own = of_equation(eqn, costs) * (SORT_IN_XLA if eqn.primitive.name == "sort" else 1)
        total += (trips(eqn) * inner or own) + costs.dispatch / 8
    return total


def disruption(loop: JaxprEqn, costs: CostModel) -> float:
    """XLA compiles a small loop as one function, unless it holds a call. Then it dispatches each of its operations."""
    eqns = [eqn for body in bodies(loop) for part in nested(body) for eqn in part.eqns]
    if any(eqn.effects or eqn.primitive.name in CALLED_BY_XLA for eqn in eqns):
        return 0
    return costs.dispatch * sum(len(contents(eqn)) for eqn in eqns if eqn.primitive.name not in VIEWS) / 2
