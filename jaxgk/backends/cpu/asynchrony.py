"""Keeps a long program off the caller's thread, so that the call returns at once and Ctrl-C can end the wait.

XLA runs a program on the caller's thread if it counts under 1,000 operations in it, and it counts none in a kernel.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, bodies, nested
from jaxgk.ops import accumulations
from jaxgk.ops.atoms import size
from jaxgk.ops.table import VIEWS
from jaxgk.planning import work
from jaxgk.planning.cost import CostModel

COUNTED_BY_XLA = 1000
LONG_TASKS = 16  # beside so much work, waking another thread costs nothing


def _operations(eqn: JaxprEqn) -> int:
    """No fewer than XLA would count."""
    if eqn.primitive.name in VIEWS or bodies(eqn) or not eqn.outvars:
        return 0
    terms = 2 * accumulations.domain(eqn).terms if eqn.primitive.name in accumulations.REDUCTIONS else 1
    return size(eqn.outvars[0]) * terms


def is_wanted(program: Program, costs: CostModel) -> bool:
    """Whether a program is known to be long, or may be and would be handed to another thread under jit."""
    own = [eqn for body in nested(program) for eqn in body.eqns]
    eqns = [inner for eqn in own for inner in (Kernel.of(eqn).all_eqns if is_kernel(eqn) else [eqn])]
    if any(eqn.primitive.name == "while" for eqn in eqns) and sum(map(_operations, eqns)) >= COUNTED_BY_XLA:
        return True
    inside = dataclasses.replace(costs, launch=work.SCALAR_IN_XLA)  # a kernel's steps need no call
    return work.of_steps(program, inside) >= LONG_TASKS * costs.task


def counted_operations() -> Any:
    """An array for a kernel to wait for. It takes nanoseconds to make."""
    return jnp.square(jnp.arange(COUNTED_BY_XLA + 24, dtype=jnp.uint8))
