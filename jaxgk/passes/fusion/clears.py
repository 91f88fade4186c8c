"""Pools the clears of straight-line code into one equation that runs first."""

import itertools

from jaxgk.graph import liveness
from jaxgk.graph.kernel import Kernel, clear, clear_p, is_kernel
from jaxgk.graph.program import Program, nbytes, variables
from jaxgk.passes.context import Context

SLACK_BYTES = 4096  # one page, which no measure of memory can see


def clears(program: Program, context: Context) -> Program:
    if context.in_loop or not any(eqn.primitive is clear_p for eqn in program.eqns):
        return program
    results = set(variables(program.outputs))
    accumulators = (entry for eqn in program.eqns if is_kernel(eqn) for entry in Kernel.of(eqn).accumulators)
    separate = {operand for operand, result, _ in accumulators if result in results}
    highest = list(itertools.accumulate(liveness.profile(program), max, initial=0))
    pooled, pooled_bytes, rest = [], 0, []
    for position, eqn in enumerate(program.eqns):
        if eqn.primitive is clear_p and separate.isdisjoint(eqn.outvars):
            with_it = pooled_bytes + sum(map(nbytes, eqn.outvars))
            if highest[position] + with_it <= highest[-1] + SLACK_BYTES:
                pooled.append(eqn)
                pooled_bytes = with_it
                continue
        rest.append(eqn)
    buffers = [(var, fill) for eqn in pooled for var, (_, fill) in zip(eqn.outvars, eqn.params["buffers"], strict=True)]
    return program.with_eqns([clear(buffers, pooled[0]), *rest] if pooled else rest)
