"""The two words of JAX's random hash as elementwise primitives, which are quicker to plan than its rounds."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgk import compat
from jaxgk.graph.program import lowering_through


def _word(number: int, *operands: Any) -> Any:
    return compat.threefry(*operands)[number]


def _define(number: int) -> Primitive:
    primitive = Primitive(f"threefry{number}")
    primitive.def_impl(functools.partial(_word, number))
    primitive.def_abstract_eval(lambda *operands: operands[0])
    mlir.register_lowering(primitive, lowering_through(primitive.impl, multiple_results=False))
    return primitive


_WORDS = _define(0), _define(1)


def threefry(*operands: Any) -> list[Any]:
    return [word.bind(*jnp.broadcast_arrays(*operands)) for word in _WORDS]
