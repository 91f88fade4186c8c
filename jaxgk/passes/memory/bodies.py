"""The axes that run through a whole loop or branch, and such an equation for a piece of one."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.program import Program, bodies, carries, map_bodies, nested, passed_into, retyped
from jaxgk.ops import axes
from jaxgk.ops.atoms import Atom, shape, variables
from jaxgk.ops.axes import Axis
from jaxgk.ops.table import CONTROL
from jaxgk.passes.duplicate import duplicate


class Passage(NamedTuple):
    """How an axis goes through the bodies of an equation."""

    dimensions: dict[Var, int]  # of the values that move along it
    axes: dict[JaxprEqn, Axis]


def _crossings(eqn: JaxprEqn) -> Iterator[tuple[Atom, Atom]]:
    """Values on the two sides of a boundary. One has a dimension more if the other is a slice of it."""
    for body, operands in zip(bodies(eqn), passed_into(eqn), strict=True):
        yield from zip(operands, body.inputs, strict=True)
    for body in bodies(eqn)[eqn.primitive.name == "while" :]:
        yield from zip(eqn.outvars, body.outputs, strict=True)
        yield from carries(eqn, body).items()


class _Search:
    def __init__(self, holder: JaxprEqn) -> None:
        self.holder = holder
        self.uses: defaultdict[Var, list[tuple[JaxprEqn, int]]] = defaultdict(list)
        self.links: defaultdict[Var, list[tuple[Var, int]]] = defaultdict(list)  # with the shift of the dimensions
        self.tests: defaultdict[Var, list[Var]] = defaultdict(list)  # a while's test has its carries' first dimensions
        self._axes: dict[JaxprEqn, list[Axis]] = {}
        inner = (eqn for body in bodies(holder) for part in nested(body) for eqn in part.eqns)
        for eqn in (holder, *inner):
            self._link(eqn) if eqn.primitive.name in CONTROL else self._use(eqn)

    def _use(self, eqn: JaxprEqn) -> None:
        for position, atom in enumerate((*eqn.invars, *eqn.outvars)):
            if isinstance(atom, Var):
                self.uses[atom].append((eqn, position))

    def _link(self, eqn: JaxprEqn) -> None:
        for first, second in (pair for pair in _crossings(eqn) if len(variables(pair)) == 2):
            shift = len(shape(second)) - len(shape(first))
            self.links[first].append((second, shift))
            self.links[second].append((first, -shift))
        for test in variables(bodies(eqn)[0].outputs) if eqn.primitive.name == "while" else ():
            self.tests[test] += eqn.outvars
            for var in eqn.outvars:
                self.tests[var].append(test)

    def _axis(self, eqn: JaxprEqn, position: int, dimension: int) -> Axis | None:
        if eqn not in self._axes:
            self._axes[eqn] = [axis for axis in axes.of(eqn) if not axis.combine]
        is_counted = eqn.primitive.name == "iota" and eqn.params["dimension"] == dimension  # from where a piece begins
        fitting = (axis for axis in self._axes[eqn] if (*axis.operands, *axis.results)[position] == dimension)
        return None if is_counted else next(fitting, None)

    def passage(self, seed: Var, dimension: int, count: int) -> Passage | None:
        found, pending = Passage({}, {}), [(seed, dimension)]
        while pending:
            var, dimension = pending.pop()
            if var in found.dimensions and found.dimensions[var] == dimension:
                continue
            if var in found.dimensions or dimension < 0 or shape(var)[dimension] % count:
                return None
            found.dimensions[var] = dimension
            pending += [(other, dimension + shift) for other, shift in self.links[var]]
            pending += [(other, dimension) for other in self.tests[var] if dimension < len(shape(other))]
            for eqn, position in self.uses[var]:
                if not (axis := found.axes.get(eqn) or self._axis(eqn, position, dimension)):
                    return None
                if (*axis.operands, *axis.results)[position] != dimension:
                    return None
                moving = zip((*eqn.invars, *eqn.outvars), (*axis.operands, *axis.results), strict=True)
                pending += [(atom, d) for atom, d in moving if d is not None] * (eqn not in found.axes)
                found.axes[eqn] = axis
        return found


def passages(holder: JaxprEqn, count: int | None = None) -> dict[Axis, Passage]:
    """The axes along which a loop or branch can be run a piece at a time, or those of them that have some length."""
    search, found = _Search(holder), dict[Axis, Passage]()
    for var in holder.outvars:
        for dimension, extent in enumerate(shape(var)):
            is_new = all(passage.dimensions.get(var) != dimension for passage in found.values())
            if extent > 1 and count in (None, extent) and is_new and (way := search.passage(var, dimension, extent)):
                sides = (holder.invars, holder.outvars)
                operands, results = (
                    tuple(way.dimensions.get(a) if isinstance(a, Var) else None for a in s) for s in sides
                )
                found[Axis(operands, results)] = way
    return found


def piece(holder: JaxprEqn, passage: Passage, length: int, count: int) -> JaxprEqn:
    """With bodies for `length` of the `count` pieces along an axis. Its own operands and results are as they were."""

    def dims(var: Var) -> list[int]:
        return [n // count * length if d == passage.dimensions.get(var) else n for d, n in enumerate(shape(var))]

    def smaller(body: Program, _: JaxprEqn) -> Program:
        names: dict[Var, Atom] = {var: retyped(var, dims(var)) for var in body.inputs}
        eqns = []
        for eqn in body.eqns:
            operands = [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in eqn.invars]
            shapes, params = [tuple(dims(var)) for var in eqn.outvars], eqn.params
            if eqn.primitive.name in CONTROL:
                params = piece(eqn, passage, length, count).params
            elif eqn in passage.axes:
                params = axes.params_of_piece(eqn, passage.axes[eqn], list(map(shape, operands)), shapes[0])
            eqns.append(duplicate(eqn, operands, shapes, params))
            names.update(zip(eqn.outvars, eqns[-1].outvars, strict=True))
        outputs = [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in body.outputs]
        return Program([names[var] for var in body.inputs], eqns, outputs, body.constants)

    return map_bodies(Program([], [holder], []), smaller).eqns[0]
