"""Loads a tile of an operand, in any format, layout and orientation."""

import despina
import despina.language as tl
from despina.ops.gemm.kernels import fragments
from despina.ops.gemm.kernels.params import Array, Operand, Span
from despina.ops.gemm.kernels.tile_scheduler import span
from despina.ops.quantization.kernels.tiles import common_divisor

_SWIZZLED_ROWS = tl.constexpr(128)


@despina.jit
def _widened(places: Span) -> tl.tensor:
    """Widening the start, and not the sum, shows the compiler a run that cannot wrap around."""
    if places.start is None:
        return places.indices.to(tl.int64)
    else:
        return tl.cast(places.start, tl.int64) + tl.arange(0, places.indices.shape[0])


@despina.jit
def address(array: Array, matrix: tl.tensor, rows: Span, columns: Span) -> tl.tensor:
    along_rows = _widened(rows)[:, None] * array.row_stride
    return array.at + matrix * array.matrix_stride + along_rows + _widened(columns)[None, :] * array.column_stride


@despina.jit
def load(array: Array, matrix: tl.tensor, rows: Span, columns: Span) -> tl.tensor:
    inside = rows.valid[:, None] & columns.valid[None, :]
    return tl.load(address(array, matrix, rows, columns), inside, 0.0)


@despina.jit
def _coarse(columns: Span, WIDTH: tl.constexpr) -> Span:
    """The span of the bytes or blocks of `WIDTH` that hold these columns."""
    return span(columns.start // WIDTH, tl.cdiv(columns.end, WIDTH), max(1, columns.indices.shape[0] // WIDTH))


@despina.jit
def _each(places: Span, WIDTH: tl.constexpr) -> Span:
    """The byte or block of `WIDTH` that holds each of these, wherever they lie."""
    return Span(None, None, places.indices // WIDTH, places.valid)


@despina.jit
def _nibbles(operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr) -> tl.tensor:
    """Each 4-bit code, in the low bits of 16."""
    if STORAGE.k_major or STORAGE.aligned:
        pairs = codes(operand, matrix, rows, columns, STORAGE).to(tl.uint16)
        return tl.interleave(pairs, pairs >> 4)
    else:
        pairs = load(operand.data, matrix, rows, _each(columns, 2)).to(tl.uint16)
        return tl.where((columns.indices % 2 == 1)[None, :], pairs >> 4, pairs)


@despina.jit
def codes(operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr) -> tl.tensor:
    """As they are stored, so 4-bit ones come two to a byte."""
    if STORAGE.format in ("mxfp4", "nvfp4", "int4"):
        columns = _coarse(columns, 2)
    return load(operand.data, matrix, rows, columns)


@despina.jit
def swizzled(array: Array, matrix: tl.tensor, rows: Span, blocks: Span, ALIGNED: tl.constexpr) -> tl.tensor:
    """Each 512 bytes hold 4 scales of 128 rows, in the order [row % 32, row // 32, scale]."""
    ROWS: tl.constexpr = rows.indices.shape[0]
    BLOCKS: tl.constexpr = blocks.indices.shape[0]
    at = array.at + matrix * array.matrix_stride
    if ALIGNED and ROWS >= _SWIZZLED_ROWS and BLOCKS >= 4:
        bands = (rows.start // _SWIZZLED_ROWS + tl.arange(0, ROWS // _SWIZZLED_ROWS))[:, None, None]
        lines = (blocks.start + tl.arange(0, BLOCKS))[None, :, None]
        inside = (bands < tl.cdiv(rows.end, _SWIZZLED_ROWS)) & (lines < array.row_stride // 128)
        at += bands.to(tl.int64) * array.row_stride + (lines * 128 + tl.arange(0, 128)[None, None, :])
        tile = tl.load(at, inside, 0.0).reshape(ROWS // _SWIZZLED_ROWS, BLOCKS // 4, 32, 4, 4)
        return tile.permute(0, 3, 2, 1, 4).reshape(ROWS, BLOCKS)
    else:
        row, block = rows.indices[:, None], blocks.indices[None, :]
        at += (row // _SWIZZLED_ROWS).to(tl.int64) * array.row_stride + row % 32 * 16 + row % 128 // 32 * 4
        return tl.load(at + (block // 4 * 512 + block % 4), rows.valid[:, None] & blocks.valid[None, :], 0.0)


@despina.jit
def per_block(array: Array, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr) -> tl.tensor:
    """Scales or zero points, one for each of the longest runs of the tile's columns that stay within a block."""
    HEIGHT: tl.constexpr = STORAGE.block[0]
    WIDTH: tl.constexpr = STORAGE.block[1]
    RUN: tl.constexpr = common_divisor(WIDTH, columns.indices.shape[0])
    if not STORAGE.k_major and not STORAGE.aligned:
        blocks = _each(columns, WIDTH)
    elif RUN in (WIDTH, columns.indices.shape[0]):
        blocks = _coarse(columns, WIDTH)
    else:
        firsts = columns.start + RUN * tl.arange(0, columns.indices.shape[0] // RUN)
        blocks = Span(None, None, firsts // WIDTH, firsts < columns.end)
    if STORAGE.layout == "swizzled":
        return swizzled(array, matrix, rows, blocks, STORAGE.aligned and STORAGE.k_major)
    elif HEIGHT == 1:
        return load(array, matrix, rows, blocks)
    elif STORAGE.aligned and STORAGE.k_major and HEIGHT % rows.indices.shape[0] == 0:
        return load(array, matrix, _coarse(rows, HEIGHT), blocks)
    else:
        return load(array, matrix, _each(rows, HEIGHT), blocks)


@despina.jit
def stretched(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    runs = values[:, :, None].broadcast_to(values.shape[0], values.shape[1], COLUMNS // values.shape[1])
    return runs.reshape(values.shape[0], COLUMNS)


@despina.jit
def _e2m1(nibbles: tl.tensor) -> tl.tensor:
    return (((nibbles & 7) << 6) | ((nibbles & 8) << 12)).to(tl.bfloat16, bitcast=True) * 2.0**126


@despina.jit
def e8m0(scales: tl.tensor) -> tl.tensor:
    """As BF16, in which the code 0 is subnormal."""
    bits = scales.to(tl.uint16) << 7
    return (bits | tl.where((scales == 0) | (scales == 255), 0x40, 0).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@despina.jit
def unscaled(operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr) -> tl.tensor:
    """The numbers that the codes stand for."""
    if STORAGE.format == "int4":
        values = (_nibbles(operand, matrix, rows, columns, STORAGE) & 15).to(tl.float32)
        if operand.zero_points is None:
            values -= 8.0
        else:
            zeros = per_block(operand.zero_points, matrix, rows, columns, STORAGE)
            values -= stretched(zeros.to(tl.float32), values.shape[1])
        values = tl.where(columns.valid[None, :], values, 0.0)
    elif STORAGE.format in ("mxfp4", "nvfp4"):
        values = _e2m1(_nibbles(operand, matrix, rows, columns, STORAGE))
    else:
        values = codes(operand, matrix, rows, columns, STORAGE)
    return values


@despina.jit
def block_scales(operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr) -> tl.tensor:
    scales = per_block(operand.block_scales, matrix, rows, columns, STORAGE)
    return e8m0(scales) if STORAGE.format in ("mxfp4", "mxfp8") else scales


@despina.jit
def _plain(
    operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Codes times block scales."""
    values = unscaled(operand, matrix, rows, columns, STORAGE)
    if operand.block_scales is not None:
        # BF16 holds the product of a code and an 8-bit scale exactly, and multiplies two at a time.
        WORKING: tl.constexpr = tl.float32 if STORAGE.format in ("int4", "fp8_block") else tl.bfloat16
        scales = block_scales(operand, matrix, rows, columns, STORAGE)
        values = values.to(WORKING) * stretched(scales.to(WORKING), values.shape[1])
    return values.to(DTYPE)


@despina.jit
def _stored(
    operand: Operand, matrix: tl.tensor, rows: Span, columns: Span, STORAGE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if STORAGE.layout == "fragments":
        return fragments.in_row_order(fragments.decoded(operand, matrix, rows, columns, STORAGE, DTYPE))
    else:
        return _plain(operand, matrix, rows, columns, STORAGE, DTYPE)


@despina.jit
def _scales_of_rows(scale: Array, matrix: tl.tensor, rows: Span) -> tl.tensor:
    return tl.load(scale.at + matrix * scale.matrix_stride + rows.indices * scale.row_stride, rows.valid, 0.0)


@despina.jit
def decoded(
    operand: Operand, matrix: tl.tensor, rows: Span, k_span: Span, STORAGE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[rows, k_span], but for the factor that `outer_scale` gives."""
    if STORAGE.k_major:
        return _stored(operand, matrix, rows, k_span, STORAGE, DTYPE)
    elif STORAGE.scaled_by_row:
        values = _stored(operand, matrix, k_span, rows, STORAGE, tl.float32)
        return (values * _scales_of_rows(operand.scale, matrix, k_span)[:, None]).to(DTYPE).T
    else:
        return _stored(operand, matrix, k_span, rows, STORAGE, DTYPE).T


@despina.jit
def outer_scale(operand: Operand, matrix: tl.tensor, rows: Span, STORAGE: tl.constexpr) -> tl.tensor | None:
    """What is constant along K, and so can wait for the end: a vector, or None."""
    if operand.scale is None or (STORAGE.scaled_by_row and not STORAGE.k_major):
        return None
    elif STORAGE.scaled_by_row:
        return _scales_of_rows(operand.scale, matrix, rows)
    else:
        return tl.load(operand.scale.at + matrix * operand.scale.matrix_stride)[None]
