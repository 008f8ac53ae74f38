"""Decodes 4-bit weights that lie in the "fragments" layout, which `quantization/layouts.py` describes.

Every reshape and permutation here only renames registers: a thread reads whole words, and ends with exactly its part of
the tensor cores' left operand.

For FP8 that part is four neighbours: columns 4t to 4t + 3 of each 16. They lie in the words of two lanes, and all among
the lower eight columns or all among the upper. So there a thread reads both words, and decodes half of each, by shifts
and masks that depend on its lane.
"""

import despina
import despina.language as tl
from despina.ops.gemm.kernels.params import Array, Operand, Span

_PAIR = tl.constexpr(0x00010001)
# The sign, the two lowest bits of the exponent and the highest of the mantissa, in both halves of a word.
_E2M1_IN_BF16 = tl.constexpr(0x81C081C0)
_LINE_WORDS = tl.constexpr(32)
# Decoded E2M1 values are at most 12, and E4M3 has room for this many times as much.
E2M1_GAIN = tl.constexpr(32.0)


@despina.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Adds a last axis with the low and the high half of each word."""
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@despina.jit
def _codes(data: Array, matrix: tl.tensor, rows: Span, columns: Span) -> tl.tensor:
    """Words, as [band, unit, g, t, step]. As lines of 128 bytes, the tile is one box for TMA."""
    BANDS: tl.constexpr = rows.indices.shape[0] // 16
    LINES: tl.constexpr = columns.indices.shape[0] // 16
    bands = (tl.cast(rows.start // 16, tl.int64) + tl.arange(0, BANDS))[:, None, None]
    lines = (columns.start // 16 + tl.arange(0, LINES))[None, :, None]
    at = data.at + matrix * data.matrix_stride + bands * data.row_stride
    inside = (bands < tl.cdiv(rows.end, 16)) & (lines < data.row_stride // _LINE_WORDS)
    words = tl.load(at + (lines * _LINE_WORDS + tl.arange(0, _LINE_WORDS)[None, None, :]), inside, 0)
    return words.to(tl.uint32, bitcast=True).reshape(BANDS, LINES // 4, 8, 4, 4)


@despina.jit
def _per_block(
    array: Array, matrix: tl.tensor, rows: Span, columns: Span, WIDTH: tl.constexpr, CELLS: tl.constexpr
) -> tl.tensor:
    """The `CELLS` elements that a band has for each `WIDTH` columns, as [band, run of columns, cell]."""
    BANDS: tl.constexpr = rows.indices.shape[0] // 16
    RUNS: tl.constexpr = max(1, columns.indices.shape[0] // WIDTH)
    bands = (tl.cast(rows.start // 16, tl.int64) + tl.arange(0, BANDS))[:, None]
    cells = (columns.start // WIDTH * CELLS + tl.arange(0, RUNS * CELLS))[None, :]
    at = array.at + matrix * array.matrix_stride + bands * array.row_stride + cells
    inside = (bands < tl.cdiv(rows.end, 16)) & (cells < array.row_stride)
    return tl.load(at, inside, 0.0).reshape(BANDS, RUNS, CELLS)


@despina.jit
def _as_operand(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From words as [band, unit, g, t, step, upper eight columns, h] to [band, h, g, columns].

    The weight's row is 16 * band + 2 * g + h.
    """
    values = _halves(pairs, DTYPE).permute(0, 6, 2, 1, 4, 5, 3, 7)
    return values.reshape(pairs.shape[0], 2, 8, pairs.shape[1] * 64)


@despina.jit
def _joined(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@despina.jit
def _either(lower: tl.constexpr, upper: tl.constexpr) -> tl.tensor:
    """A number for the lower eight columns of a step, and one for the upper."""
    return tl.where(tl.arange(0, 2) == 0, lower, upper).to(tl.uint32)


@despina.jit
def _e2m1_pairs(words: tl.tensor, FOR_FP8: tl.constexpr) -> tl.tensor:
    """The last pair has the bits that the others left. One product copies them to three places, without a carry."""
    if FOR_FP8:
        words = words[:, :, :, :, :, None]
        scattered = ((words >> _either(0, 7)) & _either(0x1038 * _PAIR, 0xD8 * _PAIR)) * _either(8, 0x821)
        pairs = tl.join(words * _either(1, 64), scattered)
    else:
        pairs = _joined(words, words << 3, words << 6, ((words >> 7) & (0xD8 * _PAIR)) * 0x821)
    return pairs & _E2M1_IN_BF16


@despina.jit
def _int4_pairs(words: tl.tensor, FOR_FP8: tl.constexpr) -> tl.tensor:
    if FOR_FP8:
        words = words[:, :, :, :, :, None]
        pairs = tl.join(words >> _either(0, 8), words >> _either(4, 12))
    else:
        pairs = _joined(words, words >> 4, words >> 8, words >> 12)
    return pairs & (0xF * _PAIR)


@despina.jit
def _stretched(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """From [band, block, row] to [band, h, g, columns]."""
    BANDS: tl.constexpr = values.shape[0]
    BLOCKS: tl.constexpr = values.shape[1]
    values = values.reshape(BANDS, BLOCKS, 8, 2).permute(0, 3, 2, 1)[:, :, :, :, None]
    return values.broadcast_to(BANDS, 2, 8, BLOCKS, COLUMNS // BLOCKS).reshape(BANDS, 2, 8, COLUMNS)


@despina.jit
def _fp4(
    operand: Operand, pairs: tl.tensor, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr
) -> tl.tensor:
    """Masking leaves 2**-126 times each value as a BF16, and the stored scales make up for that."""
    values = _as_operand(pairs, tl.bfloat16)
    scales = _per_block(operand.block_scales, matrix, rows, columns, 2 * STORAGE.block[1], 8)
    scales = scales.to(tl.uint32, bitcast=True)
    if STORAGE.format == "mxfp4":
        pairs = tl.join(scales << 7, scales >> 1) & (0x7F80 * _PAIR)
    else:
        pairs = tl.join(scales << 4, scales >> 4) & (0x0FF0 * _PAIR) | (0x7000 * _PAIR)
    factors = _halves(pairs, tl.bfloat16).permute(0, 1, 3, 2, 4).reshape(scales.shape[0], 2 * scales.shape[1], 16)
    return values * _stretched(factors, values.shape[3])


@despina.jit
def _int4(
    operand: Operand,
    pairs: tl.tensor,
    matrix: tl.tensor,
    rows: Span,
    columns: Span,
    STORAGE: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Codes less their zero points.

    A code in the mantissa of the number whose last place is 1 reads as that number plus the code.
    """
    BASE: tl.constexpr = 0x6400 if tl.float16 == HALF else 0x4300
    values = _as_operand(pairs | (BASE * _PAIR), HALF)
    if operand.zero_points is None:
        return values - (1032.0 if tl.float16 == HALF else 136.0)
    else:
        zeros = _per_block(operand.zero_points, matrix, rows, columns, STORAGE.block[1], 16)
        return values - _stretched((zeros | BASE).to(HALF, bitcast=True), values.shape[3])


@despina.jit
def decoded(
    operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Codes times block scales, with each band's rows in the tensor cores' order, which `in_row_order` undoes."""
    words = _codes(operand.data, matrix, rows, columns)
    if STORAGE.format == "int4":
        HALF: tl.constexpr = tl.float16 if tl.float16 == DTYPE else tl.bfloat16
        values = _int4(operand, _int4_pairs(words, False), matrix, rows, columns, STORAGE, HALF).to(DTYPE)
        scales = _per_block(operand.block_scales, matrix, rows, columns, STORAGE.block[1], 16)
        values *= _stretched(scales.to(DTYPE), values.shape[3])
    else:
        values = _fp4(operand, _e2m1_pairs(words, False), matrix, rows, columns, STORAGE)
    return values.to(DTYPE).reshape(rows.indices.shape[0], columns.indices.shape[0])


@despina.jit
def for_fp8(
    operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, factors: tl.tensor, STORAGE: tl.constexpr
) -> tl.tensor:
    """As `decoded`, times `factors`, which are powers of two: one for each row of int4, and one for all of E2M1."""
    words = _codes(operand.data, matrix, rows, columns)
    if STORAGE.format == "int4":
        values = _int4(operand, _int4_pairs(words, True), matrix, rows, columns, STORAGE, tl.float16)
        scales = _per_block(operand.block_scales, matrix, rows, columns, STORAGE.block[1], 16)
        scales = scales.to(tl.float32) * factors.reshape(scales.shape[0], 1, 16)
        values *= _stretched(scales.to(tl.float16), values.shape[3])
    else:
        values = _fp4(operand, _e2m1_pairs(words, True), matrix, rows, columns, STORAGE) * E2M1_GAIN
    return values.reshape(rows.indices.shape[0], columns.indices.shape[0])


@despina.jit
def int4_scales(array: Array, matrix: tl.tensor, rows: Span, blocks: Span) -> tl.tensor:
    """[rows, blocks]"""
    scales = _per_block(array, matrix, rows, blocks, 1, 16)
    return scales.permute(0, 2, 1).reshape(rows.indices.shape[0], blocks.indices.shape[0])


@despina.jit
def in_row_order(tile: tl.tensor) -> tl.tensor:
    """A thread has rows g and g + 8 of a product. They stand for neighbours, so it can apply an interleaved gate."""
    return tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1]).permute(0, 2, 1, 3).reshape(tile.shape)
