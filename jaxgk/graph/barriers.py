"""Keeping XLA from merging a value with its equals, or from computing it early."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgk import compat
from jaxgk.graph.program import lowering_through


def tied(value: Any, others: list[Any], salt: int) -> Any:
    """`value`, which now seems to depend on the `others`, and to differ from itself under another `salt`.

    On jax 0.10 XLA merges equations through an optimization barrier, so this is a real dependency: a select on a
    condition that is never true, since no odd square is 3 modulo 4.
    """
    odd = jnp.uint32(2 * salt + 1)
    for other in others:
        odd |= lax.convert_element_type(jnp.real(other[(0,) * other.ndim]), jnp.uint32)
    return lax.select(odd * odd & 3 == 3, jnp.full_like(value, 1 if value.dtype == bool else 3), value)


def _after(value: Any, *others: Any) -> Any:
    return lax.optimization_barrier((value, others))[0] if compat.BARRIERS_HOLD else tied(value, list(others), 0)


after_p = Primitive("after")
after_p.def_impl(lambda value, *_: value)
after_p.def_abstract_eval(lambda value, *_: value)
mlir.register_lowering(after_p, lowering_through(_after, multiple_results=False))


def after(value: Any, *others: Any) -> Any:
    """`value`, whose users run only once the `others` exist. It is an equation of its own, which nothing fuses."""
    return after_p.bind(value, *others)


unfilled_p = Primitive("unfilled")
unfilled_p.def_impl(lambda start, *_, shape: lax.broadcast(start, shape))
unfilled_p.def_abstract_eval(lambda start, *_, shape: ShapedArray(shape, start.dtype))
mlir.register_lowering(
    unfilled_p,
    lowering_through(
        lambda start, *others, shape: lax.broadcast(_after(start, *others), shape), multiple_results=False
    ),
)


def unfilled(aval: Any, *others: Any) -> Any:
    """An array that exists only once the `others` do, and whose every element is to be overwritten."""
    return unfilled_p.bind(lax.full((), 0, aval.dtype), *others, shape=aval.shape)
