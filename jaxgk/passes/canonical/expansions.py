"""Inlines calls, and the primitives that can be said in others which have index rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxgk import compat
from jaxgk.graph.inline import Inliner, is_identity
from jaxgk.graph.program import Program, bodies, trace
from jaxgk.ops import registry
from jaxgk.ops.accumulations import COMBINERS, SCATTERS
from jaxgk.ops.atoms import Atom, shape, size, variables
from jaxgk.ops.table import INDEXED, VIEWS
from jaxgk.passes.canonical import cumulative, enclosed, nibbles, order, products, sampling, windows
from jaxgk.passes.context import Context
from jaxgk.planning import work


def _into_index_rules(eqn: JaxprEqn, context: Context) -> Callable[..., Any] | None:
    """XLA is better off with the primitive itself, so these are for equations that are likely to end in a kernel."""
    found = sampling.expansion(eqn) or compat.elementwise_lowering(eqn)
    if not found and not context.table_refusal(eqn.primitive.name, "reduce_sum"):
        found = (
            order.expansion(eqn) if order.is_by_counting(eqn) else windows.expansion(eqn) or cumulative.expansion(eqn)
        )
    if context.is_enclosed or context.options.backend == "kernels":
        return found
    return found if found and work.repays_a_call([eqn], context.call_cost, context.target) else None


def _of_whole_array(scatter: JaxprEqn) -> Callable[..., Any] | None:
    """`x.at[:]` has no indices."""
    name, how = scatter.primitive.name, SCATTERS[scatter.primitive.name]
    if name == "dynamic_update_slice" or scatter.invars[2].aval != scatter.invars[0].aval:
        return None
    if how == "set":
        return None if scatter.params["update_jaxpr"] else lambda _, __, updates, **___: updates
    combiner = lax.sub if name == "scatter-sub" else COMBINERS[how]
    return (
        None if scatter.invars[0].aval.dtype == bool else lambda operand, _, updates, **__: combiner(operand, updates)
    )


def _expansion(eqn: JaxprEqn, context: Context) -> Callable[..., Any] | None:
    """A function of the equation's operands and parameters that computes its results, if that is better."""
    name = eqn.primitive.name
    if context.is_enclosed and (found := enclosed.expansion(eqn, context.target.name)):
        return found
    if context.target.has_product_kernels and not context.no_kernels:
        if name == "empty" and eqn.params["out_sharding"] is None and (found := enclosed.of_empty(eqn)):
            return found
        if found := nibbles.expansion(eqn):
            return found if work.repays_a_call([eqn], context.call_cost, context.target) else None
        if found := products.expansion(eqn, context.is_enclosed):
            return found
    if name in INDEXED:
        return _of_whole_array(eqn) if name in SCATTERS and not size(eqn.invars[1]) else None
    if eqn.primitive in registry.EXPANSIONS:
        return registry.EXPANSIONS[eqn.primitive] if not eqn.effects and context.admits_registered(name) else None
    if context.target.indexes_freely and not context.no_kernels and (found := _into_index_rules(eqn, context)):
        return found
    if eqn.effects or name in context.options.disable_cluster_ops:
        return None
    return compat.sparse_expansion(name) or compat.foreign_lowering(eqn, context.target.name)


class _Expander(Inliner):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self._computed = context, set[Atom]()

    def _by_pieces(self, eqn: JaxprEqn) -> Callable[..., Any] | None:
        """XLA copies stored pieces as fast, and a tile can run through its concatenation but not through updates."""
        context, is_view = self.context, eqn.primitive.name in VIEWS
        if not is_view or not self._computed.isdisjoint(variables(eqn.invars)):
            self._computed.update(eqn.outvars)
        found = enclosed.of_many_pieces(eqn) if context.target.manages_memory and not context.no_kernels else None
        if not found or context.options.memory_limit is not None or context.table_refusal(eqn.primitive.name):
            return None
        is_long = work.repays_a_call([eqn], context.call_cost * len(eqn.invars) / 2, context.target)
        return found if is_long and self._computed.issuperset(variables(eqn.invars)) else None

    def add(self, eqn: JaxprEqn, original: JaxprEqn) -> Sequence[Atom]:
        name = eqn.primitive.name
        if is_identity(eqn):
            return eqn.invars
        if name == "optimized":
            return self._nested(eqn)
        if self.context.is_enclosed and (name == "remat2" or (name == "cond" and isinstance(eqn.invars[0], Literal))):
            body = bodies(eqn)[int(eqn.invars[0].val) if name == "cond" else 0]
            return self.inline(body, eqn.invars[name == "cond" :], eqn, has_lines=True)
        if name == "scan" and eqn.params["length"] == 1 and compat.has_only_arrays(bodies(eqn)[0].inputs, [eqn]):
            return self._only_step(eqn)
        # The original's results say which of them are unread.
        meaning = self._by_pieces(eqn) or _expansion(eqn.replace(outvars=original.outvars), self.context)
        if meaning is None:
            return super().add(eqn, eqn)
        with eqn.ctx.manager:
            avals = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
            piece = trace(functools.partial(meaning, **eqn.params), *avals)
        got, wanted = ([(a.aval.shape, a.aval.dtype.name) for a in atoms] for atoms in (piece.outputs, eqn.outvars))
        if got != wanted and eqn.primitive in registry.EXPANSIONS:
            raise TypeError(f"The function registered for {name} returns {got}, but the primitive returns {wanted}.")
        if got != wanted or not compat.has_only_arrays(piece.inputs, piece.eqns):
            return super().add(eqn, eqn)
        return self.inline(piece, eqn.invars, eqn)

    def _only_step(self, scan: JaxprEqn) -> Sequence[Atom]:
        fixed, count = compat.scan_counts(scan)
        slices = [self.call(lax.reshape, [xs], shape(xs)[1:], origin=scan) for xs in scan.invars[fixed + count :]]
        ends = self.inline(bodies(scan)[0], [*scan.invars[: fixed + count], *slices], scan, has_lines=True)
        return [*ends[:count], *(self.call(lax.reshape, [y], (1, *shape(y)), origin=scan) for y in ends[count:])]

    def _nested(self, eqn: JaxprEqn) -> Sequence[Atom]:
        """An optimized function inside another is planned by itself if it has options of its own."""
        outer = self.context.options
        options = outer.overridden_by(eqn.params["options"])
        if options == outer:
            return self.inline(Program.of(eqn.params["jaxpr"]), eqn.invars, eqn, has_lines=True)
        return super().add(eqn.replace(params=eqn.params | {"options": options}), eqn)


def inline(program: Program, context: Context) -> Program:
    return _Expander(context).flattened(program)
