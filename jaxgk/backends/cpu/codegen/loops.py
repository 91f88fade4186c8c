"""One stage as LLVM loops, following its schedule."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxgk.backends.cpu.codegen import arithmetic, prefetch
from jaxgk.backends.cpu.codegen.builder import Value, constant, sequence
from jaxgk.backends.cpu.codegen.values import Point, Position, Scope, adjacent_runs
from jaxgk.backends.cpu.schedule import bounds
from jaxgk.backends.cpu.schedule.vectorize import Loop, Schedule, is_rounded_sum
from jaxgk.loops.expr import BOOL, I32, Expr, neutral, walk
from jaxgk.loops.index import Index
from jaxgk.loops.statement import Stage, Statement, roots, transform
from jaxgk.ops import functions


class Range(NamedTuple):
    start: Value
    stop: Value
    grain: int  # divides the length


@dataclasses.dataclass(eq=False)
class _Target:
    """The statements that write one element, and the registers in which their terms meet."""

    statements: list[Statement]
    level: int
    registers: dict[tuple[int, ...], str] = dataclasses.field(default_factory=dict)

    @property
    def first(self) -> Statement:
        return self.statements[0]


class _Nest:
    def __init__(self, stage: Stage, schedule: Schedule, scope: Scope, ahead: Sequence[prefetch.Prefetch]) -> None:
        self.b, self.schedule = scope.b, schedule
        self.lanes = schedule.lanes if schedule.vector else 0
        stage = transform(stage, functions.expand)
        self.prefetches = prefetch.of(stage, schedule)
        self.prefetches += [entry for entry in ahead if schedule.vector and entry.offset.stride(schedule.vector) == 1]
        self.nodes = walk([*(entry.offset for entry in self.prefetches), *roots(stage)])
        loads = (node for node in self.nodes if node.op == "load" and schedule.vector in node.axes)
        runs = adjacent_runs(loads, lambda node: ((node.attr, node.args[1]), node.args[0]))
        self.load_runs: dict[Expr, list[Expr]] = {
            node: run for run in runs for node in run if len(run) <= node.attr.size
        }
        targets: dict[tuple, _Target] = {}
        for statement in stage:
            key = statement.buffer, statement.offset, statement.guard
            targets.setdefault(key, _Target([], schedule.accumulating_from(statement))).statements.append(statement)
        self.target_runs = adjacent_runs(targets.values(), lambda t: ((t.first.buffer, t.first.guard), t.first.offset))

    def _tail_mask(self, left: Value) -> Value:
        if left.known is not None:
            return sequence([int(lane < left.known) for lane in range(self.lanes)], BOOL)
        return self.b.binary("icmp slt", sequence(range(self.lanes)), arithmetic.convert(self.b, left, I32))

    def written_out(self, start: Value, length: int) -> Position:
        """A range of the vector axis, with no loop."""
        shifts = tuple(range(0, length, self.lanes))
        left = [length - shift for shift in shifts]
        return Position(start, shifts, tuple(self._tail_mask(constant(n)) if n < self.lanes else None for n in left))

    def emit(self, scope: Scope, level: int, ranges: dict[Index, Range]) -> None:
        scope.evaluate(self.nodes, self.load_runs)
        outer = scope.positions.keys() - {
            loop.axis for loop in self.schedule.loops[level - 1 : level] if not loop.strip
        }
        for buffer, offset, lines, is_soon in self.prefetches:
            if offset.axes <= scope.positions.keys() and not offset.axes <= outer:
                for point in scope.points(offset.axes):
                    scope.memory.prefetch(buffer, scope.address(offset, point), lines, is_soon)
        if level == len(self.schedule.loops):
            self._body(scope)
            return
        runs = [run for run in self.target_runs if run[0].level == level]
        for target in (target for run in runs for target in run):
            axes = target.first.address_axes
            points = (scope.key(axes, point) for point in scope.points(axes))
            target.registers = {key: self.b.variable(self._identity(target.first)) for key in points}
        self._loop(scope, level, ranges)
        places = [(run, point) for run in runs for point in scope.points(run[0].first.address_axes)]
        totals = {
            (target, key): self.b.take(register)
            for run in runs
            for target in run
            for key, register in target.registers.items()
        }
        for dtype in dict.fromkeys(total.dtype for total in totals.values()):
            sums = [entry for entry in totals if totals[entry].dtype == dtype and self._is_lane_sum(entry[0].first)]
            if len(sums) > 2:
                totals |= zip(
                    sums, arithmetic.sums_across_lanes(self.b, [totals[entry] for entry in sums]), strict=True
                )
        for run, point in places:
            self._write(scope, run, point, [totals[t, scope.key(t.first.address_axes, point)] for t in run])

    def _is_lane_sum(self, statement: Statement) -> bool:
        return self.lanes > 1 and is_rounded_sum(statement) and self.schedule.vector not in statement.address_axes

    def _loop(self, scope: Scope, level: int, ranges: dict[Index, Range]) -> None:
        b, loop = self.b, self.schedule.loops[level]
        start, stop, grain = ranges[loop.axis]
        if loop.strip:
            with b.loop(start, stop, loop.strip) as first:
                piece = Range(first, b.intrinsic("smin", b.binary("add", first, loop.strip), stop), grain)
                self.emit(scope.inner({}), level + 1, ranges | {loop.axis: piece})
            return
        width = self.schedule.width(loop.axis)
        step = width * loop.unroll
        whole = (
            stop if grain % step == 0 else b.binary("sub", stop, b.binary("urem", b.binary("sub", stop, start), step))
        )
        if whole != start:
            with b.loop(start, whole, step) as at:
                position = Position(at, tuple(range(0, step, width)), (None,) * loop.unroll)
                self.emit(scope.inner({loop.axis: position}), level + 1, ranges)
        left = b.binary("sub", stop, whole).known
        if left and left % width and left < 2 * width:  # so that its mask is known
            self.emit(scope.inner({loop.axis: self.written_out(whole, left)}), level + 1, ranges)
        elif grain % step:
            with b.loop(whole, stop, width) as at:
                mask = self._tail_mask(b.binary("sub", stop, at)) if grain % width else None
                self.emit(scope.inner({loop.axis: Position(at, (0,), (mask,))}), level + 1, ranges)

    def _identity(self, statement: Statement) -> Value:
        assert statement.combine
        return constant(neutral(statement.combine, statement.value.dtype).constant, statement.value.dtype, self.lanes)

    def _body(self, scope: Scope) -> None:
        b = self.b
        for run in self.target_runs:
            axes = run[0].first.address_axes
            if run[0].first.combine in (None, "set"):
                for point in scope.points(run[0].first.axes):
                    values = [b.splat(scope.value(target.statements[-1].value, point), self.lanes) for target in run]
                    self._write(scope, run, point, values)
                continue
            for point in scope.points(axes):
                if run[0].level == len(self.schedule.loops):
                    self._write(scope, run, point, [self._fold(scope, target, point, None) for target in run])
                    continue
                for target in run:
                    register = target.registers[scope.key(axes, point)]
                    b.set(register, self._fold(scope, target, point, b.get(register)))

    def _fold(self, scope: Scope, target: _Target, at: Point, before: Value | None) -> Value:
        """Combines the unrolled terms of one element, and `before` if that is given."""
        b, how, axes = self.b, str(target.first.combine), target.first.address_axes
        others = [axis for axis in target.first.axes if axis not in axes]
        terms = [(statement, at | point) for point in scope.points(others) for statement in target.statements]
        # Several terms meet each other first, so that the register waits for one operation only.
        chain, last = (before, None) if len(terms) == 1 else (None, before)
        values = list[Value]()
        for statement, point in terms:
            mask = None if self.schedule.vector in axes else scope.tail_mask(point)
            is_product = is_rounded_sum(statement) and statement.value.op == "mul"
            if chain and is_product and not mask:
                chain = b.intrinsic("fma", *(scope.value(arg, point) for arg in statement.value.args), chain)
                continue
            value = b.splat(scope.value(statement.value, point), self.lanes)
            value = b.select(mask, value, self._identity(statement)) if mask else value
            values, chain = (values, value) if is_product and not chain else ([*values, value], chain)
        total = arithmetic.meeting(b, how, [chain, *values] if chain else values)
        return arithmetic.binary(b, how, last, total) if last else total

    def _write(self, scope: Scope, run: list[_Target], point: Point, values: list[Value]) -> None:
        first, b = run[0].first, self.b
        axes = frozenset(first.axes) if first.combine in (None, "set") else first.address_axes
        if self.lanes and self.schedule.vector not in axes:
            values = [
                arithmetic.across_lanes(b, str(first.combine), value) if value.lanes else value for value in values
            ]
        address = scope.place(first.buffer, first.offset, point)
        write = functools.partial(scope.memory.write, first.buffer, address, values, first.combine)
        if first.guard.op == "const" or self.schedule.vector in first.guard.axes:
            write(scope.mask(axes, first.guard, point))
        else:
            with b.when(scope.value(first.guard, point)):
                write(scope.tail_mask(point) if self.schedule.vector in axes else None)


def emit(
    scope: Scope, stage: Stage, schedule: Schedule, known: dict[Index, Range], ahead: Sequence[prefetch.Prefetch] = ()
) -> None:
    """Emits a stage. Axes run over their whole extent unless their range is `known`."""
    stage_nest = _Nest(stage, schedule, scope, ahead)
    ranges = {loop.axis: _whole(loop) for loop in schedule.loops} | known
    looped = {loop.axis for loop in schedule.loops}
    for bound in (bound for bound in bounds.of(stage, scope.memory.home) if bound.axis in looped):
        ranges[bound.axis] = _narrowed(scope.inner({}), ranges[bound.axis], bound, schedule)
    scope = scope.inner({axis: stage_nest.written_out(constant(0), axis.extent) for axis in schedule.written_out})
    scope.vector, scope.lanes = schedule.vector, stage_nest.lanes
    stage_nest.emit(scope, 0, ranges)


def _narrowed(scope: Scope, whole: Range, bound: bounds.Bound, schedule: Schedule) -> Range:
    """By whole steps, so that each term stays in its lane."""
    b, loop = scope.b, next(loop for loop in reversed(schedule.loops) if loop.axis is bound.axis)
    step = loop.unroll * schedule.width(loop.axis)
    scope.evaluate(walk(limit := functions.expand([bound.limit])), {})
    length = b.intrinsic("smax", b.binary("sub", scope.value(limit[0], {}), whole.start), constant(0))
    length = b.binary("mul", b.binary("udiv", b.binary("add", length, (step - 1) * bound.is_upper), step), step)
    edge, grain = b.intrinsic("smin", b.binary("add", whole.start, length), whole.stop), math.gcd(whole.grain, step)
    return Range(whole.start, edge, grain) if bound.is_upper else Range(edge, whole.stop, grain)


def _whole(loop: Loop) -> Range:
    return Range(constant(0), constant(loop.axis.extent), loop.axis.extent)
