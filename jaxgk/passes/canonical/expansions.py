"""Inlines calls, and the primitives that can be said in others which have index rules."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgk import compat
from jaxgk.graph.inline import Inliner, is_identity
from jaxgk.graph.program import Program, trace
from jaxgk.loops.expr import F32, F64
from jaxgk.ops import registry
from jaxgk.ops.atoms import Atom, size
from jaxgk.ops.table import INDEXED
from jaxgk.passes.canonical import cumulative, windows
from jaxgk.passes.context import Context
from jaxgk.planning.profit import SMALLEST


def _counters(*, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    """The high and the low word of each element's position."""
    return [lax.full(shape, 0, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)]


def _for_sampling(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """Threefry hashes each element's position, so its bits can be made wherever they are needed."""
    name = eqn.primitive.name
    if name == "random_bits":
        return compat.random_bits if str(eqn.invars[0].aval.dtype) == "key<fry>" else None
    if name == "iota_2x32_shape":
        return _counters if all(value is None for key, value in eqn.params.items() if key != "shape") else None
    if name == "erf_inv":
        return compat.erf_inv if eqn.outvars[0].aval.dtype in (F32, F64) else None
    return compat.threefry if name == "threefry2x32" else None


def _expansion(eqn: JaxprEqn, context: Context) -> Callable[..., Any] | None:
    """A function of the equation's operands and parameters that computes its results, if that is better."""
    name = eqn.primitive.name
    if eqn.primitive in registry.EXPANSIONS:
        return registry.EXPANSIONS[eqn.primitive] if not eqn.effects and context.admits_registered(name) else None
    if context.target.indexes_freely and not context.no_kernels:
        if (sampling := _for_sampling(eqn)) and SMALLEST <= size(eqn.outvars[0]) < 2**31:
            return sampling
        if (sliding := windows.expansion(eqn) or cumulative.expansion(eqn)) and not context.table_refusal(
            name, "reduce_sum"
        ):
            is_worth_it = context.options.backend == "kernels" or max(map(size, eqn.invars)) >= SMALLEST
            return sliding if is_worth_it else None
    return compat.sparse_expansion(name)


class _Expander(Inliner):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def add(self, eqn: JaxprEqn, original: JaxprEqn) -> Sequence[Atom]:
        if is_identity(eqn):
            return eqn.invars
        if eqn.primitive.name == "optimized":
            return self._nested(eqn)
        meaning = None if eqn.primitive.name in INDEXED else _expansion(eqn, self.context)
        if meaning is None:
            return super().add(eqn, eqn)
        with eqn.ctx.manager:
            avals = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
            piece = trace(functools.partial(meaning, **eqn.params), *avals)
        got, wanted = ([(a.aval.shape, a.aval.dtype.name) for a in atoms] for atoms in (piece.outputs, eqn.outvars))
        if got != wanted:
            name = eqn.primitive.name
            raise TypeError(f"The function registered for {name} returns {got}, but the primitive returns {wanted}.")
        return self.inline(piece, eqn.invars, eqn)

    def _nested(self, eqn: JaxprEqn) -> Sequence[Atom]:
        """An optimized function inside another is planned by itself if it has options of its own."""
        outer = self.context.options
        options = outer.overridden_by(eqn.params["options"])
        if options == outer:
            return self.inline(Program.of(eqn.params["jaxpr"]), eqn.invars, eqn, has_lines=True)
        return super().add(eqn.replace(params=eqn.params | {"options": options}), eqn)


def inline(program: Program, context: Context) -> Program:
    return _Expander(context).flattened(program)
