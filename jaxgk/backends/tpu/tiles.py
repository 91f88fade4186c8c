"""A sweep as tiles of rows and columns, in the block shapes that a TPU allows."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from jaxgk.loops import index as ix
from jaxgk.loops import nest, rows
from jaxgk.loops.expr import BF16, BOOL, F32, I32, Expr, walk
from jaxgk.loops.index import ZERO, Buffer, Index, points
from jaxgk.loops.plan import Sweep
from jaxgk.loops.rows import Span
from jaxgk.loops.statement import Statement, replaced

SUBLANES, LANES = 16, 128  # a block's sides are multiples of these, or whole; 16 suits bfloat16 too
VMEM_BYTES = 12 * 2**20  # of the 16 MiB that a kernel has by default
LIVE_TILES = 8  # that a body is taken to hold beside its blocks
MAX_INDEXED_ROWS = 1024  # their indices are in scalar memory
_OPERATIONS = {"const", "load", "add", "sub", "mul", "div", "neg", "abs", "max", "min", "sqrt", "rsqrt", "exp", "log"}
_OPERATIONS |= {"tanh", "logistic", "log1p", "pow", "exp2", "floor", "ceil", "roundeven", "select", "narrow", "convert"}
_OPERATIONS |= {"lt", "le", "eq", "ne", "and", "or", "xor", "position", "within", "axis", "affine"}


class Refused(Exception):
    """The sweep has no TPU kernel, for the reason given."""


class Tiling(NamedTuple):
    row: Index
    column: Index
    statements: dict[Statement, Statement]  # each of the sweep's, in terms of the row and the column
    arrays: list[Expr]  # what the body reads as blocks: plain loads, and values of one axis that XLA works out
    gathers: list[Expr]  # loads of whole rows of a table
    block: tuple[int, int]
    rows_are_inner: bool  # the last grid axis is the one that accumulators stay in place for

    def shape(self, axes: frozenset[Index]) -> tuple[int, int]:
        return (self.row.extent if self.row in axes else 1, self.column.extent if self.column in axes else 1)

    def block_shape(self, axes: frozenset[Index]) -> tuple[int, int]:
        return (self.block[0] if self.row in axes else 1, self.block[1] if self.column in axes else 1)


def is_plain(offset: Index, buffer: Buffer, row: Index, column: Index) -> bool:
    """Whether an access covers a buffer once, in order."""
    axes = [axis for axis in (row, column) if axis in offset.axes]
    return offset is ix.flatten(axes, [axis.extent for axis in axes]) and buffer.size == points(axes)


def table_row(offset: Index, buffer: Buffer, column: Index) -> Index | None:
    """The row, if an access is to whole rows of a table."""
    width = column.extent if column in offset.axes else 1
    row = offset // width
    is_whole = offset % width is (column if width > 1 else ZERO) and column not in row.axes and buffer.size % width == 0
    return row if is_whole else None


def _spans(sweep: Sweep) -> list[Span]:
    """Where rows are single elements and a sum is split along them, the last of their axes is the columns."""
    spans = [sweep.spans[statement.buffer] for statement in sweep.statements]
    is_elementwise = all(span == s.axes and len(span) > 1 for s, span in zip(sweep.statements, spans, strict=True))
    is_split = any(s.offset.axes and not s.scatters for s in sweep.colliding)
    return (
        [span[:-1] for span in spans]
        if is_elementwise and is_split and len({s[-1].extent for s in spans}) == 1
        else spans
    )


def _statements(sweep: Sweep) -> tuple[dict[Statement, Statement], Index, Index]:
    spans = _spans(sweep)
    row = rows.row_axis(points(spans[0]))
    statements = {s: nest.over_one_row_joined(s, span) for s, span in zip(sweep.statements, spans, strict=True)}
    widths = {axis.extent for statement in statements.values() for axis in statement.axes}
    if len(widths) > 1 or any(len(statement.axes) > 1 for statement in statements.values()):
        raise Refused("is not a loop over rows and columns alone")
    if widths or any(d.scatters for d in statements):
        column = ix.axis("column", max(widths, default=1))
        renamed = {d: replaced([s], dict.fromkeys(s.axes, column))[0] for d, s in statements.items()}
        return (
            {d: dataclasses.replace(s, axes=(row, column) if s.axes else (row,)) for d, s in renamed.items()},
            row,
            column,
        )
    width = LANES if row.extent % LANES == 0 else row.extent  # one long axis is folded into both
    outer, column = ix.axis("row", row.extent // width), ix.axis("column", width)
    folded = {d: replaced([s], {row: outer * width + column} if row.axes else {})[0] for d, s in statements.items()}
    return {d: dataclasses.replace(s, axes=(outer, column)) for d, s in folded.items()}, outer, column


def _block(tiling: Tiling, sweep: Sweep, has_whole_rows: bool, tables: list[Buffer]) -> tuple[int, int]:
    height, width = tiling.row.extent, tiling.column.extent
    padded = -(-width // LANES) * LANES
    # Each block is held twice, so that one can move while the other is used, and a table also as an input.
    room = VMEM_BYTES - sum(4 * (table.size // width + SUBLANES) * padded * 4 for table in tables)
    elements = room // 4 // (2 * (len(tiling.arrays) + 2 * len(sweep.outputs)) + len(tiling.gathers) + LIVE_TILES)
    if elements < SUBLANES * (padded if has_whole_rows else LANES):
        raise Refused("does not fit in VMEM")
    columns = width if SUBLANES * padded <= elements else elements // SUBLANES // LANES * LANES
    most = min(elements // (padded if columns == width else columns), MAX_INDEXED_ROWS if tables else height)
    return height if height <= most else most // SUBLANES * SUBLANES, columns


def _is_computed_here(expressions: Iterable[Expr], sweep: Sweep) -> bool:
    return any(node.op == "load" and node.attr in sweep.writes for node in walk(expressions))


def _scattered_tables(sweep: Sweep, statements: dict[Statement, Statement], row: Index, column: Index) -> list[Buffer]:
    """Checks the writes."""
    if any(buffer.dtype not in (F32, BF16, I32) for buffer in sweep.outputs):
        raise Refused("has a result that is not float32, bfloat16 or int32")
    for whole, statement in statements.items():
        if whole.combine not in (None, "add", "max", "min") or (whole.combine and whole.buffer.dtype != F32):
            raise Refused(f"accumulates a {whole.combine} in {whole.buffer.dtype}, and not a sum in float32")
        if not whole.scatters and not is_plain(statement.offset, whole.buffer, row, column):
            raise Refused("writes out of order")
        if whole.scatters and (
            table_row(statement.offset, whole.buffer, column) is None or column in statement.guard.axes
        ):
            raise Refused("scatters parts of rows")
        if whole.scatters and _is_computed_here([statement.offset, statement.guard], sweep):
            raise Refused("computes its own indices")
    return [whole.buffer for whole in statements if whole.scatters]


def _check_operation(node: Expr) -> None:
    if node.op not in _OPERATIONS or (node.op == "convert" and node.dtype != F32 and node.args[0].dtype != BOOL):
        raise Refused(f"uses {node.attr if node.op == 'libm' else node.op}, which is not among the TPU's operations")
    dtype = node.attr.dtype if node.op == "load" else node.attr if node.op == "narrow" else node.dtype
    if not isinstance(node, Index) and dtype not in (F32, BF16, I32, BOOL):
        raise Refused(f"has elements of type {dtype}")


def _reads(sweep: Sweep, values: list[Expr], row: Index, column: Index) -> tuple[list[Expr], list[Expr]]:
    """The loads that come as blocks, and those of whole rows of a table. XLA gathers values of one axis better."""

    def is_from_outside(node: Expr) -> bool:
        return node.op == "load" and node.attr not in sweep.writes

    arrays, gathers = list[Expr](), list[Expr]()
    for node in walk(values, is_from_outside):
        _check_operation(node)
        if node.op != "load":
            continue
        if is_plain(node.args[0], node.attr, row, column) or (is_from_outside(node) and not node.axes >= {row, column}):
            arrays += [node] * is_from_outside(node)
        elif is_from_outside(node) and node.attr.dtype == F32 and table_row(node.args[0], node.attr, column):
            gathers.append(node)
        else:
            raise Refused("reads out of order")
        if _is_computed_here(node.args, sweep):
            raise Refused("computes its own indices")
    return arrays, gathers


def tile(sweep: Sweep) -> Tiling:
    if all(statement.combine is None for statement in sweep.statements):
        raise Refused("has no reduction or scatter")
    if sweep.has_wide_indices or max(buffer.size for buffer in (*sweep.inputs, *sweep.outputs)) >= 2**31:
        raise Refused("has indices that need more than 32 bits")
    statements, row, column = _statements(sweep)
    tables = _scattered_tables(sweep, statements, row, column)
    arrays, gathers = _reads(sweep, [statement.value for statement in statements.values()], row, column)
    tables += [node.attr for node in gathers]
    reduced = [s.offset.axes for whole, s in statements.items() if whole.combine and not whole.scatters]
    has_row_sums = any(row in axes and column not in axes for axes in reduced) and bool(column.axes)
    is_chained = any(buffer in sweep.writes for statement in sweep.statements for buffer in statement.reads)
    has_whole_rows = bool(tables) or is_chained or (has_row_sums and any(row not in axes for axes in reduced))
    tiling = Tiling(row, column, statements, arrays, gathers, (0, 0), has_whole_rows or not has_row_sums)
    return tiling._replace(block=_block(tiling, sweep, has_whole_rows, tables))
