"""Random keys and bits. Threefry hashes each element's position, so its bits can be made wherever they are needed."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk import compat
from jaxgk.graph.threefry import threefry
from jaxgk.ops import pairs
from jaxgk.ops.atoms import size

_ON_KEYS = ("random_bits", "raw_bits", "random_split", "random_fold_in", "random_seed")


def _counters(*, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    """The high and the low word of each element's position."""
    return [lax.full(shape, 0, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)]


def on_words(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """The function that JAX lowers an equation through, which gives the words of keys."""
    types = [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    lowering = compat.lowering_function(eqn, None) if any(map(pairs.is_key, types)) else None
    if lowering is None:
        return None

    def function(*operands: Any, **_: Any) -> list[Any]:
        results = lowering(*operands)
        wrapped = zip(jax.tree.leaves(results), types[len(operands) :], strict=True)
        return [pairs.key_of(x) if pairs.is_key(dtype) else x for x, dtype in wrapped]

    return function


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    name = eqn.primitive.name
    if not all(0 < size(var) < 2**31 for var in eqn.outvars):
        return None
    if name == "iota_2x32_shape":
        return _counters if all(value is None for key, value in eqn.params.items() if key != "shape") else None
    return on_words(eqn) if name in _ON_KEYS else threefry if name == "threefry2x32" else None
