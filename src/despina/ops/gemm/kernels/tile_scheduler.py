"""The tile scheduler: which part of the product a tile is.

Where M is ragged, a table of int32 lists the tiles of rows, so that no tile straddles two groups. Its first entry holds
their number. Each later one holds a group, a first row and the end of the group. For the offsets
[0, 100, 100, 130] and tiles of 64 rows, the entries are (3), (0, 0, 100), (0, 64, 100) and (2, 100, 130).
"""

import despina
import despina.language as tl
from despina.ops.gemm.kernels.checks import assert_offsets
from despina.ops.gemm.kernels.params import GemmShape, Span

ENTRY_WORDS = 4
_ENTRY = tl.constexpr(ENTRY_WORDS)
# Tiles that run together share this many tiles of rows, so that both operands are reused from the L2 cache.
_GROUP_M = tl.constexpr(8)
_ENTRIES_AT_ONCE = tl.constexpr(128)


@despina.jit
def span(start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> Span:
    # `start + steps < end` could wrap around within a tile, which TMA cannot follow.
    steps = tl.arange(0, SIZE)
    return Span(start, end, start + steps, steps < end - start)


@despina.jit
def mapped(rows: Span, table: tl.tensor | None, limit: tl.tensor) -> Span:
    """The rows that `table` names for these. One that is outside 0 to `limit` - 1 is not valid."""
    if table is None:
        return rows
    else:
        indices = tl.load(table + rows.indices, rows.valid, -1)
        return Span(None, None, indices, (indices >= 0) & (indices < limit))


@despina.jit
def count_row_tiles(shape: GemmShape, BLOCK_M: tl.constexpr) -> tl.tensor:
    return tl.cdiv(shape.m, BLOCK_M) if shape.row_tiles is None else tl.load(shape.row_tiles)


@despina.jit
def quotient(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of numbers that are not negative. An unsigned division takes fewer instructions."""
    return (index.to(tl.uint32) // tl.cast(count, tl.uint32)).to(tl.int32)


@despina.jit
def grouped_tile_order(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column of a matrix's tile number `index`.

    Tiles are numbered down each column of `_GROUP_M` rows, and then across. With groups of 2, a 3 x 3 matrix is

        0 2 4
        1 3 5
        6 7 8
    """
    row, column = 0, index
    # Divisions delay the first load, which matters most where there are few rows.
    if row_tiles > 1:
        first = quotient(index, _GROUP_M * column_tiles) * _GROUP_M if row_tiles > _GROUP_M else 0
        height = tl.minimum(row_tiles - first, _GROUP_M)
        within = index - first * column_tiles
        column = quotient(within, height)
        row = first + within - column * height
    return row, column


@despina.jit
def rows_of(shape: GemmShape, matrix: tl.tensor, row_tile: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[Span, tl.tensor]:
    """The tile's rows, and the number of the weight that they meet."""
    if shape.row_tiles is None:
        return span(row_tile * BLOCK_M, shape.m, BLOCK_M), matrix
    else:
        entry = shape.row_tiles + _ENTRY * (row_tile + 1)
        return span(tl.load(entry + 1), tl.load(entry + 2), BLOCK_M), tl.load(entry)


@despina.jit
def write_tile_table(
    table: tl.tensor, group: tl.tensor, start: tl.tensor, end: tl.tensor, counts: tl.tensor, block_m: tl.tensor
) -> None:
    """Writes the entries of one group, given how many rows each group has."""
    tiles = tl.cdiv(counts, block_m)
    before = tl.sum(tl.where(tl.arange(0, counts.shape[0]) < group, tiles, 0))
    if group == 0:
        tl.store(table, tl.sum(tiles))
    own = tl.cdiv(end - start, block_m)
    for first in range(0, own, _ENTRIES_AT_ONCE):
        tile = first + tl.arange(0, _ENTRIES_AT_ONCE)
        entry = table + _ENTRY * (before + tile + 1)
        tl.store(entry, group, tile < own)
        tl.store(entry + 1, start + tile * block_m, tile < own)
        tl.store(entry + 2, end, tile < own)


@despina.jit(debug=True)
def tile_table_kernel(
    offsets: tl.tensor, table: tl.tensor, groups: tl.tensor, m: tl.tensor, block_m: tl.tensor, GROUPS: tl.constexpr
) -> None:
    """One program for each group."""
    assert_offsets(offsets, groups, m, GROUPS)
    # No thread writes the table until all have found their offsets right.
    tl.debug_barrier()
    group, each = tl.program_id(0), tl.arange(0, GROUPS)
    starts = tl.load(offsets + tl.minimum(each, groups)).to(tl.int32)
    ends = tl.load(offsets + tl.minimum(each + 1, groups)).to(tl.int32)
    start, end = tl.load(offsets + group).to(tl.int32), tl.load(offsets + group + 1).to(tl.int32)
    write_tile_table(table, group, start, end, ends - starts, block_m)
