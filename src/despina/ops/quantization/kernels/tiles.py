"""Loading a tile, and storing it quantised in the plain layout, for any kernel to fuse."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

import despina
import despina.language as tl
from despina.ops.quantization.kernels import codecs, transforms
from despina.ops.quantization.kernels.codecs import GroupRange, resolved

# A tile's first row and column.
Corner = tuple[tl.tensor, tl.tensor]
# Rows and columns, and in some kernels a third entry: the number of matrices, or None for one.
Shape = tuple[tl.tensor | None, ...]
# In elements.
Strides = tuple[tl.tensor, ...]


@despina.constexpr_function
def common_divisor(first: int, second: int) -> int:
    return math.gcd(first, second)


class Plain(NamedTuple):
    """A quantised tensor as one argument of a kernel. Lengths that the host passes are known to be aligned."""

    data: torch.Tensor
    block_scales: torch.Tensor | None
    scale: torch.Tensor | None
    zero_points: torch.Tensor | None
    columns: int
    row_bytes: int
    row_blocks: int

    @staticmethod
    def of(parts: Sequence[torch.Tensor | None], columns: int) -> "Plain":
        """From the four contiguous parts, of which some may be None."""
        data, block_scales, scale, zero_points = parts
        assert data is not None
        blocks = 0 if block_scales is None else block_scales.shape[-1]
        return Plain(data, block_scales, scale, zero_points, columns, data.shape[-1], blocks)


@despina.jit
def locate(
    tile: tl.tensor, shape: Shape, TILE: tl.constexpr, INDEX: tl.constexpr
) -> tuple[tl.tensor, Corner, tl.tensor]:
    """The matrix of the tile with this number, its corner there, and its row among all matrices' rows of tiles."""
    down = tl.cast((shape[0] - 1) // TILE[0] + 1, tl.uint32)
    across = tl.cast((shape[1] - 1) // TILE[1] + 1, tl.uint32)
    tile = tile.to(tl.uint32)
    tile_row = tile // across
    matrix = tl.cast(0, tl.uint32) if shape[2] is None else tile_row // down
    corner = (tile_row - matrix * down).to(INDEX) * TILE[0], (tile - tile_row * across).to(INDEX) * TILE[1]
    return matrix.to(tl.int64), corner, tile_row


@despina.jit
def load_tile(
    matrix: tl.tensor, corner: Corner, shape: Shape, strides: Strides, TILE: tl.constexpr, PATCH: tl.constexpr = (1, 8)
) -> tl.tensor:
    """The FP32 tile at `corner` = (row, column), with zeros outside `shape`.

    Each thread gets patches of at least `PATCH` = (rows, columns) neighbours. Blocks, nibble pairs and transposed
    vectors that lie within a patch then need no exchange between threads. Threads are dealt a load's inner axes first,
    so the axes within a patch go outermost.
    """
    DEPTH: tl.constexpr = min(PATCH[0], TILE[0])
    RUN: tl.constexpr = min(PATCH[1], TILE[1])
    VECTOR: tl.constexpr = min(128 // matrix.dtype.element_ty.primitive_bitwidth, RUN)
    rows = corner[0] + tl.arange(0, TILE[0] // DEPTH)[None, None, :, None, None] * DEPTH
    rows += tl.arange(0, DEPTH)[:, None, None, None, None]
    columns = corner[1] + tl.arange(0, TILE[1] // RUN)[None, None, None, :, None] * RUN
    columns += tl.arange(0, RUN // VECTOR)[None, :, None, None, None] * VECTOR
    columns += tl.arange(0, VECTOR)[None, None, None, None, :]
    at = matrix + rows.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1]
    x = tl.load(at, (rows < shape[0]) & (columns < shape[1]), 0.0)
    return x.permute(2, 0, 3, 1, 4).reshape(TILE).to(tl.float32)


@despina.jit
def store_data(out: Plain, data: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, first_byte: tl.tensor) -> None:
    places = first_byte + tl.arange(0, data.shape[1])
    at = out.data + rows.to(tl.int64)[:, None] * out.row_bytes + places[None, :]
    tl.store(at, data, row_mask[:, None] & (places < out.row_bytes)[None, :])


@despina.jit
def store_quantized(
    out: Plain,
    x: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    first_column: tl.tensor,
    SCHEME: tl.constexpr,
    scale: tl.tensor | None = None,
    noise: tl.tensor | None = None,
    ZERO_PADDED: tl.constexpr = False,
    scale_rows: tl.tensor | None = None,
    group_range: GroupRange | None = None,
) -> None:
    """Quantises the FP32 tile `x` [R, C] into the `Plain` tensor `out`, at `rows` [R] and from `first_column` on.

    C and `first_column` are multiples of the block's width. `ZERO_PADDED` promises zeros outside the tensor.

    "fp8" and "nvfp4" take `scale`, a scalar or [R, 1], which the caller stores. Without it the tile must hold whole
    rows, and each gets its own, which is stored here.

    Square blocks need consecutive rows, and `scale_rows` if the scales' rows are not `rows // block_rows`. An int4
    group that does not divide C needs its `group_range`, for each piece as wide as their common divisor.
    """
    scheme: tl.constexpr = resolved(SCHEME)
    C: tl.constexpr = x.shape[1]
    if not ZERO_PADDED and (scheme.format != "fp8" or scale is None):
        inside = (first_column + tl.arange(0, C) < out.columns)[None, :]
        x = tl.where(inside & row_mask[:, None] if scheme.block_rows > 1 else inside, x, 0.0)
    if scale is None and scheme.is_scaled:
        tl.static_assert(scheme.per == "row", "a scale that rows share must be given")
        own = codecs.scale_for(codecs.finite_amax(x, 1), scheme)
        tl.store(out.scale + rows, own, row_mask)
        scale = own[:, None]
    if scheme.format == "fp8":
        store_data(out, codecs.encode_fp8(x, scale, scheme.element, noise), rows, row_mask, first_column)
        return

    WIDTH: tl.constexpr = common_divisor(scheme.block_columns, C)
    if scheme.format == "int4":
        blocks = codecs.in_blocks(x, WIDTH)
        if group_range is None:
            tl.static_assert(scheme.block_columns == WIDTH, "a tile must hold whole groups")
            group_range = codecs.int4_range(blocks, scheme.symmetric)
        data, scales, zeros = codecs.encode_int4(
            blocks, group_range, scheme.symmetric, out.block_scales.dtype.element_ty, noise
        )
        # The nibble that pads an odd row is zero, and not the zero point.
        data &= tl.where(first_column + 2 * tl.arange(0, C // 2) + 1 < out.columns, 255, 15).to(tl.uint8)[None, :]
    else:
        data, scales = codecs.encode_blocks(x, scheme, scale, noise)
    store_data(out, data, rows, row_mask, first_column // 2 if scheme.is_four_bit else first_column)

    places = first_column // WIDTH + tl.arange(0, C // WIDTH)
    PIECES: tl.constexpr = scheme.block_columns // WIDTH
    wanted = (places if PIECES == 1 else places // PIECES) < out.row_blocks
    if PIECES > 1:
        # A group that spans several pieces has its scale stored by the first.
        wanted &= places % PIECES == 0
    if scheme.stored_block[0] > 1:
        row_mask &= tl.arange(0, x.shape[0]) % scheme.block_rows == 0
        rows = rows // scheme.block_rows if scale_rows is None else scale_rows
    offsets = rows.to(tl.int64)[:, None] * out.row_blocks + (places if PIECES == 1 else places // PIECES)[None, :]
    tl.store(out.block_scales + offsets, scales, row_mask[:, None] & wanted[None, :])
    if not scheme.symmetric:
        tl.store(out.zero_points + offsets, zeros, row_mask[:, None] & wanted[None, :])


@despina.jit
def rows_of(matrix: tl.tensor, first_row: tl.tensor, rows: tl.tensor, R: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The indices among all matrices' rows of R rows of one, and which of them exist."""
    local = first_row + tl.arange(0, R)
    return tl.cast(matrix, tl.int64) * rows + local, local < rows


@despina.jit
def store_tile(
    out: Plain,
    x: tl.tensor,
    corner: Corner,
    rows: tl.tensor,
    SCHEME: tl.constexpr,
    scale: tl.tensor | None = None,
    seed: tl.tensor | None = None,
    matrix: tl.tensor | int = 0,
    group_range: GroupRange | None = None,
) -> None:
    """`store_quantized` for a zero-padded tile at `corner` of a matrix with that many rows. It applies no transform."""
    scheme: tl.constexpr = resolved(SCHEME)
    indices, mask = rows_of(matrix, corner[0], rows, x.shape[0])
    noise = None if seed is None else transforms.rounding_noise(seed, indices, corner[1] + tl.arange(0, x.shape[1]))
    local = corner[0] + tl.arange(0, x.shape[0])
    scale_rows = tl.cast(matrix, tl.int64) * tl.cdiv(rows, scheme.block_rows) + local // scheme.block_rows
    store_quantized(out, x, indices, mask, corner[1], scheme, scale, noise, True, scale_rows, group_range)


@despina.jit
def atomic_amax(amax: tl.tensor, magnitudes: tl.tensor, mask: tl.tensor | None = None) -> None:
    """An atomic maximum. Magnitudes are in the order of their bits, with NaN last."""
    bits = magnitudes.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, mask, sem="relaxed")


@despina.jit
def record_amax(amax: tl.tensor, x: tl.tensor) -> None:
    """Raises the FP32 number at `amax` to the largest finite magnitude of a zero-padded tile."""
    atomic_amax(amax, codecs.finite_amax(x))


@despina.jit
def store_column_sums(
    partial_sums: tl.tensor, x: tl.tensor, tile_row: tl.tensor, first_column: tl.tensor, columns: tl.tensor
) -> None:
    """Fills part of row `tile_row` of FP32 [row tiles, columns], from a zero-padded tile."""
    places = first_column + tl.arange(0, x.shape[1])
    tl.store(partial_sums + tl.cast(tile_row, tl.int64) * columns + places, tl.sum(x, 0), places < columns)
