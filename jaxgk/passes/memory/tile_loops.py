"""Writes a region's loops: each step runs the region's own equations on one tile."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.barriers import after, unfilled
from jaxgk.graph.program import Program, shape, splice, trace
from jaxgk.loops.expr import DTYPES, HALVES, identity
from jaxgk.ops import axes
from jaxgk.ops.accumulations import COMBINERS
from jaxgk.passes.memory.region import Loop, Region

_SCOPE = "jaxgk_tiles"
MAX_TIES = 8


def is_tile_loop(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "scan" and str(eqn.source_info.name_stack).endswith(_SCOPE)


def operands(region: Region, loop: Loop) -> list[tuple[Var, int | None]]:
    """What a loop reads from outside, each with the dimension along which it takes tiles of it."""
    found: dict[tuple[Var, int | None], None] = {}
    made: set[tuple[Var, int | None]] = set()
    for number in loop.members:
        eqn, axis = region.graph.eqns[number], region.axes[number]
        reads = zip(eqn.invars, axis.operands, strict=True)
        found.update(dict.fromkeys(read for read in reads if not isinstance(read[0], Literal) and read not in made))
        made.update(entry for entry in zip(eqn.outvars, axis.results, strict=True) if entry[1] is not None)
    return list(found)


class _Body:
    def __init__(self, region: Region, loop: Loop, wholes: dict[Var, Any]) -> None:
        self.region, self.loop, self.wholes = region, loop, wholes
        self.operands = operands(region, loop)
        # XLA would run a bare fill first, and hold the results of all loops at once.
        tiled = [var for var, d in self.operands if d is not None and var.aval.dtype in DTYPES]
        latest = sorted(tiled, key=lambda var: region.graph.home.get(var, -1))[-MAX_TIES:]
        self.waited_for = [wholes[var] for var in latest]

    def _origin(self, var: Var) -> tuple[JaxprEqn, axes.Axis]:
        number = self.region.graph.home[var]
        return self.region.graph.eqns[number], self.region.axes[number]

    def initial(self, var: Var) -> Any:
        (eqn, axis), dtype = self._origin(var), var.aval.dtype
        if axis.combine == "scatter":
            return eqn.invars[0].val if isinstance(eqn.invars[0], Literal) else self.wholes[eqn.invars[0]]
        if axis.combine is None and dtype in DTYPES:
            return unfilled(var.aval, *self.waited_for)
        fill = (
            identity(axis.combine, dtype).constant if axis.combine and dtype in DTYPES else int(axis.combine == "mul")
        )
        start = lax.full((), fill, jnp.float32 if dtype in HALVES else dtype)
        return lax.broadcast(after(start, *self.waited_for) if self.waited_for else start, shape(var))

    def step(self, start: Any, length: int, carry: Sequence[Any]) -> list[Any]:
        """`start` and `length` count pieces, of which a dimension has `region.count`."""
        count, totals = self.region.count, dict(zip(self.loop.outputs, carry, strict=True))

        def scale(var: Var, dimension: int) -> int:
            return shape(var)[dimension] // count

        tiles = {
            (var, d): self.wholes[var]
            if d is None
            else lax.dynamic_slice_in_dim(
                self.wholes[var], start * scale(var, d), length * scale(var, d), d, allow_negative_indices=False
            )
            for var, d in self.operands
        }
        for number in self.loop.members:
            eqn, axis = self.region.graph.eqns[number], self.region.axes[number]
            args = [
                a.val if isinstance(a, Literal) else tiles[a, d] for a, d in zip(eqn.invars, axis.operands, strict=True)
            ]
            first, along = eqn.outvars[0], axis.results[0]
            if axis.combine == "scatter":
                args[0] = totals[first]
            dims = tuple(length * scale(first, d) if d == along else n for d, n in enumerate(shape(first)))
            params = axes.params_of_piece(eqn, axis, [jnp.shape(arg) for arg in args], dims)
            with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
                if eqn.primitive.name == "iota" and along is not None and along == params["dimension"]:
                    results = axes.iota_from(start * scale(first, along), first.aval.dtype, dims, along)
                else:
                    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
                results = results if eqn.primitive.multiple_results else [results]
                for var, d, tile in zip(eqn.outvars, axis.results, results, strict=True):
                    tiles[var, d] = tile if d is not None else self.wholes.get(var)
                    if var in totals and d is not None:
                        totals[var] = lax.dynamic_update_slice_in_dim(
                            totals[var], tile, start * scale(var, d), d, allow_negative_indices=False
                        )
                    elif var in totals and axis.combine:
                        is_passed_on = axis.combine == "scatter"
                        totals[var] = (
                            tile
                            if is_passed_on
                            else COMBINERS[axis.combine](totals[var], tile.astype(totals[var].dtype))
                        )
        return list(totals.values())


def _equations(region: Region, loop: Loop, length: int) -> list[JaxprEqn]:
    inputs = list(dict.fromkeys(var for var, _ in operands(region, loop)))
    steps, rest = divmod(region.count, length)

    def run(*arrays: Any) -> list[Any]:
        body = _Body(region, loop, dict(zip(inputs, arrays, strict=True)))
        starts = jnp.int32(0), [body.initial(var) for var in loop.outputs]
        with jax.named_scope(_SCOPE):
            (_, totals), _ = lax.scan(
                lambda c, _: ((c[0] + length, body.step(c[0], length, c[1])), None), starts, length=steps
            )
        totals = body.step(jnp.int32(steps * length), rest, totals) if rest else totals
        return [
            lax.convert_element_type(total, var.aval.dtype) for total, var in zip(totals, loop.outputs, strict=True)
        ]

    with source_info_util.user_context(region.graph.eqns[loop.members[-1]].source_info.traceback):
        piece = trace(run, (var.aval for var in inputs))
    return splice(piece, inputs, loop.outputs, None)


def tiled(region: Region, length: int) -> Program:
    """The program with the region's loops, whose tiles are `length` pieces long."""
    eqns, loops = region.graph.eqns, {loop.time: loop for loop in region.loops}
    by_time: dict[int, list[JaxprEqn]] = {time: _equations(region, loop, length) for time, loop in loops.items()}
    for number, time in enumerate(region.times):
        if time % 2 == 0:
            by_time.setdefault(time, []).append(eqns[number])
    return region.graph.program.with_eqns(eqn for time in sorted(by_time) for eqn in by_time[time]).pruned()
