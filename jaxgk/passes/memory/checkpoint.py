"""Where no axis runs through: keeps a few values on the way to the peak, and computes the rest again after it."""

import bisect
import itertools
import math
from collections.abc import Collection, Iterable

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.barriers import after
from jaxgk.graph.program import Program, nbytes, needed_for, producers, splice_call, variables
from jaxgk.loops.expr import DTYPES
from jaxgk.ops.rules import VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.passes.memory.graph import Graph
from jaxgk.planning import cost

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


def checkpoint(program: Program, stored: Collection[Var], context: Context) -> Program:
    """`program` is flat, and `stored` has every value that it would hold in memory once fused."""
    graph, strategy = Graph(program), context.strategy
    large = min(cost.CACHE_BYTES, (strategy.tile_bytes or math.inf) // 16)
    last = {var: readers[-1][0] for var, readers in graph.readers.items()}
    values = [v for v in graph.home if v in stored and v in last and v not in graph.results and nbytes(v) >= large]
    held = _held(((graph.home[var], last[var], nbytes(var)) for var in values), len(graph.eqns))
    peak = held.index(max(held))
    waiting = [var for var in values if graph.home[var] < peak <= last[var]]
    if len(waiting) < 4 or held[peak] <= 8 * (strategy.tile_bytes or context.target.tile_bytes) / (
        8 if strategy.segments else 1
    ):
        return program
    cuts = _cuts(graph, waiting, peak, max(2, round(math.sqrt(len(waiting)) * (strategy.segments or 1))), int(large))

    def segment(number: int) -> int:
        return bisect.bisect(cuts, number)

    def is_dropped(var: Var) -> bool:
        home = graph.home.get(var, peak)
        if home >= cuts[-1] or var in graph.results or graph.eqns[home].effects or graph.is_compared(var):
            return False
        name = graph.eqns[home].primitive.name
        goes_on = any(number < peak and segment(number) > segment(home) for number, _ in graph.readers.get(var, ()))
        return name in VIEWS or (name != "keep" and nbytes(var) >= large and not goes_on)

    made = {var: eqn for var, eqn in producers(graph.eqns).items() if is_dropped(var)}
    late = [var for var in made if last.get(var, 0) >= peak]
    extra = sum(graph.work(graph.home[eqn.outvars[0]]) for eqn in needed_for(late, made, lambda _: False))
    freed = sum(nbytes(var) for var in waiting if var in made)
    is_free = context.target.name == "cpu" and 2 * extra < cost.keeping(freed)
    if 2 * freed < held[peak] * (not strategy.segments) or not (strategy.segments or is_free):
        return program
    log.debug("%d checkpoints free %d bytes", len(cuts), freed)
    eqns, again, ties, recent = list(graph.eqns[:peak]), dict[Var, Var](), dict[int, list[Var]](), list[Var]()
    tied: dict[tuple[int, Var], Var] = {}

    def operand(atom: Var, piece: int, origin: JaxprEqn) -> Var:
        """What is kept passes through a tie, or XLA would merge its users with the originals."""
        if not isinstance(atom, Var) or atom in made:
            return again.get(atom, atom) if isinstance(atom, Var) else atom
        if (piece, atom) not in tied and ties[piece] and nbytes(atom) >= large and atom.aval.dtype in DTYPES:
            tied[piece, atom] = Var(atom.aval)
            eqns.extend(splice_call(after, [atom, *ties[piece]], tied[piece, atom], origin))
        return tied.get((piece, atom), atom)

    for number, eqn in enumerate(graph.eqns[peak:], peak):
        missing = [var for var in variables(eqn.invars) if var in made and var not in again]
        for source in needed_for(missing, made, again.__contains__):
            piece = segment(graph.home[source.outvars[0]])
            if not ties.get(piece):
                ties[piece] = [var for var in recent if var in graph.results or last.get(var, 0) >= number][-MAX_TIES:]
            invars = [operand(atom, piece, source) for atom in source.invars]
            outvars = [Var(var.aval) for var in source.outvars]
            again.update((var, new) for var, new in zip(source.outvars, outvars, strict=True) if var in made)
            eqns.append(source.replace(invars=invars, outvars=outvars))
        eqns.append(eqn.replace(invars=[again.get(a, a) if isinstance(a, Var) else a for a in eqn.invars]))
        recent = recent[-4 * MAX_TIES :] + [
            var
            for var in eqn.outvars
            if var in stored and eqn.primitive.name not in VIEWS and nbytes(var) and var.aval.dtype in DTYPES
        ]
    return program.with_eqns(eqns).pruned()
