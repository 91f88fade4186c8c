"""Complex arithmetic on real and imaginary parts, with XLA's behaviour at the edges."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgk.loops.expr import Expr, apply, const, convert, fma, select
from jaxgk.ops import elementary, pairs

Pair = tuple[Expr, Expr]


def _is_finite(x: Expr) -> Expr:
    return abs(x) < np.inf


def _is_infinite(x: Expr) -> Expr:
    return abs(x).eq(np.inf)


def _where(condition: Expr, if_true: tuple[Any, Any], if_false: Pair) -> Pair:
    return select(condition, if_true[0], if_false[0]), select(condition, if_true[1], if_false[1])


def multiply(z: Pair, w: Pair) -> Pair:
    return z[0] * w[0] - z[1] * w[1], z[1] * w[0] + z[0] * w[1]


def scaled_or_multiplied(z: Any, w: Any) -> Pair:
    """One term of a matrix product, whose other factor may be real."""
    z, w = (z, w) if isinstance(z, tuple) else (w, z)
    return multiply(z, w) if isinstance(w, tuple) else (z[0] * w, z[1] * w)


def _square(z: Pair) -> Pair:
    """As JAX has it, with no cancellation."""
    a, b = z
    return select(abs(a).eq(abs(b)) & _is_finite(a), 0, (a - b) * (a + b)), a * b * 2


def _direction(z: Pair) -> Pair:
    """Of an infinite number: 1 for each part that is infinite and 0 for the others, with their signs."""
    a, b = (apply("copysign", convert(_is_infinite(x), x.dtype), x) for x in z)
    return a, b


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's method. Where that gives no number at all, C's rules for zeros and infinities."""
    (a, b), (c, d), is_steep = z, w, abs(w[0]) < abs(w[1])
    (large, small), (first, second) = _where(is_steep, (d, c), w), _where(is_steep, (b, a), z)
    ratio = small / large
    scale = large + small * ratio
    plain = (first + second * ratio) / scale, select(is_steep, b * ratio - a, b - a * ratio) / scale
    is_huge = (_is_infinite(a) | _is_infinite(b)) & _is_finite(c) & _is_finite(d)
    is_tiny = (_is_infinite(c) | _is_infinite(d)) & _is_finite(a) & _is_finite(b)
    (p, q), (r, s) = _where(is_huge, _direction(z), z), _where(is_tiny, _direction(w), w)
    size, infinity = select(is_huge, const(np.inf, a.dtype), 0), apply("copysign", const(np.inf, a.dtype), c)
    limit = _where(is_huge | is_tiny, (size * (p * r + q * s), size * (q * r - p * s)), plain)
    limit = _where(c.eq(0) & d.eq(0), (infinity * a, infinity * b), limit)
    return _where(plain[0].ne(plain[0]) & plain[1].ne(plain[1]), limit, plain)


def _integer_pow(z: Pair, y: int) -> Pair:
    def times(p: Pair, q: Pair) -> Pair:
        return fma(p[0], q[0], -(p[1] * q[1])), fma(p[1], q[0], p[0] * q[1])

    result, square, one = None, z, (const(1, z[0].dtype), const(0, z[0].dtype))
    for bit in reversed(f"{abs(y):b}"):
        result = result if bit == "0" else times(result, square) if result else square
        square = times(square, square)
    return divide(one, result) if result and y < 0 else result or one


def _exp(z: Pair) -> Pair:
    """The size may overflow where a part does not, and a real argument gives a real result."""
    (a, b), turns = z, (apply("cos", z[1]), apply("sin", z[1]))
    if a.constant == 0 or (a.op == "mul" and any(arg.constant == 0 for arg in a.args)):  # as in exp(1j * angle)
        return turns[0] + a, select(b.eq(0), 0, turns[1] + a)
    size, root = apply("exp", a), apply("exp", a * 0.5)
    x, y = (select(size.eq(np.inf), root * turn * root, size * turn) for turn in turns)
    is_lost = ~_is_finite(b) & _is_infinite(a)  # the size is known, and no angle
    return select(is_lost, size, x), select(b.eq(0) | (is_lost & (a < 0)), 0, y)


def _by_size(z: Pair) -> Pair:
    """The larger part's size, and the ratio of the other's to it."""
    is_steep = abs(z[0]) < abs(z[1])
    large, small = _where(is_steep, (abs(z[1]), abs(z[0])), (abs(z[0]), abs(z[1])))
    return large, select(large.eq(small), 1, small / large)


def _unless_infinite(z: Pair, value: Expr) -> Expr:
    return select(_is_infinite(z[0]) | _is_infinite(z[1]), np.inf, value)


def _unless_nan(z: Pair, value: Pair) -> Pair:
    return _where(z[0].ne(z[0]) | z[1].ne(z[1]), (np.nan, np.nan), value)


def _abs(z: Pair) -> Expr:
    """Scaled by a power of two, which takes no division and rounds nothing."""
    a, b = map(abs, z)
    size, inverse = elementary.power_of_two_near(select(a < b, b, a))
    a, b = a * inverse, b * inverse
    return _unless_infinite(z, size * apply("sqrt", fma(a, a, b * b)))


def _log(z: Pair) -> Pair:
    large, ratio = _by_size(z)
    fraction, exponent = elementary.split(large)
    small = fma(ratio, fraction, ratio)
    size = fma(exponent, math.log(2), apply("log1p", fma(fraction, fraction + 2, small * small)) * 0.5)
    return _unless_nan(z, (_unless_infinite(z, select(large.eq(0), -np.inf, size)), apply("atan2", z[1], z[0])))


def _sqrt(z: Pair) -> Pair:
    (a, b), (large, ratio) = z, _by_size(z)
    share = select(abs(a).eq(large), 1, ratio)
    root = _unless_infinite(z, apply("sqrt", large) * apply("sqrt", (share + apply("sqrt", fma(ratio, ratio, 1))) / 2))
    other = select(_is_infinite(b), np.inf, select(large.eq(0), 0, abs(b) / root / 2))
    real, imaginary = _where(a < 0, (other, root), (root, other))
    return _unless_nan(z, (real, select(b < 0, -imaginary, imaginary)))


def _pow(z: Pair, w: Pair) -> Pair:
    size, angle = _abs(z), apply("atan2", z[1], z[0])
    grown = apply("pow", size, w[0]) * apply("exp", -w[1] * angle)
    turn = w[0] * angle + w[1] * apply("log", size)
    value, is_real = (grown * apply("cos", turn), grown * apply("sin", turn)), w[1].eq(0)
    value = _where(size.eq(0) & is_real & (w[0] >= 0), (0, 0), value)
    is_endless = z[0].eq(np.inf) & z[1].eq(0) & is_real
    value = _where(is_endless & (w[0] > 0), (np.inf, 0), _where(is_endless & (w[0] < 0), (0, 0), value))
    return _where((w[0].eq(0) & is_real) | (z[0].eq(1) & z[1].eq(0)), (1, 0), value)


def _convert(z: Any, new_dtype: Any, **_: Any) -> Any:
    a, b = z if isinstance(z, tuple) else (z, const(0, z.dtype))
    if pairs.is_complex(dtype := np.dtype(new_dtype)):
        return convert(a, pairs.part_type(dtype)), convert(b, pairs.part_type(dtype))
    return convert(a, dtype)


# Functions of an equation's operands, in which a complex one is a `Pair`.
FORMULAS: dict[str, Callable[..., Any]] = {
    **{"mul": multiply, "div": divide, "square": _square, "pow": _pow},
    **{"exp": _exp, "log": _log, "sqrt": _sqrt, "abs": _abs},
    "conj": lambda z: (z[0], -z[1]) if isinstance(z, tuple) else (z, const(0, z.dtype)),
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "complex": lambda a, b: (a, b),
    "eq": lambda z, w: z[0].eq(w[0]) & z[1].eq(w[1]),
    "ne": lambda z, w: z[0].ne(w[0]) | z[1].ne(w[1]),
}
WITH_PARAMS: dict[str, Callable[..., Any]] = {"integer_pow": _integer_pow, "convert_element_type": _convert}
