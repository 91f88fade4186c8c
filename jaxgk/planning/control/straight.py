"""Small statements in a row, as few stages as can be. What a stage has just computed is not read back."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from jaxgk.loops import index as ix
from jaxgk.loops import nest, tree
from jaxgk.loops.expr import TRUE, Expr, convert, held_as, identity
from jaxgk.loops.index import Buffer, Index
from jaxgk.loops.statement import Stage, Statement, replaced
from jaxgk.loops.tree import Block, Copy, Node

MAX_STATEMENTS = 256  # in one stage: the time to compile grows faster than its length


def _over_all(buffer: Buffer, value: Expr | Buffer, like: Statement | None = None) -> Statement:
    """Sets each element to a constant, or to another buffer's, which is finished `like` a statement's."""
    at = ix.axis("element", buffer.size)
    value = ix.load(value, at) if isinstance(value, Buffer) else value
    return Statement(buffer, tuple(at.axes), at, like.finish(value) if like else convert(value, buffer.dtype))


def _parts(statement: Statement) -> Iterator[Statement | Copy]:
    """With the start of an accumulator before it, and its rounding after."""
    if not statement.combine:
        yield statement
        return
    whole, is_sparse = statement.buffer, statement.scatters and statement.widened is None
    wide = whole if is_sparse or statement.accumulator == whole.dtype else whole._replace(dtype=statement.accumulator)
    wide = wide if wide is whole else wide._replace(name=f"{whole.name}.wide")
    start = identity(statement.combine, held_as(wide.dtype)) if statement.start is None else statement.start
    yield Copy(wide, start) if isinstance(start, Buffer) and wide is whole else _over_all(wide, start)
    yield statement.replace(buffer=wide)
    if wide is not whole:
        yield _over_all(whole, wide, statement)


def overwrites_safely(stage: Stage, source: Buffer, result: Buffer) -> bool:
    """Whether a stage reads of `source` only the elements that it writes of `result`, each just before it does."""
    if not stage[0].axes:
        return True
    stores = [s for s in stage if s.buffer == result]
    if not all(s.guard is TRUE and (s.unique or not s.combine) for s in stores):
        return False
    return {node.args[0] for s in stage for node in s.loads if node.attr == source} <= {s.offset for s in stores}


@dataclasses.dataclass
class _Open:
    copies: list[Copy] = dataclasses.field(default_factory=list)  # that come just before it
    statements: Stage = dataclasses.field(default_factory=list)
    at_hand: dict[Expr, Expr] = dataclasses.field(default_factory=dict)  # what a load of each element it sets gives


class _Stages:
    def __init__(self) -> None:
        self.stages: list[_Open] = []
        self._by_loops: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._written: dict[Buffer, int] = {}
        self._read: dict[Buffer, int] = {}
        self._pending: Copy | None = None

    def _place(self, statement: Statement, least: int) -> int:
        """The first stage with the statement's loops that comes after what it reads, or has that at hand."""
        fastest: Index | None = statement.offset.terms[-1][0] if statement.axes[1:] and statement.offset.axes else None
        alike = self._by_loops[statement.axes, fastest]
        least = max([least, *(self._written.get(node.attr, 0) for node in statement.loads)])
        for number in (number for number in alike if number >= least):
            stage = self.stages[number]
            is_ready = all(self._written.get(n.attr) != number or n in stage.at_hand for n in statement.loads)
            if is_ready and len(stage.statements) < MAX_STATEMENTS:
                return number
        alike.append(len(self.stages))
        self.stages.append(_Open())
        return alike[-1]

    def _least(self, copies: list[Statement]) -> int:
        """An update comes after its start is written and, so that it can be in place, after that has been read."""
        source = self._pending.source if self._pending else copies[0].buffer
        return max(self._written.get(source, -1) + 1, self._read.get(source, -1) + bool(copies[0].axes))

    def add(self, part: Statement | Copy) -> None:
        if isinstance(part, Copy):
            self._pending = part
            return
        copies = [copy.replace(unique=part.unique) for copy in nest.written_out(part)]
        least, numbers = self._least(copies or [part]), []
        for statement in copies:
            numbers.append(self._place(statement, least))
            stage = self.stages[numbers[-1]]
            known = {node: stage.at_hand[node] for node in statement.loads if node in stage.at_hand}
            self._read.update({n.attr: max(numbers[-1], self._read.get(n.attr, 0)) for n in statement.loads})
            statement = replaced([statement], known)[0].replace(unique=part.unique) if known else statement
            stage.statements.append(statement)
            if not statement.combine:
                stage.at_hand[ix.load(statement.buffer, statement.offset)] = statement.value
        if not numbers:  # it is all out of range
            numbers.append(len(self.stages))
            self.stages.append(_Open())
        self.stages[min(numbers)].copies += [self._pending] if self._pending else []
        self._written[part.buffer], self._pending = max(numbers), None


def staged(statements: Sequence[Statement], needed: Collection[Buffer]) -> list[Node]:
    """Of the statements' buffers, only those that are `needed` are read afterwards."""
    stages = _Stages()
    for part in (part for statement in statements for part in _parts(statement)):
        stages.add(part)
    live, kept = {s.buffer for s in statements if s.buffer in needed}, list[Node]()
    for stage in reversed(stages.stages):
        block = Block([s for s in stage.statements if s.buffer in live])
        nodes = [*[block] * bool(block.stage), *(copy for copy in stage.copies if copy.to in live)]
        live.update(buffer for node in nodes for buffer in tree.reads(node))
        kept += nodes
    written, body = set[Buffer](), list[Node]()
    for node in reversed(kept):
        fresh = tuple(buffer for buffer in tree.writes(node) if buffer not in written)
        written.update(fresh)
        body.append(Block(node.stage, fresh) if isinstance(node, Block) else node)
    return body
