"""Which comparisons set a value against some of its own elements, through any loops and branches.

The gradient of a maximum does, and so does a threshold from `top_k`. If the two sides came from different roundings
of the value, nothing would match.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, bodies, carries, passed_into
from jaxgk.ops import table
from jaxgk.ops.atoms import Atom, variables

Sources = frozenset[Hashable]
MAX_SOURCES = 32  # of one value, which keeps this linear. Past it, a value counts as chosen from any other.
ANY: Sources = frozenset({"any"})
NONE: Sources = frozenset()


class Comparison(NamedTuple):
    eqn: JaxprEqn
    left: Sources
    right: Sources


def union(*sources: Sources) -> Sources:
    both = NONE.union(*sources)
    return ANY if len(both) > MAX_SOURCES or both >= ANY else both


def common(left: Sources, right: Sources) -> Sources:
    return right if left == ANY else left if right == ANY else left & right


class Selections:
    """Follows the elements of floats. `name` says what to call the result of an equation that rounds."""

    def __init__(self, name: Callable[[JaxprEqn, Var], Hashable] = lambda _, var: var) -> None:
        self._name = name
        self._sources: dict[Var, Sources] = {}

    def of(self, atom: Atom) -> Sources:
        """The values whose elements an atom's may be."""
        return self._sources.get(atom, NONE) if isinstance(atom, Var) else NONE

    def _set(self, results: Sequence[Var], sources: Sequence[Sources]) -> None:
        self._sources.update(zip(results, sources, strict=True))

    def _through_body(self, holder: JaxprEqn, body: Program, operands: Sequence[Atom]) -> list[Comparison]:
        self._set(body.inputs, list(map(self.of, operands)))
        while True:
            found = [comparison for eqn in body.eqns for comparison in self.follow(eqn)]
            carried = {var: union(self.of(var), self.of(atom)) for var, atom in carries(holder, body).items()}
            if all(self.of(var) == sources for var, sources in carried.items()):
                return found
            self._sources.update(carried)

    def _through_bodies(self, holder: JaxprEqn) -> Iterator[Comparison]:
        results = [NONE] * len(holder.outvars)
        for body, operands in zip(bodies(holder), passed_into(holder), strict=True):
            yield from self._through_body(holder, body, operands)
            carried = list(carries(holder, body))  # after no steps, these are the results
            if len(body.outputs) == len(results):
                outputs = [*carried, *body.outputs[len(carried) :]]
                results = [union(sources, self.of(atom)) for sources, atom in zip(results, outputs, strict=True)]
        self._set(holder.outvars, results)

    def follow(self, eqn: JaxprEqn) -> Iterator[Comparison]:
        """Takes in a program's next equation, and gives the comparisons in it."""
        name = eqn.primitive.name
        if is_kernel(eqn):
            for inner in Kernel.of(eqn).eqns:
                yield from self.follow(inner)
        elif bodies(eqn):
            yield from self._through_bodies(eqn)
        elif name in table.COMPARISONS:
            if len(set(variables(eqn.invars))) == 2:
                yield Comparison(eqn, *map(self.of, eqn.invars))
        elif table.rounds(eqn):
            self._set(eqn.outvars, [frozenset({self._name(eqn, var)}) for var in eqn.outvars])
        elif name in table.SELECTIONS:
            operands = eqn.invars[:1] if name == "after" else eqn.invars
            sources = union(*map(self.of, operands))
            self._set(eqn.outvars, [sources if table.is_inexact(var.aval.dtype) else NONE for var in eqn.outvars])
