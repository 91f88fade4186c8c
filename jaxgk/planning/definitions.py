"""Each stored value of a cluster as one indexed map-reduce, derived from the index rules."""

import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.program import free_variables, needed_for, producers, shape
from jaxgk.loops import index as ix
from jaxgk.loops.expr import F32, F64, TRUE, Expr, const, identity, rewrite, select, substitute, walk
from jaxgk.loops.index import Buffer, Index
from jaxgk.ops import accumulations
from jaxgk.ops.accumulations import REDUCTIONS, SCATTERS
from jaxgk.ops.rules import RULES, Read, stored_shape
from jaxgk.planning import cost, materialize

LONGEST_CHAIN = 128  # of float32 additions; longer sums continue in float64
SMALL_HISTOGRAM = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """For each point of `domain` where `guard` holds, `buffer[offset]` is set to, or combined with, `value`."""

    buffer: Buffer
    domain: tuple[Index, ...]
    offset: Index
    value: Expr
    guard: Expr = TRUE
    combine: str | None = None
    primitive: str = ""
    start: Expr | Buffer | None = None  # of a scatter: a constant, or an array
    leading: Index | None = None  # of a scatter: its target's index in the first dimension that it scatters along
    unique: bool = False  # of a scatter: no two points have the same offset
    operands: tuple[Buffer, ...] = ()  # of its equations, even those that index arithmetic shows to be unused

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return walk([self.offset, self.value, self.guard])

    @functools.cached_property
    def arithmetic(self) -> float:
        return cost.arithmetic(self.nodes) + cost.points(self.domain)

    @functools.cached_property
    def loads(self) -> list[Expr]:
        return [node for node in self.nodes if node.op == "load"]

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys([*(node.attr for node in self.loads), *self.operands]))

    @functools.cached_property
    def accumulator(self) -> np.dtype:
        """The type in which terms meet."""
        points = cost.points(self.domain)
        is_long = not self.unique and points > LONGEST_CHAIN * self.buffer.size
        if not self.unique and self.start is not None and self.buffer.size <= SMALL_HISTOGRAM:  # all may meet
            is_long |= cost.points(self.leading.axes if self.leading else self.domain) > 8 * LONGEST_CHAIN
        return F64 if is_long and self.combine == "add" and self.value.dtype == F32 else self.value.dtype

    def over(self, length: int) -> "Definition":
        """The same reduction with a longer first axis, whose extra terms change nothing."""
        assert self.combine
        old, *rest = self.domain
        new = ix.axis(old.name, length)
        is_real = ix.within(new, old.extent)

        def change(node: Expr) -> Expr:
            if node.op == "load" and new in node.axes:
                return ix.load(node.attr, node.args[0], node.args[1] & is_real)
            return new if node is old else node

        (value,) = rewrite([self.value], change)
        value = select(is_real, value, identity(self.combine, value.dtype))
        return dataclasses.replace(self, domain=(new, *rest), value=value)

    def finish(self, total: Expr) -> Expr:
        return accumulations.finish(self.primitive, total, self.buffer.dtype)


class Definer:
    """Follows the index rules from a stored value back to other stored values and to the cluster's inputs."""

    def __init__(self, eqns: Sequence[JaxprEqn], stored: set[Var]) -> None:
        self.made = producers(eqns)
        self.variables: dict[Buffer, Var] = {}
        self._loaded = stored
        self._short = materialize.written_out(eqns)
        self._buffers: dict[Var, Buffer] = {}
        self._elements: dict[Read, Expr] = {}

    def buffer(self, var: Var) -> Buffer:
        if var not in self._buffers:
            dtype = np.finfo(var.aval.dtype).dtype if var.aval.dtype.kind == "c" else var.aval.dtype
            self._buffers[var] = buffer = Buffer(f"b{len(self._buffers)}", dtype, math.prod(stored_shape(var)))
            self.variables[buffer] = var
        return self._buffers[var]

    def is_loaded(self, var: Var) -> bool:
        return var in self._loaded or var not in self.made

    def define(self, var: Var) -> Definition:
        operands = free_variables(needed_for([var], self.made, self.is_loaded))
        definition = self._define(var)
        names = ("offset", "value", "guard", *(["leading"] if definition.leading else []))
        domain, roots = factored(definition.domain, [getattr(definition, name) for name in names])
        changes = dict(zip(names, roots, strict=True))
        return dataclasses.replace(definition, domain=domain, operands=tuple(map(self.buffer, operands)), **changes)

    def _define(self, var: Var) -> Definition:
        eqn = self.made[var]
        name, buffer = eqn.primitive.name, self.buffer(var)
        if name in SCATTERS:
            return self._scatter(eqn, buffer)
        if name in REDUCTIONS and var not in self._short:
            space = accumulations.domain(eqn)
            at = ix.axes_of(space.shape)
            offset = ix.flatten([at[d] for d in space.kept], shape(var))
            value = self.answer(accumulations.term(eqn, space, at))
            return Definition(buffer, _varying(at), offset, value, TRUE, REDUCTIONS[name], name)
        at = ix.axes_of(stored_shape(var))
        return Definition(buffer, _varying(at), ix.flatten(at, stored_shape(var)), self.answer(self._rule(var, at)))

    def _scatter(self, eqn: JaxprEqn, buffer: Buffer) -> Definition:
        name, operand = eqn.primitive.name, eqn.invars[0]
        at = ix.axes_of(shape(accumulations.updates_of(eqn)))
        target, value, guard = self.answer(accumulations.update(eqn, at))
        fill = materialize.fill_value(operand, self.made)
        start = self.buffer(operand) if fill is None else const(fill.val, buffer.dtype)
        leading = next((index for index in target if index.op == "data"), None)
        offset, unique = ix.flatten(target, shape(operand)), accumulations.never_collides(eqn)
        return Definition(buffer, _varying(at), offset, value, guard, SCATTERS[name], name, start, leading, unique)

    def _rule(self, var: Var, at: tuple[Index, ...]) -> Generator[Read, Expr, Expr]:
        eqn = self.made[var]
        rule = accumulations.reduce_in_place if var in self._short else RULES[eqn.primitive.name]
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
                answer = const(operand.val, operand.aval.dtype)
                continue
            if guard is not TRUE:
                read = read._replace(guard=read.guard & guard)
            answer = self._elements.get(read)
            if answer is None and self.is_loaded(operand):
                offset = ix.flatten(read.indices, stored_shape(operand))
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


def _varying(at: tuple[Index, ...]) -> tuple[Index, ...]:
    return tuple(axis for axis in at if axis.axes)
