"""Decides how the colliding writes of each kernel merge, and gives them explicit accumulators."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.kernel import Kernel, clear, is_straight
from jaxgk.graph.liveness import Buffers
from jaxgk.graph.program import Program, needed_for, producers, splice_call, users
from jaxgk.loops.expr import HALVES, identity
from jaxgk.loops.plan import Merge, Plan, Product
from jaxgk.ops import accumulations
from jaxgk.ops.accumulations import ARG_REDUCTIONS, REDUCTIONS, SCATTERS
from jaxgk.passes.context import Context
from jaxgk.passes.fusion.split import generated
from jaxgk.planning import materialize, matmul, partition, sweeps


def _combined(accumulator: jax.Array, total: jax.Array, how: str) -> jax.Array:
    return accumulations.COMBINERS[how](accumulator, total)


def _can_accumulate(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    is_rounded_once = name == "dot_general" and eqn.outvars[0].aval.dtype in HALVES
    return name in REDUCTIONS and name not in ARG_REDUCTIONS and not is_rounded_once


def _last_equations(kernel: Kernel) -> list[JaxprEqn]:
    """Those of the results that nothing inside the kernel reads."""
    made, readers = producers(kernel.eqns), users(kernel.eqns)
    return [made[var] for var in kernel.outputs if var not in readers]


def _eligible(kernel: Kernel, context: Context) -> list[Var]:
    """The sums that the target's rule says to split."""
    made = producers(kernel.eqns)

    def is_plain(eqn: JaxprEqn) -> bool:
        feeding = needed_for(eqn.invars, made, lambda _: False)
        return eqn.primitive.name != "dot_general" and not any(e.primitive.name == "reduce_sum" for e in feeding)

    candidates = filter(_can_accumulate, _last_equations(kernel)) if context.target.splits else ()
    return [eqn.outvars[0] for eqn in candidates if is_plain(eqn) and sweeps.may_split(eqn, context.target)]


def _colliding(kernel: Kernel) -> list[Var]:
    assert kernel.plan
    buffers = {statement.buffer for statement in kernel.plan.body.colliding}
    return [var for var in kernel.outputs if kernel.buffers[var] in buffers]


def _split_by_rule(kernel: Kernel, context: Context) -> Kernel:
    """With its eligible sums across rows, unless that takes several kernels or twice the time."""
    eligible = _eligible(kernel, context)
    if not kernel.plan or set(eligible) <= set(_colliding(kernel)):
        return kernel
    other, *more = generated(kernel, context, split=eligible)
    if more or not other.plan:
        return kernel
    before, after = (partition.sharing(plan.body, context.target).time for plan in (kernel.plan, other.plan))
    return other if after <= 2 * before else kernel


def merged(plan: Plan, context: Context) -> Plan:
    if isinstance(plan.body, Product):
        splits = matmul.splits(plan.body, context.target)
        return plan.replace(tasks=splits, merge=Merge.PRIVATE if splits > 1 else None)
    _, tasks, merge = partition.sharing(plan.body, context.target)
    sums = [s for s in plan.body.colliding if s.value.dtype.kind == "f" and s.combine in ("add", "mul")]
    if merge is Merge.ATOMIC and context.options.deterministic and sums:
        room = min(context.target.private_bytes, context.target.scratch_bytes)
        tasks, merge = int(max(min(tasks, room // max(s.buffer.nbytes for s in sums)), 1)), Merge.PRIVATE
    return plan.replace(tasks=tasks, merge=merge)


class _Rewrite:
    """One kernel, and the clears and copies that it comes to need before it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.before: list[JaxprEqn] = []

    def _replace(self, old: JaxprEqn, new: list[JaxprEqn], accumulator: Var, fill: Any) -> None:
        kernel, result = self.kernel, old.outvars[0]
        plan, buffers = kernel.plan, kernel.buffers
        if fill is not None:
            self.before.append(clear([(accumulator, fill)], old))
        if plan and fill is None:
            buffers = buffers | {accumulator: buffers[old.invars[0]]}
        elif plan:
            buffers = buffers | {accumulator: buffers[result]._replace(name=f"{buffers[result].name}.cleared")}
            plan = plan.replace(cleared=(*plan.cleared, (buffers[accumulator], buffers[result])))
        eqns = [part for eqn in kernel.eqns for part in (new if eqn is old else [eqn])]
        accumulators = (*kernel.accumulators, (accumulator, result, fill))
        self.kernel = kernel.replace(eqns=eqns).only(kernel.outputs)
        self.kernel = self.kernel.replace(plan=plan, buffers=buffers, accumulators=accumulators)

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


def _rewritten(kernel: Kernel, is_free: Callable[[Var], bool], context: Context) -> list[JaxprEqn]:
    if not kernel.is_product:
        kernel = _split_by_rule(kernel, context)
    if kernel.plan:
        kernel = kernel.replace(plan=merged(kernel.plan, context))
    if kernel.is_product:
        return [kernel.equation()]
    rewrite, made, readers = _Rewrite(kernel), producers(kernel.eqns), users(kernel.eqns)
    split = _colliding(kernel) if kernel.plan else _eligible(kernel, context)
    for eqn in _last_equations(kernel):
        if eqn.primitive.name in SCATTERS:
            operand = eqn.invars[0]
            if materialize.fill_value(operand, made) is not None:
                rewrite.scatter(eqn, False)
            elif operand not in made:  # in a cluster too small to split, it may have no buffer yet
                rewrite.scatter(eqn, len(readers[operand]) == 1 and is_free(operand))
        elif eqn.outvars[0] in split and _can_accumulate(eqn):
            rewrite.reduction(eqn)
    return [*rewrite.before, rewrite.kernel.equation()]


def atomics(program: Program, context: Context) -> Program:
    buffers, eqns = Buffers(program, context.owned), []
    for position, eqn in enumerate(program.eqns):
        is_free = functools.partial(buffers.is_last_read, position=position)
        eqns += _rewritten(Kernel.of(eqn), is_free, context) if is_straight(eqn) else [eqn]
    return program.with_eqns(eqns)
