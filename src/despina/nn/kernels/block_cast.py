"""Both block-scaled copies of an activation or of its gradient, from one pass that never stores the values."""

import despina.language as tl
from despina.ops.quantization.kernels import tiles
from despina.ops.quantization.kernels.cast_transpose import Source
from despina.ops.quantization.kernels.tiles import Plain, Shape
from despina.runtime.jit import jit


@jit
def block_cast_kernel(
    source: Source,
    shape: Shape,
    rowwise: Plain,
    columnwise: Plain,
    partial_sums: tl.tensor | None,
    CONFIG: tl.constexpr,
    PROLOGUE: tl.constexpr,
) -> None:
    """The prologue is one of `cast_transpose.py`'s, with one section.

    The values are rounded to their dtype first, so the codes are those of the stored values.
    """
    _, corner, tile_row = tiles.locate(tl.program_id(0), shape, CONFIG.tile, CONFIG.index)
    x = PROLOGUE(source, corner, shape, CONFIG.tile, CONFIG.prologue_args)[0]
    x = x.to(source.x.dtype.element_ty).to(tl.float32)
    tiles.store_tile(rowwise, x, corner, shape[0], CONFIG.scheme)
    tiles.store_tile(columnwise, x.T, (corner[1], corner[0]), shape[1], CONFIG.scheme)
    if partial_sums is not None:
        tiles.store_column_sums(partial_sums, x, tile_row, corner[1], shape[1])
