"""Runs the regions around the largest temporaries a tile at a time: which axis, and how long a tile."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.liveness import Temporary
from jaxgk.graph.program import Program, nbytes, shape
from jaxgk.ops.rules import VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.passes.fusion import matmul
from jaxgk.passes.fusion.profit import FUSED_BY_XLA
from jaxgk.passes.memory import region as regions
from jaxgk.passes.memory import tile_loops
from jaxgk.passes.memory.graph import Graph
from jaxgk.passes.memory.region import Region
from jaxgk.planning import cost

STEP_OVERHEAD = 0.12  # the share of a loop's work that may go to what each step repeats
MAX_DEPTH = 3  # of tiles within tiles
MAX_COPIES = 3  # of the average equation of a region; more would be quadratic in the depth of a network
SEARCH = 40  # times the program's equations that may be looked at, which keeps planning linear


class _Tiling(NamedTuple):
    excess: float  # the bytes that stay whole, beyond what the plan has room for
    gain: float
    region: Region
    length: int


def _most_live(values: list[Var], stored: dict[Var, Temporary]) -> int:
    changes = sorted(
        change for v in values for change in ((stored[v].first, 1, nbytes(v)), (stored[v].last, 2, -nbytes(v)))
    )
    return max(itertools.accumulate(change for _, _, change in changes), default=0)


def _length(count: int, steps: int, may_grow: bool) -> int:
    """A tile length for about that many steps, by preference with no remainder and in whole vectors."""
    longest = -(-count // steps)
    near = [*range(longest, max(longest * 2 // 3, 1) - 1, -1)]
    near += range(longest + 1, min(longest * 4 // 3, count // 2) + 1) if may_grow else ()
    even = [length for length in near if count % length == 0]
    return next((length for length in even if length % cost.LANES == 0), even[0] if even else count // steps)


def _is_slow_in_a_loop(eqn: JaxprEqn, context: Context) -> bool:
    is_convolution = eqn.primitive.name == "conv_general_dilated"
    return is_convolution and bool(matmul.refusal(eqn, dataclasses.replace(context, in_loop=True)))


def _weighed(region: Region, seed: Var, stored: dict[Var, Temporary], context: Context) -> _Tiling | None:
    graph, strategy, target = region.graph, context.strategy, context.target
    spared = [regions.spared(graph, loop, region.loops, stored) for loop in region.loops]
    all_spared = list(dict.fromkeys(itertools.chain(*spared)))
    live, wanted = (
        max((_most_live(values, stored) for values in spared), default=0),
        strategy.tile_bytes or target.tile_bytes,
    )
    if sum(len(loop.members) for loop in region.loops) > MAX_COPIES * len(region.axes):
        return None
    total = sum(graph.work(number) for loop in region.loops for number in loop.members)
    each_step = once = held = staying = 0.0
    for loop in region.loops:
        each_step += cost.LAUNCH * sum(graph.eqns[n].primitive.name not in VIEWS for n in loop.members)
        for var, dimension in tile_loops.operands(region, loop):
            each_step += cost.traffic(nbytes(var)) * (dimension is None)
            once += nbytes(var) * (dimension is not None)
        for var in loop.outputs:
            is_sum = region.axes[graph.home[var]].combine not in (None, "scatter")
            each_step += 3 * cost.traffic(nbytes(var)) * is_sum
            is_new = var not in stored and var not in graph.results
            once += cost.keeping(nbytes(var)) * is_new + 2 * cost.traffic(nbytes(var))  # a fill, and then copies
            held += nbytes(var) * (is_new + is_sum)
            staying += nbytes(var) * (var in stored)
    saved = sum(cost.keeping(nbytes(var)) for var in all_spared) if target.name == "cpu" else 0.02 * total
    steps = min(region.count, -(-live // wanted))
    if strategy.tile_bytes is None:
        # Kernels already work in blocks that fit the cache, and what passes between them only hurts in fresh pages.
        members = [graph.eqns[number] for loop in region.loops for number in loop.members]
        if target.name == "cpu" and any(_is_slow_in_a_loop(eqn, context) for eqn in members):
            return None
        if live < cost.FRESH_BYTES and not any(
            context.refusal(e) and e.primitive.name not in FUSED_BY_XLA for e in members
        ):
            return None
        steps = min(steps, int(min(STEP_OVERHEAD * total, saved / 2) / max(each_step, 1)))
    if steps < 2 or live / steps + held > 0.75 * _most_live(all_spared, stored):
        return None
    again = total - sum(map(graph.work, {number for loop in region.loops for number in loop.members}))
    gain = saved - again - once - steps * each_step
    excess = max(held + staying + nbytes(seed) * (seed not in all_spared) - wanted, 0) if strategy.tile_bytes else 0
    return (
        _Tiling(excess, gain, region, _length(region.count, steps, not strategy.tile_bytes))
        if gain > 0 or strategy.tile_bytes
        else None
    )


def tile(program: Program, stored: dict[Var, Temporary], context: Context) -> Program:
    """`program` is flat, and `stored` has the temporaries that it would still have once fused."""
    wanted = context.strategy.tile_bytes or context.target.tile_bytes
    if context.tile_depth >= MAX_DEPTH:
        return program
    graph, budget, tried = Graph(program), SEARCH * len(program.eqns) + 10_000, set[tuple[Var, int | None]]()

    def tilings(seed: Var, dimension: int) -> Iterator[_Tiling | None]:
        nonlocal budget
        count, large = shape(seed)[dimension], max(min(cost.CACHE_BYTES, wanted // 4), nbytes(seed) // 64)
        while count > 1:
            chosen, coarser = regions.follow(graph, seed, dimension, count)
            budget -= len(graph.eqns)
            region = regions.around(graph, chosen, count, stored, large, math.inf if context.strategy.recomputes else 1)
            tried.update((var, region.dimension(var)) for number in region.axes for var in graph.eqns[number].outvars)
            yield _weighed(region, seed, stored, context)
            count = coarser

    for seed in sorted((var for var in stored if 4 * nbytes(var) > wanted), key=lambda var: -nbytes(var)):
        if seed not in graph.home or budget < 0:
            continue
        dimensions = [dimension for dimension in range(len(shape(seed))) if (seed, dimension) not in tried]
        found = [tiling for dimension in dimensions for tiling in tilings(seed, dimension) if tiling]
        if found:
            best = min(found, key=lambda tiling: (tiling.excess, -tiling.gain))
            log.debug("Tiles around %s take %d of %d pieces each", seed.aval, best.length, best.region.count)
            graph = Graph(tile_loops.tiled(best.region, best.length))
    return graph.program
