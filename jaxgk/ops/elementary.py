"""exp, log, tanh and their kin as expansions into basic operations, within 4 ulp in float32 and float64.

Coefficients are derived here from each function's series, so that one expansion serves both types.
"""

import functools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxgk.loops.expr import F32, I32, Expr, apply, bitcast, const, convert, fma, select
from jaxgk.ops.fits import DIGITS, horner, interpolated

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068001")
LOG_SERIES_END = ((math.sqrt(2) - 1) / (math.sqrt(2) + 1)) ** 2

TAYLOR_TERMS = 30  # that leave nothing that a float64 could hold, on any of these intervals

# Name: the k-th Taylor coefficient, the interval of use, and the number of terms in float32 and in float64.
_SERIES: dict[str, tuple[Callable[[int], Fraction], tuple[float, float], int, int]] = {
    "exp": (lambda k: Fraction(1, math.factorial(k + 2)), (-0.35, 0.35), 5, 10),
    "log": (lambda k: Fraction(2, 2 * k + 3), (0, LOG_SERIES_END), 3, 7),
    "log_tail": (lambda k: Fraction(2, 2 * k + 5), (0, LOG_SERIES_END), 4, 8),
    "sin": (lambda k: Fraction(-((-1) ** k), math.factorial(2 * k + 3)), (0, 2.6), 5, 8),
    "atan": (lambda k: Fraction(-((-1) ** k), 2 * k + 3), (0, math.tan(math.pi / 8) ** 2), 5, 11),
    "cos": (lambda k: Fraction(-((-1) ** k), math.factorial(2 * k + 2)), (0, 0.63), 4, 7),
    "erf": (lambda k: Fraction(2 / math.sqrt(math.pi)) * (-1) ** k / math.factorial(k) / (2 * k + 1), (0, 1), 7, 12),
}


@functools.cache
def _coefficients(name: str, dtype: np.dtype) -> list[float]:
    coefficient, interval, single, double = _SERIES[name]
    taylor = [DIGITS.divide(*coefficient(k).as_integer_ratio()) for k in reversed(range(TAYLOR_TERMS))]
    return interpolated(
        lambda x: functools.reduce(lambda total, c: total * x + c, taylor),
        *interval,
        single if dtype == F32 else double,
    )


def _series(name: str, x: Expr) -> Expr:
    return horner(x, _coefficients(name, x.dtype))


def pieces(exact: Fraction | Decimal, dtype: np.dtype, count: int) -> list[float]:
    """Floats of decreasing size whose sum is `exact` to `count` times the precision of one."""
    rest, found = Fraction(exact), []
    for _ in range(count):
        found.append(float(dtype.type(float(rest))))
        rest -= Fraction(found[-1])
    return found


def _bits(x: Expr) -> Expr:
    return bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


def _nearest_whole(x: Expr, scale: float, offset: int = 0) -> tuple[Expr, Expr]:
    """`x * scale` rounded, and an integer whose low bits are that plus `offset`. A large addend drops the fraction."""
    magic = const(1.5 * 2.0 ** np.finfo(x.dtype).nmant + offset, x.dtype)
    shifted = fma(x, scale, magic)
    return shifted - magic, _bits(shifted)


def _reduce(x: Expr, count: Expr, period: Fraction, parts: int) -> Expr:
    """`x - count * period`, without the cancellation."""
    return functools.reduce(lambda rest, piece: fma(count, -piece, rest), pieces(period, x.dtype, parts), x)


def _clip(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _bias(x: Expr) -> int:
    return np.finfo(x.dtype).maxexp - 1


def _power_of_two(biased: Expr, dtype: np.dtype) -> Expr:
    return bitcast(biased << np.finfo(dtype).nmant, dtype)


def power_of_two_near(x: Expr) -> tuple[Expr, Expr]:
    """Of a size, with its inverse. Both are normal numbers."""
    info = np.finfo(x.dtype)
    bits = _bits(_clip(x, info.tiny, 1 / info.tiny)) & _bits(const(np.inf, x.dtype))
    return bitcast(bits, x.dtype), bitcast(_bits(const(1 / info.tiny * 2, x.dtype)) - bits, x.dtype)


def _small_expm1(r: Expr) -> Expr:
    return fma(r * r, _series("exp", r), r)


def _scaled_exp(r: Expr, count: Expr, exponent: Expr) -> Expr:
    """`exp(r) * 2**count` for a small r. `exponent` ends in the bits of `count` plus twice the bias.

    Two factors let it overflow and underflow where it should. Some processors do that in one instruction.
    """
    half, value = exponent >> 1, fma(fma(_series("exp", r), r, 1), r, 1)
    return apply("scale", value, count, value * _power_of_two(half, r.dtype) * _power_of_two(exponent - half, r.dtype))


def _exp_limit(x: Expr) -> float:
    return np.finfo(x.dtype).maxexp * 0.9


def _exp(x: Expr, correction: Expr | None = None) -> Expr:
    x = _clip(x, -_exp_limit(x), _exp_limit(x))
    count, exponent = _nearest_whole(x, 1 / math.log(2), 2 * _bias(x))
    r = _reduce(x, count, LN2, 2)
    return _scaled_exp(r if correction is None else r + correction, count, exponent)


def _exp2(x: Expr) -> Expr:
    x = _clip(x, -1.4 * _exp_limit(x), 1.4 * _exp_limit(x))
    count, exponent = _nearest_whole(x, 1, 2 * _bias(x))
    return _scaled_exp((x - count) * math.log(2), count, exponent)


def _bounded_expm1(x: Expr) -> Expr:
    """For x whose exponential is a normal number."""
    count, exponent = _nearest_whole(x, 1 / math.log(2), _bias(x))
    scale = _power_of_two(exponent, x.dtype)
    return fma(scale, _small_expm1(_reduce(x, count, LN2, 2)), scale - 1)


def _expm1(x: Expr) -> Expr:
    return select(x.eq(0), x, select(x > 50, _exp(x), _bounded_expm1(_clip(x, -50, 50))))


def _tanh(x: Expr) -> Expr:
    grown = _bounded_expm1(apply("min", abs(x), 20) * 2)
    return apply("copysign", grown / (grown + 2), x)


def split(x: Expr) -> tuple[Expr, Expr]:
    """`f` and `e` such that a positive, normal x is `(1 + f) * 2**e`, with `1 + f` between 0.707 and 1.414."""
    shift = np.finfo(x.dtype).nmant
    exponent = (_bits(x) - _bits(const(math.sqrt(0.5), x.dtype))) & -(1 << shift)
    top = exponent if x.dtype == F32 else convert(exponent >> 32, I32)  # only AVX-512 converts wider integers
    return bitcast(_bits(x) - exponent, x.dtype) - 1, convert(top >> shift % 32, x.dtype)


def _at_log_limits(x: Expr, value: Expr) -> Expr:
    special = select(x.eq(0), const(-np.inf, x.dtype), select(x > 0, x, np.nan))
    return select((x > 0) & (x < np.inf), value, special)


def _of_parts(f: Expr, e: Expr, correction: Expr | None = None) -> Expr:
    """The logarithm of `(1 + f) * 2**e`."""
    s = f / (f + 2)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f, which keeps the leading term exact.
    small = s * fma(s * s, _series("log", s * s), -f)
    high, low = pieces(LN2, f.dtype, 2)
    small = fma(e, low, small if correction is None else small + correction)
    return fma(e, high, f + small)


def log(x: Expr, correction: Expr | None = None) -> Expr:
    return _at_log_limits(x, _of_parts(*split(x), correction))


def _log2(x: Expr) -> Expr:
    f, e = split(x)
    return _at_log_limits(x, fma(_of_parts(f, const(0, x.dtype)), 1 / math.log(2), e))


def _log1p(x: Expr) -> Expr:
    total = x + 1
    return select(x.eq(0), x, log(total, (x - (total - 1)) / total))


def exact_product(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    product = a * b
    return product, fma(a, b, -product)


def _exact_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    total = large + small
    return total, (large - total) + small


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """log(x) as the sum of two floats: a power multiplies its error by the size of the result's exponent."""
    f, e = split(x)
    denominator, denominator_low = _exact_sum(const(2, x.dtype), f)
    s = f / denominator
    s_low = fma(-s, denominator_low, fma(-s, denominator, f)) / denominator
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    third, third_low = pieces(Fraction(2, 3), x.dtype, 2)
    cubic, cubic_low = exact_product(cube, third)
    low = fma(cube, fma(square, _series("log_tail", square), third_low), cubic_low)
    low = fma(fma(square_low, s, cube_low), third, fma(s_low * 2, square + 1, low))
    ln2, ln2_low = pieces(LN2, x.dtype, 2)
    scaled, scaled_low = exact_product(e, ln2)
    mantissa, mantissa_low = _exact_sum(s * 2, cubic)
    total, total_low = _exact_sum(scaled, mantissa)
    return _exact_sum(total, fma(e, ln2_low, low + mantissa_low + scaled_low + total_low))


def _pow(x: Expr, y: Expr) -> Expr:
    log_high, log_low = _long_log(abs(x))
    power, power_low = exact_product(y, _at_log_limits(abs(x), log_high))
    size = _exp(power, select(abs(power) < _exp_limit(x), fma(y, log_low, power_low), 0))
    size = select(abs(x).eq(1) & y.eq(y), 1, size)
    whole = apply("floor", y).eq(y)
    odd = whole & apply("floor", y * 0.5).ne(y * 0.5)
    value = select((x < 0) & (x > -np.inf) & ~whole, np.nan, select(odd, apply("copysign", size, x), size))
    return select(x.eq(1) | y.eq(0), 1, value)


def _sine(name: str, x: Expr) -> Expr:
    """sin(x) is ±sin(x - k π), and cos(x) is ±sin(x - (k - 1/2) π), for the nearest k."""
    count, turns = _nearest_whole(x if name == "sin" else x + math.pi / 2, 1 / math.pi)
    r = _reduce(x, count if name == "sin" else count - 0.5, PI, 3)
    value = _clip(fma(r * r * r, _series("sin", r * r), r), -1, 1)
    value = bitcast(_bits(value) ^ (turns << (8 * x.dtype.itemsize - 1)), x.dtype)
    value = select(x.eq(0), x if name == "sin" else const(1, x.dtype), value)
    return _unless_huge(name, x, value)


def _unless_huge(name: str, x: Expr, value: Expr) -> Expr:
    """Huge angles need hundreds of bits of π, and are rare enough to go to the C library one by one."""
    return apply("rarely", abs(x) > (2.0**15 if x.dtype == F32 else 2.0**30), x, value, attr=name)


def _tan(x: Expr) -> Expr:
    count, quarters = _nearest_whole(x, 2 / math.pi)
    r = _reduce(x, count, PI / 2, 3)
    sin, cos = fma(r * r * r, _series("sin", r * r), r), fma(r * r, _series("cos", r * r), 1)
    is_odd = (quarters & 1).eq(1)
    return _unless_huge("tan", x, select(x.eq(0), x, select(is_odd, -cos, sin) / select(is_odd, sin, cos)))


def _atan2(y: Expr, x: Expr) -> Expr:
    """An eighth of a turn is found by comparing, and the angle within it by the series."""
    is_steep, is_left = abs(y) > abs(x), _bits(x) < 0
    small, large = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    ratio = select(small.eq(large), select(small.eq(0), small, 1), small / large)
    is_far = ratio > math.tan(math.pi / 8)
    t = select(is_far, (ratio - 1) / (ratio + 1), ratio)
    angle, eighths = fma(t * t * t, _series("atan", t * t), t), convert(is_far, x.dtype)
    angle, eighths = select(is_steep ^ is_left, -angle, angle), select(is_steep, 2 - eighths, eighths)
    eighths = select(is_left, 4 - eighths, eighths)
    high, low = pieces(PI / 4, x.dtype, 2)
    return apply("copysign", fma(eighths, high, fma(eighths, low, angle)), y)


def _cosine_of_sine(x: Expr) -> Expr:
    return apply("sqrt", fma(-x, x, 1))


def _half_exp(size: Expr) -> Expr:
    """`exp(size) / 2`, which is finite for a little longer than `exp(size)`."""
    size = apply("min", size, _exp_limit(size))
    count, exponent = _nearest_whole(size, 1 / math.log(2), 2 * _bias(size))
    return _scaled_exp(_reduce(size, count, LN2, 2), count - 1, exponent - 1)


def _cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _sinh(x: Expr) -> Expr:
    half, grown = _half_exp(abs(x)), _bounded_expm1(apply("min", abs(x), 1))
    return apply("copysign", select(abs(x) < 1, (grown + grown / (grown + 1)) * 0.5, half - 0.25 / half), x)


def _log1p_or_double(size: Expr, excess: Expr) -> Expr:
    """`log1p(excess)`, or `log(2 size)` where that is the same and `excess` may have overflowed."""
    is_huge = size > 2.0**28
    return _log1p(select(is_huge, size - 1, excess)) + select(is_huge, const(math.log(2), size.dtype), 0)


def _asinh(x: Expr) -> Expr:
    return apply("copysign", _log1p_or_double(abs(x), abs(x) + x * x / (1 + apply("sqrt", fma(x, x, 1)))), x)


def _acosh(x: Expr) -> Expr:
    return select(x < 1, np.nan, _log1p_or_double(x, (x - 1) + apply("sqrt", fma(x, x, -1))))


def _atanh(x: Expr) -> Expr:
    return apply("copysign", _log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)


def _fmod(a: Expr, b: Expr) -> Expr:
    """Exact, since the remainder of a quotient that is right or one too large is itself a float."""
    count = apply("floor", abs(a) / abs(b))
    rest = fma(-count, abs(b), abs(a))
    value = apply("copysign", select(rest < 0, rest + abs(b), rest), a)
    is_plain = (count < 2.0 ** np.finfo(a.dtype).nmant) & (abs(b) < np.inf)
    return apply("rarely", ~is_plain, a, b, value, attr="fmod")


@functools.cache
def _erfc_factor() -> list[float]:
    """A fit of `(2 x + 1) * erfc(x) * exp(x²) - 1` in `(x - 2) / (x + 2)`, as far as float32 has room for erfc."""

    def exact(t: float) -> float:
        x = 2 * (1 + t) / (1 - t)
        return (2 * x + 1) * math.erfc(x) * math.exp(x * x) - 1

    return list(Chebyshev.interpolate(np.vectorize(exact), 11, (-1, 0.7)).convert(kind=Polynomial).coef)


def _erfc(x: Expr) -> Expr:
    if x.dtype != F32:
        return apply("libm", x, attr="erfc")
    size = apply("min", abs(x), 10.5)
    square, square_low = exact_product(size, size)
    decay = _exp(-square, -square_low)
    tail = fma(horner((size - 2) / (size + 2), _erfc_factor()), decay, decay) / fma(size, 2, 1)
    return select(size < 0.5, fma(-x, _series("erf", x * x), 1), select(x < 0, 2 - tail, tail))


@functools.cache
def _erf_tail(dtype: np.dtype) -> tuple[float, list[float]]:
    """Where erf rounds to 1, and a fit of log(erfc(x)) + x² from 1 to there, that range scaled to ±1."""
    end, degree = (4.0, 7) if dtype == F32 else (6.0, 23)
    exact = np.vectorize(lambda x: math.log(math.erfc(x) * math.exp(x * x)))
    points = (np.polynomial.chebyshev.chebpts1(2000) * (end - 1) + end + 1) / 2
    points = np.round(points * 2**20) / 2**20  # their squares are exact
    fit = Chebyshev.fit(points, exact(points), degree, (1, end), w=np.exp(-points))
    fit += Chebyshev.fit(points, exact(points) - fit(points), degree, (1, end), w=np.exp(-points))
    return end, list(np.polynomial.chebyshev.cheb2poly(fit.coef))


def _erf(x: Expr) -> Expr:
    end, tail = _erf_tail(x.dtype)
    size = apply("min", abs(x), end)
    far = 1 - _exp(fma(-size, size, horner((size - (end + 1) / 2) * (2 / (end - 1)), tail)))
    return select(size < 1, x * _series("erf", x * x), apply("copysign", far, x))


def _logistic(x: Expr) -> Expr:
    small = _exp(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def _threefry(word: int, first_key: Expr, second_key: Expr, x: Expr, y: Expr) -> Expr:
    """A word of Threefry-2x32 with 20 rounds (Salmon and others, 2011)."""
    keys = first_key, second_key, first_key ^ second_key ^ 0x1BD11BDA
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ ((y << turn) | (y >> 32 - turn))
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return y if word else x


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": log,
    "log2": _log2,
    "log1p": _log1p,
    "tanh": _tanh,
    "logistic": _logistic,
    "erf": _erf,
    "pow": _pow,
    "sin": functools.partial(_sine, "sin"),
    "cos": functools.partial(_sine, "cos"),
    "tan": _tan,
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, const(1, x.dtype)),
    "asin": lambda x: _atan2(x, _cosine_of_sine(x)),
    "acos": lambda x: _atan2(_cosine_of_sine(x), x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erfc": _erfc,
    "fmod": _fmod,
    **{f"threefry{word}": functools.partial(_threefry, word) for word in (0, 1)},
    "rsqrt": lambda x: 1 / apply("sqrt", x),
}
