"""Complex numbers and random keys. Each is stored, and indexed, as two plain elements along one more dimension."""

from typing import Any

import jax
import numpy as np

from jaxgk.loops import index as ix
from jaxgk.loops.expr import U32, Expr, const, select
from jaxgk.loops.index import Index
from jaxgk.ops.atoms import Atom, shape

PARTS = ix.fixed(0), ix.fixed(1)


def is_complex(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "c"


def is_key(dtype: Any) -> bool:
    """Of JAX's default generator."""
    return not isinstance(dtype, np.dtype) and str(dtype) == "key<fry>"


def is_pair(dtype: Any) -> bool:
    return is_complex(dtype) or is_key(dtype)


def part_type(dtype: Any) -> np.dtype:
    return np.finfo(dtype).dtype if is_complex(dtype) else U32 if is_key(dtype) else dtype


def stored_shape(atom: Atom) -> tuple[int, ...]:
    return (*shape(atom), 2) if is_pair(atom.aval.dtype) else shape(atom)


def picked(part: Index, first: Expr, second: Expr) -> Expr:
    return select(ix.within(part, 1), first, second)


def constant(value: Any, dtype: Any, at: tuple[Index, ...]) -> Expr:
    """The element, at some stored indices, of an array that is `value` throughout."""
    if is_complex(dtype):
        return picked(at[-1], *(const(part(value), part_type(dtype)) for part in (np.real, np.imag)))
    return const(np.asarray(value).astype(part_type(dtype)), part_type(dtype))


def key_of(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")
