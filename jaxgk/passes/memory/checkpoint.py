"""Where no axis runs through: keeps a few values on the way to the peak, and computes the rest again after it."""

import bisect
import itertools
import math
from collections.abc import Collection, Iterable

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.barriers import after
from jaxgk.graph.program import Program, needed_for, splice_call
from jaxgk.loops.expr import DTYPES
from jaxgk.ops.atoms import Atom, nbytes, variables
from jaxgk.ops.table import VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.passes.duplicate import duplicate
from jaxgk.passes.memory.graph import Graph

MAX_TIES = 32


def _held(spans: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """The bytes held just before each position, of values with a first position, a last one and a size."""
    changes = [0] * (length + 2)
    for first, last, size in spans:
        changes[first + 1] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))


def _cuts(graph: Graph, waiting: list[Var], peak: int, segments: int, large: int) -> list[int]:
    """Positions that share out the waiting bytes evenly, each moved to where least must be kept to go on from."""
    ends = {
        var: max((n for n, _ in graph.readers.get(var, ()) if n < peak), default=home)
        for var, home in graph.home.items()
        if home < peak
    }
    crossing = _held(((graph.home[v], end, nbytes(v)) for v, end in ends.items() if nbytes(v) >= large), peak)
    totals = list(itertools.accumulate(map(nbytes, waiting)))

    def position(share: float) -> int:
        return graph.home[waiting[min(bisect.bisect(totals, totals[-1] * share / segments), len(waiting) - 1)]] + 1

    windows = ((position(n - 0.5), position(n), position(n + 0.5)) for n in range(1, segments))
    return sorted(
        {min(range(low, high + 1), key=lambda p: (crossing[p], abs(p - best))) for low, best, high in windows}
    )


def _droppable(graph: Graph, cuts: list[int], peak: int, large: int) -> dict[Var, JaxprEqn]:
    """The values before the last cut that need not wait, as what is kept at the cuts can make them again."""

    def is_dropped(var: Var, home: int) -> bool:
        if home >= cuts[-1] or var in graph.results or graph.eqns[home].effects:
            return False
        name, own = graph.eqns[home].primitive.name, bisect.bisect(cuts, home)
        goes_on = any(n < peak and bisect.bisect(cuts, n) > own for n, _ in graph.readers.get(var, ()))
        return name in VIEWS or (name != "keep" and nbytes(var) >= large and not goes_on)

    dropped = {var: graph.eqns[home] for var, home in graph.home.items() if is_dropped(var, home)}
    for group in {id(group): group for group in graph.matches.values()}.values():
        if not group <= dropped.keys():
            for var in group:
                dropped.pop(var, None)
    return dropped


class _Replay:
    """The program from the peak on, with each dropped value computed again just before it is needed."""

    def __init__(self, graph: Graph, dropped: dict[Var, JaxprEqn], cuts: list[int], large: int) -> None:
        self.graph, self.dropped, self.cuts, self.large = graph, dropped, cuts, large
        self.eqns: list[JaxprEqn] = []
        self._again: dict[Var, Var] = {}
        self._ties: dict[int, list[Var]] = {}  # what each segment waits for
        self._tied: dict[tuple[int, Var], Var] = {}
        self._recent: list[Var] = []

    def _operand(self, atom: Atom, segment: int, origin: JaxprEqn) -> Atom:
        """What is kept passes through a tie, or XLA would merge its users with the originals."""
        if not isinstance(atom, Var) or atom in self.dropped:
            return self._again.get(atom, atom) if isinstance(atom, Var) else atom
        key = segment, atom
        if key not in self._tied and self._ties[segment] and nbytes(atom) >= self.large and atom.aval.dtype in DTYPES:
            self._tied[key] = Var(atom.aval)
            self.eqns += splice_call(after, [atom, *self._ties[segment]], self._tied[key], origin)
        return self._tied.get(key, atom)

    def _recompute(self, source: JaxprEqn, number: int) -> None:
        graph, segment = self.graph, bisect.bisect(self.cuts, self.graph.home[source.outvars[0]])
        if not self._ties.get(segment):
            alive = [var for var in self._recent if var in graph.results or _last_read(graph, var) >= number]
            self._ties[segment] = alive[-MAX_TIES:] or self._recent[-1:]
        copy = duplicate(source, [self._operand(atom, segment, source) for atom in source.invars])
        self._again.update(pair for pair in zip(source.outvars, copy.outvars, strict=True) if pair[0] in self.dropped)
        self.eqns.append(copy)

    def add(self, number: int, stored: Collection[Var]) -> None:
        eqn = self.graph.eqns[number]
        missing = [var for var in variables(eqn.invars) if var in self.dropped and var not in self._again]
        for source in needed_for(missing, self.dropped, self._again.__contains__):
            self._recompute(source, number)
        self.eqns.append(eqn.replace(invars=[self._again.get(a, a) if isinstance(a, Var) else a for a in eqn.invars]))
        arrays = [var for var in eqn.outvars if var in stored and nbytes(var) and var.aval.dtype in DTYPES]
        self._recent = self._recent[-4 * MAX_TIES :] + arrays * (eqn.primitive.name not in VIEWS)


def _last_read(graph: Graph, var: Var) -> int:
    return graph.readers[var][-1][0] if var in graph.readers else 0


def _is_worth_it(graph: Graph, dropped: dict[Var, JaxprEqn], freed: int, peak: int, context: Context) -> bool:
    """Whether computing the values again takes less time than keeping them."""
    late = needed_for([var for var in dropped if _last_read(graph, var) >= peak], dropped, lambda _: False)
    extra = sum(graph.work(graph.home[eqn.outvars[0]]) for eqn in late)
    return context.target.pays_for_pages and 2 * extra < context.target.keeping(freed)


def checkpoint(program: Program, stored: Collection[Var], context: Context) -> Program:
    """`program` is flat, and `stored` has every value that it would hold in memory once fused."""
    graph, strategy = Graph(program, context.target), context.strategy
    large = int(min(context.target.cache_bytes, (strategy.tile_bytes or math.inf) // 16))
    values = [
        v for v in graph.home if v in stored and v in graph.readers and v not in graph.results and nbytes(v) >= large
    ]
    held = _held(((graph.home[var], _last_read(graph, var), nbytes(var)) for var in values), len(graph.eqns))
    peak = held.index(max(held))
    waiting = [var for var in values if graph.home[var] < peak <= _last_read(graph, var)]
    tolerated = (strategy.tile_bytes or context.target.tile_bytes) * (1 if strategy.segments else 8)
    if len(waiting) < 4 or held[peak] <= tolerated:
        return program
    cuts = _cuts(graph, waiting, peak, max(2, round(math.sqrt(len(waiting)) * (strategy.segments or 1))), large)
    dropped = _droppable(graph, cuts, peak, large)
    freed = sum(nbytes(var) for var in waiting if var in dropped)
    if not (strategy.segments or (2 * freed >= held[peak] and _is_worth_it(graph, dropped, freed, peak, context))):
        return program
    log.debug("%d checkpoints free %d bytes", len(cuts), freed)
    replay = _Replay(graph, dropped, cuts, large)
    for number in range(peak, len(graph.eqns)):
        replay.add(number, stored)
    return program.with_eqns([*graph.eqns[:peak], *replay.eqns]).pruned()
