"""Loads from a [rows, width] matrix, which is `Strided`: (pointer, row stride, column stride)."""

import despina
import despina.language as tl

Strided = tuple[tl.tensor, tl.tensor, tl.tensor]


@despina.jit
def tile_rows(first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cast(first, tl.int64) + tl.arange(0, ROWS)[:, None]


@despina.jit
def tile_columns(first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, COLUMNS)[None, :]


@despina.jit
def load_rows(matrix: Strided, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Zero where not `inside`."""
    pointer, row_stride, column_stride = matrix
    return tl.load(pointer + row * row_stride + column.to(tl.int64) * column_stride, mask=inside, other=0.0)


@despina.jit
def load_vector(vector: Strided, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return load_rows(vector, 0, column, inside).to(tl.float32)
