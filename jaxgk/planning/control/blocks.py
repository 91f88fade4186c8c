"""A program as nested blocks that share their variables, with each scan as a counted loop over slices."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.program import producers
from jaxgk.ops.atoms import nbytes, variables
from jaxgk.ops.table import INDEXED, VIEWS
from jaxgk.planning.work import USUAL_TRIPS

Item = Any  # an equation, a Loop or a Choice


class Carry(NamedTuple):
    """`first` and `following` are made by moves of their own, just before the loop and at the end of its body."""

    inner: Var
    first: Var
    following: Var
    result: Var


@dataclasses.dataclass(eq=False)
class Loop:
    """It has a `counter` of its `trips`, or else goes on while the `test` that `before` computes is true."""

    carries: list[Carry]
    body: list[Item]
    counter: Var | None = None
    trips: int = 0
    is_parallel: bool = False
    before: list[Item] = dataclasses.field(default_factory=list)
    test: Var | None = None

    @property
    def parts(self) -> list[list[Item]]:
        return [self.before, self.body]


@dataclasses.dataclass(eq=False)
class Choice:
    index: Var
    parts: list[list[Item]]
    outputs: list[list[Var]]  # of each part, made by moves at its end
    results: list[Var]


def weighted(items: Sequence[Item], weight: float = 1) -> Iterator[tuple[Item, float]]:
    """Every item at any depth, with about how often it runs."""
    for item in items:
        yield item, weight
        if not isinstance(item, JaxprEqn):
            times = (item.trips or USUAL_TRIPS) if isinstance(item, Loop) else 1 / len(item.parts)
            for part in item.parts:
                yield from weighted(part, weight * times)


def equations(items: Sequence[Item]) -> list[JaxprEqn]:
    return [item for item, _ in weighted(items) if isinstance(item, JaxprEqn)]


def joined(item: Loop | Choice) -> list[Sequence[Var]]:
    """The variables that stand for one another across an item's boundary."""
    return list(item.carries if isinstance(item, Loop) else zip(*item.outputs, item.results, strict=True))


def _sources(items: Sequence[Item]) -> dict[Var, Sequence[Var]]:
    sources: dict[Var, Sequence[Var]] = {}
    for item, _ in weighted(items):
        if isinstance(item, JaxprEqn):
            sources.update(dict.fromkeys(item.outvars, variables(item.invars)))
            continue
        control = [item.index] if isinstance(item, Choice) else [item.test] if item.test else []
        for group in joined(item):
            sources.update(dict.fromkeys([group[-1], *group[: isinstance(item, Loop)]], (*group, *control)))
    return sources


def pruned(items: list[Item], outputs: Sequence[Var]) -> list[Item]:
    sources, live, pending = _sources(items), set(outputs), list(outputs)
    while pending:
        found = [var for var in sources.get(pending.pop(), ()) if var not in live]
        live.update(found)
        pending += found

    def is_kept(item: Item) -> bool:
        if isinstance(item, JaxprEqn):
            return not live.isdisjoint(item.outvars)
        if isinstance(item, Loop):
            item.carries = [carry for carry in item.carries if carry.inner in live]
        else:
            item.results, *item.outputs = ([v for v in side if v in live] for side in (item.results, *item.outputs))
        for part in item.parts:
            part[:] = filter(is_kept, part)
        return bool(joined(item))

    return list(filter(is_kept, items))


def _invariants(loop: Loop, most_bytes: int) -> list[JaxprEqn]:
    varying = {loop.counter, loop.test, *(var for carry in loop.carries for var in carry)}
    for item in (item for part in loop.parts for item in part if not isinstance(item, JaxprEqn)):
        varying.update(var for group in joined(item) for var in group)
    eqns = [item for part in loop.parts for item in part if isinstance(item, JaxprEqn)]
    for eqn in eqns:
        is_large = eqn.primitive.name not in VIEWS and sum(map(nbytes, eqn.outvars)) > most_bytes
        if (
            is_large
            or eqn.primitive.name not in INDEXED
            or not varying.isdisjoint(variables([*eqn.invars, *eqn.outvars]))
        ):
            varying.update(eqn.outvars)
    return [eqn for eqn in eqns if varying.isdisjoint(eqn.outvars)]


def hoisted(items: list[Item], most_bytes: int) -> list[Item]:
    """With the work that is the same in every step before its loop, unless its result is too large to keep."""
    changed = list[Item]()
    for item in items:
        for part in () if isinstance(item, JaxprEqn) else item.parts:
            part[:] = hoisted(part, most_bytes)
        if isinstance(item, Loop):
            early = _invariants(item, most_bytes)
            changed, moved = changed + early, producers(early)
            for part in item.parts:
                part[:] = (i for i in part if not (isinstance(i, JaxprEqn) and i.outvars[0] in moved))
        changed.append(item)
    return changed
