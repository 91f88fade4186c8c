"""lgamma and digamma as expansions into basic operations, with one logarithm each.

Up to 3 they are a polynomial times their zeros, and from there on Stirling's series with a fitted remainder.
"""

import functools
import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from jaxgk.loops.expr import F32, F64, Expr, apply, convert, fma, select
from jaxgk.ops.elementary import PI, exact_product, log, pieces
from jaxgk.ops.fits import DIGITS, horner, interpolated

# Fractions of 1/x for lgamma's remainder. Past x = 100 they give 30 digits.
_STIRLING = ((1, 12), (-1, 360), (1, 1260), (-1, 1680), (1, 1188), (-691, 360360), (1, 156))
_ROOT = Decimal("1.46163214496836234126265954232572132846819620400644635129598")  # of digamma


def _exact_lgamma(x: Decimal) -> Decimal:
    far = x + 100
    tail = sum(top / far ** (2 * k + 1) / bottom for k, (top, bottom) in enumerate(_STIRLING))
    return _leading(far) + tail - math.prod(x + k for k in range(100)).ln()  # type: ignore[union-attr]


def _leading(x: Decimal) -> Decimal:
    return (x - Decimal("0.5")) * x.ln() - x + (Decimal(2 * PI.numerator) / PI.denominator).ln() / 2


def _exact_digamma(x: Decimal) -> Decimal:
    step = Decimal("1e-15")
    return (_exact_lgamma(x + step) - _exact_lgamma(x - step)) / (2 * step)


# Functions of x - 2 between 1 and 3, or of 1/x² from 3 on, and their numbers of terms in float32 and in float64.
_FITS: dict[str, tuple[Callable[[Decimal], Decimal], int, int]] = {
    "lgamma_near": (lambda t: _exact_lgamma(t + 2) / (t * (t + 1)), 12, 28),
    "digamma_near": (lambda t: _exact_digamma(t + 2) / (t + 2 - _ROOT), 14, 30),
    "lgamma_far": (lambda t: (_exact_lgamma(x := 1 / t.sqrt()) - _leading(x)) * x, 3, 12),
    "digamma_far": (lambda t: ((x := 1 / t.sqrt()).ln() - 1 / (2 * x) - _exact_digamma(x)) / t, 3, 12),
}


@functools.cache
def _coefficients(name: str, dtype: np.dtype) -> list[float]:
    function, single, double = _FITS[name]
    low, high = (-1, 1) if name.endswith("near") else (0, 1 / 9)
    return interpolated(function, low, high, single if dtype == F32 else double)


def _fitted(name: str, t: Expr) -> Expr:
    return horner(t, _coefficients(name, t.dtype))


def _is_plain(x: Expr) -> Expr:
    return (x >= np.finfo(x.dtype).tiny) & (x < np.inf)


def _positive_lgamma(x: Expr) -> Expr:
    is_small, (high, low) = x < 1, pieces(DIGITS.exp(-1), x.dtype, 2)
    scaled, error = exact_product(x, high)  # its logarithm is log(x) - 1, with no cancellation
    inverse = 1 / x
    logarithm = log(select(is_small, x, scaled), select(is_small, 0, fma(x, low, error) * inverse * math.e))
    t, zero = select(is_small, x - 1, x - 2), select(is_small, x, x - 1)
    near = fma(t * zero, _fitted("lgamma_near", t), select(is_small, -logarithm, 0))
    tail = fma(inverse, _fitted("lgamma_far", inverse * inverse), math.log(2 * math.pi) / 2 - 0.5)
    return select(x < 3, near, fma(x - 0.5, logarithm, tail))


def lgamma(x: Expr) -> Expr:
    return apply("rarely", ~_is_plain(x), x, _positive_lgamma(x), attr="lgamma")


def reflected_lgamma(narrow: Expr) -> Expr:
    """For arguments that are not plain. It is in float64, since its two terms cancel."""
    x = convert(narrow, F64)
    sine = abs(apply("sin", (x - apply("roundeven", x)) * math.pi))
    value = -log(sine * (1 / math.pi)) - _positive_lgamma(1 - x)
    return convert(select(sine.eq(0) | abs(x).eq(np.inf), np.inf, value), narrow.dtype)


def _positive_digamma(x: Expr) -> Expr:
    is_small, inverse, (high, low) = x < 1, 1 / x, pieces(_ROOT, x.dtype, 2)
    from_root = select(is_small, x - (high - 1), x - high) - low
    near = fma(from_root, _fitted("digamma_near", select(is_small, x - 1, x - 2)), select(is_small, -inverse, 0))
    return select(x < 3, near, log(x) - inverse * fma(inverse, _fitted("digamma_far", inverse * inverse), 0.5))


def digamma(x: Expr) -> Expr:
    return apply("rarely", ~_is_plain(x), x, _positive_digamma(x), attr="digamma")


def reflected_digamma(narrow: Expr) -> Expr:
    x = convert(narrow, F64)
    turn = x - apply("roundeven", x)
    value = _positive_digamma(1 - x) - math.pi / apply("tan", turn * math.pi)
    value = select(x.eq(0), -1 / x, select(turn.eq(0), np.nan, value))
    return convert(select(x.eq(np.inf), x, value), narrow.dtype)
