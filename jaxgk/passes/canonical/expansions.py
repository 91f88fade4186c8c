"""Primitives that can be said in others which have index rules."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.graph import compat
from jaxgk.graph.program import size
from jaxgk.loops.expr import F32, F64
from jaxgk.ops import registry
from jaxgk.passes.canonical import cumulative, windows
from jaxgk.passes.context import Context
from jaxgk.passes.fusion.profit import SMALLEST


def _counters(*, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    """The high and the low word of each element's position."""
    return [lax.full(shape, 0, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)]


def _for_sampling(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """Threefry hashes each element's position, so its bits can be made wherever they are needed."""
    name = eqn.primitive.name
    if name == "random_bits":
        return compat.random_bits if str(eqn.invars[0].aval.dtype) == "key<fry>" else None
    if name == "iota_2x32_shape":
        return _counters if all(value is None for key, value in eqn.params.items() if key != "shape") else None
    if name == "erf_inv":
        return compat.erf_inv if eqn.outvars[0].aval.dtype in (F32, F64) else None
    return compat.threefry if name == "threefry2x32" else None


def expansion(eqn: JaxprEqn, context: Context) -> Callable[..., Any] | None:
    """A function of the equation's operands and parameters that computes its results, if that is better."""
    name = eqn.primitive.name
    if eqn.primitive in registry.EXPANSIONS:
        return registry.EXPANSIONS[eqn.primitive] if not eqn.effects and context.admits_registered(name) else None
    if context.target.name == "cpu" and not context.no_kernels:
        if (sampling := _for_sampling(eqn)) and SMALLEST <= size(eqn.outvars[0]) < 2**31:
            return sampling
        if (sliding := windows.expansion(eqn) or cumulative.expansion(eqn)) and not context.table_refusal(
            name, "reduce_sum"
        ):
            is_worth_it = context.options.backend == "kernels" or max(map(size, eqn.invars)) >= SMALLEST
            return sliding if is_worth_it else None
    return compat.sparse_expansion(name)
