"""Grouping a cluster's definitions into as few passes over memory as pay."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.merge_graph import MergeGraph
from jaxgk.loops.index import Buffer
from jaxgk.ops import accumulations
from jaxgk.planning import cost, materialize, partition
from jaxgk.planning.definitions import Definer, Definition
from jaxgk.planning.partition import Rows
from jaxgk.planning.targets import Target

MAX_DEFINITIONS = 24  # in one sweep, as is the next: compile time grows faster than code
MAX_NODES = 2000
WAYS_KEPT = 8
SIBLINGS_TRIED = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """One parallel loop over rows. Its definitions come in an order in which they can run."""

    definitions: list[Definition]
    rows: Rows
    outputs: list[Buffer]  # the others live only as long as their block of rows

    @property
    def inputs(self) -> list[Buffer]:
        reads = (buffer for definition in self.definitions for buffer in definition.reads)
        return [buffer for buffer in dict.fromkeys(reads) if buffer not in self.rows.writes]

    def overwritable(self) -> Iterator[tuple[Buffer, Buffer]]:
        """Inputs, each with an output that reads it last, and element for element, or that scatters into it."""
        last = {buffer: definition for definition in self.definitions for buffer in definition.reads}
        for source, reader in last.items():
            offsets = {node.args[0] for node in reader.loads if node.attr == source}
            if (reader.start == source and not offsets) or (
                reader.combine is None and offsets == {reader.offset} and reader.buffer in self.outputs
            ):
                yield source, reader.buffer

    def collides(self, definition: Definition) -> bool:
        return partition.collides(definition, self.rows.spans[definition])


class Plan(NamedTuple):
    sweeps: list[Sweep]
    definer: Definer


def _best(ways: list[Rows]) -> list[Rows]:
    return sorted(ways, key=lambda way: way.partition.time)[:WAYS_KEPT]


def _together(first: list[Rows], second: list[Rows]) -> list[Rows]:
    """The ways to run two groups as one, if that is no slower than apart."""
    members = [*first[0].spans, *second[0].spans]
    if len(members) > MAX_DEFINITIONS or sum([len(member.nodes) for member in members]) > MAX_NODES:
        return []
    ways = _best([way for one in first for other in second if one.count == other.count and (way := one.join(other))])
    # What passes between them need not reach memory, which is worth some parallelism.
    passed = {
        buffer
        for one, other in ((first, second), (second, first))
        for buffer, _ in one[0].reads
        if buffer in other[0].writes
    }
    apart = first[0].partition.time + second[0].partition.time
    apart += (
        sum(cost.keeping(buffer.nbytes) for buffer in passed) * cost.CORES / cost.MEMORY_CORES / first[0].target.cores
    )
    return ways if ways and ways[0].partition.time <= apart else []


def _candidates(definitions: list[Definition], sources: list[list[int]]) -> Iterator[tuple[int, int]]:
    """Pairs worth joining: each definition with what it reads, and then with those that read the same."""
    for reader, read in enumerate(sources):
        yield from ((source, reader) for source in sorted(read, reverse=True))
    readers = defaultdict(list)
    for number, definition in enumerate(definitions):
        for buffer in definition.reads:
            readers[buffer].append(number)
    for buffer in sorted(readers, key=lambda buffer: -buffer.nbytes):
        for position, reader in enumerate(readers[buffer] if buffer.size > cost.SHORT else []):
            yield from (
                (other, reader) for other in readers[buffer][max(position - SIBLINGS_TRIED, 0) : position][::-1]
            )


def _lengthened(definitions: list[Definition]) -> list[Definition]:
    """Reductions over nearly the same part of a large array, such as its differences, get the same number of rows."""

    def source(definition: Definition) -> Buffer | None:
        largest = max(definition.reads, key=lambda buffer: buffer.nbytes, default=None)
        return largest if largest and largest.nbytes > cost.CACHE_BYTES and len(definition.domain) > 1 else None

    lengths = defaultdict(set)
    for definition in filter(source, definitions):
        lengths[source(definition)].add(definition.domain[0].extent)

    def changed(definition: Definition) -> Definition:
        if not (source(definition) and definition.combine and definition.start is None):
            return definition
        rows = definition.domain[0]
        longest = max(length for length in lengths[source(definition)] if length <= rows.extent * 1.05)
        return definition if longest == rows.extent or rows in definition.offset.axes else definition.over(longest)

    return list(map(changed, definitions))


def _may_split(eqn: JaxprEqn, target: Target) -> bool:
    if target.splits is None or eqn.primitive.name not in accumulations.REDUCTIONS:
        return True
    return target.splits(accumulations.domain(eqn), eqn.outvars[0].aval.dtype)


def plan(
    eqns: Sequence[JaxprEqn], outputs: Sequence[Var], target: Target, recompute: materialize.Recompute = "all"
) -> Plan:
    """The sweeps that compute `outputs`, in order. Every equation must have a rule."""
    stored = materialize.choose(eqns, outputs, recompute)
    definer = Definer(eqns, stored)
    definitions = [definer.define(var) for eqn in eqns for var in eqn.outvars if var in stored]
    definitions = _lengthened(definitions) if target.name == "cpu" else definitions
    numbers = {definition.buffer: number for number, definition in enumerate(definitions)}
    sources = [[numbers[buffer] for buffer in d.reads if buffer in numbers] for d in definitions]
    graph, ways = (
        MergeGraph(sources),
        {
            number: _best(partition.ways(d, target, _may_split(definer.made[definer.variables[d.buffer]], target)))
            for number, d in enumerate(definitions)
        },
    )
    pairs, refused = list(_candidates(definitions, sources)), set()
    for pair in pairs + pairs:  # a join can remove the cycle that stood in the way of an earlier one
        first, second = map(graph.find, pair)
        attempt = ways[first][0], ways[second][0]
        if first == second or attempt in refused:
            continue
        joined = _together(ways[first], ways[second])
        if not joined:
            refused.add(attempt)
        elif (group := graph.merge(first, second)) is not None:
            ways[group] = joined
    leaving = {definer.buffer(var) for var in outputs}
    for reader, read in enumerate(sources):
        leaving.update(definitions[source].buffer for source in read if graph.find(source) != graph.find(reader))
    sweeps = []
    for numbered in graph.groups():
        members = [definitions[number] for number in numbered]
        results = [member.buffer for member in members if member.buffer in leaving]
        sweeps.append(Sweep(members, ways[graph.find(numbered[0])][0], results))
    return Plan(sweeps, definer)
