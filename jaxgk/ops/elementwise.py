"""What each elementwise primitive of JAX computes, with XLA's behaviour at the edges."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk import compat
from jaxgk.loops.expr import COMPARISONS, F64, HALVES, Expr, apply, bitcast, combine, const, convert, fma, select
from jaxgk.ops.functions import EXPANSIONS

# Rare enough to be called in the C library, one element at a time.
LIBM = ("cbrt", "nextafter")


def _signed_as(x: Expr, kind: str) -> Expr:
    return bitcast(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def _divide(op: str, a: Expr, b: Expr) -> Expr:
    """Integer division never traps: x / 0 is all ones, x % 0 is x, and the minimum divided by -1 wraps."""
    if a.dtype.kind == "f":
        return a / b if op == "div" else apply("fmod", a, b)
    unsafe = b.eq(0)
    if a.dtype.kind == "i":
        unsafe = unsafe | (a.eq(np.iinfo(a.dtype).min) & b.eq(-1))
    if b.constant not in (None, 0, -1):
        return apply(op, a, b)
    return select(b.eq(0), ~const(0, a.dtype) if op == "div" else a, _quotient_or_rest(op, a, select(unsafe, 1, b)))


def _quotient_or_rest(op: str, a: Expr, b: Expr) -> Expr:
    """There is no vector division of integers, but float64 divides those of up to 32 bits exactly enough."""
    if a.dtype.itemsize > 4:
        return apply(op, a, b)
    quotient = apply("convert", convert(a, F64) / convert(b, F64), dtype=a.dtype, attr="in range")
    return quotient if op == "div" else a - quotient * b


def _shift(op: str, kind: str, x: Expr, count: Expr) -> Expr:
    bits = 8 * x.dtype.itemsize
    if count.constant in range(bits):
        return bitcast(apply(op, _signed_as(x, kind), count.constant), x.dtype)
    count = _signed_as(count, "u")
    shifted = bitcast(apply(op, _signed_as(x, kind), _signed_as(apply("min", count, bits - 1), kind)), x.dtype)
    return shifted if kind == "i" else select(count < bits, shifted, 0)


def _integer_pow(x: Expr, y: int, **_: Any) -> Expr:
    result, square = const(1, x.dtype), x
    for bit in reversed(f"{abs(y):b}"):
        result, square = result * square if bit == "1" else result, square * square
    return 1 / result if y < 0 else result


def _pow(x: Expr, y: Expr) -> Expr:
    size = apply("pow", x, convert(y, x.dtype))
    # A large integer exponent loses its parity on the way to a float.
    return size if y.dtype.kind == "f" else select((y & 1).eq(1), apply("copysign", size, x), size)


def _sign(x: Expr) -> Expr:
    one = select(x > 0, 1, x)
    return one if x.dtype.kind == "u" else select(x < 0, -1, one)


def _round(x: Expr, rounding_method: lax.RoundingMethod) -> Expr:
    return apply("roundeven" if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else "round", x)


def _select_n(which: Expr, *cases: Expr) -> Expr:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = select(which if which.dtype.kind == "b" else which >= number, case, result)
    return result


def ordered_bits(x: Expr) -> Expr:
    """A signed integer that rises with a float: from NaN with a sign, through both zeros, to NaN without one."""
    bits = _signed_as(x, "i")
    return bits ^ ((bits >> 8 * x.dtype.itemsize - 1) & np.iinfo(bits.dtype).max)


def _in_total_order(op: str, x: Expr, y: Expr) -> Expr:
    return apply(op, *(map(ordered_bits, (x, y)) if x.dtype.kind == "f" else (x, y)))


def _polynomial(x: Expr, *coefficients: Expr) -> Expr:
    return functools.reduce(lambda total, coefficient: fma(total, x, coefficient), reversed(coefficients))


_WITHOUT_PARAMS: dict[str, Callable[..., Expr]] = {
    **{
        name: functools.partial(apply, name)
        for name in (*EXPANSIONS.keys() - {"fmod"}, *COMPARISONS, "sub", "neg", "abs", "sqrt")
    },
    **{name: functools.partial(apply, name) for name in ("floor", "ceil", "fma", "clz", "population_count")},
    **{name: functools.partial(combine, name) for name in ("add", "mul", "max", "min", "and", "or", "xor")},
    **{name: functools.partial(apply, "libm", attr=name) for name in LIBM},
    "add_any": functools.partial(combine, "add"),
    "div": functools.partial(_divide, "div"),
    "rem": functools.partial(_divide, "rem"),
    "shift_left": functools.partial(_shift, "shl", "u"),
    "shift_right_logical": functools.partial(_shift, "shr", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "shr", "i"),
    **{f"{name}_to": functools.partial(_in_total_order, name) for name in ("lt", "le", "eq")},
    "gt": operator.gt,
    "ge": operator.ge,
    "not": operator.invert,
    "fmuladd": fma,
    "polynomial": _polynomial,
    "pow": _pow,
    "digamma": lambda x: apply("digamma", x if compat.DIGAMMA_OF_ZERO_IS_INFINITE else select(x.eq(0), np.nan, x)),
    "sign": _sign,
    "select_n": _select_n,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "is_finite": lambda x: abs(x) < np.inf,
    "clamp": lambda low, x, high: combine("min", combine("max", x, low), high),
}
_WITH_PARAMS: dict[str, Callable[..., Expr]] = {
    "integer_pow": _integer_pow,
    "round": _round,
    "convert_element_type": lambda x, new_dtype, **_: convert(x, np.dtype(new_dtype)),
    "bitcast_convert_type": lambda x, new_dtype: bitcast(x, np.dtype(new_dtype)),
}
ELEMENTWISE = frozenset(_WITHOUT_PARAMS | _WITH_PARAMS)
# Elementwise too, but left to XLA.
WITHOUT_EXPRESSION = frozenset({"reduce_precision", "erf_inv"})
_WITHIN_ONE_ULP = frozenset({"exp", "log", "log1p", "sqrt"})
_NEVER_ROUND = frozenset(
    {"neg", "abs", "max", "min", "clamp", "sign", "select_n", "floor", "ceil", "round", "convert_element_type"}
)


def refusal(eqn: JaxprEqn, dtypes: list[np.dtype]) -> str | None:
    """Why this use of an elementwise primitive has no expression. `dtypes` are the operands' and the result's."""
    name = eqn.primitive.name
    if name in ("bitcast_convert_type", "nextafter") and not HALVES.isdisjoint(dtypes):
        return "works on the bits of a half-precision value"
    if name == "bitcast_convert_type" and (dtypes[0].itemsize != dtypes[1].itemsize or dtypes[0].kind == "b"):
        return "changes the width of the elements"
    if name == "mul" and len(set(dtypes)) > 1:
        return "multiplies in another type than its operands'"
    accuracy = eqn.params.get("accuracy")
    if accuracy is not None and not (accuracy == lax.AccuracyMode.HIGHEST and name in _WITHIN_ONE_ULP):
        return "asks for a particular accuracy"
    return None


def element(eqn: JaxprEqn, operands: list[Expr], dtype: np.dtype) -> Expr:
    """One element of the result, of type `dtype`, from the matching elements of the operands."""
    name = eqn.primitive.name
    value = _WITH_PARAMS[name](*operands, **eqn.params) if name in _WITH_PARAMS else _WITHOUT_PARAMS[name](*operands)
    # A value must be the same whether it was stored or recomputed. Chains that need no rounding were widened.
    return convert(value, dtype) if dtype in HALVES and name not in _NEVER_ROUND else value
