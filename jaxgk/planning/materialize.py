"""Which values of a cluster get an array of their own. Every other value is computed wherever it is read."""

import dataclasses
import typing
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph import origins
from jaxgk.graph.program import producers
from jaxgk.loops.index import SHORT
from jaxgk.ops import accumulations
from jaxgk.ops.accumulations import MAX_WRITTEN_OUT, REDUCTIONS, SCATTERS
from jaxgk.ops.atoms import Atom, nbytes, shape, size, variables
from jaxgk.ops.elementwise import LIBM
from jaxgk.ops.pairs import is_complex
from jaxgk.ops.rules import KEY_VIEWS
from jaxgk.ops.table import ELEMENTWISE, MOVES, RESHAPES, VIEWS
from jaxgk.planning import cost
from jaxgk.planning.cost import CostModel

MAX_OPERATIONS = 160  # in the expression of one element
MAX_REPEATED = {"large": 64, "small": 6}  # operations worth compiling twice to save an array of that size
Recompute = typing.Literal["all", "dense", "none"]  # "dense" leaves out what involves a gather


class Effort(NamedTuple):
    """What it takes to compute all of a value, or a part of that."""

    arithmetic: float
    traffic: float
    operations: int
    gathers: int = 0


@dataclasses.dataclass(slots=True)
class _Demand:
    """How a value is read."""

    readers: frozenset[Var] = frozenset()  # the stored values that it reaches
    forks: bool = False  # whether those part ways here, and not further down
    views: int = 0  # how many different rearrangements of it are read
    repeats: float = 1  # how often an element is read in ways that no loop can hoist


def fill_value(atom: Atom, made: dict[Var, JaxprEqn]) -> Literal | None:
    """The literal that fills an array, if there is one, and all its stored elements are the same."""
    while not isinstance(atom, Literal):
        if atom not in made or made[atom].primitive.name not in VIEWS - {"iota", *KEY_VIEWS}:
            return None
        atom = made[atom].invars[0]
    return None if is_complex(atom.aval.dtype) and atom.val != 0 else atom


def worth_writing_out(eqns: Sequence[JaxprEqn]) -> set[Var]:
    """The reductions that are cheaper as plain expressions: very short ones, and short ones over pairs."""
    source: dict[Var, int] = {}  # the size of the largest array that each value is computed from
    short = set()
    for eqn in eqns:
        name, result = eqn.primitive.name, eqn.outvars[0]
        largest = max([source.get(var) or size(var) for var in variables(eqn.invars)], default=1)
        if name in REDUCTIONS:
            is_over_pairs = accumulations.domain(eqn).terms <= MAX_WRITTEN_OUT and 4 * largest <= size(result)
            if is_over_pairs or is_written_out(eqn):
                short.add(result)
                source[result] = largest
        elif name != "gather" and name not in SCATTERS:
            source.update(dict.fromkeys(eqn.outvars, largest))
    return short


def is_written_out(reduction: JaxprEqn) -> bool:
    is_short = accumulations.domain(reduction).terms <= SHORT
    return origins.is_written_out(reduction) or is_short or accumulations.must_keep_order(reduction)


def is_accumulated(eqn: JaxprEqn) -> bool:
    """Whether an equation's terms meet in an array, in an order that its kernel chooses."""
    return eqn.primitive.name in SCATTERS or (eqn.primitive.name in REDUCTIONS and not is_written_out(eqn))


def _repeats(eqn: JaxprEqn, position: int) -> float:
    """How often an equation evaluates each element of an operand. Repeats along inner axes are hoisted."""
    name, operand, result = eqn.primitive.name, eqn.invars[position], eqn.outvars[0]
    if name == "dot_general":
        space = accumulations.domain(eqn)
        places, whole = space.operands[position], space.shape
    elif name == "broadcast_in_dim":
        places, whole = eqn.params["broadcast_dimensions"], shape(result)
    elif name in ELEMENTWISE and shape(operand) != shape(result):
        places, whole = tuple(range(len(shape(operand)))), shape(result)
    else:
        return size(result) / size(operand) if name in ("gather", "tile", "windows") and position == 0 else 1
    varying = [place for place, extent in zip(places, shape(operand), strict=True) if extent > 1]
    repeats = 1
    for dimension in range(max(varying, default=0)):
        repeats *= 1 if dimension in varying else whole[dimension]
    return repeats


def _demands(eqns: Sequence[JaxprEqn], stored: set[Var]) -> dict[Var, _Demand]:
    demands = {var: _Demand() for eqn in eqns for var in eqn.outvars}
    for eqn in reversed(eqns):
        name = eqn.primitive.name
        for result in eqn.outvars:
            after = demands[result]
            if result in stored:
                after = _Demand(frozenset({result}))
            readers = after.readers if len(after.readers) <= 8 else frozenset({result})
            for position, operand in enumerate(eqn.invars):
                demand = None if isinstance(operand, Literal) else demands.get(operand)
                if demand is None:
                    continue
                if not readers <= demand.readers:
                    demand.forks = not demand.readers <= readers or (name in VIEWS and after.forks)
                    demand.readers |= readers
                repeats = _repeats(eqn, position)
                if name in VIEWS:
                    demand.views += after.views if name in RESHAPES else max(after.views, 1)
                    repeats *= after.repeats
                elif name in ("gather", "pad", "concatenate", "dynamic_slice"):
                    demand.views += 1
                demand.repeats = max(demand.repeats, repeats)
    return demands


def _total(parts: dict[Any, Effort]) -> Effort:
    return Effort(*map(sum, zip(*parts.values(), strict=True))) if parts else Effort(0, 0, 0)


def _is_better_stored(value: Var, effort: Effort, demand: _Demand, recompute: Recompute, costs: CostModel) -> bool:
    if effort.operations > MAX_OPERATIONS:
        return True
    shared = demand.forks or demand.views > 1
    is_allowed = recompute == "all" or (recompute == "dense" and not effort.gathers)
    most = MAX_REPEATED["large" if nbytes(value) > costs.cache_bytes else "small"]
    if shared and (not is_allowed or effort.operations > most):
        return True
    again = effort.arithmetic * (demand.repeats - 1 + max(demand.views - 1, 0))
    if demand.forks:
        again += effort.arithmetic + effort.traffic
    return again > costs.keeping(nbytes(value)) + costs.launch


class _Efforts:
    """The effort of each value, in named parts so that what two operands share is counted once."""

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self.parts: dict[Var, dict[Any, Effort]] = {}

    def _of(self, var: Var) -> dict[Any, Effort]:
        parts = self.parts.get(var)
        return {var: Effort(size(var), self.costs.traffic(nbytes(var)), 1)} if parts is None else parts

    def add(self, eqn: JaxprEqn, result: Var) -> None:
        name, parts = eqn.primitive.name, {}
        for operand in variables(eqn.invars):
            parts.update(self._of(operand))
        if name in ELEMENTWISE:
            parts[result] = Effort(cost.operation("libm" if name in LIBM else name) * size(result), 0, 1)
        elif name not in RESHAPES:
            # Operands that are read at other indices share nothing with their other uses.
            before, terms, own = _total(parts), 1, 0.0
            if name in REDUCTIONS:
                terms = accumulations.domain(eqn).terms
                own = 2 * terms * size(result)
            elif name == "gather":
                own = self.costs.random_access * size(eqn.invars[1]) + 4 * size(result)
            operations = terms * (before.operations + (name not in VIEWS))
            parts = {
                result: Effort(before.arithmetic + own, before.traffic, operations, before.gathers + (name == "gather"))
            }
        self.parts[result] = parts


def efforts(eqns: Sequence[JaxprEqn], costs: CostModel) -> dict[Var, Effort]:
    """What it takes to compute each value from the equations' free variables."""
    known = _Efforts(costs)
    for eqn in eqns:
        for result in eqn.outvars:
            known.add(eqn, result)
    return {var: _total(parts) for var, parts in known.parts.items()}


def is_sparse_update(eqn: JaxprEqn) -> bool:
    """Whether a scatter changes so little of its operand that copying that would be most of its cost."""
    return eqn.primitive.name in SCATTERS and 2 * size(accumulations.updates_of(eqn)) <= size(eqn.outvars[0])


def _read_before_updates(eqns: Sequence[JaxprEqn], updated: Collection[Var]) -> set[Var]:
    """The small parts that are read of an array that is also updated. Once they are stored, it can be overwritten."""
    whole = {var: size(var) for eqn in eqns if is_sparse_update(eqn) for var in variables(eqn.invars[:1])}
    whole, parts = whole | {var: size(var) for var in updated}, set()
    for eqn in eqns if whole else ():
        for source in variables(eqn.invars[:1]):
            if source in whole and eqn.primitive.name in MOVES:
                if 2 * size(eqn.outvars[0]) <= whole[source]:
                    parts.update(eqn.outvars)
                elif eqn.primitive.name in VIEWS:
                    whole.update(dict.fromkeys(eqn.outvars, whole[source]))
    return parts


def _made_of_their_operand(eqns: Sequence[JaxprEqn], stored: set[Var]) -> set[Var]:
    """The updates that would read the array that they change, which would then have to be copied."""
    sparse = [(eqn.invars[0], accumulations.updates_of(eqn)) for eqn in eqns if is_sparse_update(eqn)]
    sources = {operand: {operand} for operand, _ in sparse if isinstance(operand, Var)}
    for eqn in eqns if sources else ():
        if found := {source for var in variables(eqn.invars) for source in sources.get(var, ())}:
            sources |= {var: found for var in eqn.outvars if var not in stored}
    return {new for old, new in sparse if isinstance(new, Var) and new is not old and old in sources.get(new, ())}


def updated_arrays(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """What scatters start from, unless it is a fill. They need it in memory."""
    made = producers(eqns)
    operands = variables([eqn.invars[0] for eqn in eqns if eqn.primitive.name in SCATTERS])
    return [var for var in operands if var in made and fill_value(var, made) is None]


def choose(
    eqns: Sequence[JaxprEqn],
    outputs: Collection[Var],
    recompute: Recompute,
    costs: CostModel,
    updated: Collection[Var] = (),
) -> set[Var]:
    """The values to store. They include each one that would be computed twice and may not be.

    Something else overwrites the `updated` ones.
    """
    stored = {*outputs, *_read_before_updates(eqns, updated), *updated_arrays(eqns)}
    stored.update(eqn.outvars[0] for eqn in filter(is_accumulated, eqns))
    demands, known = _demands(eqns, stored), _Efforts(costs)
    for eqn in eqns:
        is_view = eqn.primitive.name in VIEWS
        for result in eqn.outvars:
            if result in stored:
                continue
            known.add(eqn, result)
            if not is_view and _is_better_stored(
                result, _total(known.parts[result]), demands[result], recompute, costs
            ):
                stored.add(result)
                del known.parts[result]
    return stored | _made_of_their_operand(eqns, stored)
