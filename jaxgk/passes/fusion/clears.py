"""Decides who fills each accumulator, and when: one equation that runs first, its kernel, or an equation of its own."""

import itertools
import math
from collections.abc import Collection

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import liveness
from jaxgk.graph.kernel import Kernel, clear, clear_p, is_kernel
from jaxgk.graph.program import Program
from jaxgk.ops.atoms import nbytes, variables
from jaxgk.passes.context import Context

SLACK_BYTES = 4096  # one page, which no measure of memory can see


def _poolable(program: Program, context: Context) -> list[JaxprEqn]:
    """The clears that can run before everything else."""
    results = set(variables(program.outputs))
    accumulators = (entry for eqn in program.eqns if is_kernel(eqn) for entry in Kernel.of(eqn).accumulators)
    separate = {operand for operand, result, _ in accumulators if result in results}
    highest = list(itertools.accumulate(liveness.profile(program, context.owned), max, initial=0))
    # A kernel that can fill its own does so on all its threads, and has it in their caches afterwards.
    largest = SLACK_BYTES if context.target.manages_memory else math.inf
    pooled, pooled_bytes = [], 0
    for position, eqn in enumerate(program.eqns):
        if eqn.primitive is clear_p and separate.isdisjoint(eqn.outvars):
            own = sum(map(nbytes, eqn.outvars))
            if own <= largest and highest[position] + pooled_bytes + own <= highest[-1] + SLACK_BYTES:
                pooled.append(eqn)
                pooled_bytes += own
    return pooled


def _told(eqn: JaxprEqn, pooled: Collection[Var], context: Context) -> JaxprEqn:
    """A kernel whose plan says who fills its accumulators."""
    kernel = Kernel.of(eqn) if is_kernel(eqn) else None
    if not (kernel and kernel.plan and kernel.plan.cleared):
        return eqn
    early = tuple(kernel.buffers[operand] for operand, _, _ in kernel.accumulators if operand in pooled)
    cleared = tuple(pair for pair in kernel.plan.cleared if pair[0] in early or not context.target.manages_memory)
    return kernel.replace(plan=kernel.plan.replace(cleared=cleared, pooled=early)).equation()


def clears(program: Program, context: Context) -> Program:
    if not any(eqn.primitive is clear_p for eqn in program.eqns):
        return program
    pooled = [] if context.in_loop else _poolable(program, context)
    fills = {var: fill for eqn in pooled for var, (_, fill) in zip(eqn.outvars, eqn.params["buffers"], strict=True)}
    rest = [_told(eqn, fills, context) for eqn in program.eqns if fills.keys().isdisjoint(eqn.outvars)]
    return program.with_eqns([clear(list(fills.items()), pooled[0]), *rest] if pooled else rest)
