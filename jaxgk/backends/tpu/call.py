"""A sweep as one `pallas_call`."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgk.backends import arrays as on_arrays
from jaxgk.backends.tpu import tiles
from jaxgk.graph.barriers import after, tied
from jaxgk.loops import index as ix
from jaxgk.loops.expr import BOOL, I32, Expr, held_as, identity, select
from jaxgk.loops.index import Buffer
from jaxgk.loops.plan import Plan, Sweep
from jaxgk.loops.statement import Statement
from jaxgk.options import Options

_COMBINE: dict[str, Any] = {"add": jnp.add, "max": jnp.maximum, "min": jnp.minimum}
_REDUCE: dict[str, Any] = {"add": jnp.sum, "max": jnp.max, "min": jnp.min}


def device_refusal(_: Sequence[Any] = ()) -> None:
    """Every TPU takes these kernels."""


def refusal(sweep: Sweep, options: Options) -> str | None:
    try:
        tiles.tile(sweep)
    except tiles.Refused as reason:
        return str(reason)
    return None


class _Call:
    """The operands of the call, each with its block, and the body that reads them."""

    def __init__(self, plan: Plan, arrays: dict[Buffer, Any]) -> None:
        # Pallas takes a while to import, and CPU users never need it.
        from jax.experimental import pallas
        from jax.experimental.pallas import tpu

        self.pl, self.tpu = pallas, tpu
        sweep, tiling = plan.body, tiles.tile(plan.body)
        self.plan, self.tiling, self.arrays = plan, tiling, arrays
        self.steps = [
            -(-axis.extent // side) for axis, side in zip((tiling.row, tiling.column), tiling.block, strict=True)
        ]
        self.operands: dict[Any, tuple[Any, Any]] = {}
        for node in tiling.arrays:
            is_plain = tiles.is_plain(node.args[0], node.attr, tiling.row, tiling.column)
            array = arrays[node.attr] if is_plain else self._outside(node)
            array = array.astype(I32) if array.dtype == BOOL else array
            self.operands[node] = array.reshape(tiling.shape(node.axes)), self._block(node.axes)
        for node in tiling.gathers:
            self.operands[node] = self._table(arrays[node.attr], node.args[0])
            self._add_indices((node, "rows"), node.args[0], node.attr, None)
        self.results = {d: self._result(d) for d in sweep.statements if d.buffer in sweep.outputs}

    def _outside(self, node: Expr) -> Any:
        """A value of one axis at most, worked out by XLA."""
        tiling = self.tiling
        known = {
            axis: lax.broadcasted_iota(I32, tiling.shape(axis.axes), n)
            for n, axis in enumerate((tiling.row, tiling.column))
            if axis.axes
        }

        def load(source: Expr, offset: Any, _: Any) -> Any:
            return self.arrays[source.attr].ravel().at[offset].get(mode="clip").astype(source.dtype)

        return jnp.broadcast_to(on_arrays.evaluate([node], known, jnp, load)[0], tiling.shape(node.axes))

    def _grid_order(self, pair: Any) -> tuple:
        return tuple(pair[::-1] if self.tiling.rows_are_inner else pair)

    def _block(self, axes: frozenset) -> Any:
        moves = [axis in axes for axis in (self.tiling.row, self.tiling.column)]

        def where(*step: Any) -> tuple:
            return tuple(at if moving else 0 * at for at, moving in zip(self._grid_order(step), moves, strict=True))

        return self.pl.BlockSpec(self.tiling.block_shape(axes), where)

    def _table(self, array: Any, offset: ix.Index) -> tuple[Any, Any]:
        table = array.reshape(-1, self.tiling.shape(offset.axes)[1])
        return table, self.pl.BlockSpec(table.shape, lambda i, j: (0 * i, 0 * j))

    def _add_indices(self, key: Any, offset: ix.Index, buffer: Buffer, guard: Expr | None) -> None:
        """Each row's place in a table, in scalar memory. A scatter's is -1 where it is dropped."""
        row, height = tiles.table_row(offset, buffer, self.tiling.column), self.tiling.block[0]
        assert row is not None
        value = ix.as_value(row, I32) if guard is None else select(guard, ix.as_value(row, I32), -1)
        indices = jnp.broadcast_to(self._outside(value).ravel(), self.tiling.row.extent)
        indices = (
            indices if guard is not None else indices.clip(0, buffer.size // self.tiling.shape(offset.axes)[1] - 1)
        )
        padded = jnp.pad(indices, (0, self.steps[0] * height - len(indices)), constant_values=-(guard is not None))
        block = self.pl.BlockSpec((None, 1, height), lambda j, i: (i, 0 * j, 0 * j), memory_space=self.tpu.SMEM)
        self.operands[key] = padded.reshape(-1, 1, height), block

    def _initial(self, statement: Statement) -> Any:
        buffer = statement.buffer
        start = (
            identity(str(statement.combine), buffer.dtype) if statement.start is None else self.plan.start(statement)
        )
        if not isinstance(start, Buffer):
            return jnp.full(buffer.size, start.constant, buffer.dtype)
        is_late = start != statement.start and start not in self.plan.pooled and self.operands
        return tied(self.arrays[start], [next(iter(self.operands.values()))[0]], 0) if is_late else self.arrays[start]

    def _result(self, whole: Statement) -> tuple[Any, Any]:
        statement, buffer = self.tiling.statements[whole], whole.buffer
        axes = statement.offset.axes
        if whole.combine is None:
            return jax.ShapeDtypeStruct(self.tiling.shape(axes), buffer.dtype), self._block(axes)
        initial = self._initial(whole)
        if not whole.scatters:
            # The interpreter cannot alias an array that ends in a partial block.
            shape, block = self.tiling.shape(axes), self.tiling.block_shape(axes)
            padded = jnp.pad(initial.reshape(shape), [(0, -n % side) for n, side in zip(shape, block, strict=True)])
            self.operands[whole] = padded, self._block(axes)
        else:
            self.operands[whole] = self._table(initial, statement.offset)
            self._add_indices((whole, "rows"), statement.offset, buffer, statement.guard)
        array, block = self.operands[whole]
        return jax.ShapeDtypeStruct(array.shape, array.dtype), block

    def _scatter(self, whole: Statement, value: Any, rows: Any, out: Any, scratch: Any) -> None:
        updates = scratch.at[:, : out.shape[1]] if out.shape[1] != scratch.shape[1] else scratch
        updates[...] = jnp.broadcast_to(value, updates.shape)

        @self.pl.loop(0, scratch.shape[0])
        def _(position: Any) -> None:
            @self.pl.when(rows[0, position] >= 0)
            def _() -> None:
                at = self.pl.ds(rows[0, position], 1)
                out[at, :] = _COMBINE[str(whole.combine)](out[at, :], updates[self.pl.ds(position, 1), :])

    def _gathered(self, table: Any, rows: Any, scratch: Any) -> Any:
        @self.pl.loop(0, scratch.shape[0])
        def _(position: Any) -> None:
            scratch[self.pl.ds(position, 1), :] = table[self.pl.ds(rows[0, position], 1), :]

        return scratch[...]

    def body(self, *refs: Any) -> None:
        tiling, pl = self.tiling, self.pl
        ins = dict(zip(self.operands, refs, strict=False))
        outs, scratch = dict(zip(self.results, refs[len(ins) :], strict=False)), refs[-1]
        both, step = (tiling.row, tiling.column), self._grid_order([pl.program_id(0), pl.program_id(1)])
        known: dict[Any, Any] = {
            node: ins[node][...].astype(I32 if node.dtype == BOOL else node.dtype) for node in tiling.arrays
        }
        known |= {node: value != 0 for node, value in known.items() if node.dtype == BOOL}
        known |= {node: self._gathered(ins[node], ins[node, "rows"], scratch) for node in tiling.gathers}
        for n, axis in enumerate(both):
            if axis.axes:
                known[axis] = step[n] * tiling.block[n] + lax.broadcasted_iota(I32, tiling.block_shape(axis.axes), n)
        for whole, statement in tiling.statements.items():
            how, axes = whole.combine, frozenset(statement.axes)
            value = jnp.broadcast_to(on_arrays.evaluate([statement.value], known, jnp)[0], tiling.block_shape(axes))
            kept = frozenset() if whole.scatters else statement.offset.axes
            reduced = [n for n, axis in enumerate(both) if how and axis.axes and axis in axes - kept]
            if how and not whole.scatters:
                for n in reversed(reduced):
                    if both[n].extent % tiling.block[n]:  # the last block's padding holds anything
                        value = jnp.where(known[both[n]] < both[n].extent, value, identity(how, value.dtype).constant)
                    value = _REDUCE[how](value, n, keepdims=True)
            known[ix.load(whole.buffer, statement.offset)] = value
            if whole not in outs:
                continue
            out = outs[whole]
            if how is None:
                out[...] = value.astype(out.dtype)
                continue

            @pl.when(functools.reduce(operator.and_, [step[n] == 0 for n in reduced], True))
            def _(out: Any = out, first: Any = ins[whole]) -> None:
                out[...] = first[...]

            if not whole.scatters:
                out[...] = _COMBINE[how](out[...], value)
            else:
                self._scatter(whole, value, ins[whole, "rows"], out, scratch)

    def run(self, name: str, interpret: bool) -> list[Any]:
        keys, (types, blocks) = list(self.operands), zip(*self.results.values(), strict=True)
        axes = self._grid_order((self.tiling.row, self.tiling.column))
        addresses = [self.tiling.statements[d].offset.axes if not d.scatters else frozenset() for d in self.results]
        is_parallel = itertools.accumulate((all(axis in address for address in addresses) for axis in axes), min)
        semantics: list[Any] = ["parallel" if flag and self.plan.tasks > 1 else "arbitrary" for flag in is_parallel]
        call = self.pl.pallas_call(
            self.body,
            list(types),
            grid=self._grid_order(self.steps),
            in_specs=[block for _, block in self.operands.values()],
            out_specs=list(blocks),
            scratch_shapes=[self.tpu.VMEM(self.tiling.block, held_as(jnp.dtype("float32")))],
            input_output_aliases={keys.index(d): n for n, d in enumerate(self.results) if d in self.operands},
            compiler_params=self.tpu.CompilerParams(dimension_semantics=semantics),
            interpret=self.tpu.InterpretParams(detect_races=True, num_cores_or_threads=2) if interpret else False,
            name=name,
        )
        results = zip(self.results, call(*(array for array, _ in self.operands.values())), strict=True)
        shapes = {d: self.tiling.shape(statement.offset.axes) for d, statement in self.tiling.statements.items()}
        return [result if d.scatters else result[: shapes[d][0], : shapes[d][1]] for d, result in results]


def run(
    name: str, plan: Plan, arrays: dict[Buffer, Any], _: Any, waited: Sequence[Any], options: Options
) -> dict[Buffer, Any]:
    arrays = arrays | {buffer: after(arrays[buffer], *waited) for buffer in plan.inputs[: bool(waited)]}
    call = _Call(plan, arrays)
    with jax.enable_x64(False):  # Mosaic has no 64-bit indices
        return dict(zip(plan.body.outputs, call.run(name, options.interpret), strict=True))
