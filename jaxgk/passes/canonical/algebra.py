"""Folds constants, and makes the rewrites of XLA's algebraic simplifier that change what a program gives.

It runs once, before any value is copied. Kernels then compute exactly what the equations say.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk import compat
from jaxgk.graph.program import Program, Writer, literal, retyped
from jaxgk.loops.expr import BOOL, DTYPES
from jaxgk.ops import accumulations, table
from jaxgk.ops.atoms import Atom, shape, size
from jaxgk.passes.context import Context
from jaxgk.planning.materialize import fill_value

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", *table.COMPARISONS)},
    **{"add_any": operator.add, "and": operator.and_, "or": operator.or_, "not": operator.invert, "abs": abs},
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
}
_LARGEST_POWER = 4  # that repeated multiplication gives within 4 ulp
Rewritten = Atom | None


def _is_plain(number: Any) -> bool:
    """Whether XLA, which flushes subnormals, has the same number as NumPy."""
    return not table.is_inexact(number.dtype) or number == 0 or abs(number) >= jax.dtypes.finfo(number.dtype).tiny


def _folded(eqn: JaxprEqn, values: list[Any]) -> Any:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    with np.errstate(all="ignore"):
        if name == "convert_element_type":
            converted = values[0].astype(dtype)
            is_rounded = table.is_inexact(dtype) and table.is_inexact(values[0].dtype) and dtype.itemsize >= 4
            return converted if is_rounded or converted.item() == values[0].item() else None
        if name == "div" and table.is_inexact(dtype):
            return values[0] / values[1]
        is_arithmetic_on_flags = dtype == BOOL and name in ("sub", "neg", "abs")
        return _FOLDS[name](*values) if name in _FOLDS and not is_arithmetic_on_flags else None


def _root_power(x: jax.Array, halves: int) -> jax.Array:
    """Unlike the square root, a power of minus infinity or of minus zero is that of its size."""
    root = lax.abs(lax.sqrt(lax.select(x == -np.inf, -x, x)))
    return lax.integer_pow(root, halves)


def _spread(x: jax.Array, dims: tuple[int, ...]) -> jax.Array:
    return x if x.shape == dims else lax.broadcast_in_dim(x, dims, range(x.ndim))


def _masked(x: jax.Array, mask: jax.Array) -> jax.Array:
    return lax.select(mask, _spread(x, mask.shape), lax.full(mask.shape, 0, x.dtype))


def _masked_terms(x: jax.Array, mask: jax.Array, order: tuple[int, ...]) -> jax.Array:
    return _masked(x, lax.transpose(mask, order))


def _log_of_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    return jax.numpy.where(exponent == 0, 0, lax.log(abs(base)) * exponent)


# What XLA makes of an operation on the results of others. `_` stands for any operand.
_OF_OPERANDS: dict[tuple[str, ...], Callable[..., jax.Array]] = {
    ("log", "exp"): lambda a: a,
    ("mul", "exp", "exp"): lambda a, b: lax.exp(a + b),
    ("div", "exp", "exp"): lambda a, b: lax.exp(a - b),
    ("div", "_", "exp"): lambda a, b: a * lax.exp(-b),
    ("pow", "exp", "_"): lambda a, b: lax.exp(a * b),
    ("log", "pow"): _log_of_power,
}


class _Algebra:
    def __init__(self, emulated: frozenset[np.dtype]) -> None:
        self._emulated = emulated
        self.eqns: list[JaxprEqn] = []
        self._made: dict[Var, JaxprEqn] = {}
        self._names: dict[Var, Atom] = {}

    def name(self, atom: Atom) -> Atom:
        return self._names.get(atom, atom) if isinstance(atom, Var) else atom

    def _emit(self, eqn: JaxprEqn) -> Var:
        self.eqns.append(eqn)
        self._made.update(dict.fromkeys(eqn.outvars, eqn))
        return eqn.outvars[0] if eqn.outvars else None

    def _call(self, function: Any, operands: Sequence[Atom], origin: JaxprEqn, *static: Any) -> Var:
        writer = Writer(origin)
        result = writer.call(function, operands, *static)
        for eqn in writer.eqns:
            self._emit(eqn)
        return result

    def _source(self, atom: Atom, *names: str) -> JaxprEqn | None:
        eqn = self._made.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn and eqn.primitive.name in names else None

    def _constant(self, atom: Atom) -> Any:
        fill = fill_value(atom, self._made) if atom.aval.dtype in DTYPES else None
        return None if fill is None else np.asarray(fill.val).astype(atom.aval.dtype)[()]

    def _fold(self, eqn: JaxprEqn) -> Rewritten:
        values, result = list(map(self._constant, eqn.invars)), eqn.outvars[0]
        if eqn.primitive.name == "select_n" and values[0] is not None:
            return _FOLDS["select_n"](values[0], *eqn.invars[1:])
        if any(value is None for value in values) or result.aval.dtype not in DTYPES:
            return None
        value = _folded(eqn, values)
        if value is None or value.dtype != result.aval.dtype or not all(map(_is_plain, [value, *values])):
            return None
        return literal(value, value.dtype)

    def _mask(self, atom: Atom) -> Atom | None:
        """The flags that an array holds as ones and zeros, if XLA would see that: not through a broadcast."""
        if atom.aval.dtype == BOOL:
            return atom
        views = []
        while view := self._source(atom, "reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type"):
            source = view.invars[0]
            if size(source) != size(atom):
                return None
            if view.primitive.name != "convert_element_type":
                views.append(view)
            elif source.aval.dtype == BOOL:
                for view in reversed(views):
                    source = self._emit(view.replace(invars=[source], outvars=[retyped(view.outvars[0], dtype=BOOL)]))
                return source
            elif source.aval.dtype != atom.aval.dtype:
                return None
            atom = source
        return None

    def _masked_product(self, eqn: JaxprEqn) -> Rewritten:
        """`x * mask` is a select, which removes NaN and infinity."""
        result = eqn.outvars[0]
        for x, other in (eqn.invars, eqn.invars[::-1]):
            if shape(other) == shape(result) and x.aval.dtype == result.aval.dtype and (mask := self._mask(other)):
                return self._call(_masked, [x, mask], eqn)
        return None

    def _masked_dot(self, eqn: JaxprEqn) -> JaxprEqn:
        """So it is in a product whose operands have the same axes, which XLA makes a sum of."""
        places = accumulations.domain(eqn).operands
        for side in (0, 1) if set(places[0]) == set(places[1]) else ():
            if table.is_inexact(eqn.invars[side].aval.dtype) and (mask := self._mask(eqn.invars[1 - side])):
                order = tuple(map(places[1 - side].index, places[side]))
                masked = self._call(_masked_terms, [eqn.invars[side], mask], eqn, order)
                return eqn.replace(invars=[masked if n == side else atom for n, atom in enumerate(eqn.invars)])
        return eqn

    def _power(self, eqn: JaxprEqn) -> Rewritten:
        base, exponent = eqn.invars[0], self._constant(eqn.invars[1])
        if exponent is None or not abs(float(exponent)) <= _LARGEST_POWER:
            return None
        if float(exponent).is_integer() and exponent >= -2:
            return self._call(lax.integer_pow, [base], eqn, int(exponent))
        halves = 2 * float(exponent)
        return self._call(_root_power, [base], eqn, int(halves)) if halves in (-3, -1, 1, 3) else None

    def _of_operands(self, eqn: JaxprEqn) -> Rewritten:
        for (name, *inner), function in _OF_OPERANDS.items():
            if name != eqn.primitive.name or not compat.xla_rewrites(name, *inner):
                continue
            sources = [self._source(atom, wanted) for atom, wanted in zip(eqn.invars, inner, strict=True)]
            operands = [
                a
                for atom, source in zip(eqn.invars, sources, strict=True)
                for a in (source.invars if source else [atom])
            ]
            is_match = all(source or wanted == "_" for source, wanted in zip(sources, inner, strict=True))
            is_alike = all(
                a.aval.dtype == eqn.outvars[0].aval.dtype and shape(a) in ((), shape(eqn.outvars[0])) for a in operands
            )
            if is_match and is_alike:
                return self._call(function, operands, eqn)
        return None

    def _root_of_square(self, eqn: JaxprEqn) -> Rewritten:
        square = self._source(eqn.invars[0], "mul", "square", "integer_pow")
        if square and square.invars[0] is square.invars[-1] and square.params.get("y", 2) == 2:
            return self._call(lax.abs, square.invars[:1], eqn) if compat.xla_rewrites("sqrt", "square") else None
        return None

    def _rewritten(self, eqn: JaxprEqn) -> Rewritten:
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        if (constant := self._fold(eqn)) is not None or not table.is_inexact(dtype):
            return constant
        if name == "mul" and dtype not in self._emulated and (masked := self._masked_product(eqn)):
            return masked
        if dtype not in DTYPES:
            return None
        if name == "sqrt":
            return self._root_of_square(eqn)
        return self._of_operands(eqn) or (self._power(eqn) if name == "pow" else None)

    def add(self, eqn: JaxprEqn) -> None:
        if not self._names.keys().isdisjoint(atom for atom in eqn.invars if isinstance(atom, Var)):
            eqn = eqn.replace(invars=list(map(self.name, eqn.invars)))
        if eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.dtype not in self._emulated:
            eqn = self._masked_dot(eqn)
        value = self._rewritten(eqn) if eqn.primitive.name in table.ELEMENTWISE else None
        if value is None:
            self._emit(eqn)
            return
        dims = shape(eqn.outvars[0])
        value = value if shape(value) == dims else self._call(_spread, [value], eqn, dims)
        self._names[eqn.outvars[0]] = Literal(value.val, eqn.outvars[0].aval) if isinstance(value, Literal) else value


def algebra(program: Program, context: Context) -> Program:
    rewriter = _Algebra(context.target.emulated)
    for eqn in program.eqns:
        rewriter.add(eqn)
    return Program(program.inputs, rewriter.eqns, list(map(rewriter.name, program.outputs)), program.constants).pruned()
