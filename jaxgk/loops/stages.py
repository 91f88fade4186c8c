"""One block of rows as a sequence of plain loop nests, with what passes between them in the task's own memory."""

from collections.abc import Collection, Sequence

from jaxgk.loops import index as ix
from jaxgk.loops import nest, rows
from jaxgk.loops.expr import TRUE, Expr, identity, neutral, rewrite, walk
from jaxgk.loops.index import SHORT, Buffer, Index, points
from jaxgk.loops.rows import Span
from jaxgk.loops.statement import Stage, Statement, loads, replaced, roots, transform

Spanned = Sequence[tuple[Statement, Span]]


class _Locals:
    """The block's part of each array that a row produces for itself."""

    def __init__(self, spanned: Spanned, slot: Index) -> None:
        self._writers, self._slot = {entry[0].buffer: entry for entry in spanned}, slot

    def place(self, whole: Buffer, offset: Index, span: Span) -> tuple[Buffer, Index]:
        """Where an element is kept, given its offset in the whole array in terms of a reader's `span`."""
        (writer, own_span), count, block = self._writers[whole], points(span), self._slot.extent
        stride = rows.stride(writer.offset, whole, own_span)
        rest = offset - rows.row_of(span) * stride
        outer, inner = rest // (stride * count), rest % (stride * count)
        buffer = ix.local(f"{whole.name}.rows", writer.accumulator, whole.size // count * block)
        # Short rows are vectorised across the block, so their slots must be adjacent.
        within = inner * block + self._slot if stride <= SHORT else self._slot * stride + inner
        return buffer, outer * (stride * block) + within

    def redirect(self, expressions: list[Expr], span: Span) -> list[Expr]:
        def change(node: Expr) -> Expr:
            if node.op != "load" or node.attr not in self._writers:
                return node
            writer, value = (
                self._writers[node.attr][0],
                ix.load(*self.place(node.attr, node.args[0], span), node.args[1]),
            )
            return writer.finish(value) if writer.combine else value

        return rewrite(expressions, change)


def _parts(s: Statement, span: Span, local: _Locals, is_held: bool) -> tuple[Stage, Stage, Stage]:
    """The statements that clear a local accumulator, that compute it, and that store it. A map stores at once."""
    (own,) = transform([s], lambda expressions: local.redirect(expressions, span))
    if s.start is not None:
        return [], [], [own]
    buffer, offset = local.place(s.buffer, s.offset, span)
    kept = own.replace(buffer=buffer, offset=offset)
    if not (s.combine or is_held):
        return [], [kept], [own]
    axes, total = tuple(axis for axis in s.axes if axis in s.offset.axes), ix.load(buffer, offset)
    first = neutral if s.continues else identity
    clear = [Statement(buffer, axes, offset, first(s.combine, buffer.dtype))] if s.combine else []
    return clear, [kept], [Statement(s.buffer, axes, s.offset, s.finish(total) if s.combine else total)]


def _local_loads(statements: Stage) -> list[Expr]:
    return [node for node in loads(statements) if node.attr.is_local]


def _stored_values(stage: Stage) -> dict[Expr, Expr]:
    """What a load of each element that the stage sets would give."""
    return {
        ix.load(s.buffer, s.offset): s.value for s in stage if s.buffer.is_local and s.guard is TRUE and not s.combine
    }


def _has_same_loops(stage: Stage, statement: Statement) -> bool:
    """Axes of equal extents in another order are the same loops only if they lead to the same elements."""
    if stage[0].axes == statement.axes or set(stage[0].axes) != set(statement.axes):
        return stage[0].axes == statement.axes
    theirs = {*walk(roots(stage)), *_stored_values(stage)}
    return any(node.axes >= set(statement.axes) and node in theirs for node in statement.loads)


def _store_alike(statements: Stage) -> bool:
    """Whether one vector axis suits all the results that are set. Otherwise some would go an element at a time."""
    plain = (s for s in statements if s.axes and s.offset.terms and not (s.combine or s.buffer.is_local))
    return len({s.offset.terms[-1][0] for s in plain}) < 2


def _ordered(statements: list[Statement]) -> list[Stage]:
    """Puts each statement in the first stage that has its axes and comes after what it reads."""
    stages: list[Stage] = []
    written: dict[Buffer, int] = {}
    for statement in statements:
        read = [node for node in statement.loads if node.attr.is_local]
        first = max([written.get(node.attr, 0) for node in read], default=0)
        number = len(stages)
        for candidate in range(first, len(stages)):
            if _has_same_loops(stages[candidate], statement) and _store_alike([*stages[candidate], statement]):
                at_hand = _stored_values(stages[candidate])
                if all(written.get(node.attr) != candidate or node in at_hand for node in read):
                    number = candidate
                    (statement,) = replaced([statement], at_hand)
                    break
        if number == len(stages):
            stages.append([])
        stages[number].append(statement)
        written[statement.buffer] = max(number, written.get(statement.buffer, 0))
    return stages


def _without_dead_stores(stages: list[Stage], outputs: Collection[Buffer]) -> list[Stage]:
    read = set(outputs)
    kept = []
    for stage in reversed(stages):
        live = [statement for statement in stage if statement.buffer in read]
        read.update(node.attr for node in _local_loads(live))
        kept.append(live)
    return [stage for stage in reversed(kept) if stage]


def _of_one_row(spanned: Spanned, outputs: Collection[Buffer], slot: Index, held: Collection[Buffer]) -> list[Stage]:
    """The `held` outputs are stored only after all else."""
    local, clears, body, last = _Locals(spanned, slot), list[Statement](), list[Statement](), list[Statement]()
    for statement, span in spanned:
        clearing, computing, storing = _parts(statement, span, local, statement.buffer in held)
        stores = last if statement.buffer in held else body
        for parts, group in ((clearing, clears), (computing, body), (storing * (statement.buffer in outputs), stores)):
            group += [copy for part in parts for copy in nest.over_one_row(part, span)]
    return _without_dead_stores(_ordered(clears) + _ordered(body) + _ordered(last), outputs)


def is_stored_too_soon(stages: list[Stage], source: Buffer, result: Buffer) -> bool:
    """Whether an element of `source` may still be read after `result` has got the same offset."""
    first = next((n for n, stage in enumerate(stages) if any(s.buffer == result for s in stage)), None)
    if first is None:
        return False
    now, later = (
        {node.args[0] for node in loads(part) if node.attr == source}
        for part in (stages[first], [s for stage in stages[first + 1 :] for s in stage])
    )
    return bool(later) or not now <= {s.offset for s in stages[first] if s.buffer == result}


def stages(
    spanned: Spanned,
    outputs: Collection[Buffer],
    slot: Index,
    row: Index,
    aliases: Sequence[tuple[Buffer, Buffer]] = (),
) -> list[Stage]:
    """The stages of statements that are in order. `row` is the row that a block has in its `slot`.

    `aliases` are inputs, each with the output that has the same memory.
    """
    outputs, held = {*outputs, *(s.buffer for s, _ in spanned if s.start is not None)}, set[Buffer]()
    ordered = _of_one_row(spanned, outputs, slot, held)
    while early := {b for a, b in aliases if b not in held and is_stored_too_soon(ordered, a, b)}:
        ordered = _of_one_row(spanned, outputs, slot, held := held | early)
    count = points(spanned[0][1])
    placed = [replaced(stage, {rows.row_axis(count): row} if count > 1 else {}) for stage in ordered]
    return [[s.replace(axes=(*slot.axes, *s.axes)) for s in stage] for stage in placed]
