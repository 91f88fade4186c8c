"""Nested blocks as one routine: what is stored, in which order, and which statements are worth threads."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.program import producers, users
from jaxgk.loops import arena, tree
from jaxgk.loops import index as ix
from jaxgk.loops.arena import Arena
from jaxgk.loops.expr import I32
from jaxgk.loops.index import Buffer, Index, points
from jaxgk.loops.plan import Merge, Plan, Product, Sweep
from jaxgk.loops.statement import Statement
from jaxgk.loops.tree import Allocate, Branch, Copy, HostCall, Node, Repeat, Routine, Serial
from jaxgk.ops.atoms import shape, size, variables
from jaxgk.ops.table import ACCUMULATIONS, INDEXED, PRODUCTS, VIEWS
from jaxgk.planning import cost, masks, materialize, matmul, partition, sweeps
from jaxgk.planning.control import blocks, homes, layout, straight
from jaxgk.planning.control.blocks import Choice, Item, Loop
from jaxgk.planning.statements import Definer, Layout
from jaxgk.planning.targets import Target

BLOCKED_PRODUCT = 2**16  # multiplications from which copying panels pays


def _is_blocked(eqn: JaxprEqn, layouts: dict[Var, Layout]) -> bool:
    """Whether an equation runs as a `Product`."""
    if eqn.primitive.name != "dot_general":
        return eqn.primitive.name in PRODUCTS
    (result,), terms, batch = eqn.outvars, matmul.sides(eqn)[2], len(eqn.params["dimension_numbers"][1][0])
    if matmul.refusal(eqn) or not matmul.is_full(eqn) or size(result) * terms < BLOCKED_PRODUCT:
        return False
    return result not in layouts or layouts[result].order[-1] >= batch


def _foreseen(eqns: Sequence[JaxprEqn], counters: Collection[Var]) -> set[Var]:
    """The few whole numbers that follow from constants and counters. Unstored, they become index arithmetic."""
    known = set(counters)
    for eqn in eqns:
        is_few = all(size(var) <= ix.LANES and getattr(var.aval.dtype, "kind", "") in ("i", "b") for var in eqn.outvars)
        is_plain = eqn.primitive.name in INDEXED and not materialize.is_accumulated(eqn)
        known.update(eqn.outvars if is_few and is_plain and known.issuperset(variables(eqn.invars)) else ())
    return known


def _crossing(items: Sequence[Item], made: dict[Var, JaxprEqn]) -> set[Var]:
    """The values that enter an inner block, which must not compute them again and again."""
    found, own = set[Var](), producers(item for item in items if isinstance(item, JaxprEqn))
    for part in (part for item in items if not isinstance(item, JaxprEqn) for part in item.parts):
        read = (var for eqn in blocks.equations(part) for var in variables(eqn.invars))
        found |= {_under_views(var, made) for var in read if var in own} | _crossing(part, made)
    return found


def _under_views(var: Var, made: dict[Var, JaxprEqn]) -> Var:
    while var in made and made[var].primitive.name in VIEWS and variables(made[var].invars):
        var = made[var].invars[0]
    return var


def _stored(items: list[Item], ends: Sequence[Var], layouts: dict[Var, Layout], target: Target) -> set[Var]:
    eqns, controls = blocks.equations(items), [i for i, _ in blocks.weighted(items) if not isinstance(i, JaxprEqn)]
    made, loops = producers(eqns), [item for item in controls if isinstance(item, Loop)]
    moves = {*ends, *(var for item in controls for group in blocks.joined(item) for var in group)}
    moves.update(item.index if isinstance(item, Choice) else item.test for item in controls)
    moves.intersection_update(made)
    apart = [eqn for eqn in eqns if eqn.primitive.name not in INDEXED or _is_blocked(eqn, layouts)]
    wanted = {*_crossing(items, made), *(_under_views(v, made) for eqn in apart for v in variables(eqn.invars))}
    wanted.update(var for move in moves for var in variables(made[move].invars))
    wanted.update(path[-1].outvars[0] for product, path in masks.hidden(eqns, moves).items() if product in apart)
    foreseen = _foreseen(eqns, [loop.counter for loop in loops if loop.counter])
    wanted = {var for var in wanted - foreseen if var in made and made[var].primitive.name not in VIEWS}
    wanted.update(v for eqn in apart if eqn.primitive.name not in PRODUCTS for v in variables(eqn.invars) if v in made)
    wanted.update(moves, producers(apart), materialize.updated_arrays(eqns))
    starts = {var for loop in loops for carry in loop.carries for var in variables(made[carry.first].invars)}
    fused = [eqn for eqn in eqns if eqn.primitive.name in INDEXED]
    return materialize.choose(fused, wanted, "all", target, starts) - (foreseen - wanted)


class _Step(NamedTuple):
    nodes: list[Node]  # statements among them
    consumes: Sequence[Buffer] = ()  # what it can overwrite, if nothing reads that later


def _reads(node: Node) -> list[Buffer]:
    start = [node.start] if isinstance(node, Statement) and isinstance(node.start, Buffer) else []
    return [*start, *tree.reads(node)]


def _in_order(steps: list[_Step]) -> list[Node]:
    """Each comes after the other readers of what it consumes, unless they need its results."""
    writer, readers = dict[Buffer, int](), defaultdict[Buffer, list[int]](list)
    needs: list[set[int]] = []
    for number, step in enumerate(steps):
        inner = list(tree.nodes(step.nodes))
        read = dict.fromkeys(buffer for node in inner for buffer in _reads(node))
        needs.append({writer[buffer] for buffer in read if buffer in writer})
        writer.update((buffer, number) for node in inner for buffer in tree.writes(node))
        for buffer in read:
            readers[buffer].append(number)
    order: dict[int, None] = {}

    def missing(number: int) -> set[int]:
        found, pending = set[int](), [number]
        while pending:
            if (last := pending.pop()) not in order and last not in found:
                found.add(last)
                pending += needs[last]
        return found

    for number, step in enumerate(steps):
        for reader in (reader for buffer in step.consumes for reader in readers[buffer] if reader > number):
            if number not in order and number not in (early := missing(reader)):
                order.update(dict.fromkeys(sorted(early)))
        order[number] = None
    return [node for number in order for node in steps[number].nodes]


class _Statements:
    """Blocks as a tree whose statements are not yet grouped."""

    def __init__(self, items: list[Item], stored: set[Var], layouts: dict[Var, Layout], target: Target) -> None:
        self.stored, self.target, self._same = stored, target, dict[Var, Buffer]()
        loops = [item for item, _ in blocks.weighted(items) if isinstance(item, Loop)]
        self._counters = {loop.counter: Buffer(f"step{n}", I32, 1) for n, loop in enumerate(loops) if loop.counter}
        known = {loop.counter: ix.as_value(self._position(loop), I32) for loop in loops if loop.counter}
        self.definer = Definer(blocks.equations(items), stored, layouts, known)
        made, carries = self.definer.made, [carry for loop in loops for carry in loop.carries]
        self._moves = {
            v for i, _ in blocks.weighted(items) if not isinstance(i, JaxprEqn) for g in blocks.joined(i) for v in g
        }
        self._users, self._epilogues = users(blocks.equations(items)), dict[Var, JaxprEqn]()
        self._replaces = {var: c.inner for c in carries for var in (c.following, *variables(made[c.following].invars))}

    def _position(self, loop: Loop) -> Index:
        return ix.bounded(ix.load(self._counters[loop.counter], ix.ZERO), loop.trips)

    def _copy(self, to: Var, move: Var) -> Copy:
        return Copy(self.definer.buffer(to), self._same.get(move) or self.definer.buffer(move))

    def _last_reader(self, result: Var) -> Var | None:
        """The one stored value that is made of another, if there is only one."""
        found, seen, pending = set[Var](), {result}, [result]
        while pending:
            for var in (var for eqn in self._users[pending.pop()] for var in eqn.outvars if var not in seen):
                seen.add(var)
                found.add(var) if var in self.stored else pending.append(var)
        return found.pop() if len(found) == 1 else None

    def _find_epilogues(self, items: list[Item]) -> None:
        """A product that only a map reads is finished by that map, a tile at a time."""
        own = producers(item for item in items if isinstance(item, JaxprEqn))
        for eqn in (eqn for eqn in own.values() if _is_blocked(eqn, self.definer.layouts)):
            var = self._last_reader(eqn.outvars[0])
            if var in own and var not in self._epilogues and own[var].primitive.name in INDEXED - ACCUMULATIONS:
                self._epilogues |= {var: eqn} if matmul.defined(eqn, [var], self.definer) else {}

    def _of_value(self, var: Var) -> Iterator[_Step]:
        replaced = [self.definer.buffer(self._replaces[var])] if var in self._replaces and size(var) > 1 else []
        if var in self._epilogues:
            yield _Step([Plan(matmul.defined(self._epilogues[var], [var], self.definer))], replaced)
            return
        statement = self.definer.define(var)
        value, buffer = statement.value, statement.buffer
        is_copy = not statement.combine and value.op == "load" and value.args[0] is statement.offset
        if not (is_copy and value.attr[1:] == buffer[1:]):
            yield _Step([statement], [statement.start] if isinstance(statement.start, Buffer) else replaced)
        elif var in self._moves:
            self._same[var] = value.attr
        else:
            yield _Step([Copy(buffer, value.attr)])

    def _of_equation(self, eqn: JaxprEqn) -> Iterator[_Step]:
        if eqn.primitive.name == "unfilled":
            yield _Step([Allocate(self.definer.buffer(eqn.outvars[0]))])
        elif eqn.primitive.name == "sort_words":
            (*_, length), source, result = shape(eqn.invars[0]), *map(self.definer.buffer, (*eqn.invars, *eqn.outvars))
            sort = tree.Sort(result, result.size // length, length, eqn.params.get("are_normal", False))
            yield _Step([Copy(result, source), sort], [source])
        elif eqn.primitive.name == "pure_callback":
            function, *operands = map(self.definer.buffer, eqn.invars)
            yield _Step([HostCall(function, tuple(operands), tuple(map(self.definer.buffer, eqn.outvars)))])
        elif _is_blocked(eqn, self.definer.layouts):
            if eqn not in self._epilogues.values():
                yield _Step([Plan(matmul.defined(eqn, eqn.outvars, self.definer))])
        else:
            yield from (step for var in eqn.outvars if var in self.stored for step in self._of_value(var))

    def _of_loop(self, loop: Loop) -> _Step:
        buffer, (before, body) = self.definer.buffer, map(self.nodes, loop.parts)
        # All the new values are taken before any old one is lost.
        body += [
            self._copy(carry.following, carry.following) for carry in loop.carries if carry.following in self._same
        ]
        body += [Copy(buffer(carry.inner), buffer(carry.following)) for carry in loop.carries]
        if loop.test:
            node: Node = Repeat(before, buffer(loop.test), body)
        else:
            node = Serial(
                self._counters[loop.counter],
                loop.trips,
                body,
                min(loop.trips, self.target.max_tasks) * loop.is_parallel,
            )
        firsts = [self._copy(carry.inner, carry.first) for carry in loop.carries]
        lasts = [self._copy(carry.result, carry.inner) for carry in loop.carries]
        return _Step([*firsts, node, *lasts], [copy.source for copy in firsts])

    def _of_choice(self, choice: Choice) -> _Step:
        pairs = zip(choice.parts, choice.outputs, strict=True)
        arms = [[*self.nodes(part), *map(self._copy, choice.results, outputs)] for part, outputs in pairs]
        passed = [self._same[var] for outputs in choice.outputs for var in outputs if var in self._same]
        return _Step([Branch(self.definer.buffer(choice.index), arms)], passed)

    def nodes(self, items: list[Item]) -> list[Node]:
        steps: list[_Step] = []
        self._find_epilogues(items)
        for item in items:
            if isinstance(item, JaxprEqn):
                steps += self._of_equation(item)
            else:
                steps.append(self._of_loop(item) if isinstance(item, Loop) else self._of_choice(item))
        return _in_order(steps)


class _Grouper:
    """Large statements in a row become sweeps, and small ones stages."""

    def __init__(self, body: list[Node], outputs: Sequence[Buffer], target: Target) -> None:
        self.target = target
        self._readings = Counter([*outputs, *(buffer for node in tree.nodes(body) for buffer in _reads(node))])

    def _needed(self, statements: list[Statement]) -> set[Buffer]:
        own = Counter(buffer for statement in statements for buffer in _reads(statement))
        return {s.buffer for s in statements if self._readings[s.buffer] > own[s.buffer]}

    def _is_large(self, statement: Statement) -> bool:
        moved = sum(min(points(node.axes) * node.dtype.itemsize, node.attr.nbytes) for node in statement.loads)
        return cost.of_statement(statement) + self.target.traffic(moved) >= self.target.task / 4

    def _of_sweep(self, sweep: Sweep) -> list[Node]:
        copies = [Copy(s.buffer, s.start) for s in sweep.statements if isinstance(s.start, Buffer)]
        _, tasks, merge = partition.sharing(sweep, self.target)
        return [*copies, Plan(sweep, tasks, merge, tuple((copy.to, copy.to) for copy in copies))]

    def _of_statements(self, statements: list[Statement], is_alone: bool) -> Iterator[Node]:
        large = [] if is_alone else [s for s in statements if self._is_large(s)]
        groups = sweeps.grouped(statements, dict.fromkeys(large), self._needed(statements), self.target)
        for is_small, run in itertools.groupby(groups, lambda group: isinstance(group, Statement)):
            if is_small:
                yield from straight.staged(small := list(run), self._needed(small))
            else:
                yield from (node for sweep in run if sweep.outputs for node in self._of_sweep(sweep))

    def grouped(self, body: list[Node], is_alone: bool = False) -> list[Node]:
        """A body that `is_alone` is one task's."""
        nodes: list[Node] = []
        for is_statement, run in itertools.groupby(body, lambda node: isinstance(node, Statement)):
            for node in self._of_statements(list(run), is_alone) if is_statement else run:
                if isinstance(node, Plan) and isinstance(node.body, Product) and not is_alone:
                    splits = matmul.splits(node.body, self.target)
                    node = Plan(node.body, splits, Merge.PRIVATE if splits > 1 else None)
                is_task = is_alone or (isinstance(node, Serial) and node.tasks > 0)
                nodes.append(tree.with_parts(node, functools.partial(self.grouped, is_alone=is_task)))
        return nodes


def _with_fewer_tasks(body: list[Node], scratch: Arena, target: Target) -> list[Node]:
    """Tasks whose arenas are not on the stack take room whether they are running or not."""
    changed = []
    for node in body:
        if node in scratch.of_tasks and (nbytes := scratch.of_tasks[node].nbytes) > arena.STACK_BYTES:
            tasks = max(min(node.tasks, target.cores, target.scratch_bytes / nbytes), 1)
            changed.append(dataclasses.replace(node, tasks=int(tasks)))
        else:
            changed.append(tree.with_parts(node, lambda part: _with_fewer_tasks(part, scratch, target)))
    return changed


def of(
    items: list[Item], inputs: Sequence[Var], outputs: Sequence[Var], owned: Collection[Var], target: Target
) -> tuple[Routine, dict[Var, Buffer]]:
    """The routine, and the buffer of each input and output. Moves alone read the former, and make the latter."""
    items = blocks.hoisted(blocks.pruned(items, outputs), target.cache_bytes // 2)
    made, given = producers(blocks.equations(items)), set(inputs)
    copies = [var for var, eqn in made.items() if not given.isdisjoint(variables(eqn.invars))]
    layouts = layout.choose(items, [*copies, *outputs], target)
    layouts = {var: order for var, order in layouts.items() if var not in given and var not in outputs}
    statements = _Statements(items, _stored(items, [*copies, *outputs], layouts, target), layouts, target)
    body, buffers = statements.nodes(items), {var: statements.definer.buffer(var) for var in (*inputs, *outputs)}
    read, written = ([buffers[var] for var in side] for side in (inputs, outputs))
    routine = Routine(_Grouper(body, written, target).grouped(body), read, written, {})
    routine = homes.assigned(routine, [buffers[var] for var in inputs if var in owned], target)
    routine = dataclasses.replace(routine, body=_with_fewer_tasks(routine.body, arena.of(routine), target))
    partials = (node.scratch_bytes for node in tree.nodes(routine.body) if isinstance(node, Plan))
    return dataclasses.replace(routine, scratch_bytes=arena.of(routine).nbytes + max(partials, default=0)), buffers
