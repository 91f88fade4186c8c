"""Expressions as MLIR operations on one thread's values."""

import functools
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, math

from jaxgk.loops.expr import BF16, BOOL, F16, F32, F64, I32, Expr, walk
from jaxgk.loops.index import Index

# For floats, signed integers and unsigned ones.
_BINARY = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("", "remsi", "remui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    "shr": ("", "shrsi", "shrui"),
    **{name: ("", f"{name}i", f"{name}i") for name in ("and", "or", "xor", "shl")},
}
_PREDICATES = {
    "lt": ("OLT", "slt", "ult"),
    "le": ("OLE", "sle", "ule"),
    "eq": ("OEQ", "eq", "eq"),
    "ne": ("UNE", "ne", "ne"),
}
_MATH_NAMES = {"pow": "powf", "population_count": "ctpop", "clz": "ctlz"}


def type_of(dtype: np.dtype) -> Any:
    floats = {F16: ir.F16Type, BF16: ir.BF16Type, F32: ir.F32Type, F64: ir.F64Type}
    return (
        floats[dtype].get()
        if dtype in floats
        else ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)
    )


def constant(value: Any, dtype: np.dtype = I32) -> Any:
    if dtype.kind == "f":
        return arith.constant(type_of(dtype), ir.FloatAttr.get(type_of(dtype), float(value)))
    bits = 8 * dtype.itemsize
    signed = (int(value) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    return arith.constant(type_of(dtype), ir.BoolAttr.get(bool(value)) if dtype == BOOL else signed)


def _column(dtype: np.dtype) -> int:
    return {"f": 0, "i": 1}.get(dtype.kind, 2)


def _compare(op: str, dtype: np.dtype, a: Any, b: Any) -> Any:
    compare, predicates = (arith.cmpf, arith.CmpFPredicate) if dtype.kind == "f" else (arith.cmpi, arith.CmpIPredicate)
    return compare(getattr(predicates, _PREDICATES[op][_column(dtype)]), a, b)


def convert(x: Any, old: np.dtype, new: np.dtype) -> Any:
    """Between integers and float32 or float64."""
    kind, is_wider, signed = type_of(new), new.itemsize > old.itemsize or old == BOOL, old.kind == "i"
    if kind == x.type:
        return x
    if old.kind != "f":
        resize = arith.trunci if not is_wider else arith.extsi if signed else arith.extui
        return (resize if new.kind != "f" else arith.sitofp if signed else arith.uitofp)(kind, x)
    if new.kind == "f":
        return (arith.extf if is_wider else arith.truncf)(kind, x)
    limits, whole = np.iinfo(new), (arith.fptosi if new.kind == "i" else arith.fptoui)(kind, x)
    whole = arith.select(_compare("lt", old, constant(limits.min, old), x), whole, constant(limits.min, new))
    whole = arith.select(_compare("le", old, constant(limits.max + 1, old), x), constant(limits.max, new), whole)
    return arith.select(_compare("eq", old, x, x), whole, constant(0, new))


def _index(node: Index, args: list[Any]) -> Any:
    if node.op == "affine":
        scaled = (arith.muli(arg, constant(factor)) for arg, (_, factor) in zip(args, node.terms, strict=True))
        return functools.reduce(arith.addi, scaled, constant(node.shift))
    if node.op == "data":
        return convert(args[0], node.args[0].dtype, I32)
    return (arith.divui if node.op == "quotient" else arith.remui)(args[0], constant(node.attr))


def _operation(node: Expr, args: list[Any]) -> Any:
    op, dtype = node.attr if node.op == "libm" else node.op, node.dtype
    if isinstance(node, Index):
        return _index(node, args)
    if op in _BINARY:
        return getattr(arith, _BINARY[op][_column(dtype)])(*args)
    if op in _PREDICATES:
        return _compare(op, node.args[0].dtype, *args)
    match op:
        case "const":
            return constant(node.constant, dtype)
        case "within":
            return arith.cmpi(arith.CmpIPredicate.ult, args[0], constant(node.attr))
        case "position" | "convert":
            return convert(args[0], I32 if op == "position" else node.args[0].dtype, dtype)
        case "narrow":
            return arith.extf(type_of(F32), arith.truncf(type_of(node.attr), args[0]))
        case "bitcast":
            return args[0] if args[0].type == type_of(dtype) else arith.bitcast(type_of(dtype), args[0])
        case "select":
            return arith.select(*args)
        case "neg":
            return arith.negf(*args) if dtype.kind == "f" else arith.subi(constant(0, dtype), *args)
        case "abs":
            return {"f": math.absf, "i": math.absi}.get(dtype.kind, lambda x: x)(*args)
        case "logistic":
            return arith.divf(constant(1, dtype), arith.addf(constant(1, dtype), math.exp(arith.negf(*args))))
    return getattr(math, _MATH_NAMES.get(op, op))(*args)


def evaluate(root: Expr, known: dict[Expr, Any]) -> Any:
    for node in walk([root], known.__contains__):
        if node not in known:
            known[node] = _operation(node, [known[arg] for arg in node.args])
    return known[root]
