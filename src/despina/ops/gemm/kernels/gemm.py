"""The one GEMM kernel. Formats, schedules and epilogues differ only in its constants.

For each tile that the tile scheduler gives it, a program runs the main loop and then the epilogue:

    acc = sum over the steps of K of  A[rows, step] @ B[columns, step].T        (FP32)
    out[rows, columns] = epilogue(acc * a_scale[rows, None] * b_scale[None, columns])

Scales that change along K are applied in the main loop, in the way that `MmaConfig` names. The others wait for the end.
"""

from typing import NamedTuple

import despina
import despina.language as tl
from despina.ops.gemm.kernels import epilogue, fragments, operands, rounding, tile_scheduler
from despina.ops.gemm.kernels.params import EpilogueArgs, GemmShape, MmaConfig, Operand, Span, Storage, Tiling
from despina.ops.quantization.formats import FOUR_BIT


@despina.constexpr_function
def _element_name(dtype: tl.dtype) -> str:
    if dtype == tl.float8e4nv:
        return "e4m3"
    return "e5m2" if dtype == tl.float8e5 else "e2m1"


@despina.constexpr_function
def _stays_in_fragment_order(storage: Storage, tiling: Tiling) -> bool:
    return bool(storage.layout == "fragments" and storage.k_major and tiling.swapped)


@despina.constexpr_function
def splits_in_registers(storage: Storage, mma: MmaConfig) -> bool:
    """MX values are exact in BF16, and the host has split a dense operand."""
    return mma.method == "split" and storage.format not in ("dense", "mxfp4", "mxfp8")


@despina.constexpr_function
def is_rounded(storage: Storage, mma: MmaConfig) -> bool:
    """Whether a 4-bit operand is multiplied as FP8."""
    return storage.format in FOUR_BIT and mma.dtype.is_fp8() and mma.method != "scaled"


class OperandTile(NamedTuple):
    """One step's values of an operand, the scales that are not in them yet, and the low part of a split one."""

    values: tl.tensor
    scales: tl.tensor | None
    low: tl.tensor | None


@despina.jit
def _load_operand(
    operand: Operand,
    matrix: tl.tensor,
    rows: Span,
    k_span: Span,
    in_group: tl.tensor,
    units: tl.tensor | None,
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
    MMA: tl.constexpr,
) -> OperandTile:
    scales, low = None, None
    DTYPE: tl.constexpr = tl.float32 if splits_in_registers(STORAGE, MMA) else MMA.dtype
    if MMA.method == "scaled" or (MMA.method == "promoted" and STORAGE.format == "fp8_block"):
        values = operands.codes(operand, matrix, rows, k_span, STORAGE)
        scales = operands.per_block(operand.block_scales, matrix, rows, k_span, STORAGE)
        if MMA.method == "promoted" and not MMA.dtype.is_fp8():
            values = values.to(MMA.dtype)
    elif is_rounded(STORAGE, MMA):
        values = rounding.rounded(operand, matrix, rows, k_span, rounding.reciprocal(units), STORAGE)
        if STORAGE.layout == "fragments" and not TILING.swapped:
            values = fragments.in_row_order(values)
    elif MMA.dtype.is_fp8():
        values = operands.codes(operand, matrix, rows, k_span, STORAGE)
    elif _stays_in_fragment_order(STORAGE, TILING):
        values = fragments.decoded(operand, matrix, rows, k_span, STORAGE, DTYPE)
    else:
        values = operands.decoded(operand, matrix, rows, k_span, STORAGE, DTYPE)
    if MMA.masks_k:
        values = tl.where(in_group[None, :], values, tl.zeros_like(values))
    if splits_in_registers(STORAGE, MMA):
        high = values.to(tl.bfloat16)
        values, low = high, (values - high.to(tl.float32)).to(tl.bfloat16)
    elif operand.low is not None:
        low = operands.load(operand.low, matrix, rows, k_span)
        if MMA.masks_k:
            low = tl.where(in_group[None, :], low, tl.zeros_like(low))
    return OperandTile(values, scales, low)


@despina.jit
def _mma(acc: tl.tensor, left_tile: OperandTile, right_tile: OperandTile, MMA: tl.constexpr) -> tl.tensor:
    left, left_scales, left_low = left_tile
    right, right_scales, right_low = right_tile
    if MMA.method == "scaled":
        left_name: tl.constexpr = _element_name(left.dtype)
        right_name: tl.constexpr = _element_name(right.dtype)
        return tl.dot_scaled(left, left_scales, left_name, right.T, right_scales, right_name, acc)
    elif MMA.method == "split":
        # The product of the two low parts, 2**-16 of the whole, is left out.
        if left_low is not None:
            acc = tl.dot(left_low, right.T, acc)
        if right_low is not None:
            acc = tl.dot(left, right_low.T, acc)
        return tl.dot(left, right.T, acc)
    elif MMA.method == "decoded":
        return tl.dot(left, right.T, acc, input_precision="tf32x3")
    else:
        step = tl.dot(left, right.T, input_precision="tf32x3")
        if left_scales is not None and right_scales is not None:
            step *= left_scales * right_scales.T
        elif left_scales is not None:
            step *= left_scales
        elif right_scales is not None:
            step *= right_scales.T
        return acc + step


@despina.jit
def _k_range(
    shape: GemmShape, group: tl.tensor, split: tl.tensor, TILING: tl.constexpr, MMA: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The group's range of K, the k at which step 0 starts, and this split's range of steps.

    With `block_k` 64 and `masks_k`, the range 100:300 starts at 64 and has 4 steps. Split 1 of 2 takes steps 2:4.
    """
    if shape.k_offsets is None:
        first, end, origin = 0, shape.k, 0
    else:
        first = tl.maximum(tl.load(shape.k_offsets + group), 0).to(tl.int32)
        end = tl.minimum(tl.load(shape.k_offsets + group + 1), shape.k).to(tl.int32)
        origin = first // TILING.block_k * TILING.block_k if MMA.masks_k else first
    steps = tl.cdiv(end - origin, TILING.block_k)
    if TILING.split_k == 1:
        return first, end, origin, 0, steps
    else:
        return first, end, origin, steps * split // TILING.split_k, steps * (split + 1) // TILING.split_k


@despina.jit
def gemm_kernel(
    a: Operand,
    b: Operand,
    shape: GemmShape,
    args: EpilogueArgs,
    A: tl.constexpr,
    B: tl.constexpr,
    TILING: tl.constexpr,
    MMA: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USER_FN: tl.constexpr,
) -> None:
    """Programs take the tiles in turn, so any grid gives the same result. Each split of K has its own output."""
    row_tiles = tile_scheduler.count_row_tiles(shape, TILING.block_m)
    column_tiles = epilogue.count_column_tiles(shape.n, TILING)
    per_matrix = row_tiles * column_tiles
    tile_count = TILING.split_k * shape.matrices * per_matrix
    for index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), independent=True):
        output = 0 if TILING.split_k * shape.matrices == 1 else tile_scheduler.quotient(index, per_matrix)
        row_tile, column_tile = tile_scheduler.grouped_tile_order(index - output * per_matrix, row_tiles, column_tiles)
        matrix = (output % shape.matrices).to(tl.int64)
        rows, group = tile_scheduler.rows_of(shape, matrix, row_tile, TILING.block_m)
        group = group.to(tl.int64)
        a_rows = tile_scheduler.mapped(rows, shape.gather, a.rows)
        first, end, origin, first_step, end_step = _k_range(shape, group, output // shape.matrices, TILING, MMA)

        units = ()
        for part in tl.static_range(TILING.parts):
            columns = epilogue.columns_of(column_tile, part, shape.n, TILING)
            units += (rounding.units(b, group, columns, shape.k, B) if is_rounded(B, MMA) else None,)

        ACC_SHAPE: tl.constexpr = (TILING.part_n, TILING.block_m) if TILING.swapped else (TILING.block_m, TILING.part_n)
        accs = (tl.zeros(ACC_SHAPE, tl.float32),) * TILING.parts
        for step in range(first_step, end_step):
            k_span = tile_scheduler.span(
                origin + step * TILING.block_k, shape.k if MMA.masks_k else end, TILING.block_k
            )
            in_group = (k_span.indices >= first) & (k_span.indices < end)
            a_tile = _load_operand(a, matrix, a_rows, k_span, in_group, None, A, TILING, MMA)
            updated = ()
            for part in tl.static_range(TILING.parts):
                columns = epilogue.columns_of(column_tile, part, shape.n, TILING)
                b_tile = _load_operand(b, group, columns, k_span, in_group, units[part], B, TILING, MMA)
                left, right = (b_tile, a_tile) if TILING.swapped else (a_tile, b_tile)
                updated += (_mma(accs[part], left, right, MMA),)
            accs = updated

        a_scale = operands.outer_scale(a, matrix, a_rows, A)
        parts = ()
        for part in tl.static_range(TILING.parts):
            acc = fragments.in_row_order(accs[part]) if _stays_in_fragment_order(B, TILING) else accs[part]
            b_scale = operands.outer_scale(b, group, epilogue.columns_of(column_tile, part, shape.n, TILING), B)
            acc = _scaled(acc.T if TILING.swapped else acc, None, units[part])
            parts += (_scaled(acc, a_scale, b_scale),)
        epilogue.apply(
            parts, args, tl.cast(output, tl.int64), group, rows, column_tile, shape.n, TILING, EPILOGUE, USER_FN
        )


@despina.jit
def _scaled(acc: tl.tensor, row_scales: tl.tensor | None, column_scales: tl.tensor | None) -> tl.tensor:
    """One factor at a time: the product of two small scales may underflow where the result does not."""
    if row_scales is not None:
        acc *= row_scales[:, None]
    if column_scales is not None:
        acc *= column_scales[None, :]
    return acc
