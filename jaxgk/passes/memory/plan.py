"""Applies the ways of saving memory to a fused program, and finds the fastest that fit a limit."""

import dataclasses
import logging
from collections.abc import Callable, Iterator

from jax.extend.core import Var

from jaxgk.graph import compat, liveness
from jaxgk.graph.kernel import Kernel, is_kernel, maker
from jaxgk.graph.program import Program, nbytes, producers
from jaxgk.options import size_as_text
from jaxgk.passes.context import Context, Strategy, log
from jaxgk.passes.memory.checkpoint import checkpoint
from jaxgk.passes.memory.segments import segments
from jaxgk.passes.memory.tile import tile
from jaxgk.planning import work

SMALLEST_TILE = 16 * 1024


class MemoryLimitError(ValueError):
    """No plan fits `memory_limit`. `least_bytes` is the smallest limit that one does."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


def _opened(program: Program) -> Program:
    """The program without its kernels, and with each value computed once."""
    eqns, seen = [], set[Var]()
    for eqn in (inner for outer in program.eqns for inner in (Kernel.of(outer).eqns if is_kernel(outer) else [outer])):
        if not eqn.outvars or not seen.issuperset(eqn.outvars):
            eqns.append(
                eqn
                if seen.isdisjoint(eqn.outvars)
                else eqn.replace(outvars=[Var(v.aval) if v in seen else v for v in eqn.outvars])
            )
            seen.update(eqn.outvars)
    return program.with_eqns(eqns)


def save_memory(fuse: Callable[[Program], Program], program: Program, context: Context) -> Program:
    """One level of a fused program. Whatever changes is fused again."""
    wanted = context.strategy.tile_bytes or context.target.tile_bytes
    steps: list[Callable[[Program, Program], Program]] = [
        lambda flat, fused: segments(flat, context),
        lambda flat, fused: tile(flat, {span.var: span for span in liveness.temporaries(fused)}, context),
        lambda flat, fused: checkpoint(flat, producers(fused.eqns), context),
    ]
    for step in steps:
        if max(liveness.own_profile(program), default=0) <= (1 if context.strategy.tile_bytes else 2) * wanted:
            break
        flat = _opened(program)
        if (changed := step(flat, program)) is not flat:
            program = fuse(changed)
    return program


def _strategies(limit: int) -> Iterator[list[Strategy]]:
    """Rounds of plans, from the quickest to run to the smallest."""
    yield [Strategy()]
    for share in (2, 4):
        yield [Strategy(max(limit // share, SMALLEST_TILE), recomputes) for recomputes in (False, True)]
        yield [Strategy(None, False, 0.7 if share == 2 else 1.0)]
    yield [Strategy(max(limit // 16, SMALLEST_TILE), recomputes, 1.0) for recomputes in (False, True)]
    yield [Strategy(SMALLEST_TILE, recomputes, density) for recomputes, density in ((False, 0), (True, 0), (True, 1.0))]


def _in_the_way(program: Program) -> str:
    def source(span: liveness.Temporary) -> str | None:
        return compat.source_line(maker(span.var, span.eqn))

    largest = sorted(liveness.at_peak(program), key=lambda span: -nbytes(span.var))[:5]
    return "".join(
        f"\n  {span.var.aval.str_short()}, {size_as_text(nbytes(span.var))}, from {source(span)}" for span in largest
    )


def within_limit(finish: Callable[[Context], list[Program]], context: Context) -> list[Program]:
    """`finish` runs the passes from `save_memory` on. Returns what it gives for the fastest plan that fits."""
    limit = context.options.memory_limit
    if limit is None:
        return finish(context)
    reachable = []  # under any limit, since their plans do not depend on it
    for strategies in _strategies(limit):
        plans = {strategy: finish(dataclasses.replace(context, strategy=strategy)) for strategy in strategies}
        for strategy, programs in plans.items() if log.isEnabledFor(logging.DEBUG) else ():
            log.debug("%s is predicted to need %d of %d bytes", strategy, liveness.peak(programs[-1]), limit)
        if fitting := [programs for programs in plans.values() if liveness.peak(programs[-1]) <= limit]:
            return min(fitting, key=lambda programs: work.of_program(programs[-1]))
        reachable += [
            programs[-1] for strategy, programs in plans.items() if strategy.tile_bytes in (None, SMALLEST_TILE)
        ]
    smallest = min(reachable, key=liveness.peak)
    least = liveness.peak(smallest)
    raise MemoryLimitError(
        f"No plan fits memory_limit={size_as_text(limit)}. "
        f"The least that jaxgk can reach is {size_as_text(least)} ({least} bytes). "
        f"The largest buffers at that peak are:{_in_the_way(smallest)}",
        least,
    )
