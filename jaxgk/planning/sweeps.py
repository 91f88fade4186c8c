"""Grouping a cluster's statements into as few passes over memory as pay."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.merge_graph import MergeGraph
from jaxgk.loops import index as ix
from jaxgk.loops.expr import Expr, identity, rewrite, select
from jaxgk.loops.index import SHORT, Buffer, points
from jaxgk.loops.plan import Sweep
from jaxgk.loops.statement import Statement
from jaxgk.ops import accumulations
from jaxgk.planning import materialize, partition
from jaxgk.planning.statements import Definer
from jaxgk.planning.targets import Target

MAX_STATEMENTS = 24  # in one sweep, as is the next: compile time grows faster than code
MAX_NODES = 2000
CHOICES_KEPT = 8
SIBLINGS_TRIED = 3


class _Choice(NamedTuple):
    time: float
    sweep: Sweep


def _best(sweeps: list[Sweep], target: Target) -> list[_Choice]:
    choices = (_Choice(partition.sharing(sweep, target).time, sweep) for sweep in sweeps)
    return sorted(choices, key=lambda choice: choice.time)[:CHOICES_KEPT]


def _updates_sparsely(statement: Statement) -> bool:
    return isinstance(statement.start, Buffer) and 2 * points(statement.axes) <= statement.buffer.size


def _together(first: list[_Choice], second: list[_Choice], target: Target) -> list[_Choice]:
    """The ways to run two groups as one, if that is no slower than apart."""
    orders = (first[0].sweep, second[0].sweep), (second[0].sweep, first[0].sweep)
    members = [*first[0].sweep.statements, *second[0].sweep.statements]
    if len(members) > MAX_STATEMENTS or sum([len(member.nodes) for member in members]) > MAX_NODES:
        return []
    if any(_updates_sparsely(s) and s.start in other.loaded for one, other in orders for s in one.statements):
        return []  # it could not be in place
    pairs = ((one, other) for _, one in first for _, other in second if one.count == other.count)
    choices = _best([both for pair in pairs if (both := partition.joined(*pair, target))], target)
    # What passes between them need not reach memory, which is worth some parallelism.
    passed = {buffer for one, other in orders for buffer, _ in one.reads if buffer in other.writes}
    apart = first[0].time + second[0].time + sum(target.keeping(b.nbytes) for b in passed) / target.memory_cores
    return choices if choices and choices[0].time <= apart else []


def _candidates(statements: list[Statement], sources: list[list[int]]) -> Iterator[tuple[int, int]]:
    """Pairs worth joining: each statement with what it reads, and then with those that read the same."""
    for reader, read in enumerate(sources):
        yield from ((source, reader) for source in sorted(read, reverse=True))
    readers = defaultdict(list)
    for number, statement in enumerate(statements):
        for buffer in statement.reads:
            readers[buffer].append(number)
    for buffer in sorted(readers, key=lambda buffer: -buffer.nbytes):
        for position, reader in enumerate(readers[buffer] if buffer.size > SHORT else []):
            yield from (
                (other, reader) for other in readers[buffer][max(position - SIBLINGS_TRIED, 0) : position][::-1]
            )


def _over(statement: Statement, length: int) -> Statement:
    """The same reduction with a longer first axis, whose extra terms change nothing."""
    old, *rest = statement.axes
    new = ix.axis(old.name, length)
    is_real = ix.within(new, old.extent)

    def change(node: Expr) -> Expr:
        if node.op == "load" and new in node.axes:
            return ix.load(node.attr, node.args[0], node.args[1] & is_real)
        return new if node is old else node

    (value,) = rewrite([statement.value], change)
    neutral = identity(str(statement.combine), value.dtype)
    return statement.replace(axes=(new, *rest), value=select(is_real, value, neutral))


def _lengthened(statements: list[Statement], target: Target) -> list[Statement]:
    """Reductions over nearly the same part of a large array, such as its differences, get the same number of rows."""

    def source(statement: Statement) -> Buffer | None:
        largest = max(statement.reads, key=lambda buffer: buffer.nbytes, default=None)
        return largest if largest and largest.nbytes > target.cache_bytes and len(statement.axes) > 1 else None

    lengths = defaultdict(set)
    for statement in filter(source, statements):
        lengths[source(statement)].add(statement.axes[0].extent)

    def changed(statement: Statement) -> Statement:
        if not (source(statement) and statement.combine and not statement.scatters):
            return statement
        rows = statement.axes[0]
        longest = max(length for length in lengths[source(statement)] if length <= rows.extent * 1.05)
        return statement if longest == rows.extent or rows in statement.offset.axes else _over(statement, longest)

    return list(map(changed, statements))


def may_split(eqn: JaxprEqn, target: Target) -> bool:
    if target.splits is None or eqn.primitive.name not in accumulations.REDUCTIONS:
        return True
    return target.splits(accumulations.domain(eqn), eqn.outvars[0].aval.dtype)


def _after_readers(statements: list[Statement], sources: list[list[int]]) -> list[list[int]]:
    """What each statement must follow: its sources, and, to update an array in place, those that read it before."""
    readers: defaultdict[object, list[int]] = defaultdict(list)
    followed = []
    for number, (statement, read) in enumerate(zip(statements, sources, strict=True)):
        followed.append(read + readers[statement.start] * _updates_sparsely(statement))
        for buffer in statement.reads:
            readers[buffer].append(number)
    return followed


def _finished(sweep: Sweep, members: list[Statement], leaving: set[Buffer]) -> Sweep:
    """With its statements in order, and a start for each reduction that its rows share."""
    statements = tuple(
        s.replace(start=identity(str(s.combine), s.value.dtype)) if s in sweep.colliding and not s.scatters else s
        for s in members
    )
    outputs = tuple(s.buffer for s in members if s.buffer in leaving)
    return dataclasses.replace(sweep, statements=statements, outputs=outputs)


def grouped(
    statements: list[Statement], large: dict[Statement, bool | None], needed: Collection[Buffer], target: Target
) -> list[Any]:
    """The `large` statements in sweeps, and the others between those. Each large one may say whether it splits."""
    if not large:
        return statements
    numbers = {statement.buffer: number for number, statement in enumerate(statements)}
    sources = [[numbers[buffer] for buffer in s.reads if buffer in numbers] for s in statements]
    graph = MergeGraph(_after_readers(statements, sources))
    choices = {numbers[s.buffer]: _best(partition.cuts(s, target, splits), target) for s, splits in large.items()}
    pairs, refused = [pair for pair in _candidates(statements, sources) if choices.keys() >= set(pair)], set()
    for pair in pairs + pairs:  # a join can remove the cycle that stood in the way of an earlier one
        first, second = map(graph.find, pair)
        attempt = choices[first][0], choices[second][0]
        if first == second or attempt in refused:
            continue
        joined = _together(choices[first], choices[second], target)
        if not joined:
            refused.add(attempt)
        elif (group := graph.merge(first, second)) is not None:
            choices[group] = joined
    leaving = set(needed)
    for reader, read in enumerate(sources):
        leaving.update(statements[source].buffer for source in read if graph.find(source) != graph.find(reader))

    def finished(group: list[int]) -> Sweep | Statement:
        members = [statements[number] for number in group]
        return (
            _finished(choices[graph.find(group[0])][0].sweep, members, leaving) if group[0] in choices else members[0]
        )

    return list(map(finished, graph.groups()))


def plan(
    eqns: Sequence[JaxprEqn],
    outputs: Sequence[Var],
    target: Target,
    recompute: materialize.Recompute = "all",
    split: Collection[Var] = (),
) -> tuple[list[Sweep], Definer]:
    """The sweeps that compute `outputs`, in order, with the reductions in `split` across rows if they can be."""
    stored = materialize.choose(eqns, outputs, recompute, target)
    definer, values = Definer(eqns, stored), [var for eqn in eqns for var in eqn.outvars if var in stored]
    statements = list(map(definer.define, values))
    statements = _lengthened(statements, target) if target.indexes_freely else statements
    splits = [True if var in split else None if may_split(definer.made[var], target) else False for var in values]
    large = dict(zip(statements, splits, strict=True))
    return grouped(statements, large, list(map(definer.buffer, outputs)), target), definer
