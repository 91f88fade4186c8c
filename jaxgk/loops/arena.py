"""Where a routine's scratch lies: each small buffer by itself on the stack, and the others in one arena."""

import dataclasses
from collections.abc import Collection

from jaxgk.loops import tree
from jaxgk.loops.index import Buffer
from jaxgk.loops.tree import Node, Repeat, Routine, Serial, Swap

SMALL_BYTES = 512  # up to which a buffer may well end up in registers
LINE_BYTES = 64
STACK_BYTES = 128 * 1024  # that a task's arena may take of its stack. Larger ones are parts of the routine's.


@dataclasses.dataclass
class Arena:
    """The scratch of a routine, or of one task of a loop whose steps are independent."""

    small: dict[str, int]  # the bytes of each, by its name
    offsets: dict[str, int]
    nbytes: int
    of_tasks: dict[Node, "Arena"]


def name_of_shares(loop: Serial) -> str:
    """Of the scratch that holds the arenas of a loop's tasks."""
    return f"{loop.counter.name}.arenas"


class _Lives:
    """The first and last position at which each home is in use."""

    def __init__(self, routine: Routine) -> None:
        self.routine, self._clock = routine, 0
        self.spans: dict[str, list[int]] = {}
        self.sizes: dict[str, int] = {}
        self.loops: list[tuple[Node, int, int]] = []  # the inner ones first
        self.swapped: list[tuple[str, str]] = []

    def _touch(self, buffer: Buffer) -> None:
        home = self.routine.home(buffer)
        self.spans.setdefault(home.name, [self._clock, 0])[1] = self._clock
        self.sizes[home.name] = max(home.nbytes, self.sizes.get(home.name, 0))

    def visit(self, body: list[Node]) -> None:
        for node in body:
            self._clock = first = self._clock + 1
            own = [*tree.reads(node), *tree.writes(node)]
            for buffer in own:
                self._touch(buffer)
            for part in tree.parts(node):
                self.visit(part)
            for buffer in own if tree.parts(node) else ():
                self._touch(buffer)
            if isinstance(node, (Serial, Repeat)):
                self.loops.append((node, first, self._clock))
            if isinstance(node, Swap):
                self.swapped.append((self.routine.home(node.to).name, self.routine.home(node.source).name))

    def lengthen(self, given: Collection[str]) -> None:
        """What a loop shares with the outside lasts through all its steps. What is swapped may be anywhere after."""
        for _, first, last in self.loops:
            for span in self.spans.values():
                if span[0] < first <= span[1] or span[0] <= last < span[1]:
                    span[:] = min(span[0], first), max(span[1], last)
        for name in {name for pair in self.swapped for name in pair}.difference(given):
            self.spans[name] = [0, self._clock]

    def packed(self, names: list[str], of_tasks: dict[Node, Arena]) -> Arena:
        """Each takes the lowest place that is free for all its life. The largest choose first."""
        small = {name: self.sizes[name] for name in names if self.sizes[name] <= SMALL_BYTES}
        placed: list[tuple[int, int, list[int]]] = []
        offsets = {}
        for name in sorted((name for name in names if name not in small), key=lambda name: -self.sizes[name]):
            # An odd number of lines keeps arrays of the same size out of each other's sets in the cache.
            span, size, offset = self.spans[name], (-(-self.sizes[name] // LINE_BYTES) | 1) * LINE_BYTES, 0
            for start, end, _ in sorted(p for p in placed if p[2][0] <= span[1] and span[0] <= p[2][1]):
                offset = offset if offset + size <= start else max(offset, end)
            offsets[name] = offset
            placed.append((offset, offset + size, span))
        return Arena(small, offsets, max((end for _, end, _ in placed), default=0), of_tasks)


def of(routine: Routine) -> Arena:
    lives, given = _Lives(routine), {buffer.name for buffer in (*routine.inputs, *routine.outputs)}
    lives.visit(routine.body)
    lives.lengthen(given)
    left, of_tasks = [name for name in lives.spans if name not in given], {}
    for loop, first, last in lives.loops:
        if isinstance(loop, Serial) and loop.tasks:
            own = [name for name in left if first <= lives.spans[name][0] and lives.spans[name][1] <= last]
            of_tasks[loop], left = lives.packed(own, {}), sorted(set(left).difference(own), key=left.index)
            if of_tasks[loop].nbytes > STACK_BYTES:
                left.append(name := name_of_shares(loop))
                lives.spans[name], lives.sizes[name] = [first, last], loop.tasks * of_tasks[loop].nbytes
    return lives.packed(left, of_tasks)
