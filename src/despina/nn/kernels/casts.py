"""Casting to FP8 with one scale, by rows and by columns, behind an activation or its gradient."""

from typing import Any

import despina.language as tl
from despina.language.source import constexpr_function
from despina.ops.quantization.formats import ELEMENTS, MIN_NORMAL
from despina.ops.quantization.kernels import codecs, tiles
from despina.ops.rowwise.kernels import activations
from despina.runtime.jit import jit

_MIN_NORMAL = tl.constexpr(MIN_NORMAL)


@constexpr_function
def reach_of(element: str) -> float:
    """Up to here, saturating to the largest value is no worse than rounding is elsewhere."""
    return ELEMENTS[element].max_value * (1 + 1 / 32)


@jit
def _emit(y: Any, corner: Any, shape: Any, shift: Any, outputs: Any, scale: Any) -> None:
    """Stores a tile of the part of the result that is `shape` large, and starts at column `shift`."""
    by_rows, by_columns, sums, width = outputs
    rows, columns = corner[0] + tl.arange(0, y.shape[0]), corner[1] + tl.arange(0, y.shape[1])
    inside = (rows < shape[0])[:, None] & (columns < shape[1])[None, :]
    if sums is not None:
        at = sums + (corner[0] // y.shape[0]).to(tl.int64) * width + shift + columns
        tl.store(at, tl.sum(y, 0), columns < shape[1])
    data = by_columns if by_rows is None else by_rows
    if data is not None:
        codes = codecs.encode_fp8(y, scale, "e5m2" if data.dtype.element_ty == tl.float8e5 else "e4m3")
        if by_rows is not None:
            tl.store(by_rows + rows.to(tl.int64)[:, None] * width + (shift + columns)[None, :], codes, inside)
        if by_columns is not None:
            at = by_columns + (shift + columns).to(tl.int64)[:, None] * shape[0] + rows[None, :]
            tl.store(at, codes.T, inside.T)


@jit
def _cast_tile(
    tile: Any, inputs: Any, shape: Any, outputs: Any, scale: Any, HOW: tl.constexpr, TILE: tl.constexpr
) -> Any:
    """Returns the amax. `shape` is that of the activation's result."""
    x, strides, gradient, gradient_strides = inputs
    across = (shape[1] - 1) // TILE[1] + 1
    corner = tile // across * TILE[0], tile % across * TILE[1]
    y = tiles.load_tile(x, corner, shape, strides, TILE)
    if HOW.is_gated:
        up = tiles.load_tile(x + tl.cast(shape[1], tl.int64) * strides[1], corner, shape, strides, TILE)
    amax = 0.0
    if gradient is not None:
        incoming = tiles.load_tile(gradient, corner, shape, gradient_strides, TILE)
        if HOW.is_gated:
            y, of_up = activations.gated_gradients(incoming, y, up, HOW.activation)
            _emit(of_up, corner, shape, shape[1], outputs, scale)
            amax = codecs.largest_finite(of_up)
        else:
            y = activations.plain_gradient(incoming, y, HOW.activation)
    elif HOW.activation is not None:
        y = activations.gated(y, up, HOW.activation) if HOW.is_gated else activations.plain(y, HOW.activation)
        if HOW.moves_zero:
            rows, columns = corner[0] + tl.arange(0, TILE[0]), corner[1] + tl.arange(0, TILE[1])
            y = tl.where((rows < shape[0])[:, None] & (columns < shape[1])[None, :], y, 0.0)
    _emit(y, corner, shape, 0, outputs, scale)
    return tl.maximum(amax, codecs.largest_finite(y))


@jit
def first_pass(
    inputs: Any, shape: Any, outputs: Any, proposed: Any, amax: Any, HOW: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Casts if a scale is `proposed`, and measures if there is an `amax` to raise.

    It runs backward: the end of a tensor that was just written is still in the L2 cache.
    """
    scale = None if proposed is None else tl.load(proposed)
    found = _cast_tile(tl.num_programs(0) - 1 - tl.program_id(0), inputs, shape, outputs, scale, HOW, TILE)
    if amax is not None:
        tiles.raise_to(amax, found)


@jit
def second_pass(
    inputs: Any,
    shape: Any,
    outputs: Any,
    proposed: Any,
    amax: Any,
    chosen: Any,
    record: Any,
    count: Any,
    HOW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Casts with the scale that `amax` calls for, unless the first pass had one that reached it.

    Where that is likely, the grid is smaller than the `count` of tiles, so that finding nothing to do is quick.
    """
    found = tl.load(amax)
    scale = codecs.scale_for(found, HOW.scheme)
    if proposed is None:
        _cast_tile(tl.program_id(0), inputs, shape, outputs, scale, HOW, TILE)
    else:
        tried = tl.load(proposed)
        if (tried >= _MIN_NORMAL) & (found <= tried * reach_of(HOW.scheme.element)):
            scale = tried
        else:
            for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=1):
                _cast_tile(tile, inputs, shape, outputs, scale, HOW, TILE)
    if tl.program_id(0) == 0:
        tl.store(chosen, scale)
        if record is not None:
            tiles.raise_to(record, found)
