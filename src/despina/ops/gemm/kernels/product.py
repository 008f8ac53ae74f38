"""The one matmul kernel. Formats, schedules and epilogues differ only in its constants."""

from typing import Any

import despina
import despina.language as tl
from despina.ops.gemm.kernels import ending as endings
from despina.ops.gemm.kernels import fragments, operands, tiles


@despina.constexpr_function
def _element_name(dtype: Any) -> str:
    return "e4m3" if dtype == tl.float8e4nv else "e5m2" if dtype == tl.float8e5 else "e2m1"


@despina.constexpr_function
def _stays_in_fragment_order(storage: Any, tiling: Any) -> bool:
    return bool(storage.layout == "fragments" and storage.along_k and tiling.swapped)


@despina.jit
def _side(
    operand: Any,
    matrix: Any,
    rows: Any,
    depth: Any,
    kept: Any,
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
    ARITHMETIC: tl.constexpr,
) -> Any:
    """One step's tile of an operand, and the scales that are not in it yet, or None."""
    scales = None
    if ARITHMETIC.method == "scaled" or (ARITHMETIC.method == "promoted" and STORAGE.format == "fp8_block"):
        values = operands.codes(operand, matrix, rows, depth, STORAGE)
        scales = operands.per_block(operand.block_scales, matrix, rows, depth, STORAGE)
        if ARITHMETIC.method == "promoted" and not ARITHMETIC.dtype.is_fp8():
            values = values.to(ARITHMETIC.dtype)
    elif ARITHMETIC.dtype.is_fp8():
        values = operands.codes(operand, matrix, rows, depth, STORAGE)
    elif _stays_in_fragment_order(STORAGE, TILING):
        values = fragments.decoded(operand, matrix, rows, depth, STORAGE, ARITHMETIC.dtype)
    else:
        values = operands.decoded(operand, matrix, rows, depth, STORAGE, ARITHMETIC.dtype)
    if ARITHMETIC.masks_k:
        values = tl.where(kept[None, :], values, tl.zeros_like(values))
    return values, scales


@despina.jit
def _accumulate(total: Any, left_side: Any, right_side: Any, ARITHMETIC: tl.constexpr) -> Any:
    (left, left_scales), (right, right_scales) = left_side, right_side
    if ARITHMETIC.method == "scaled":
        left_name: tl.constexpr = _element_name(left.dtype)
        right_name: tl.constexpr = _element_name(right.dtype)
        return tl.dot_scaled(left, left_scales, left_name, right.T, right_scales, right_name, total)
    elif ARITHMETIC.method == "decoded":
        return tl.dot(left, right.T, total, input_precision="tf32x3")
    else:
        step = tl.dot(left, right.T, input_precision="tf32x3")
        if left_scales is not None and right_scales is not None:
            step *= left_scales * right_scales.T
        elif left_scales is not None:
            step *= left_scales
        elif right_scales is not None:
            step *= right_scales.T
        return total + step


@despina.jit
def _range_of_k(work: Any, group: Any, split: Any, TILING: tl.constexpr, ARITHMETIC: tl.constexpr) -> Any:
    """The group's first and last k, and the first and last steps of this split of them."""
    if work.k_offsets is None:
        first, end, origin = 0, work.k, 0
    else:
        first = tl.maximum(tl.load(work.k_offsets + group), 0).to(tl.int32)
        end = tl.minimum(tl.load(work.k_offsets + group + 1), work.k).to(tl.int32)
        origin = first // TILING.block_k * TILING.block_k if ARITHMETIC.masks_k else first
    steps = tl.cdiv(end - origin, TILING.block_k)
    if TILING.split_k == 1:
        return first, end, origin, 0, steps
    else:
        return first, end, origin, steps * split // TILING.split_k, steps * (split + 1) // TILING.split_k


@despina.jit
def multiply(
    a: Any,
    b: Any,
    work: Any,
    ending: Any,
    A: tl.constexpr,
    B: tl.constexpr,
    TILING: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    FINISH: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Programs take the tiles in turn, so any grid gives the same result. Each split of K has its own output."""
    row_tiles = tiles.count_row_tiles(work, TILING.block_m)
    column_tiles = endings.count_column_tiles(work.n, TILING)
    per_matrix = row_tiles * column_tiles
    for index in range(tl.program_id(0), TILING.split_k * work.matrices * per_matrix, tl.num_programs(0)):
        output = 0 if TILING.split_k * work.matrices == 1 else tiles.quotient(index, per_matrix)
        row_tile, column_tile = tiles.banded(index - output * per_matrix, row_tiles, column_tiles)
        matrix = (output % work.matrices).to(tl.int64)
        rows, group = tiles.rows_of(work, matrix, row_tile, TILING.block_m)
        group = group.to(tl.int64)
        a_rows = tiles.mapped(rows, work.gather, a.rows)
        first, end, origin, first_step, end_step = _range_of_k(work, group, output // work.matrices, TILING, ARITHMETIC)

        shape: tl.constexpr = (TILING.part_n, TILING.block_m) if TILING.swapped else (TILING.block_m, TILING.part_n)
        totals = (tl.zeros(shape, tl.float32),) * TILING.parts
        for step in range(first_step, end_step):
            depth = tiles.span(origin + step * TILING.block_k, work.k if ARITHMETIC.masks_k else end, TILING.block_k)
            kept = (depth.indices >= first) & (depth.indices < end)
            a_side = _side(a, matrix, a_rows, depth, kept, A, TILING, ARITHMETIC)
            following = ()
            for part in tl.static_range(TILING.parts):
                columns = endings.columns_of(column_tile, part, work.n, TILING)
                b_side = _side(b, group, columns, depth, kept, B, TILING, ARITHMETIC)
                left, right = (b_side, a_side) if TILING.swapped else (a_side, b_side)
                following += (_accumulate(totals[part], left, right, ARITHMETIC),)
            totals = following

        a_scale = operands.outer_scale(a, matrix, a_rows, A)
        parts = ()
        for part in tl.static_range(TILING.parts):
            total = fragments.in_row_order(totals[part]) if _stays_in_fragment_order(B, TILING) else totals[part]
            b_scale = operands.outer_scale(b, group, endings.columns_of(column_tile, part, work.n, TILING), B)
            parts += (_scaled(total.T if TILING.swapped else total, a_scale, b_scale),)
        endings.finish(
            parts, ending, tl.cast(output, tl.int64), group, rows, column_tile, work.n, TILING, FINISH, EPILOGUE
        )


@despina.jit
def _scaled(total: Any, of_rows: Any, of_columns: Any) -> Any:
    """One factor at a time: the product of two small scales may underflow where the result does not."""
    if of_rows is not None:
        total *= of_rows[:, None]
    if of_columns is not None:
        total *= of_columns[None, :]
    return total
