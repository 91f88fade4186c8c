"""JAX has no dynamic shapes, so programs mask the rest of an axis. A loop can stop where such a mask begins."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxgk.loops import index as ix
from jaxgk.loops.expr import FALSE, I64, TRUE, Expr, apply, const, convert, neutral, rewrite, substitute, walk
from jaxgk.loops.index import LANES, Buffer, Index, points
from jaxgk.loops.statement import Stage, Statement, roots

SHORTEST = 4 * LANES  # axis, with those inside it, whose steps are worth the test
Homes = Callable[[Buffer], Buffer]  # equal for buffers that have the same memory


class Bound(NamedTuple):
    """Only the points of an axis below `limit` have any effect, or, if it is not an upper one, only the others."""

    axis: Index
    limit: Expr
    is_upper: bool


def _folded(node: Expr) -> Expr:
    values = [arg.constant for arg in node.args]
    if node.op == "mul" and values == [0, 0]:
        return const(values[0] * values[1], node.dtype)
    return const(values[0] ^ values[1], node.dtype) if node.op == "xor" and None not in values else node


def _does_nothing(home: Homes, statement: Statement, value: Expr, guard: Expr) -> bool:
    if guard is FALSE or statement.combine in (None, "set"):
        is_same = (
            value.op == "load" and home(value.attr) == home(statement.buffer) and value.args[0] is statement.offset
        )
        return guard is FALSE or is_same
    # A sum that starts from zero is not -0.0, and so either zero leaves it as it is.
    is_zero = statement.combine == "add" and value.constant == 0 and not (statement.scatters or statement.continues)
    return is_zero or value is neutral(statement.combine, value.dtype)


def _tests(stage: Stage) -> Iterator[tuple[Expr, Index, Expr, bool]]:
    """Each comparison that changes at one place along an axis: where it does, and whether it is true before."""
    own = stage[0].axes
    for test in (n for n in walk(roots(stage)) if n.op in ("lt", "le", "eq") and n.args[0].dtype.kind == "i"):
        for side in (0, 1):
            index, other = ix.as_index(test.args[side]), test.args[1 - side]
            moving = index.axes.intersection(own) if index else ()
            if index and len(moving) == 1 and other.axes.isdisjoint(own):
                (axis,) = moving
                if index.stride(axis) == 1 and points(own[own.index(axis) :]) >= SHORTEST:
                    far = apply("min", apply("max", convert(other, I64), index.low - 1), index.high + 1)
                    place = far - ix.as_value(index - axis, I64)
                    if test.op == "eq":
                        yield from ((test, axis, place, False), (test, axis, place + 1, True))
                    else:
                        yield test, axis, place + int((test.op == "le") != bool(side)), not side


def of(stage: Stage, home: Homes) -> Iterator[Bound]:
    for test, axis, limit, is_true_before in _tests(stage):
        for is_upper in [is_true_before] if test.op == "eq" else (True, False):
            known = {test: FALSE if is_upper == is_true_before else TRUE}
            idle = rewrite(substitute([root for s in stage for root in (s.value, s.guard)], known), _folded)
            if all(map(functools.partial(_does_nothing, home), stage, idle[::2], idle[1::2])):
                yield Bound(axis, limit, is_upper)
