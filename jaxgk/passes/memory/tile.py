"""Runs the regions around the largest temporaries a tile at a time: which axis, and how long a tile."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.liveness import Temporary
from jaxgk.graph.program import Program, bodies, nested
from jaxgk.loops.index import LANES
from jaxgk.ops.atoms import nbytes, shape
from jaxgk.ops.axes import Axis
from jaxgk.ops.table import FUSED_BY_XLA, PRODUCTS, VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.passes.fusion import matmul
from jaxgk.passes.memory import bodies as through
from jaxgk.passes.memory import region as regions
from jaxgk.passes.memory import tile_loops
from jaxgk.passes.memory.graph import Graph
from jaxgk.passes.memory.region import Region
from jaxgk.planning import work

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
    return next((length for length in even if length % LANES == 0), even[0] if even else count // steps)


def _is_slow_in_a_loop(eqn: JaxprEqn, context: Context) -> bool:
    is_convolution = eqn.primitive.name == "conv_general_dilated"
    return is_convolution and bool(matmul.refusal(eqn, context.replace(in_loop=True)))


def _launches(eqn: JaxprEqn) -> float:
    inner = sum(_launches(inner) for body in bodies(eqn) for inner in body.eqns)
    return work.trips(eqn) * inner or eqn.primitive.name not in VIEWS


def _passages(eqn: JaxprEqn) -> dict[Axis, through.Passage]:
    is_plain = not eqn.effects and all(compat.has_only_arrays(b.inputs, b.eqns) for b in nested(Program([], [eqn], [])))
    return through.passages(eqn, may_sum=True) if is_plain and not tile_loops.is_tile_loop(eqn) else {}


class _Overheads(NamedTuple):
    each_step: float
    once: float
    held: float  # the bytes that the loops add
    staying: float  # and those that stay whole


def _overheads(region: Region, stored: dict[Var, Temporary]) -> _Overheads:
    graph, costs = region.graph, region.graph.costs
    each_step = once = held = staying = 0.0
    for loop in region.loops:
        each_step += costs.exposed * costs.launch * sum(_launches(graph.eqns[number]) for number in loop.members)
        for var, dimension in tile_loops.operands(region, loop):
            readers = (graph.eqns[number] for number, _ in graph.readers[var])
            is_factor = any(eqn.primitive.name in PRODUCTS or bodies(eqn) for eqn in readers)
            each_step += costs.traffic(nbytes(var)) * (dimension is None) * (1 + is_factor)  # a product packs it
            once += nbytes(var) * (dimension is not None)
        for var in loop.outputs:
            is_sum = region.meeting(var) not in (None, "scatter")
            each_step += 3 * costs.traffic(nbytes(var)) * is_sum
            is_new = var not in stored and var not in graph.results
            once += costs.keeping(nbytes(var)) * is_new + 2 * costs.traffic(nbytes(var))  # a fill, and then copies
            held += nbytes(var) * (is_new + is_sum)
            staying += nbytes(var) * (var in stored)
    return _Overheads(each_step, once, held, staying)


def _can_be_free(region: Region, live: int, context: Context) -> bool:
    """Kernels already work in blocks that fit the cache, and what passes between them only hurts in fresh pages."""
    members = [region.graph.eqns[number] for loop in region.loops for number in loop.members]
    if context.target.has_product_kernels and any(_is_slow_in_a_loop(eqn, context) for eqn in members):
        return False
    is_large = live >= min(context.target.fresh_bytes, 8 * context.target.tile_bytes)
    return is_large or any(context.refusal(eqn) and eqn.primitive.name not in FUSED_BY_XLA for eqn in members)


def _weighed(region: Region, seed: Var, stored: dict[Var, Temporary], context: Context) -> _Tiling | None:
    graph, asked, target = region.graph, context.strategy.tile_bytes, context.target
    if sum(len(loop.members) for loop in region.loops) > MAX_COPIES * len(region.axes):
        return None
    spared = [regions.spared(graph, loop, region.loops, stored) for loop in region.loops]
    all_spared = list(dict.fromkeys(itertools.chain(*spared)))
    live = max(lives := [_most_live(values, stored) for values in spared], default=0)
    total = sum(graph.work(number) for loop in region.loops for number in loop.members)
    saved = sum(target.keeping(nbytes(var)) for var in all_spared) if target.pays_for_pages else 0.02 * total
    overheads, steps = _overheads(region, stored), min(region.count, -(-live // (asked or target.tile_bytes)))
    again = total - sum(map(graph.work, {number for loop in region.loops for number in loop.members}))
    if not asked:
        # Where memory takes no time, what is `saved` is an allowance, and can all be spent.
        spare = saved / 2 if target.pays_for_pages else saved - again - overheads.once
        affordable = int(min(STEP_OVERHEAD * total, spare) / max(overheads.each_step, 1))
        steps = min(steps, affordable) if _can_be_free(region, live, context) else 0
    if steps < 2 or live / steps + overheads.held > 0.75 * _most_live(all_spared, stored):
        return None
    gain = saved - again - overheads.once - steps * overheads.each_step
    whole = overheads.held + overheads.staying + nbytes(seed) * (seed not in all_spared)
    tiling = _Tiling(max(whole - asked, 0) if asked else 0, gain, region, _length(region.count, steps, not asked))
    for loop, nbytes_live in zip(region.loops, lives, strict=True):
        loop.is_oversized = nbytes_live * tiling.length / region.count > context.room
    return tiling if gain > 0 or asked else None


def tile(program: Program, stored: dict[Var, Temporary], context: Context) -> Program:
    """`program` is flat, and `stored` has the temporaries that it would still have once fused."""
    wanted = context.strategy.tile_bytes or context.target.tile_bytes
    if context.tile_depth >= MAX_DEPTH:
        return program
    graph, budget, tried = (
        Graph(program, context.target, functools.cache(_passages)),
        SEARCH * len(program.eqns) + 10_000,
        set[tuple[Var, int | None]](),
    )

    def tilings(seed: Var, dimension: int) -> Iterator[_Tiling | None]:
        nonlocal budget
        count, large = shape(seed)[dimension], max(min(context.target.cache_bytes, wanted // 4), nbytes(seed) // 64)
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
            graph = Graph(tile_loops.tiled(best.region, best.length), context.target, graph.passages)
    return graph.program
