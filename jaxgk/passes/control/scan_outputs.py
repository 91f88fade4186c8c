"""Gives a scan's large stacked results buffers that nothing fills first. XLA would fill one, and copy it to each."""

from typing import Any

import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk import compat
from jaxgk.graph.barriers import unfilled
from jaxgk.graph.program import Program, bodies, splice_call
from jaxgk.loops.expr import DTYPES, I32
from jaxgk.ops.atoms import nbytes, size, variables
from jaxgk.passes.context import Context

_POSITION = ShapedArray((), I32)


def _unfilled(*args: Any) -> Any:
    *others, aval = args
    return unfilled(aval, *others)


def _put(stack: Any, y: Any, position: Any) -> Any:
    return lax.dynamic_update_slice_p.bind(stack, lax.broadcast(y, (1,)), position, *[np.int32(0)] * y.ndim)


def _moved(position: Any, step: int) -> Any:
    return position + np.int32(step)


def _carrying(scan: JaxprEqn, large: list[Var]) -> list[JaxprEqn]:
    """The scan with those of its stacked results in its carry."""
    (body,), (constants, carried), is_reversed = bodies(scan), compat.scan_counts(scan), scan.params["reverse"]
    ys, at = dict(zip(scan.outvars[carried:], body.outputs[carried:], strict=True)), constants + carried
    waited_for = [var for var in variables(scan.invars[constants:]) if var.aval.dtype in DTYPES and size(var)]
    starts, olds, news = ([Var(aval) for aval in (_POSITION, *(var.aval for var in large))] for _ in range(3))
    before, steps = [], splice_call(_moved, olds[:1], news[0], scan, -1 if is_reversed else 1)
    for var, start, old, new in zip(large, starts[1:], olds[1:], news[1:], strict=True):
        before += splice_call(_unfilled, waited_for, start, scan, var.aval)
        steps += splice_call(_put, [old, ys.pop(var), olds[0]], new, scan)
    first = Literal(np.int32(scan.params["length"] - 1 if is_reversed else 0), _POSITION)
    inputs, outputs = [*body.inputs[:at], *olds, *body.inputs[at:]], [*body.outputs[:carried], *news, *ys.values()]
    scan = scan.replace(
        invars=[*scan.invars[:at], first, *starts[1:], *scan.invars[at:]],
        outvars=[*scan.outvars[:carried], starts[0], *large, *ys],
    )
    body = Program(inputs, [*body.eqns, *steps], outputs, body.constants)
    return [*before, compat.with_scan_body(scan, body.to_jaxpr(), constants, carried + len(olds))]


def scan_outputs(program: Program, context: Context) -> Program:
    if not context.target.manages_memory or context.no_kernels:
        return program
    eqns = []
    for eqn in program.eqns:
        is_plain = eqn.primitive.name == "scan" and not eqn.effects and eqn.params["length"] < 2**31
        stacked = eqn.outvars[compat.scan_counts(eqn)[1] :] if is_plain else []
        large = [var for var in stacked if var.aval.dtype in DTYPES and nbytes(var) >= context.target.cache_bytes // 2]
        eqns += _carrying(eqn, large) if large else [eqn]
    return program.with_eqns(eqns)
