"""The kernels that measure, quantise and dequantise a tensor in any format. Each program takes one tile.

A kernel has up to two *sides*: the rowwise one is for the tile as it lies, and the columnwise one for its transpose. A
transposed view is quantised by giving only the second.
"""

from typing import NamedTuple

import torch

import despina
import despina.language as tl
from despina.ops.quantization.kernels import codecs, tiles, transforms
from despina.ops.quantization.kernels.codecs import resolved
from despina.ops.quantization.kernels.tiles import Corner, Plain, Shape, Strides


class Side(NamedTuple):
    """One quantised copy. `amax` is raised to the tensor's, for the caller.

    A tile's outer scale is the `given_scale`, or follows from the `shared_amax` that `amax_kernel` found. With neither,
    the tile holds all that shares its scale. Both have an entry for each of `out`'s scales.
    """

    out: Plain | None
    given_scale: torch.Tensor | None
    shared_amax: torch.Tensor | None
    amax: torch.Tensor | None


@despina.jit
def _transformed(x: tl.tensor, corner: Corner, shape: Shape, SCHEME: tl.constexpr) -> tl.tensor:
    return transforms.hadamard(x, corner[1], shape[1]) if resolved(SCHEME).hadamard else x


@despina.jit
def _range_at(
    side: Side, x: tl.tensor, matrix: tl.tensor, corner: Corner, shape: Shape, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where `shared_amax` [rows, groups, 2] holds the range of each piece of the tile's int4 groups."""
    WIDTH: tl.constexpr = tiles.common_divisor(GROUP, x.shape[1])
    rows, mask = tiles.rows_of(matrix, corner[0], shape[0], x.shape[0])
    groups = (corner[1] + WIDTH * tl.arange(0, x.shape[1] // WIDTH)) // GROUP
    at = side.shared_amax + 2 * (rows[:, None] * side.out.row_blocks + groups[None, :])
    return at, mask[:, None] & (groups < side.out.row_blocks)[None, :]


@despina.jit
def _amax_of_side(
    side: Side, x: tl.tensor, matrix: tl.tensor, corner: Corner, shape: Shape, SCHEME: tl.constexpr
) -> None:
    scheme: tl.constexpr = resolved(SCHEME)
    x = _transformed(x, corner, shape, scheme)
    if scheme.format == "int4":
        at, mask = _range_at(side, x, matrix, corner, shape, scheme.block_columns)
        blocks = codecs.in_blocks(x, tiles.common_divisor(scheme.block_columns, x.shape[1]))
        below, above = codecs.int4_range(blocks, scheme.symmetric)
        tiles.atomic_amax(at + 1, above, mask)
        if not scheme.symmetric:
            tiles.atomic_amax(at, below, mask)
    elif scheme.per == "row":
        rows, mask = tiles.rows_of(matrix, corner[0], shape[0], x.shape[0])
        tiles.atomic_amax(side.shared_amax + rows, codecs.finite_amax(x, 1), mask)
    else:
        tiles.record_amax(side.shared_amax + (matrix if scheme.per == "matrix" else 0), x)


@despina.jit
def amax_kernel(
    source: tl.tensor,
    shape: Shape,
    strides: Strides,
    rowwise: Side | None,
    columnwise: Side | None,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    TILE: tl.constexpr,
    PATCH: tl.constexpr,
    COLUMNWISE_PATCH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Raises `shared_amax` to the magnitudes that scales depend on, where those are shared between tiles.

    It runs backward: the end of a tensor that was just written is still in the L2 cache, and the start will be there
    for the next pass.
    """
    matrix, corner, _ = tiles.locate(tl.num_programs(0) - 1 - tl.program_id(0), shape, TILE, INDEX)
    source += matrix * strides[0]
    if rowwise is not None:
        x = tiles.load_tile(source, corner, shape, strides[1:], TILE, PATCH)
        _amax_of_side(rowwise, x, matrix, corner, shape, ROWWISE)
    if columnwise is not None:
        x = tiles.load_tile(source, corner, shape, strides[1:], TILE, COLUMNWISE_PATCH)
        _amax_of_side(columnwise, x.T, matrix, (corner[1], corner[0]), (shape[1], shape[0]), COLUMNWISE)


@despina.jit
def _outer_scale(
    side: Side, x: tl.tensor, matrix: tl.tensor, corner: Corner, shape: Shape, SCHEME: tl.constexpr
) -> tl.tensor:
    """The FP32 scale of a tile, as a scalar or [R, 1]. The first tile that it covers stores it."""
    scheme: tl.constexpr = resolved(SCHEME)
    if scheme.per == "row":
        index, mask = tiles.rows_of(matrix, corner[0], shape[0], x.shape[0])
        is_first = mask & (corner[1] == 0)
    else:
        index = matrix if scheme.per == "matrix" else 0
        mask = True
        is_first = (corner[0] == 0) & (corner[1] == 0) & (matrix == index)
    if side.given_scale is not None:
        scale = tl.load(side.given_scale + index, mask, 1.0)
    elif side.shared_amax is not None:
        scale = codecs.scale_for(tl.load(side.shared_amax + index, mask, 0.0), scheme)
    else:
        scale = codecs.scale_for(codecs.finite_amax(x, 1 if scheme.per == "row" else None), scheme)
    tl.store(side.out.scale + index, scale, is_first)
    return scale[:, None] if scheme.per == "row" else scale


@despina.jit
def _quantize_side(
    side: Side,
    x: tl.tensor,
    matrix: tl.tensor,
    corner: Corner,
    shape: Shape,
    seed: tl.tensor | None,
    SCHEME: tl.constexpr,
) -> None:
    scheme: tl.constexpr = resolved(SCHEME)
    x = _transformed(x, corner, shape, scheme)
    scale, group_range = None, None
    if scheme.is_scaled:
        scale = _outer_scale(side, x, matrix, corner, shape, scheme)
    elif side.shared_amax is not None:
        at, mask = _range_at(side, x, matrix, corner, shape, scheme.block_columns)
        group_range = tl.load(at, mask, 0.0), tl.load(at + 1, mask, 0.0)
    tiles.store_tile(side.out, x, corner, shape[0], scheme, scale, seed, matrix, group_range)
    if side.amax is not None:
        tiles.record_amax(side.amax, x)


@despina.jit
def quantize_kernel(
    source: tl.tensor,
    shape: Shape,
    strides: Strides,
    rowwise: Side | None,
    columnwise: Side | None,
    seed: tl.tensor | None,
    partial_sums: tl.tensor | None,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    TILE: tl.constexpr,
    PATCH: tl.constexpr,
    COLUMNWISE_PATCH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Each side has its own codes. Where they would be the same bytes, `cast_transpose.py` is quicker."""
    matrix, corner, tile_row = tiles.locate(tl.program_id(0), shape, TILE, INDEX)
    x = tiles.load_tile(source + matrix * strides[0], corner, shape, strides[1:], TILE, PATCH)
    if seed is not None:
        seed = tl.load(seed)
    if rowwise is not None:
        _quantize_side(rowwise, x, matrix, corner, shape, seed, ROWWISE)
    if columnwise is not None:
        # The cache serves this, and each thread gets whole blocks for less than an exchange would cost.
        x = tiles.load_tile(source + matrix * strides[0], corner, shape, strides[1:], TILE, COLUMNWISE_PATCH)
        _quantize_side(columnwise, x.T, matrix, (corner[1], corner[0]), (shape[1], shape[0]), seed, COLUMNWISE)
    if partial_sums is not None:
        tiles.store_column_sums(partial_sums, x, tile_row, corner[1], shape[1])


@despina.jit
def add_rows_kernel(source: tl.tensor, shape: Shape, out: tl.tensor, TILE: tl.constexpr) -> None:
    """Sums the rows of contiguous FP32 matrices, in an order that depends only on their shape."""
    matrix, corner, _ = tiles.locate(tl.program_id(0), (1, *shape[1:]), (1, TILE[1]), tl.int64)
    total = tl.zeros(TILE, tl.float32)
    for row in range(0, shape[0], TILE[0]):
        total += tiles.load_tile(
            source + matrix * shape[0] * shape[1], (row, corner[1]), shape, (shape[1], 1), TILE, (1, 4)
        )
    tiles.store_column_sums(out, total, matrix, corner[1], shape[1])


@despina.jit
def dequantize_kernel(
    source: Plain,
    shape: Shape,
    out: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    PER: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    R: tl.constexpr = TILE[0]
    C: tl.constexpr = TILE[1]
    rows = shape[0]
    matrix, corner, _ = tiles.locate(tl.program_id(0), shape, TILE, INDEX)
    indices, mask = tiles.rows_of(matrix, corner[0], rows, R)
    PER_BYTE: tl.constexpr = 2 if resolved(FORMAT).is_four_bit else 1
    places = corner[1] // PER_BYTE + tl.arange(0, C // PER_BYTE)
    at = source.data + indices[:, None] * source.row_bytes + places[None, :]
    data = tl.load(at, mask[:, None] & (places < source.row_bytes)[None, :])
    if PER_BYTE == 1:
        x = data.to(tl.float32)
    elif FORMAT == "int4":
        x = codecs.decode_int4(data)
    else:
        x = codecs.decode_e2m1(data)

    if source.block_scales is not None:
        WIDTH: tl.constexpr = tiles.common_divisor(BLOCK[1], C)
        blocks = (corner[1] // WIDTH + tl.arange(0, C // WIDTH)) // (BLOCK[1] // WIDTH)
        scale_rows = matrix * tl.cdiv(rows, BLOCK[0]) + (corner[0] + tl.arange(0, R)) // BLOCK[0]
        offsets = scale_rows[:, None] * source.row_blocks + blocks[None, :]
        inside = mask[:, None] & (blocks < source.row_blocks)[None, :]
        x = codecs.in_blocks(x, WIDTH)
        if source.zero_points is not None:
            x -= tl.load(source.zero_points + offsets, inside).to(tl.float32)[:, :, None]
        elif FORMAT == "int4":
            x -= 8.0
        block_scales = codecs.decode_scales(tl.load(source.block_scales + offsets, inside))[:, :, None]
        x, half = (x * block_scales).reshape(TILE), (x * (0.5 * block_scales)).reshape(TILE)
    else:
        half = 0.5 * x
    if source.scale is not None:
        if PER == "row":
            scale = tl.load(source.scale + indices, mask)[:, None]
        else:
            scale = tl.load(source.scale + (matrix if PER == "matrix" else 0))
        x, half = x * scale, half * scale

    columns = corner[1] + tl.arange(0, C)
    at = out + indices[:, None] * source.columns + columns[None, :]
    tl.store(at, codecs.saturated(x, half, out.dtype.element_ty), mask[:, None] & (columns < source.columns)[None, :])
