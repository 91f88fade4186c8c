"""Expressions evaluated on whole arrays, with NumPy or with `jax.numpy`."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax import lax

from jaxgk.loops.expr import F32, F64, I32, Expr, walk
from jaxgk.loops.index import Index

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", "lt", "le", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift, "abs": abs},
}
_NAMES = {"max": "maximum", "min": "minimum", "select": "where", "roundeven": "rint", "rem": "fmod", "pow": "power"}
_NAMES |= {"population_count": "bitwise_count"}
_MISSING_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.copysign(np.floor(abs(x)) + (abs(x) % 1 >= 0.5), x),
    "clz": lambda x: 8 * x.itemsize - np.vectorize(int.bit_length)(x.view(f"u{x.itemsize}").astype(object)),
    "fma": lambda a, b, c: a.astype(F64 if a.dtype == F32 else np.longdouble) * b + c,
}


def _index(node: Index, args: list[Any], xp: Any) -> Any:
    if node.op == "affine":
        scaled = (arg * factor for arg, (_, factor) in zip(args, node.terms, strict=True))
        return functools.reduce(operator.add, scaled, xp.asarray(node.shift, I32))
    if node.op == "data":
        return args[0].astype(I32)
    return args[0] // node.attr if node.op == "quotient" else args[0] % node.attr


def _convert(x: Any, dtype: np.dtype, xp: Any) -> Any:
    if xp is not np or x.dtype.kind != "f" or dtype.kind == "f":
        return x.astype(dtype)
    limits = np.iinfo(dtype)  # NumPy does not saturate
    inside = np.where((x > limits.min) & (x < limits.max + 1.0), x, 0).astype(dtype)
    return np.where(
        x >= limits.max + 1.0, dtype.type(limits.max), np.where(x <= limits.min, dtype.type(limits.min), inside)
    )


def _operation(node: Expr, args: list[Any], xp: Any) -> Any:
    op = node.attr if node.op == "libm" else node.op
    if isinstance(node, Index):
        return _index(node, args, xp)
    match op:
        case "const":
            return xp.asarray(node.constant, node.dtype)
        case "within":
            return (args[0] >= 0) & (args[0] < node.attr)
        case "position" | "convert":
            return _convert(args[0], node.dtype, xp)
        case "narrow":
            return args[0].astype(node.attr).astype(F32)
        case "bitcast":
            return xp.asarray(args[0]).view(node.dtype)
        case "div":
            a, b = args
            return a / b if node.dtype.kind == "f" else (a - xp.fmod(a, b)) // b
        case "fma" if xp is not np:
            return args[0] * args[1] + args[2]
    if op in _MISSING_IN_NUMPY:
        function = _MISSING_IN_NUMPY[op] if xp is np else getattr(lax, op)
    else:
        function = _OPERATORS.get(op) or getattr(xp, _NAMES.get(op, op))
    return xp.asarray(function(*args)).astype(node.dtype)


def evaluate(
    roots: Iterable[Expr], known: dict[Any, Any], xp: Any, load: Callable[..., Any] | None = None
) -> list[Any]:
    """The values of expressions. `known` has those of the axes, and gains the rest. Indices are int32."""
    roots = list(roots)
    for node in walk(roots, known.__contains__):
        if node not in known:
            args = [known[arg] for arg in node.args]
            known[node] = load(node, *args) if load and node.op == "load" else _operation(node, args, xp)
    return [known[root] for root in roots]
