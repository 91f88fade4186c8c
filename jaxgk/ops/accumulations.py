"""The index rules of primitives in which many terms meet in one element: reductions, products and scatters."""

import functools
import math
from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk.loops import index as ix
from jaxgk.loops.expr import HALVES, I32, TRUE, U32, U64, Expr, bitcast, combine, convert, held_as, select
from jaxgk.loops.statement import finished
from jaxgk.ops import complex as complex_
from jaxgk.ops import pairs, rules
from jaxgk.ops.atoms import shape, size
from jaxgk.ops.rules import Indices, Read

REDUCTIONS = {
    **{f"reduce_{how}": how for how in ("max", "min", "and", "or", "xor")},
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "dot_general": "add",
    "argmax": "max",
    "argmin": "max",
}
SCATTERS = {
    **{f"scatter-{how}": how for how in ("add", "mul", "max", "min")},
    "scatter-sub": "add",
    "scatter": "set",
    "dynamic_update_slice": "set",
}
COMBINERS = {"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min}
COMBINERS |= {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor}
REDUCERS = {"add": lax.reduce_sum, "mul": lax.reduce_prod, "max": lax.reduce_max, "min": lax.reduce_min}
ARG_REDUCTIONS = ("argmax", "argmin")
MAX_WRITTEN_OUT = 32  # terms of a reduction that becomes a plain expression
THIN = 8  # a matrix product is thin if one of its three sides is no longer than this, and a library cannot reuse much


class Domain(NamedTuple):
    """The points that each give one term of a reduction."""

    shape: tuple[int, ...]
    kept: tuple[int, ...]  # the dimension of the domain for each dimension of the result
    operands: tuple[tuple[int, ...], ...]  # and for each dimension of each operand

    @property
    def reduced(self) -> list[int]:
        return [d for d in range(len(self.shape)) if d not in self.kept]

    @property
    def terms(self) -> int:
        """How many go into each element of the result."""
        return math.prod(self.shape[d] for d in self.reduced)


def domain(eqn: JaxprEqn) -> Domain:
    if eqn.primitive.name != "dot_general":
        dims = tuple(range(len(shape(eqn.invars[0]))))
        return Domain(shape(eqn.invars[0]), tuple(d for d in dims if d not in eqn.params["axes"]), (dims,))
    contracted, batch = eqn.params["dimension_numbers"]
    # The larger operand gives the domain its order, since loops follow that order through memory.
    large, small = (0, 1) if size(eqn.invars[0]) >= size(eqn.invars[1]) else (1, 0)
    extents = list(shape(eqn.invars[large]))
    places = {large: dict(enumerate(range(len(extents))))}
    places[small] = dict(zip((*contracted[small], *batch[small]), (*contracted[large], *batch[large]), strict=True))
    for dimension, extent in enumerate(shape(eqn.invars[small])):
        if dimension not in places[small]:
            places[small][dimension] = len(extents)
            extents.append(extent)
    operands = tuple(tuple(int(place) for _, place in sorted(places[side].items())) for side in (0, 1))
    free = [p for side in (0, 1) for d, p in enumerate(operands[side]) if d not in (*contracted[side], *batch[side])]
    return Domain(tuple(extents), (*(operands[0][d] for d in batch[0]), *free), operands)


def _ranking_key(value: Expr, position: ix.Index, largest: bool) -> Expr:
    """A value and its position in one integer, whose maximum is the first NaN, or else the first best value."""
    if value.dtype.kind == "f":
        bits = bitcast(value + 0.0, I32)
        rank = bitcast(bits ^ ((bits >> 31) | -(2**31)), U32)
    else:
        rank = bitcast(convert(value, I32) ^ -(2**31), U32) if value.dtype.kind == "i" else convert(value, U32)
    rank = rank if largest else ~rank
    if value.dtype.kind == "f":
        rank = select(value.eq(value), rank, 2**32 - 1)
    return (convert(rank, U64) << 32) | convert(~ix.as_value(position, U32), U64)


def term(eqn: JaxprEqn, space: Domain, at: Indices) -> Generator[Read, Expr, Expr]:
    """What one point of the domain adds to a reduction. For a complex one, a last index says to which part."""
    values = []
    for operand, places in zip(eqn.invars, space.operands, strict=True):
        values.append((yield from rules.whole(Read(operand, tuple(at[place] for place in places)))))
    name = eqn.primitive.name
    if pairs.is_complex(eqn.outvars[0].aval.dtype):
        return pairs.picked(at[-1], *functools.reduce(complex_.scaled_or_multiplied, values))
    if name in ARG_REDUCTIONS:
        return _ranking_key(values[0], at[space.reduced[0]], name == "argmax")
    if name == "dot_general":
        return combine("mul", *(convert(value, held_as(eqn.outvars[0].aval.dtype)) for value in values))
    return values[0]


def reduce_in_place(eqn: JaxprEqn, at: Indices, _: int) -> Generator[Read, Expr, Expr]:
    """The rule of a reduction so short that its terms are written out."""
    space, total = domain(eqn), None
    point, part = dict(zip(space.kept, at, strict=False)), at[len(space.kept) :]
    for positions in np.ndindex(*(space.shape[d] for d in space.reduced)):
        point.update(zip(space.reduced, map(ix.fixed, positions), strict=True))
        value = yield from term(eqn, space, (*(point[d] for d in range(len(point))), *part))
        total = value if total is None else combine(REDUCTIONS[eqn.primitive.name], total, value)
    assert total is not None
    is_square = value.op == "mul" and value.args[0] is value.args[1]
    if REDUCTIONS[eqn.primitive.name] == "add" and total.dtype.kind == "f" and space.terms > 1 and not is_square:
        total += 0.0  # from which a sum starts, so that it is never -0.0
    return finished(total, pairs.part_type(eqn.outvars[0].aval.dtype), eqn.primitive.name in ARG_REDUCTIONS)


class Update(NamedTuple):
    """What one element of a scatter's updates does."""

    target: Indices
    value: Expr
    guard: Expr


def updates_of(eqn: JaxprEqn) -> rules.Atom:
    return eqn.invars[1 if eqn.primitive.name == "dynamic_update_slice" else 2]


def never_collides(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "dynamic_update_slice":
        return True
    return eqn.params["unique_indices"] and eqn.params["mode"] != lax.GatherScatterMode.CLIP


def update(eqn: JaxprEqn, at: Indices) -> Generator[Read, Expr, Update]:
    operand, updates = eqn.invars[0], updates_of(eqn)
    value = yield Read(updates, at)
    if eqn.primitive.name == "dynamic_update_slice":
        corner = yield from rules.window_start(eqn.invars[2:], operand, updates)
        return Update(tuple(start + i for start, i in zip(corner, at, strict=True)), value, TRUE)
    windows = rules.Windows(*eqn.params["dimension_numbers"])
    target, in_range = yield from rules.locate(windows, operand, eqn.invars[1], updates, at)
    guard = TRUE if eqn.params["mode"] == lax.GatherScatterMode.CLIP else in_range
    return Update(target, -value if eqn.primitive.name == "scatter-sub" else value, guard)


def sides(product: JaxprEqn) -> tuple[int, int, int]:
    """The rows, the columns and the terms of a matrix product."""
    space = domain(product)
    left, right = map(set, space.operands)
    rows, columns = (math.prod(space.shape[d] for d in side) for side in (left - right, right - left))
    return rows, columns, space.terms


def must_keep_order(eqn: JaxprEqn) -> bool:
    """A product of floats in another order may overflow in one part and underflow in another, and give NaN."""
    is_product = eqn.primitive.name in ("reduce_prod", "scatter-mul", "cumprod")
    return is_product and jax.dtypes.issubdtype(eqn.outvars[0].aval.dtype, np.inexact)


def refusal(eqn: JaxprEqn) -> str | None:
    """Why an equation cannot be part of a loop nest, or None if it can."""
    name = eqn.primitive.name
    if eqn.effects:
        return "has side effects"
    if name not in rules.RULES and name not in REDUCTIONS and name not in SCATTERS:
        return "has no index rule"
    if reason := rules.refusal(eqn):
        return reason
    if name in ARG_REDUCTIONS and (eqn.invars[0].aval.dtype.itemsize > 4 or domain(eqn).terms >= 2**32):
        return "ranks 64-bit values or positions"
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return "applies a function of the user's"
    if must_keep_order(eqn) and (not never_collides(eqn) if name in SCATTERS else domain(eqn).terms > MAX_WRITTEN_OUT):
        return "multiplies many floats, whose order decides what overflows"
    if name == "dot_general":
        return product_refusal(eqn)
    return None


def product_refusal(eqn: JaxprEqn) -> str | None:
    if not isinstance(eqn.params["precision"], (tuple, lax.Precision, type(None))):
        return "names an algorithm"
    result = eqn.outvars[0].aval.dtype
    if result.kind == "b":
        return "multiplies booleans"
    for dtype in (operand.aval.dtype for operand in eqn.invars):
        if dtype != result and not (result not in HALVES and np.can_cast(held_as(dtype), result)):
            return "has a result of a narrower type than an operand"
    return None
