"""Each stored value of a cluster as one indexed map-reduce, derived from the index rules."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.program import free_variables, needed_for, producers
from jaxgk.loops import index as ix
from jaxgk.loops.expr import F32, F64, TRUE, Expr, const, substitute, walk
from jaxgk.loops.index import Buffer, Index, points
from jaxgk.loops.statement import Statement
from jaxgk.ops import accumulations, pairs, rules
from jaxgk.ops.accumulations import ARG_REDUCTIONS, REDUCTIONS, SCATTERS
from jaxgk.ops.atoms import shape
from jaxgk.ops.pairs import stored_shape
from jaxgk.ops.rules import Read
from jaxgk.planning import materialize

LONGEST_CHAIN = 128  # of float32 additions; longer sums continue in float64
SMALL_HISTOGRAM = 2**14


def _widened(s: Statement) -> np.dtype | None:
    is_long = not s.unique and points(s.axes) > LONGEST_CHAIN * s.buffer.size
    if s.scatters and not s.unique and s.buffer.size <= SMALL_HISTOGRAM:  # all may meet
        is_long |= points(s.leading.axes if s.leading else s.axes) > 8 * LONGEST_CHAIN
    return F64 if is_long and s.combine == "add" and s.buffer.dtype == F32 else None


class Layout(NamedTuple):
    order: tuple[int, ...]  # the dimensions of a `stored_shape`, from the slowest in memory to the fastest
    pitch: int  # the elements that the fastest has room for


class Definer:
    """Follows the index rules from a stored value back to other stored values and to the cluster's inputs.

    Arrays are in row-major order unless they have `layouts`. The scalars that are `known` are not read.
    """

    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        stored: set[Var],
        layouts: dict[Var, Layout] | None = None,
        known: dict[Var, Expr] | None = None,
    ) -> None:
        self.made, self.layouts = producers(eqns), layouts or {}
        self.variables: dict[Buffer, Var] = {}
        self._loaded = stored
        self._buffers: dict[Var, Buffer] = {}
        self._elements: dict[Read, Expr] = {Read(var, ()): value for var, value in (known or {}).items()}

    def buffer(self, var: Var) -> Buffer:
        if var not in self._buffers:
            dtype, size = pairs.part_type(var.aval.dtype), math.prod(self._extents(var))
            self._buffers[var] = buffer = Buffer(f"b{len(self._buffers)}", dtype, size)
            self.variables[buffer] = var
        return self._buffers[var]

    def _in_order(self, var: Var, items: Sequence[Any]) -> Sequence[Any]:
        return [items[dimension] for dimension in self.layouts[var].order] if var in self.layouts else items

    def _extents(self, var: Var) -> Sequence[int]:
        extents = self._in_order(var, stored_shape(var))
        return (*extents[:-1], self.layouts[var].pitch) if var in self.layouts else extents

    def offset(self, var: Var, at: Sequence[Index]) -> Index:
        return ix.flatten(self._in_order(var, at), self._extents(var))

    def is_loaded(self, var: Var) -> bool:
        return var in self._loaded or var not in self.made

    def define(self, var: Var) -> Statement:
        operands = free_variables(needed_for([var], self.made, self.is_loaded))
        statement = self._define(var)
        names = ("offset", "value", "guard", *(["leading"] if statement.leading else []))
        axes, roots = factored(statement.axes, [getattr(statement, name) for name in names])
        changes = dict(zip(names, roots, strict=True))
        return statement.replace(
            axes=axes, operands=tuple(map(self.buffer, operands)), widened=_widened(statement), **changes
        )

    def _define(self, var: Var) -> Statement:
        eqn = self.made[var]
        name, buffer, part = eqn.primitive.name, self.buffer(var), stored_shape(var)[len(shape(var)) :]
        if name in SCATTERS:
            return self._scatter(eqn, buffer, part)
        if name in REDUCTIONS and not materialize.is_written_out(eqn):
            space = accumulations.domain(eqn)
            at = ix.axes_of((*space.shape, *part))
            offset = self.offset(var, [*(at[d] for d in space.kept), *at[len(space.shape) :]])
            value = self.answer(accumulations.term(eqn, space, at))
            return Statement(buffer, _varying(at), offset, value, TRUE, REDUCTIONS[name], ranks=name in ARG_REDUCTIONS)
        at = ix.axes_of(stored_shape(var))
        return Statement(
            buffer, _varying(self._in_order(var, at)), self.offset(var, at), self.answer(self._rule(var, at))
        )

    def _scatter(self, eqn: JaxprEqn, buffer: Buffer, part: tuple[int, ...]) -> Statement:
        name, operand, updates = eqn.primitive.name, eqn.invars[0], accumulations.updates_of(eqn)
        at, rank = ix.axes_of((*shape(updates), *part)), len(shape(updates))
        rule = accumulations.update(eqn, at[:rank])
        target, value, guard = self.answer(rules.on_part(rule, at[-1]) if part else rule)
        fill = materialize.fill_value(operand, self.made)
        start = self.buffer(operand) if fill is None else const(np.real(fill.val), buffer.dtype)
        leading = next((index for index in target if index.op == "data"), None)
        offset, unique = self.offset(eqn.outvars[0], (*target, *at[rank:])), accumulations.never_collides(eqn)
        return Statement(buffer, _varying(at), offset, value, guard, SCATTERS[name], start, True, leading, unique)

    def _rule(self, var: Var, at: tuple[Index, ...]) -> Generator[Read, Expr, Expr]:
        eqn = self.made[var]
        rule = accumulations.reduce_in_place if eqn.primitive.name in REDUCTIONS else rules.element
        return rule(eqn, at, eqn.outvars.index(var))

    def answer(self, rule: Generator[Read, Expr, Any]) -> Any:
        """Runs a rule, and the rules of what it reads, on a stack of our own: chains can be long."""
        stack: list[tuple[Any, Any, Expr]] = [(rule, None, TRUE)]
        answer: Any = None
        while True:
            running, asked, guard = stack[-1]
            try:
                read = running.send(answer)
            except StopIteration as done:
                stack.pop()
                if not stack:
                    return done.value
                answer = self._elements[asked] = done.value
                continue
            operand = read.operand
            if isinstance(operand, Literal):
                answer = pairs.constant(operand.val, operand.aval.dtype, read.indices)
                continue
            if guard is not TRUE and read.indices:
                read = read._replace(guard=read.guard & guard)
            answer = self._elements.get(read)
            if answer is None and self.is_loaded(operand):
                offset = self.offset(operand, read.indices)
                answer = self._elements[read] = ix.load(self.buffer(operand), offset, read.guard)
            elif answer is None:
                stack.append((self._rule(operand, read.indices), read, read.guard))


def factored(domain: tuple[Index, ...], roots: list[Any]) -> tuple[tuple[Index, ...], list[Any]]:
    """Cuts in two each axis that a reshape divides evenly, so that no index has to be divided at run time."""
    for node in walk(roots):
        whole = node.args[0] if node.op in ("quotient", "remainder") else None
        if whole in domain and whole.extent % node.attr == 0:
            parts = ix.axis(f"{whole.name}h", whole.extent // node.attr), ix.axis(f"{whole.name}l", node.attr)
            finer = tuple(part for axis in domain for part in (parts if axis is whole else [axis]))
            return factored(finer, substitute(roots, {whole: parts[0] * node.attr + parts[1]}))
    return domain, roots


def _varying(at: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(axis for axis in at if axis.axes)
