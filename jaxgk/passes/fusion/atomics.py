"""Gives each split reduction and each scatter an explicit accumulator, which its terms are added into."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.kernel import Kernel, clear, is_kernel
from jaxgk.graph.program import Program, needed_for, producers, splice_call, users, variables
from jaxgk.loops.expr import HALVES, identity
from jaxgk.ops import accumulations
from jaxgk.ops.accumulations import ARG_REDUCTIONS, REDUCTIONS, SCATTERS
from jaxgk.passes.context import Context
from jaxgk.planning import materialize


def _combined(accumulator: jax.Array, total: jax.Array, how: str) -> jax.Array:
    return accumulations.COMBINERS[how](accumulator, total)


def _is_split(kernel: Kernel, eqn: JaxprEqn, context: Context) -> bool:
    result, name = eqn.outvars[0], eqn.primitive.name
    if name not in REDUCTIONS or name in ARG_REDUCTIONS:
        return False
    if name == "dot_general" and result.aval.dtype in HALVES:
        return False
    if context.target.splits is None:
        return result in kernel.colliding
    feeding = needed_for(eqn.invars, producers(kernel.eqns), lambda _: False)
    is_plain = name != "dot_general" and not any(earlier.primitive.name == "reduce_sum" for earlier in feeding)
    return (is_plain or result in kernel.colliding) and context.target.splits(
        accumulations.domain(eqn), result.aval.dtype
    )


class _Rewrite:
    """One kernel, and the clears and copies that it comes to need before it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.before: list[JaxprEqn] = []

    def _replace(self, old: JaxprEqn, new: list[JaxprEqn], accumulator: Var, fill: Any) -> None:
        if fill is not None:
            self.before.append(clear([(accumulator, fill)], old))
        self.kernel = self.kernel.replace(
            eqns=[part for eqn in self.kernel.eqns for part in (new if eqn is old else [eqn])],
            accumulators=(*self.kernel.accumulators, (accumulator, old.outvars[0], fill)),
        ).only(self.kernel.outputs)

    def reduction(self, eqn: JaxprEqn) -> None:
        how, total = REDUCTIONS[eqn.primitive.name], eqn.outvars[0]
        part, accumulator = Var(total.aval), Var(total.aval)
        new = [eqn.replace(outvars=[part]), *splice_call(_combined, [accumulator, part], total, eqn, how)]
        self._replace(eqn, new, accumulator, identity(how, total.aval.dtype).constant)

    def scatter(self, eqn: JaxprEqn, is_writable: bool) -> None:
        operand = eqn.invars[0]
        literal = materialize.fill_value(operand, producers(self.kernel.eqns))
        fill = None if literal is None else operand.aval.dtype.type(literal.val).item()
        accumulator = operand if is_writable and fill is None else Var(operand.aval)
        if fill is None and not is_writable:
            self.before += splice_call(jnp.copy, [operand], accumulator, eqn)
        self._replace(eqn, [eqn.replace(invars=[accumulator, *eqn.invars[1:]])], accumulator, fill)


def atomics(program: Program, context: Context) -> Program:
    reads = Counter({var: len(readers) for var, readers in users(program.eqns).items()})
    reads.update(variables(program.outputs))
    writable = {*producers(program.eqns), *context.donated, *context.carries}
    eqns = []
    for outer in program.eqns:
        if not is_kernel(outer):
            eqns.append(outer)
            continue
        kernel = Kernel.of(outer)
        rewrite, made, inner = _Rewrite(kernel), producers(kernel.eqns), users(kernel.eqns)
        for eqn in (made[var] for var in kernel.outputs if var not in inner):
            if eqn.primitive.name in SCATTERS:
                if materialize.fill_value(eqn.invars[0], made) is None and eqn.invars[0] in made:
                    continue  # in a cluster too small to split, the operand has no buffer yet
                sole = [var for var in variables(eqn.invars[:1]) if reads[var] == len(inner[var]) == 1]
                rewrite.scatter(eqn, bool(sole) and sole[0] in writable)
            elif _is_split(kernel, eqn, context):
                rewrite.reduction(eqn)
        eqns += [outer] if rewrite.kernel is kernel else [*rewrite.before, rewrite.kernel.equation()]
    return program.with_eqns(eqns)
