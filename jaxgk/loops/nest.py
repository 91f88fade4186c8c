"""The loop nest of a sweep: statements over one row, whose inner axes are named so that loops can be shared."""

import dataclasses
import itertools
from collections import Counter

from jaxgk.loops import index as ix
from jaxgk.loops import rows
from jaxgk.loops.expr import FALSE, Expr, substitute, walk
from jaxgk.loops.index import LANES, SHORT, Index, points
from jaxgk.loops.statement import Statement, replaced

MAX_COPIES = 2 * LANES  # of a statement whose short axes are written out


def _divisions(expressions: list[Expr]) -> int:
    return sum(node.op in ("quotient", "remainder") for node in walk(expressions))


def joined(axes: rows.Span, expressions: list, lanes: int | None = None) -> tuple[rows.Span, list]:
    """Joins neighbouring axes that always move together, unless the inner one fills the `lanes`."""
    for position in reversed(range(1, len(axes))):
        outer, inner = axes[position - 1 : position + 1]
        if lanes is None or inner.extent % lanes:
            both = ix.axis(outer.name + inner.name, outer.extent * inner.extent)
            changed = substitute(expressions, {outer: both // inner.extent, inner: both % inner.extent})
            if _divisions(changed) <= _divisions(expressions):
                axes, expressions = (*axes[: position - 1], both, *axes[position + 1 :]), changed
    return axes, expressions


def over_one_row_joined(statement: Statement, span: rows.Span, lanes: int | None = None) -> Statement:
    """The statement in terms of the row axis and of as few other axes as can be."""
    inner = tuple(axis for axis in statement.axes if axis not in span)
    (statement,) = replaced([dataclasses.replace(statement, axes=inner)], rows.row_indices(span))
    axes, (offset, value, guard) = joined(statement.axes, statement.roots, lanes)
    return dataclasses.replace(statement, axes=axes, offset=offset, value=value, guard=guard)


def picking_axis(statement: Statement) -> Index | None:
    """An axis along which each point takes another piece of a stack. Written out, a copy has that piece alone."""
    tests = Counter(node.axes for node in statement.nodes if node.op == "within" and node.attr == 1)
    picking = (axis for axis in statement.axes if 2 * tests[axis.axes] >= axis.extent)
    return max(picking, key=lambda axis: axis.extent, default=None)


def over_one_row(statement: Statement, span: rows.Span) -> list[Statement]:
    """The statement in terms of the row axis and of its remaining axes, of which the short are written out."""
    statement = over_one_row_joined(statement, span, LANES)
    picking = picking_axis(statement)
    short = [picking] if picking else []
    for axis in reversed(statement.axes):
        if axis is not picking and axis.extent <= SHORT and points([axis, *short]) <= MAX_COPIES:
            short.append(axis)
    short.sort(key=statement.axes.index)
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
