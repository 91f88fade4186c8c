"""The statement: one indexed map or map-reduce. Plans and loops are made of these."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxgk.loops.expr import TRUE, U32, Expr, convert, substitute, walk
from jaxgk.loops.index import Buffer, Index


@dataclasses.dataclass(frozen=True)
class Statement:
    """For each point of `axes` where `guard` holds, `buffer[offset]` is set to, or combined with, `value`."""

    buffer: Buffer
    axes: tuple[Index, ...]
    offset: Index
    value: Expr
    guard: Expr = TRUE
    combine: str | None = None
    start: Expr | Buffer | None = None  # if terms meet in memory that other rows write too: what it holds first
    scatters: bool = False
    leading: Index | None = None  # of a scatter: its target's index in the first dimension that it scatters along
    unique: bool = False  # of a scatter: no two points have the same offset
    ranks: bool = False  # whether the terms are keys of a value and its position, and the result is the position
    continues: bool = False  # whether its first term is the start, and so it adds no zero of its own
    widened: np.dtype | None = None  # a wider type than the value's for terms to meet in
    operands: tuple[Buffer, ...] = ()  # of its equations, even those that index arithmetic shows to be unused

    def replace(self, **changes: Any) -> "Statement":
        return dataclasses.replace(self, **changes)

    @property
    def roots(self) -> list[Expr]:
        return [self.offset, self.value, self.guard]

    @property
    def address_axes(self) -> frozenset[Index]:
        """The axes along which terms do not meet."""
        return self.offset.axes | self.guard.axes

    @property
    def accumulator(self) -> np.dtype:
        """The type in which terms meet."""
        return self.value.dtype if self.widened is None else self.widened

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.roots)

    @functools.cached_property
    def loads(self) -> list[Expr]:
        return [node for node in self.nodes if node.op == "load"]

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys([*(node.attr for node in self.loads), *self.operands]))

    def finish(self, total: Expr) -> Expr:
        return finished(total, self.buffer.dtype, self.ranks)


Stage = list[Statement]  # they have the same axes, and none reads what another writes


def finished(total: Expr, dtype: np.dtype, ranks: bool) -> Expr:
    """The result of a reduction or scatter, from its accumulator."""
    return convert(~convert(total, U32) if ranks else total, dtype)


def roots(statements: Iterable[Statement]) -> list[Expr]:
    return [root for statement in statements for root in statement.roots]


def loads(statements: Iterable[Statement]) -> list[Expr]:
    return [node for node in walk(roots(statements)) if node.op == "load"]


def transform(statements: list[Statement], change: Callable[[list[Expr]], list]) -> list[Statement]:
    """Applies a function of expressions to those of all the statements at once. Only the bare writes are left."""
    new = iter(change(roots(statements)))
    return [Statement(s.buffer, s.axes, next(new), next(new), next(new), s.combine) for s in statements]


def replaced(statements: list[Statement], replacements: dict) -> list[Statement]:
    return transform(statements, lambda expressions: substitute(expressions, replacements))
