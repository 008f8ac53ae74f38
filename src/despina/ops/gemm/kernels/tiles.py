"""Which part of the product a tile is.

Where M is ragged, a table of int32 lists the tiles of rows, so that no tile straddles two groups. Its first entry holds
their number. Each later one holds a group, a first row and the end of the group.
"""

from typing import Any

import despina
import despina.language as tl
from despina.ops.gemm.kernels.arguments import Span

ENTRY_WORDS = 4
_ENTRY = tl.constexpr(ENTRY_WORDS)
# Tiles that run together share this many tiles of rows, so that both operands are reused from the L2 cache.
_BAND = tl.constexpr(8)
_AT_ONCE = tl.constexpr(128)


@despina.jit
def span(start: Any, end: Any, SIZE: tl.constexpr) -> Any:
    indices = start + tl.arange(0, SIZE)
    return Span(start, end, indices, indices < end)


@despina.jit
def mapped(rows: Any, table: Any, limit: Any) -> Any:
    """The rows that `table` names for these. One that is outside 0 to `limit` - 1 is not valid."""
    if table is None:
        return rows
    else:
        indices = tl.load(table + rows.indices, rows.valid, -1)
        return Span(None, None, indices, (indices >= 0) & (indices < limit))


@despina.jit
def count_row_tiles(work: Any, BLOCK_M: tl.constexpr) -> Any:
    return tl.cdiv(work.m, BLOCK_M) if work.row_tiles is None else tl.load(work.row_tiles)


@despina.jit
def quotient(index: Any, count: Any) -> Any:
    return (index.to(tl.uint32) // tl.cast(count, tl.uint32)).to(tl.int32)


@despina.jit
def banded(index: Any, row_tiles: Any, column_tiles: Any) -> Any:
    """The row and the column of a matrix's tile number `index`."""
    row, column = 0, index
    # Divisions delay the first load, which matters most where there are few rows.
    if row_tiles > 1:
        first = quotient(index, _BAND * column_tiles) * _BAND if row_tiles > _BAND else 0
        height = tl.minimum(row_tiles - first, _BAND)
        within = index - first * column_tiles
        column = quotient(within, height)
        row = first + within - column * height
    return row, column


@despina.jit
def rows_of(work: Any, matrix: Any, row_tile: Any, BLOCK_M: tl.constexpr) -> Any:
    """The tile's rows, and the number of the weight that they meet."""
    if work.row_tiles is None:
        return span(row_tile * BLOCK_M, work.m, BLOCK_M), matrix
    else:
        entry = work.row_tiles + _ENTRY * (row_tile + 1)
        return span(tl.load(entry + 1), tl.load(entry + 2), BLOCK_M), tl.load(entry)


@despina.jit
def list_row_tiles(table: Any, group: Any, start: Any, end: Any, counts: Any, block_m: Any) -> None:
    """Writes the entries of one group, given how many rows each group has."""
    tiles = tl.cdiv(counts, block_m)
    before = tl.sum(tl.where(tl.arange(0, counts.shape[0]) < group, tiles, 0))
    if group == 0:
        tl.store(table, tl.sum(tiles))
    own = tl.cdiv(end - start, block_m)
    for first in range(0, own, _AT_ONCE):
        tile = first + tl.arange(0, _AT_ONCE)
        entry = table + _ENTRY * (before + tile + 1)
        tl.store(entry, group, tile < own)
        tl.store(entry + 1, start + tile * block_m, tile < own)
        tl.store(entry + 2, end, tile < own)


@despina.jit
def tabulate(offsets: Any, table: Any, groups: Any, m: Any, block_m: Any, GROUPS: tl.constexpr) -> None:
    """One program for each group. Offsets that fall or pass `m` are clamped, so that no row is in two groups."""
    group, each = tl.program_id(0), tl.arange(0, GROUPS)
    starts = tl.minimum(tl.maximum(tl.load(offsets + tl.minimum(each, groups)), 0), m)
    ends = tl.minimum(tl.load(offsets + tl.minimum(each + 1, groups)), m)
    starts = tl.associative_scan(starts, 0, _larger).to(tl.int32)
    counts = tl.maximum(ends - starts, 0).to(tl.int32)
    start = tl.sum(tl.where(each == group, starts, 0))
    list_row_tiles(table, group, start, start + tl.sum(tl.where(each == group, counts, 0)), counts, block_m)


@despina.jit
def _larger(left: Any, right: Any) -> Any:
    return tl.maximum(left, right)
