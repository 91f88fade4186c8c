"""The loop nest of a sweep: statements over one row, whose inner axes are named so that loops can be shared."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable

from jaxgk.loops import index as ix
from jaxgk.loops.expr import FALSE, TRUE, Expr, substitute, walk
from jaxgk.loops.index import Buffer, Index
from jaxgk.ops import rules
from jaxgk.planning import cost, partition

MAX_COPIES = rules.MAX_STACKED  # of a statement whose short axes are written out


@dataclasses.dataclass(frozen=True)
class Statement:
    """For each point of `axes` where `guard` holds, `buffer[offset]` is set to, or combined with, `value`."""

    buffer: Buffer
    axes: tuple[Index, ...]
    offset: Index
    value: Expr
    guard: Expr = TRUE
    combine: str | None = None

    @property
    def roots(self) -> list[Expr]:
        return [self.offset, self.value, self.guard]

    @property
    def address_axes(self) -> frozenset[Index]:
        """The axes along which terms do not meet."""
        return self.offset.axes | self.guard.axes


def roots(statements: list[Statement]) -> list[Expr]:
    return [root for statement in statements for root in statement.roots]


def transform(statements: list[Statement], change: Callable[[list[Expr]], list]) -> list[Statement]:
    """Applies a function of expressions to those of all the statements at once."""
    new = iter(change(roots(statements)))
    return [dataclasses.replace(s, offset=next(new), value=next(new), guard=next(new)) for s in statements]


def replaced(statements: list[Statement], replacements: dict) -> list[Statement]:
    return transform(statements, lambda expressions: substitute(expressions, replacements))


def _divisions(expressions: list[Expr]) -> int:
    return sum(node.op in ("quotient", "remainder") for node in walk(expressions))


def joined(axes: partition.Span, expressions: list, lanes: int | None = None) -> tuple[partition.Span, list]:
    """Joins neighbouring axes that always move together, unless the inner one fills the `lanes`."""
    for position in reversed(range(1, len(axes))):
        outer, inner = axes[position - 1 : position + 1]
        if lanes is None or inner.extent % lanes:
            both = ix.axis(outer.name + inner.name, outer.extent * inner.extent)
            changed = substitute(expressions, {outer: both // inner.extent, inner: both % inner.extent})
            if _divisions(changed) <= _divisions(expressions):
                axes, expressions = (*axes[: position - 1], both, *axes[position + 1 :]), changed
    return axes, expressions


def over_one_row_joined(statement: Statement, span: partition.Span, lanes: int | None = None) -> Statement:
    """The statement in terms of the row axis and of as few other axes as can be."""
    inner = tuple(axis for axis in statement.axes if axis not in span)
    (statement,) = replaced([dataclasses.replace(statement, axes=inner)], partition.row_indices(span))
    axes, (offset, value, guard) = joined(statement.axes, statement.roots, lanes)
    return dataclasses.replace(statement, axes=axes, offset=offset, value=value, guard=guard)


def over_one_row(statement: Statement, span: partition.Span) -> list[Statement]:
    """The statement in terms of the row axis and of its remaining axes, of which the short are written out."""
    statement = over_one_row_joined(statement, span, cost.LANES)
    short: list[Index] = []
    # Along an axis that picks one piece of a stack, each copy is left with that piece alone.
    picking = {node.axes for node in walk(statement.roots) if node.op == "within" and node.attr == 1}
    for axis in reversed(statement.axes):
        if (axis.extent <= cost.SHORT or axis.axes in picking) and cost.points([axis, *short]) <= MAX_COPIES:
            short.insert(0, axis)
    seen: Counter[int] = Counter()
    names = {}
    for axis in statement.axes:
        if axis not in short:
            names[axis] = ix.axis(f"i{axis.extent}.{seen[axis.extent]}", axis.extent)
            seen[axis.extent] += 1
    statement, copies = dataclasses.replace(statement, axes=tuple(names.values())), []
    for point in itertools.product(*(range(axis.extent) for axis in short)):
        copies += replaced([statement], names | dict(zip(short, map(ix.fixed, point), strict=True)))
    return [copy for copy in copies if copy.guard is not FALSE]
