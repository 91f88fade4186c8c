"""Turns mapped loops inside out: each task takes a few of the problems through all their steps, in its own cache."""

import functools
from collections.abc import Collection, Iterator

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import liveness
from jaxgk.graph.program import Program, bodies, map_bodies, nested
from jaxgk.loops.index import LANES
from jaxgk.ops import axes
from jaxgk.ops.atoms import nbytes, shape, size, variables
from jaxgk.ops.axes import Axis
from jaxgk.ops.table import CONTROL, INDEXED, MOVES, PRODUCTS, VIEWS
from jaxgk.passes.canonical import order
from jaxgk.passes.context import log
from jaxgk.passes.memory import bodies as through
from jaxgk.passes.memory import region as regions
from jaxgk.passes.memory import tile_loops
from jaxgk.passes.memory.graph import Graph
from jaxgk.planning import work
from jaxgk.planning.targets import Target

NEAR_BYTES = 32 * 1024  # that a tile's values should fit in
LONGEST = {"scan": 16 * LANES, "while": 4 * LANES}  # the problems of a tile wait for the slowest of a while


def is_mappable(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("scan", "while") or order.is_by_words(eqn)


def _stays_on_one_thread(eqn: JaxprEqn) -> bool:
    inner = (eqn for body in bodies(eqn) for part in nested(body) for eqn in part.eqns)
    return any(e.primitive.name == "pure_callback" or tile_loops.is_parallel_loop(e) for e in (eqn, *inner))


def _steps(loop: JaxprEqn) -> Iterator[tuple[JaxprEqn, int]]:
    """The equations that compute in a loop, each with how often it runs."""
    for eqn in (eqn for body in bodies(loop) for eqn in body.eqns if eqn.primitive.name not in VIEWS):
        for inner, times in _steps(eqn) if bodies(eqn) else [(eqn, 1)]:
            yield inner, times * work.trips(loop)


def _in_cache(loop: JaxprEqn, passage: through.Passage, count: int, target: Target) -> int | None:
    """Of problems that are each several vectors wide, how many have all their steps' slices in cache together."""
    inputs = (var for body in bodies(loop) for var in body.inputs if var in passage.dimensions)
    largest = max(inputs, key=nbytes, default=None)
    if not largest or all(n < 4 * LANES for d, n in enumerate(shape(largest)) if d != passage.dimensions[largest]):
        return None
    moving = (var for var in variables([*loop.invars, *loop.outvars]) if var in passage.dimensions)
    return target.cache_bytes * count // sum(map(nbytes, moving))


def _shares_a_large_factor(passage: through.Passage, target: Target) -> bool:
    """Each tile would fetch that for itself."""
    products = ((eqn, axis) for eqn, axis in passage.axes.items() if eqn.primitive.name in PRODUCTS)
    shared = (atom for eqn, axis in products for atom, d in zip(eqn.invars, axis.operands, strict=True) if d is None)
    return any(nbytes(atom) > target.cache_bytes // 2 for atom in shared)


def _nearby(loop: JaxprEqn, passage: through.Passage, count: int) -> int:
    """How many problems have the values of one step in the nearest cache."""
    inputs = (sum(nbytes(var) for var in body.inputs if var in passage.dimensions) for body in bodies(loop))
    return NEAR_BYTES * count // (max(*map(liveness.peak, bodies(loop)), 1) + max(inputs))


def _fitting_length(loop: JaxprEqn, passage: through.Passage, count: int, target: Target) -> int | None:
    """A few problems if each has vectors of its own, and else whole vectors of problems."""
    own = [(eqn, times) for eqn, times in _steps(loop) if eqn in passage.axes]
    elements = sum(times * (size(eqn.outvars[0]) / count) for eqn, times in own)
    near, fitting = _nearby(loop, passage, count), _in_cache(loop, passage, count, target)
    are_few = count < 2 * LANES or (fitting is not None and fitting < LANES)
    if elements >= sum(times for _, times in own) * LANES * (2 if are_few else LANES):
        return max(min(near, count // target.cores, count if fitting is None else fitting), 1)
    if count < 2 * LANES:
        return None
    names = {eqn.primitive.name for body in bodies(loop) for part in nested(body) for eqn in part.eqns}
    longest = LONGEST["while" if "while" in {loop.primitive.name, *names} else "scan"]
    return LANES * (min(longest, count // (2 if count <= 4 * LANES else 4), max(near, 2 * LANES)) // LANES)


def _is_mostly_repeated(loop: JaxprEqn, passage: through.Passage, tiles: float, target: Target) -> bool:
    """Whether most of a tile's work would be what every other tile does too."""
    costs = {True: 0.0, False: 0.0}
    for eqn, times in _steps(loop):
        if eqn.primitive.name not in MOVES - {"gather"}:  # they become addresses
            costs[eqn in passage.axes] += times * work.of_equation(eqn, target)
    return costs[False] * tiles > costs[True]


def _length(loop: JaxprEqn, passage: through.Passage, count: int, target: Target) -> int | None:
    """How many problems make a tile, or None if they are better all together."""
    length = None if _shares_a_large_factor(passage, target) else _fitting_length(loop, passage, count, target)
    if not length or _is_mostly_repeated(loop, passage, count / length, target):
        return None
    shorter = range(length, length // 2, -LANES if length % LANES == 0 else -1)
    return next((n for n in shorter if count % n == 0), length)


def _rows(sort: JaxprEqn, target: Target) -> tuple[Var, int, int] | None:
    """Sorts that have a row for each thread are mapped loops too."""
    dims, others = shape(sort.invars[0]), [axis.operands[0] or 0 for axis in axes.of(sort)]
    dimension = max(others, key=dims.__getitem__, default=None)
    if dimension is None or dims[dimension] < target.cores:
        return None
    # Across a later dimension, a tile takes whole cache lines.
    least = LANES if dimension > order.axis(sort) % len(dims) and dims[dimension] >= 2 * LANES else 1
    length = max(min(NEAR_BYTES // 2 * dims[dimension] // sum(map(nbytes, sort.invars)), dims[dimension] // 4), least)
    return sort.outvars[0], dimension, length


def mapped(loop: JaxprEqn, live: set[Var], target: Target) -> tuple[Var, int, int] | None:
    """A result of a loop, the dimension in which it has the loop's problems, and how many of them make a tile."""
    if work.of_equation(loop, target) < target.task or _stays_on_one_thread(loop):
        return None
    if order.is_by_words(loop):
        return _rows(loop, target)
    found = []
    for axis, passage in through.passages(loop).items():
        moving = {var: d for var, d in zip(loop.outvars, axis.results, strict=True) if d is not None}
        var = min(moving, key=lambda var: shape(var)[moving[var]])
        if live.intersection(loop.outvars) <= moving.keys() and (
            length := _length(loop, passage, shape(var)[moving[var]], target)
        ):
            found.append((var, moving[var], length))
    return max(found, key=lambda entry: shape(entry[0])[entry[1]], default=None)


class _Graph(Graph):
    """In which one axis runs through loops and branches too, and nothing is summed along it."""

    def __init__(self, program: Program, count: int, target: Target) -> None:
        super().__init__(program, target, functools.cache(lambda eqn: through.passages(eqn, count)))

    def _axes(self, number: int) -> list[Axis]:
        eqn = self.eqns[number]
        if _stays_on_one_thread(eqn) or eqn.primitive.name not in {*CONTROL, *INDEXED, *order.ORDERS}:
            return []
        found = super()._axes(number)
        is_read = [var in self.readers or var in self.results for var in eqn.outvars]
        return [a for a in found if all(d is not None or not read for d, read in zip(a.results, is_read, strict=True))]


def _overwritten(region: regions.Region, owned: Collection[Var]) -> dict[Var, Var]:
    """The results that can take the place of an operand a tile at a time, each with that operand."""
    (loop,), graph, found = region.loops, region.graph, dict[Var, Var]()
    operands = tile_loops.operands(region, loop)
    whole = {var for var, dimension in operands if dimension is None} | graph.results
    for result in loop.outputs:
        for var, dimension in operands:
            is_free = var in owned and var not in whole and all(n in region.axes for n, _ in graph.readers[var])
            if (
                is_free
                and var not in found.values()
                and (var.aval, dimension) == (result.aval, region.dimension(result))
            ):
                found.setdefault(result, var)
    return found


def lanes(program: Program, target: Target, owned: Collection[Var] = ()) -> Program:
    """The `owned` inputs may be overwritten."""
    tried = set[JaxprEqn]()
    while loop := next((e for e in program.eqns if is_mappable(e) and e not in tried), None):
        tried.add(loop)
        live = {*variables(program.outputs), *(var for eqn in program.eqns for var in variables(eqn.invars))}
        if not (found := mapped(loop, live, target)):
            continue
        seed, dimension, length = found
        graph = _Graph(program, count := shape(seed)[dimension], target)
        if region := regions.with_one(graph, regions.follow(graph, seed, dimension, count)[0], count, graph.home[seed]):
            log.debug("A loop takes %d of its %d problems at a time", length, count)
            region.is_parallel, region.overwritten = True, {} if count % length else _overwritten(region, owned)
            program = tile_loops.tiled(region, length)
    return map_bodies(program, lambda body, eqn: body if tile_loops.is_parallel_loop(eqn) else lanes(body, target))
