"""Gives results the buffers of operands that are done with, and makes kernels wait where order matters.

XLA orders equations by their data alone. It would copy an operand that an unrelated equation may yet read, and it
starts whatever is ready, however long the result then has to wait in memory.
"""

import bisect
import heapq

from jax.extend.core import JaxprEqn, Var

from jaxgk import compat
from jaxgk.graph.barriers import after, tied
from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.liveness import Buffers
from jaxgk.graph.program import Program, Writer
from jaxgk.loops.expr import DTYPES
from jaxgk.ops import table
from jaxgk.ops.atoms import nbytes, size, variables
from jaxgk.passes.context import Context
from jaxgk.planning.materialize import is_sparse_update

SEARCH = 64  # equations that are followed to see that one already waits for another
Pair = tuple[Var, Var]  # an operand, and the result that gets its buffer


def _planned(eqn: JaxprEqn) -> Kernel | None:
    return Kernel.of(eqn) if is_kernel(eqn) and Kernel.of(eqn).plan else None


def _can_overwrite(kernel: Kernel, source: Var, result: Var, context: Context) -> bool:
    assert kernel.plan
    if (size(source), source.aval.dtype) != (size(result), result.aval.dtype) or source not in kernel.buffers:
        return False
    pair = kernel.buffers[source], kernel.buffers[result]
    return kernel.plan.body.can_overwrite(*pair, context.target.local_bytes)


class _Reuse:
    """Which operand's buffer each result of a generated kernel gets."""

    def __init__(self, program: Program, buffers: Buffers, context: Context) -> None:
        self.buffers, self.context = buffers, context
        self.born = {var: position for position, eqn in enumerate(program.eqns) for var in eqn.outvars}
        # The input in whose buffer each value should be.
        self.home = {end: source for source in context.owned if (end := buffers.destination(source)) in self.born}
        self.home |= {source: source for source in self.home.values()}
        self.pairs: dict[int, list[Pair]] = {}
        for position in reversed(range(len(program.eqns))):
            if (kernel := _planned(program.eqns[position])) and context.target.manages_memory:
                self.pairs[position] = self._of(kernel, position)

    def _suits(self, source: Var, result: Var) -> bool:
        root, home = self.buffers.root(source), self.home.get(result)
        if home is None or root in self.home:
            return self.home.get(root) is home
        # On its way to an input's buffer, a value can only be there once that input is done with.
        return root in self.born and max(self.buffers.readers[home], default=-1) <= self.born[root]

    def _of(self, kernel: Kernel, position: int) -> list[Pair]:
        if kernel.holds_loops:
            return [(source, result) for result, source in kernel.aliases.items()]
        accumulated = {result: operand for operand, result, _ in kernel.accumulators}
        free = [var for var in kernel.inputs if self.buffers.is_last_read(var, position)]
        free = sorted(
            set(free) - set(accumulated.values()), key=lambda v: (self.buffers.root(v) not in self.home, free.index(v))
        )
        pairs = []
        for result in kernel.outputs:
            fitting = (source for source in free if self._suits(source, result))
            source = accumulated.get(result) or next(
                (source for source in fitting if _can_overwrite(kernel, source, result, self.context)), None
            )
            if source is None:
                continue
            if result in self.home:
                self.home.setdefault(self.buffers.root(source), self.home[result])
            if result not in accumulated:
                free.remove(source)
                pairs.append((source, result))
        return pairs


class _Order:
    def __init__(self, program: Program, buffers: Buffers) -> None:
        self.eqns, self.buffers = program.eqns, buffers

    def link(self, earlier: int, later: int) -> Var | None:
        """A value that comes of one equation and outlives a later one, unless that one waits for the first already."""
        pending, seen, found = [-earlier], {earlier}, list[Var]()
        while pending and not (found and len(seen) > SEARCH):
            for var in self.eqns[-heapq.heappop(pending)].outvars:
                readers = self.buffers.readers[var]
                if later in readers:
                    return None
                found += [var] if readers and readers[-1] > later and var.aval.dtype in DTYPES and size(var) else []
                for reader in (reader for reader in readers if reader < later and reader not in seen):
                    seen.add(reader)
                    heapq.heappush(pending, -reader)
        return min(found, key=nbytes, default=None)

    def waits(self, earlier: list[int], later: int) -> list[Var]:
        """What an equation must wait for to run after some others. It is taken to do so."""
        waited = []
        for position in sorted(earlier, reverse=True):
            if position < later and (var := self.link(position, later)):
                bisect.insort(self.buffers.readers[var], later)
                waited.append(var)
        return waited


def _waiting(eqn: JaxprEqn, waited: list[Var]) -> list[JaxprEqn]:
    """An equation of XLA's waits through its smallest operand."""
    operands = [var for var in variables(eqn.invars) if var.aval.dtype in DTYPES and size(var)]
    if is_kernel(eqn):
        return [Kernel.of(eqn).replace(after=tuple(waited)).equation()]
    if not operands:
        return [eqn]
    writer, smallest = Writer(eqn), min(operands, key=nbytes)
    late = writer.call(_tied if is_sparse_update(eqn) else after, [smallest, *waited])
    return [*writer.eqns, eqn.replace(invars=[late if atom is smallest else atom for atom in eqn.invars])]


def _tied(value: Var, *others: Var) -> Var:
    """Barriers are gone by the time that XLA decides on copies."""
    return tied(value, list(others), 0)


def _with_aliases(kernel: Kernel, pairs: list[Pair]) -> Kernel:
    assert kernel.plan
    aliases = tuple((kernel.buffers[source], kernel.buffers[result]) for source, result in pairs)
    return kernel if kernel.holds_loops else kernel.replace(plan=kernel.plan.replace(aliases=aliases))


def _is_held_back(eqn: JaxprEqn, buffers: Buffers, end: int, context: Context) -> bool:
    """Whether an equation's results are temporaries too large to be made any sooner than the program has them."""
    held = sum(nbytes(var) for var in eqn.outvars if buffers.readers[var][-1:] != [end])
    if _planned(eqn):
        return held > 2 * context.target.cache_bytes
    can_wait = compat.BARRIERS_HOLD or is_kernel(eqn) or eqn.primitive.name in table.ELEMENTWISE
    is_stored = eqn.primitive.name not in table.LAZY_IN_XLA | table.PLUMBING
    return context.strategy.orders and can_wait and is_stored and held > context.target.cache_bytes // 8


def in_place(program: Program, context: Context) -> Program:
    buffers, eqns = Buffers(program, context.owned), list[JaxprEqn]()
    reuse, order, previous = _Reuse(program, buffers, context), _Order(program, buffers), list[int]()
    for position, eqn in enumerate(program.eqns):
        kernel, pairs = _planned(eqn), reuse.pairs.get(position, [])
        # A wait costs the chance to run side by side, which is more than a small temporary is worth.
        pairs = [
            (source, result)
            for source, result in pairs
            if result in reuse.home
            or nbytes(source) > context.target.cache_bytes // 8
            or len(buffers.readers[buffers.root(source)]) == 1
        ]
        updated = (
            [operand for operand, _, fill in Kernel.of(eqn).accumulators if fill is None] if is_kernel(eqn) else []
        )
        updated += variables(eqn.invars[:1]) if is_sparse_update(eqn) else [source for source, _ in pairs]
        earlier = [reader for var in updated for reader in buffers.readers[buffers.root(var)] if reader < position]
        earlier = [reader for reader in earlier if kernel or _planned(program.eqns[reader])]
        earlier += previous if _is_held_back(eqn, buffers, len(program.eqns), context) else []
        waited = order.waits(earlier, position)
        if kernel and (pairs or waited):
            eqns.append(_with_aliases(kernel, pairs).replace(after=tuple(waited)).equation())
        else:
            eqns += _waiting(eqn, waited) if waited else [eqn]
        is_unfused = kernel or not (is_kernel(eqn) or eqn.primitive.name in table.FUSED_BY_XLA | table.PLUMBING)
        previous = [position] if is_unfused else previous
    return program.with_eqns(eqns)
