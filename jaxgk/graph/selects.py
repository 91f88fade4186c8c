"""What decides each select of a program, and what is computed for one of its cases alone."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.program import Program, producers, users
from jaxgk.ops.atoms import Atom, shape, variables
from jaxgk.ops.table import INDEXED


def case_number(which: Any, count: int) -> Any:
    """As under XLA, one that is out of range takes the nearest case."""
    return (which if which.dtype == np.bool_ else jnp.clip(which, 0, count - 1)).astype(np.int32)


class Selects:
    def __init__(self, program: Program) -> None:
        self.eqns, self.made, self.readers = program.eqns, producers(program.eqns), users(program.eqns)
        self.results, self.places = set(variables(program.outputs)), {eqn: n for n, eqn in enumerate(program.eqns)}

    def only_for(self, select: JaxprEqn, case: Atom) -> list[JaxprEqn]:
        """In order, the equations that nothing needs but one case. Their values do not matter unless it is chosen."""
        found, pending = dict[JaxprEqn, None](), list[int]()

        def look_at(atoms: Sequence[Atom]) -> None:
            for var in filter(self.made.__contains__, variables(atoms)):
                heapq.heappush(pending, -self.places[self.made[var]])

        look_at([case])
        while pending:
            eqn = self.eqns[-heapq.heappop(pending)]
            if eqn in found or eqn.primitive.name not in INDEXED:  # a loop might never end on other values
                continue
            others = [r for var in eqn.outvars for r in self.readers[var] if r not in found]
            if others == [select] * any(var is case for var in eqn.outvars) and self.results.isdisjoint(eqn.outvars):
                found[eqn] = None
                look_at(eqn.invars)
        return [*found][::-1]

    def condition(self, which: Atom) -> tuple[Atom, tuple[int, ...]]:
        """Without its broadcasts, and the dimensions along which it varies."""
        dims = tuple(range(len(shape(which))))
        while isinstance(which, Var) and which in self.made and self.made[which].primitive.name == "broadcast_in_dim":
            eqn = self.made[which]
            which, dims = eqn.invars[0], tuple(dims[d] for d in eqn.params["broadcast_dimensions"])
        return which, tuple(d for d, n in zip(dims, shape(which), strict=True) if n > 1)


Rewrite = tuple[list[JaxprEqn], list[JaxprEqn]]  # the equations that go, and any that take the select's place


def replaced(program: Program, found: Sequence[JaxprEqn], rewrite: Callable[[Selects, JaxprEqn], Rewrite]) -> Program:
    """Of two selects whose rewrites would take the same equation, only the first changes."""
    if not found:
        return program
    selects, changes = Selects(program), dict[JaxprEqn, list[JaxprEqn]]()
    for select in found:
        old, new = rewrite(selects, select)
        if new and changes.keys().isdisjoint(old):
            changes |= {eqn: [] for eqn in old} | {select: new}
    return program.with_eqns(new for eqn in program.eqns for new in changes.get(eqn, [eqn])) if changes else program
