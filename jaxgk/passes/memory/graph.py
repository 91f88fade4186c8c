"""A flat program as the memory passes search it, and the values in it that must keep their exact bits."""

import functools

import jax
import numpy as np
from jax.extend.core import Var

from jaxgk.graph.program import Program, variables
from jaxgk.ops import axes
from jaxgk.ops.rules import VIEWS
from jaxgk.planning import work

MAX_SELECTIONS = 32  # that are followed back from a comparison, which keeps planning linear
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# Each element of their results is an element of an operand.
_SELECTIONS = VIEWS | {
    *("max", "min", "select_n", "reduce_max", "reduce_min", "cummax", "cummin", "scatter-max", "scatter-min"),
    *("reduce_window_max", "reduce_window_min", "sort", "top_k", "gather", "dynamic_slice", "pad", "concatenate"),
    "convert_element_type",
}


def _is_float(var: Var) -> bool:
    return jax.dtypes.issubdtype(var.aval.dtype, np.inexact)


class Graph:
    """A flat program, with its equations by number."""

    def __init__(self, program: Program) -> None:
        self.program, self.eqns = program, program.eqns
        self.results = set(variables(program.outputs))
        self.home = {var: number for number, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.readers: dict[Var, list[tuple[int, int]]] = {}
        for number, eqn in enumerate(self.eqns):
            for position, atom in enumerate(eqn.invars):
                if isinstance(atom, Var):
                    self.readers.setdefault(atom, []).append((number, position))
        self.axes = functools.cache(lambda number: axes.of(self.eqns[number]))
        self.work = functools.cache(lambda number: work.of_equation(self.eqns[number]))
        self.matched = functools.cache(self._matched)

    def _selected_from(self, var: Var) -> set[Var]:
        found = [var] if var in self.home and _is_float(var) else []
        for value in found:
            eqn = self.eqns[self.home[value]]
            if eqn.primitive.name in _SELECTIONS and len(found) < MAX_SELECTIONS:
                found += [v for v in variables(eqn.invars) if v in self.home and _is_float(v) and v not in found]
        return set(found)

    def _matched(self, number: int) -> set[Var]:
        """If an equation compares a value with some of its own elements, the values through which those pass.

        The gradient of a maximum does, and so does a threshold from `top_k`. A second computation of the value may
        round differently, and would then match nothing. Equality is taken for such a test wherever its sides are from.
        """
        name, operands = self.eqns[number].primitive.name, variables(self.eqns[number].invars)
        if name not in _COMPARISONS or len(set(operands)) < 2:
            return set()
        left, right = map(self._selected_from, operands)
        return left | right if name in ("eq", "ne") or not left.isdisjoint(right) else set()

    def is_compared(self, var: Var) -> bool:
        return any(self.matched(number) for number, _ in self.readers.get(var, ()))
