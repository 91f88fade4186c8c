"""One block of rows as a sequence of plain loop nests, with what passes between them on the worker's stack."""

import dataclasses
from collections.abc import Collection

from jaxgk.loops import index as ix
from jaxgk.loops import nest
from jaxgk.loops.expr import TRUE, Expr, identity, rewrite, substitute, walk
from jaxgk.loops.index import Buffer, Index
from jaxgk.loops.nest import Statement
from jaxgk.planning import cost, partition
from jaxgk.planning.definitions import Definition

Stage = list[Statement]  # they have the same axes, and none reads what another writes


class _Locals:
    """The block's part of each array that a row produces for itself."""

    def __init__(self, spans: dict[Definition, partition.Span], slot: Index) -> None:
        self._spans, self._slot = spans, slot
        self._definitions = {definition.buffer: definition for definition in spans}

    def place(self, definition: Definition, offset: Index, span: partition.Span) -> tuple[Buffer, Index]:
        """Where an element is kept, given its offset in the whole array in terms of a reader's `span`."""
        whole, count, block = definition.buffer, cost.points(span), self._slot.extent
        stride = partition.stride(definition.offset, whole, self._spans[definition])
        rest = offset - partition.row_of(span) * stride
        outer, inner = rest // (stride * count), rest % (stride * count)
        buffer = Buffer(f"local.{whole.name}", definition.accumulator, whole.size // count * block)
        # Short rows are vectorised across the block, so their slots must be adjacent.
        within = inner * block + self._slot if stride <= cost.SHORT else self._slot * stride + inner
        return buffer, outer * (stride * block) + within

    def redirect(self, expressions: list[Expr], span: partition.Span) -> list[Expr]:
        def change(node: Expr) -> Expr:
            source = self._definitions.get(node.attr) if node.op == "load" else None
            if source is None:
                return node
            value = ix.load(*self.place(source, node.args[0], span), node.args[1])
            return source.finish(value) if source.combine else value

        return rewrite(expressions, change)


def is_local(buffer: Buffer) -> bool:
    return buffer.name.startswith("local.")


def _statements(d: Definition, span: partition.Span, local: _Locals, is_output: bool) -> tuple[Stage, Stage]:
    """The statements that clear a definition's accumulator, and those that compute it."""
    own = Statement(d.buffer, d.domain, d.offset, d.value, d.guard, d.combine)
    (own,) = nest.transform([own], lambda expressions: local.redirect(expressions, span))
    if d.start is not None:
        return [], [own]
    buffer, offset = local.place(d, d.offset, span)
    kept = dataclasses.replace(own, buffer=buffer, offset=offset)
    if not d.combine:
        return [], [kept, own] if is_output else [kept]
    axes = tuple(axis for axis in d.domain if axis in d.offset.axes)
    store = Statement(d.buffer, axes, d.offset, d.finish(ix.load(buffer, offset)))
    return [Statement(buffer, axes, offset, identity(d.combine, buffer.dtype))], [kept, store] if is_output else [kept]


def _local_loads(statements: Stage) -> list[Expr]:
    return [node for node in walk(nest.roots(statements)) if node.op == "load" and is_local(node.attr)]


def _stored_values(stage: Stage) -> dict[Expr, Expr]:
    """What a load of each element that the stage sets would give."""
    return {
        ix.load(s.buffer, s.offset): s.value for s in stage if is_local(s.buffer) and s.guard is TRUE and not s.combine
    }


def _has_same_loops(stage: Stage, statement: Statement) -> bool:
    """Axes of equal extents in another order are the same loops only if they lead to the same elements."""
    if stage[0].axes == statement.axes or set(stage[0].axes) != set(statement.axes):
        return stage[0].axes == statement.axes
    theirs = {*walk(nest.roots(stage)), *_stored_values(stage)}
    return any(
        node.op == "load" and node.axes >= set(statement.axes) and node in theirs for node in walk(statement.roots)
    )


def _store_alike(statements: Stage) -> bool:
    """Whether one vector axis suits all the results that are set. Otherwise some would go an element at a time."""
    plain = (s for s in statements if s.axes and s.offset.terms and not (s.combine or is_local(s.buffer)))
    return len({s.offset.terms[-1][0] for s in plain}) < 2


def _ordered(statements: list[Statement]) -> list[Stage]:
    """Puts each statement in the first stage that has its axes and comes after what it reads."""
    stages: list[Stage] = []
    written: dict[Buffer, int] = {}
    for statement in statements:
        loads = _local_loads([statement])
        first = max([written.get(node.attr, 0) for node in loads], default=0)
        number = len(stages)
        for candidate in range(first, len(stages)):
            if _has_same_loops(stages[candidate], statement) and _store_alike([*stages[candidate], statement]):
                at_hand = _stored_values(stages[candidate])
                if all(written.get(node.attr) != candidate or node in at_hand for node in loads):
                    number = candidate
                    (statement,) = nest.replaced([statement], at_hand)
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


def stages(
    spans: dict[Definition, partition.Span], outputs: Collection[Buffer], slot: Index, row: Index
) -> list[Stage]:
    """The stages of definitions that are in order. `row` is the row that a block has in its `slot`."""
    local, clears, statements = _Locals(spans, slot), [], []
    for definition, span in spans.items():
        clearing, computing = _statements(definition, span, local, definition.buffer in outputs)
        clears += [part for statement in clearing for part in nest.over_one_row(statement, span)]
        statements += [part for statement in computing for part in nest.over_one_row(statement, span)]
    ordered = _without_dead_stores(
        _ordered(clears) + _ordered(statements), [*outputs, *(d.buffer for d in spans if d.start is not None)]
    )
    count = cost.points(next(iter(spans.values())))
    replacements = {partition.row_axis(count): row} if count > 1 else {}
    loop = (slot,) if slot.axes else ()
    placed = [nest.transform(stage, lambda roots: substitute(roots, replacements)) for stage in ordered]
    return [[dataclasses.replace(s, axes=loop + s.axes) for s in stage] for stage in placed]
