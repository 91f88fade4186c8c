"""Half-precision chains and sums in float32, rounded only where the half-precision value itself is wanted.

A value is rounded for all its users or for none, so it still has one set of bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.program import Program, Writer, literal, retyped, users
from jaxgk.loops.expr import F32, HALVES
from jaxgk.ops import table
from jaxgk.ops.accumulations import ARG_REDUCTIONS, REDUCTIONS, never_collides, updates_of
from jaxgk.ops.atoms import Atom, shape, size, variables
from jaxgk.passes.context import Context

SPARSE = 8  # elements of a scatter's operand for each update, from which it is not widened whole
_SCATTER_PARAMS = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
# These tell a value from its rounding.
_OBSERVERS = {*table.COMPARISONS, *ARG_REDUCTIONS, "is_finite", "floor", "ceil", "round", "rem", "sign"}


def _is_half(atom: Atom) -> bool:
    return atom.aval.dtype in HALVES


def _is_upcast(eqn: JaxprEqn) -> bool:
    dtype = eqn.outvars[0].aval.dtype if eqn.primitive.name == "convert_element_type" else None
    return dtype is not None and table.is_inexact(dtype) and dtype.itemsize >= 4


def _can_be_wide(eqn: JaxprEqn, context: Context) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return _is_upcast(eqn)
    is_arithmetic = name in table.ELEMENTWISE or (name in REDUCTIONS and name not in table.PRODUCTS)
    return (is_arithmetic or name in table.MOVES) and name not in _OBSERVERS and not context.refusal(eqn)


def _rounded(program: Program, context: Context) -> set[Var]:
    """The half-precision values that stay so."""
    if context.no_kernels:
        return {var for eqn in program.eqns for var in eqn.outvars}
    rounded, readers = set(variables(program.outputs)), users(program.eqns)
    for eqn in reversed(program.eqns):
        if not any(map(_is_half, (*eqn.invars, *eqn.outvars))):
            continue
        if not context.target.outruns_xla:  # XLA may have to store such a value, at twice the size
            rounded.update(var for var in eqn.outvars if len(readers[var]) > 1)
        # Elements that are picked for a rounded value may come back to be compared with the rest.
        is_picking = eqn.primitive.name in table.SELECTIONS and not rounded.isdisjoint(filter(_is_half, eqn.outvars))
        if is_picking or not _can_be_wide(eqn, context):
            rounded.update(variables(eqn.invars))
    return rounded


def _convert(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.convert_element_type(x, dtype)


def _scatter(operand: jax.Array, indices: jax.Array, updates: jax.Array, name: str, params: tuple) -> jax.Array:
    scatter = lax.scatter_add if name == "scatter-add" else lax.scatter_sub
    return scatter(operand.astype(F32), indices, updates.astype(F32), **dict(params)).astype(operand.dtype)


def _totals_first(indices: jax.Array, updates: jax.Array, numbers: Any) -> jax.Array:
    """Updates whose indices are equal give their total to one of them, and the rest add nothing."""
    batch = [d for d in range(updates.ndim) if d not in numbers.update_window_dims]
    order, count = (*batch, *numbers.update_window_dims), math.prod(indices.shape[:-1])
    rows, positions = updates.transpose(order).reshape(count, -1), lax.iota(np.int32, count)
    keys = [
        lax.broadcasted_iota(np.int32, indices.shape[:-1], d).ravel() for d in numbers.scatter_indices_batching_dims
    ]
    keys += list(indices.reshape(count, -1).T)
    *keys, sources = lax.sort([*keys, positions], num_keys=len(keys))
    is_first = jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(0)
    first = sources[lax.cummax(jnp.where(is_first, positions, 0))]
    leaders = jnp.zeros(count, np.int32).at[sources].set(first, unique_indices=True)
    totals = jnp.full(rows.shape, -0.0, F32).at[leaders].add(rows.astype(F32)).astype(updates.dtype)
    return totals.reshape([updates.shape[d] for d in order]).transpose(np.argsort(order))


class _Widener:
    def __init__(self, program: Program, context: Context) -> None:
        self.context, self.eqns = context, list[JaxprEqn]()
        self._rounded, self._readers = _rounded(program, context), users(program.eqns)
        self._wide: dict[Var, Var] = {}  # in place of the values that are not rounded

    def _in_float32(self, eqn: JaxprEqn, writer: Writer) -> None:
        def widened(atom: Atom) -> Atom:
            if not _is_half(atom):
                return atom
            if isinstance(atom, Literal):
                return literal(np.asarray(atom.val, atom.aval.dtype), F32)
            return self._wide.get(atom) or writer.call(_convert, [atom], F32)

        operands = eqn.invars if eqn.primitive.name in table.PRODUCTS else list(map(widened, eqn.invars))
        results = [retyped(var, dtype=F32) if _is_half(var) else var for var in eqn.outvars]
        params = eqn.params | {key: F32 for key in ["preferred_element_type"] if key in eqn.params}
        params |= {key: None for key in ["out_dtype"] if key in params}
        if params.get("fill_value") is not None:
            params["fill_value"] = float(np.asarray(params["fill_value"]).astype(eqn.outvars[0].aval.dtype))
        writer.eqns.append(eqn.replace(invars=operands, outvars=results, params=params))
        for old, new in zip(eqn.outvars, results, strict=True):
            if old is not new and old in self._rounded:
                writer.assign([old], [writer.call(_convert, [new], old.aval.dtype)])
            elif old is not new:
                self._wide[old] = new

    def _is_widened(self, eqn: JaxprEqn) -> bool:
        name, results = eqn.primitive.name, [var for var in eqn.outvars if _is_half(var)]
        if not self._wide.keys().isdisjoint(variables(eqn.invars)):
            return True
        if results and name == "reduce_sum":  # XLA would round at every term, and the sum would soon stop growing
            return True
        if not results or not self._rounded.isdisjoint(results):
            return False
        if name in table.PRODUCTS:
            is_plain = isinstance(eqn.params["precision"], (tuple, lax.Precision, type(None)))
            return is_plain and all(map(_is_half, eqn.invars)) and all(map(_is_upcast, self._readers[results[0]]))
        return table.rounds(eqn) and _can_be_wide(eqn, self.context)

    def _scatter_add(self, eqn: JaxprEqn, writer: Writer) -> None:
        operand, indices, updates = eqn.invars
        if SPARSE * size(updates) <= size(operand) and size(updates):
            totals = writer.call(_totals_first, [indices, updates], eqn.params["dimension_numbers"])
            writer.eqns.append(eqn.replace(invars=[operand, indices, totals]))
        else:
            params = tuple((key, eqn.params[key]) for key in _SCATTER_PARAMS)
            writer.assign(eqn.outvars, [writer.call(_scatter, eqn.invars, eqn.primitive.name, params)])

    def add(self, eqn: JaxprEqn) -> None:
        writer = Writer(eqn)
        is_sum = eqn.primitive.name in ("scatter-add", "scatter-sub") and _is_half(updates_of(eqn))
        if is_sum and not never_collides(eqn) and math.prod(shape(eqn.invars[1])[:-1]) > 1 and size(eqn.invars[1]):
            self._scatter_add(eqn, writer)
        elif self._is_widened(eqn):
            self._in_float32(eqn, writer)
        self.eqns += writer.eqns or [eqn]


def widen(program: Program, context: Context) -> Program:
    """The program itself if it has no half precision. Otherwise it needs simplifying again."""
    if not any(_is_half(var) for eqn in program.eqns for var in eqn.outvars):
        return program
    widener = _Widener(program, context)
    for eqn in program.eqns:
        widener.add(eqn)
    return program.with_eqns(widener.eqns)
