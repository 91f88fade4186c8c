"""The equations around a large value that one axis runs through, sorted into the loops that can run them.

A value is small, large or whole. A small one may pass from one loop to a later one through memory. A large one is
computed again instead, if that is cheaper. A whole one is needed outside the loops, or across the axis.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgk.ops.atoms import nbytes, shape
from jaxgk.ops.axes import Axis
from jaxgk.ops.table import VIEWS
from jaxgk.passes.memory.graph import Graph


@dataclasses.dataclass
class Loop:
    time: int
    members: list[int]  # in order, with those that are computed again
    outputs: list[Var]
    is_oversized: bool = False  # whether a tile is known to be too large for one kernel


@dataclasses.dataclass
class Region:
    graph: Graph
    count: int  # of the pieces into which every moving dimension can be cut
    axes: dict[int, Axis]
    times: list[int]  # of each equation: odd in a loop, and even outside
    loops: list[Loop]
    is_parallel: bool = False  # whether different threads are to take its tiles
    overwritten: dict[Var, Var] = dataclasses.field(default_factory=dict)  # the operand that a result starts as

    def dimension(self, var: Var) -> int | None:
        number = self.graph.home[var]
        return self.axes[number].results[self.graph.eqns[number].outvars.index(var)]

    def meeting(self, var: Var) -> str | None:
        number = self.graph.home[var]
        return self.axes[number].meeting(self.graph.eqns[number].outvars.index(var))


def _moving(eqn: JaxprEqn, axis: Axis) -> list[tuple[Var, int]]:
    pairs = zip((*eqn.invars, *eqn.outvars), (*axis.operands, *axis.results), strict=True)
    return [(atom, dimension) for atom, dimension in pairs if dimension is not None]


def follow(graph: Graph, seed: Var, dimension: int, count: int) -> tuple[dict[int, Axis], int]:
    """The axis that each reachable equation takes, and a coarser count that would have got further, or 0.

    Large values go first, so that they decide the axis of an equation that could be reached under two.
    """
    chosen: dict[int, Axis] = {}
    order, coarser = itertools.count(), 0
    pending, seen = [(0, next(order), seed, dimension)], {(seed, dimension)}
    while pending:
        _, _, var, dimension = heapq.heappop(pending)
        places = [(number, "operands", position) for number, position in graph.readers.get(var, ())]
        if var in graph.home:
            places.insert(0, (graph.home[var], "results", graph.eqns[graph.home[var]].outvars.index(var)))
        for number, side, position in places:
            fitting = (axis for axis in graph.axes(number) if getattr(axis, side)[position] == dimension)
            if number in chosen or (axis := next(fitting, None)) is None:
                continue
            moving = _moving(graph.eqns[number], axis)
            common = math.gcd(count, *(shape(atom)[d] for atom, d in moving))
            if common < count:
                coarser = coarser or (common if common > 1 else 0)
                continue
            chosen[number] = axis
            for entry in (entry for entry in moving if entry not in seen):
                seen.add(entry)
                heapq.heappush(pending, (-nbytes(entry[0]), next(order), *entry))
    return chosen, coarser


def _is_piecewise(graph: Graph, chosen: dict[int, Axis], var: Var, reader: int, position: int) -> bool:
    """Whether a reader needs of a value just the piece that is made in the same step."""
    home = graph.home.get(var)
    if home not in chosen or reader not in chosen:
        return False
    result = graph.eqns[home].outvars.index(var)
    return not chosen[home].meeting(result) and chosen[home].results[result] == chosen[reader].operands[position]


def _sources(graph: Graph, chosen: dict[int, Axis], number: int) -> list[Var]:
    operands = enumerate(graph.eqns[number].invars)
    return [a for position, a in operands if isinstance(a, Var) and _is_piecewise(graph, chosen, a, number, position)]


def _trimmed(graph: Graph, chosen: dict[int, Axis], large: int) -> dict[int, Axis]:
    """Keeps the equations that make or read a large value, and those from which one of them or a sum follows.

    Without the sums, many values of middling size would leave the loop only to be added up.
    """
    numbers = sorted(chosen)
    sources = {number: _sources(graph, chosen, number) for number in numbers}
    core = {n for n in numbers if any(nbytes(var) >= large for var in (*sources[n], *graph.eqns[n].outvars))}
    after, before = set(core), set(core)
    for number in numbers:
        if any(graph.home[var] in after for var in sources[number]):
            after.add(number)
            if chosen[number].combine and nbytes(graph.eqns[number].outvars[0]) < max(map(nbytes, sources[number])):
                before.add(number)
    for number in reversed(numbers):
        if number in before:
            before.update(graph.home[var] for var in sources[number])
    return {number: chosen[number] for number in numbers if number in after and number in before}


def _without_whole_views(graph: Graph, chosen: dict[int, Axis]) -> dict[int, Axis]:
    """A view that is needed whole is left out. A loop would store it, and it may be far larger than its operand."""
    chosen = dict(chosen)
    for number in sorted(chosen, reverse=True):
        eqn = graph.eqns[number]
        uses = ((var, *reader) for var in eqn.outvars for reader in graph.readers.get(var, ()))
        if eqn.primitive.name in VIEWS and not all(_is_piecewise(graph, chosen, *use) for use in uses):
            del chosen[number]
    return chosen


def _times(graph: Graph, chosen: dict[int, Axis]) -> list[int]:
    times: list[int] = []
    last_effect = 0
    for number, eqn in enumerate(graph.eqns):
        time = last_effect if eqn.effects else 0
        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, Var) and atom in graph.home:
                made = times[graph.home[atom]]
                time = max(time, made + (made % 2 and not _is_piecewise(graph, chosen, atom, number, position)))
        times.append(time | (number in chosen))
        last_effect = time if eqn.effects else last_effect
    return times


def _loops(graph: Graph, chosen: dict[int, Axis], times: list[int], large: int, recompute: float) -> list[Loop]:
    """`recompute` is how many times the cost of keeping a large value it may cost to compute it again."""
    outputs: dict[int, dict[Var, None]] = {times[number]: {} for number in chosen}
    kept, cones = set(), dict[Var, dict[int, float]]()
    for number in chosen:
        eqn, cone = graph.eqns[number], {number: graph.work(number)}
        for var in _sources(graph, chosen, number):
            cone.update(cones.get(var, {}))
        # A comparison can be repeated only if all that it matches is computed again, or none of it.
        is_unrepeatable = len({var in kept or graph.home[var] not in chosen for var in graph.matched(number)}) > 1
        for var in eqn.outvars:
            readers = graph.readers.get(var, ())
            is_whole = var in graph.results or not all(_is_piecewise(graph, chosen, var, *reader) for reader in readers)
            late = [reader for reader, _ in readers if times[reader] > times[number]]
            is_small = nbytes(var) < large and eqn.primitive.name not in VIEWS
            is_costly = bool(late) and sum(cone.values()) > recompute * graph.costs.keeping(nbytes(var))
            if is_whole:
                outputs[times[number]][var] = None
            if is_whole or is_small or is_costly or is_unrepeatable or any(map(graph.matched, late)):
                kept.add(var)
            elif not math.isinf(recompute):
                cones[var] = cone
    loops = []
    for time in sorted(outputs, reverse=True):
        members, pending = set(), list(outputs[time])
        while pending:
            number = graph.home[var := pending.pop()]
            if times[number] < time and var in kept:
                outputs[times[number]][var] = None
            elif number not in members:
                members.add(number)
                pending += _sources(graph, chosen, number)
        loops += [Loop(time, sorted(members), list(outputs[time]))] if members else []
    return loops[::-1]


def spared(graph: Graph, loop: Loop, loops: Sequence[Loop], stored: Collection[Var]) -> list[Var]:
    """The values of a loop that were stored whole and no longer are."""
    whole = {var for other in loops for var in other.outputs}
    return [var for n in loop.members for var in graph.eqns[n].outvars if var in stored and var not in whole]


def around(
    graph: Graph, chosen: dict[int, Axis], count: int, stored: Collection[Var], large: int, recompute: float
) -> Region:
    chosen = _trimmed(graph, _without_whole_views(graph, chosen), large)
    while True:
        times = _times(graph, chosen)
        loops = _loops(graph, chosen, times, large, recompute)
        idle = {loop.time for loop in loops if not spared(graph, loop, loops, stored)}
        if not idle:
            return Region(graph, count, chosen, times, loops)
        chosen = {number: axis for number, axis in chosen.items() if times[number] not in idle}


def with_one(graph: Graph, chosen: dict[int, Axis], count: int, seed: int) -> Region | None:
    """The single loop that has one equation, and all that can run beside it."""
    while True:  # a view that is left out makes its readers wait for the loop
        chosen = _without_whole_views(graph, chosen)
        if seed not in chosen:
            return None
        times = _times(graph, chosen)
        if all(times[number] == times[seed] for number in chosen):
            break
        chosen = {number: axis for number, axis in chosen.items() if times[number] == times[seed]}
    members = sorted(chosen)
    results = [var for number in members for var in graph.eqns[number].outvars]
    outputs = [
        var
        for var in results
        if var in graph.results
        or not all(_is_piecewise(graph, chosen, var, *use) for use in graph.readers.get(var, ()))
    ]
    return Region(graph, count, chosen, times, [Loop(times[seed], members, outputs)])
