"""Polynomials that are close to a function, with coefficients that are right to their last bit."""

import decimal
import functools
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from jaxgk.loops.expr import Expr, const, fma

DIGITS = decimal.Context(60)


def interpolated(function: Callable[[Decimal], Decimal], low: float, high: float, count: int) -> list[float]:
    """The coefficients of the polynomial through so many of Chebyshev's points, by Newton's divided differences."""
    points = (np.polynomial.chebyshev.chebpts1(count) * (high - low) + high + low) / 2
    with decimal.localcontext(DIGITS):
        nodes = np.array([Decimal(point) for point in points])
        values, total = np.array([function(node) for node in nodes]), np.array([Decimal(0)])
        for order in range(1, len(nodes)):
            values[order:] = (values[order:] - values[order - 1 : -1]) / (nodes[order:] - nodes[:-order])
        for node, value in zip(nodes[::-1], values[::-1], strict=True):
            total = np.append(value, total) - np.append(total * node, 0)
    return [float(coefficient) for coefficient in total[:-1]]


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    return functools.reduce(lambda total, c: fma(total, x, c), coefficients[-2::-1], const(coefficients[-1], x.dtype))
