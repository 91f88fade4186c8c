"""Gives each split reduction and each scatter an explicit accumulator, which its terms are added into."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxgk.ir import accumulations, storage
from jaxgk.ir.accumulations import ARG_REDUCTIONS, REDUCTIONS, SCATTERS
from jaxgk.ir.expr import BOOL, F32, HALVES, identity
from jaxgk.ir.kernel import Kernel, clear, is_kernel
from jaxgk.ir.program import Atom, Program, needed_for, producers, splice, trace_cached, users, variables
from jaxgk.passes.context import Context

_COMBINERS = {"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min}
_COMBINERS |= {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor}


def _combined(accumulator: jax.Array, total: jax.Array, how: str) -> jax.Array:
    return _COMBINERS["or" if how == "add" and total.dtype == BOOL else how](accumulator, total)


def _converted(x: jax.Array, dtype: Any) -> jax.Array:
    return lax.convert_element_type(x, dtype)


def _scattered(operand: jax.Array, indices: jax.Array, updates: jax.Array, name: str, *params: Any) -> jax.Array:
    scatter = lax.scatter_add if name == "scatter-add" else lax.scatter_sub
    dimensions, is_sorted, is_unique, mode = params
    return scatter(
        operand, indices, updates, dimensions, indices_are_sorted=is_sorted, unique_indices=is_unique, mode=mode
    )


def _call(function: Any, operands: list[Atom], result: Var, origin: JaxprEqn, *static: Any) -> list[JaxprEqn]:
    return splice(trace_cached(function, tuple(atom.aval for atom in operands), *static), operands, [result], origin)


def _wide(atom: Atom) -> Var:
    return Var(jax.core.ShapedArray(atom.aval.shape, F32))


def _is_split(kernel: Kernel, eqn: JaxprEqn, context: Context) -> bool:
    result, name = eqn.outvars[0], eqn.primitive.name
    if name not in REDUCTIONS or name in ARG_REDUCTIONS or any(result in variables(e.invars) for e in kernel.eqns):
        return False
    if context.target.splits is None:
        return result in kernel.colliding
    feeding = needed_for(eqn.invars, producers(kernel.eqns), lambda _: False)
    if name == "dot_general" or any(earlier.primitive.name == "reduce_sum" for earlier in feeding):
        return False
    return context.target.splits(accumulations.domain(eqn), result.aval.dtype)


class _Rewrite:
    """One kernel, and the equations that it comes to need before and after it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.before: list[JaxprEqn] = []
        self.after: list[JaxprEqn] = []

    def _replace(self, old: JaxprEqn, new: list[JaxprEqn], accumulator: Var, fill: Any) -> None:
        kernel, result, total = self.kernel, old.outvars[0], new[-1].outvars[0]
        if total is not result:
            self.after += _call(_converted, [total], result, old, result.aval.dtype)
        if fill is not None:
            self.before.append(clear([(accumulator, fill)], old))
        self.kernel = kernel.replace(
            eqns=[part for eqn in kernel.eqns for part in (new if eqn is old else [eqn])],
            accumulators=(*kernel.accumulators, (accumulator, total, fill)),
        ).only([total if var is result else var for var in kernel.outputs])

    def reduction(self, eqn: JaxprEqn) -> None:
        how, total, operands, params, new = REDUCTIONS[eqn.primitive.name], eqn.outvars[0], eqn.invars, eqn.params, []
        if how == "add" and total.aval.dtype in HALVES:
            total, operands = _wide(total), [_wide(atom) for atom in eqn.invars]
            params = params | ({"preferred_element_type": F32} if "preferred_element_type" in params else {})
            for narrow, wide in zip(eqn.invars, operands, strict=True):
                new += _call(_converted, [narrow], wide, eqn, F32)
        part, accumulator = Var(total.aval), Var(total.aval)
        new += [eqn.replace(invars=operands, outvars=[part], params=params)]
        new += _call(_combined, [accumulator, part], total, eqn, how)
        self._replace(eqn, new, accumulator, identity(how, total.aval.dtype).constant)

    def scatter(self, eqn: JaxprEqn, is_writable: bool) -> None:
        operand, result = eqn.invars[0], eqn.outvars[0]
        literal = storage.fill_value(operand, producers(self.kernel.eqns))
        fill = None if literal is None else operand.aval.dtype.type(literal.val).item()
        if (
            SCATTERS[eqn.primitive.name] == "add"
            and result.aval.dtype in HALVES
            and not accumulations.never_collides(eqn)
        ):
            accumulator, updates = _wide(operand), _wide(eqn.invars[2])
            self.before += _call(_converted, [operand], accumulator, eqn, F32) if fill is None else []
            params = [
                eqn.params[name] for name in ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
            ]
            new = _call(_converted, [eqn.invars[2]], updates, eqn, F32)
            new += _call(
                _scattered, [accumulator, eqn.invars[1], updates], _wide(result), eqn, eqn.primitive.name, *params
            )
        else:
            accumulator = operand if is_writable and fill is None else Var(operand.aval)
            self.before += _call(jnp.copy, [operand], accumulator, eqn) if fill is None and not is_writable else []
            new = [eqn.replace(invars=[accumulator, *eqn.invars[1:]])]
        self._replace(eqn, new, accumulator, fill)


def atomics(program: Program, context: Context) -> Program:
    reads = Counter({var: len(readers) for var, readers in users(program.eqns).items()})
    reads.update(variables(program.outputs))
    writable = {*producers(program.eqns), *context.donated, *context.carries}
    eqns = []
    for outer in program.eqns:
        if not is_kernel(outer) or Kernel.of(outer).reason != context.no_kernels:
            eqns.append(outer)
            continue
        kernel = Kernel.of(outer)
        rewrite, made, inner = _Rewrite(kernel), producers(kernel.eqns), users(kernel.eqns)
        for eqn in (made[var] for var in kernel.outputs):
            if eqn.primitive.name in SCATTERS:
                sole = [var for var in variables(eqn.invars[:1]) if reads[var] == len(inner[var]) == 1]
                rewrite.scatter(eqn, bool(sole) and sole[0] in writable)
            elif _is_split(kernel, eqn, context):
                rewrite.reduction(eqn)
        eqns += [outer] if rewrite.kernel is kernel else [*rewrite.before, rewrite.kernel.equation(), *rewrite.after]
    return program.with_eqns(eqns)
