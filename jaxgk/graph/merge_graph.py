"""Merging the nodes of a directed graph without making a cycle."""

import heapq
from collections.abc import Iterable, Sequence

SEARCH_LIMIT = 256  # edges followed for one merge; past it the merge is refused, which keeps planning linear


class MergeGraph:
    """Union-find over nodes numbered in topological order.

    Each group has a time, later than that of every group that it reads. A merge moves the earlier group to the
    later one's time and delays what follows it; if the delay reaches the later group, they would form a cycle.
    """

    def __init__(self, reads: Sequence[Iterable[int]]) -> None:
        self._parent = list(range(len(reads)))
        self._readers: list[set[int]] = [set() for _ in reads]
        self._time = [0] * len(reads)
        for node, sources in enumerate(reads):
            for source in sources:
                self._readers[source].add(node)
                self._time[node] = max(self._time[node], self._time[source] + 1)

    def find(self, node: int) -> int:
        while self._parent[node] != node:
            self._parent[node] = self._parent[self._parent[node]]
            node = self._parent[node]
        return node

    def merge(self, first: int, second: int) -> int | None:
        """Joins two groups and returns the new one, or returns None if a path leaves one and comes to the other."""
        early, late = sorted((self.find(first), self.find(second)), key=self._time.__getitem__)
        if early == late:
            return late
        delays = self._delays(early, late)
        if delays is None:
            return None
        for group, time in delays.items():
            self._time[group] = time
        small, large = sorted((early, late), key=lambda group: len(self._readers[group]))
        self._parent[small] = large
        self._readers[large] |= self._readers[small]
        self._readers[large] -= {small, large}
        self._readers[small] = set()
        return large

    def _delays(self, early: int, late: int) -> dict[int, int] | None:
        delays = {early: self._time[late]}
        pending, budget = [early] if self._time[early] < self._time[late] else [], SEARCH_LIMIT
        while pending:
            group = pending.pop()
            budget -= len(self._readers[group])
            if budget < 0:
                return None
            for reader in {self.find(node) for node in self._readers[group]} - {group}:
                if reader == late:
                    if group != early:
                        return None
                elif delays.get(reader, self._time[reader]) <= delays[group]:
                    delays[reader] = delays[group] + 1
                    pending.append(reader)
        return delays

    def groups(self) -> list[list[int]]:
        """The members of each group. Groups come in a valid order, as near to the nodes' own as can be."""
        members: dict[int, list[int]] = {}
        for node in range(len(self._parent)):
            members.setdefault(self.find(node), []).append(node)
        readers = {group: {self.find(node) for node in self._readers[group]} - {group} for group in members}
        order = topological_order(readers, {group: nodes[-1] for group, nodes in members.items()})
        return [members[group] for group in order]


def topological_order(readers: dict[int, set[int]], priority: dict[int, int]) -> list[int]:
    """The nodes, each before its readers, and otherwise by ascending priority."""
    waiting = dict.fromkeys(readers, 0)
    for followers in readers.values():
        for follower in followers:
            waiting[follower] += 1
    ready = sorted((priority[node], node) for node, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for follower in readers[order[-1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, (priority[follower], follower))
    assert len(order) == len(readers), "the graph has a cycle"
    return order
