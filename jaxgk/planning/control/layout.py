"""Which dimension of each array lies along the vectors. Arrays that meet element by element agree on it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.merge_graph import MergeGraph
from jaxgk.loops.index import LANES, SHORT
from jaxgk.ops import accumulations
from jaxgk.ops.accumulations import REDUCTIONS, SCATTERS
from jaxgk.ops.atoms import Atom, nbytes, shape, size, variables
from jaxgk.ops.pairs import is_pair
from jaxgk.ops.table import ELEMENTWISE, INDEXED, VIEWS
from jaxgk.planning import cost, matmul
from jaxgk.planning.control import blocks
from jaxgk.planning.control.blocks import Item
from jaxgk.planning.statements import Layout
from jaxgk.planning.targets import Target

LEAST_USES = 3  # of each element of an operand or result, to repay copying it into another order


def _filling(extent: int, is_summed: bool = False) -> float:
    """The share of the lanes that do useful work along an axis. Summing across them takes a few vectors' time."""
    return 1 / LANES if extent <= SHORT else extent / LANES / (-(-extent // LANES) + 3 * is_summed)


def _domain(eqn: JaxprEqn) -> tuple[Sequence[int], Sequence[int]]:
    """The extents that an equation runs over, and which of them are summed."""
    name = eqn.primitive.name
    if name in REDUCTIONS:
        return (space := accumulations.domain(eqn)).shape, space.reduced
    return shape(accumulations.updates_of(eqn) if name in SCATTERS else eqn.outvars[0]), ()


def _along(eqn: JaxprEqn) -> Iterator[tuple[Atom, list[float]]]:
    """The arrays of which an equation prefers some dimensions, with how well each would suit it."""
    name = eqn.primitive.name
    if name == "dot_general":
        space = accumulations.domain(eqn)
        for atom, places in zip(eqn.invars, space.operands, strict=True):
            yield atom, [1 if place in space.kept else _filling(space.shape[place], True) for place in places]
    elif name in ("slice", "dynamic_slice", "dynamic_update_slice"):
        yield eqn.invars[0], [float(extent > 1) for extent in _domain(eqn)[0]]
    elif name == "gather" or name in SCATTERS:
        collapsed = eqn.params["dimension_numbers"][1]
        widths = eqn.params.get("slice_sizes") or shape(eqn.invars[0])
        is_batch = eqn.params["dimension_numbers"][3].__contains__
        yield eqn.invars[0], [float(is_batch(d) or (d not in collapsed and n > 1)) for d, n in enumerate(widths)]


def _groups(items: Sequence[Item]) -> dict[Var, int]:
    numbers: dict[Var, int] = {}
    tied: list[Sequence[Var]] = []
    for item, _ in blocks.weighted(items):
        if not isinstance(item, JaxprEqn):
            tied += blocks.joined(item)
            continue
        name, result, operands = item.primitive.name, item.outvars[0], variables(item.invars)
        alike = operands if name in ELEMENTWISE or name == "broadcast_in_dim" else operands[: name in SCATTERS]
        tied += [[result, *(var for var in alike if shape(var) == shape(result))]]
        tied += [[var] for var in (*operands, *item.outvars)]
    for var in (var for group in tied for var in group):
        numbers.setdefault(var, len(numbers))
    graph = MergeGraph([()] * len(numbers))
    for first, *others in tied:
        for other in others:
            graph.merge(numbers[first], numbers[other])
    return {var: graph.find(number) for var, number in numbers.items()}


class _Votes:
    def __init__(self, items: Sequence[Item], cache_bytes: int) -> None:
        self.groups, self.cache_bytes = _groups(items), cache_bytes
        self.by_extent, self.uses = defaultdict[int, float](float), defaultdict[int, float](float)
        self.by_dimension = defaultdict[int, defaultdict[int, float]](lambda: defaultdict(float))
        self.fixed: set[int] = set()  # the groups that have to be in row-major order
        for eqn, weight in blocks.weighted(items):
            if isinstance(eqn, JaxprEqn):
                self._count(eqn, weight)

    def _count(self, eqn: JaxprEqn, weight: float) -> None:
        name, (extents, summed) = eqn.primitive.name, _domain(eqn)
        groups, work = {self.groups[v] for v in variables([*eqn.invars, *eqn.outvars])}, weight * math.prod(extents)
        is_full = name == "dot_general" and matmul.is_full(eqn)
        if is_full and max(map(nbytes, (*eqn.invars, *eqn.outvars))) > self.cache_bytes // 2:
            self.fixed |= groups  # it copies its panels from any order, so another would only add passes
        if name not in INDEXED:
            self.fixed |= groups if name not in ("unfilled", "conv_general_dilated") else set()
            return
        for group in groups if name != "broadcast_in_dim" or size(eqn.invars[0]) < size(eqn.outvars[0]) else ():
            self.uses[group] += work
        fillings = sorted((_filling(extent, d in summed), extent) for d, extent in enumerate(extents))
        for extent, filling in {extent: filling for filling, extent in fillings}.items() if name not in VIEWS else ():
            self.by_extent[extent] += work * cost.operation(name) * filling
        for atom, shares in _along(eqn):
            for dimension, share in enumerate(shares if isinstance(atom, Var) else ()):
                self.by_dimension[self.groups[atom]][dimension] += work * share

    def _is_used(self, var: Var, dimension: int) -> bool:
        votes = self.by_dimension[self.groups[var]]
        return 4 * votes[dimension] >= max(votes.values())

    def is_fair(self, var: Var) -> bool:
        """Whether row-major order serves an array nearly as well as any."""
        return self._is_used(var, len(shape(var)) - 1) and _filling(shape(var)[-1], True) > 0.7

    def fastest(self, var: Var) -> int:
        dims, votes = shape(var), self.by_dimension[self.groups[var]]

        def merit(d: int) -> tuple:
            return dims[d] > 1, self._is_used(var, d), self.by_extent[dims[d]] * (dims[d] > SHORT), votes[d], d

        return max(range(len(dims)), key=merit)


def choose(items: Sequence[Item], outer: Sequence[Var], target: Target) -> dict[Var, Layout]:
    """The layouts that are not row-major. `outer` are the copies of the kernel's operands and results."""
    votes, room = _Votes(items, target.cache_bytes), target.tile_bytes
    for var in sorted(outer, key=nbytes):
        if var in votes.groups and shape(var):
            is_changed = is_pair(var.aval.dtype) or math.prod(shape(var)[votes.fastest(var) + 1 :]) > 1
            is_repaid = votes.uses[votes.groups[var]] >= LEAST_USES * size(var) and 2 * nbytes(var) <= room
            is_repaid &= nbytes(var) <= target.cache_bytes // 2 or not votes.is_fair(var)
            votes.fixed |= set() if is_repaid or not is_changed else {votes.groups[var]}
            room -= nbytes(var) * (is_changed and is_repaid)
    layouts = {}
    for var in (var for var, group in votes.groups.items() if shape(var) and group not in votes.fixed):
        rank, fastest = len(shape(var)), votes.fastest(var)
        order, extent = (
            (*[rank] * is_pair(var.aval.dtype), *(d for d in range(rank) if d != fastest), fastest),
            shape(var)[fastest],
        )
        # A load that spans two recent stores has to wait for them, so short rows get whole vectors to themselves.
        is_padded = SHORT < extent < min(size(var) * (1 + is_pair(var.aval.dtype)), 2 * LANES) and size(var) <= LANES**2
        layouts[var] = Layout(order, 1 << (extent - 1).bit_length() if is_padded else extent)
    return layouts
