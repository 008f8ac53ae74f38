"""Which tile a pass over a tensor takes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from despina.ops.quantization.formats import HADAMARD_WIDTH, Scheme
from despina.runtime.helpers import cdiv, next_power_of_2

# The most elements that one program holds, where a scale needs to see them together.
_MAX_TILE = 1 << 15
_MAX_GROUP = 128
# The tile that adds up the partial column sums.
SUM_TILE = (64, 32)


class Tiling(NamedTuple):
    """`patch` is the neighbours that one thread holds, and `columnwise_patch` those that it holds for the transpose."""

    tile: tuple[int, int]
    patch: tuple[int, int]
    warps: int
    columnwise_patch: tuple[int, int] = (1, 8)
    max_registers: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Every rounding is part of a format's definition, so nothing may be fused."""
        return {"num_warps": self.warps, "exact_warps": True, "enable_fp_fusion": False}

    def programs(self, matrices: int, rows: int, columns: int) -> int:
        return matrices * cdiv(rows, self.tile[0]) * cdiv(columns, self.tile[1])


def _min_tile(scheme: Scheme | None) -> tuple[int, int]:
    """Whole blocks, and the whole of an int4 group if it is a small power of two."""
    if scheme is None:
        return 1, 1
    width = scheme.block_columns
    power_of_two_factor = width & -width
    return scheme.block_rows, max(HADAMARD_WIDTH, min(power_of_two_factor, _MAX_GROUP))


def _warps(tile: tuple[int, int], per_thread: int) -> int:
    return min(16, max(1, tile[0] * tile[1] // (32 * per_thread)))


@functools.lru_cache(maxsize=1024)
def along_rows(rows: int, columns: int, min_tile: tuple[int, int] = (1, 16), size: int = 4096, run: int = 8) -> Tiling:
    """For a pass that transposes nothing. Tiles are 256 wide, or wider where there are too few rows to fill them."""
    height = max(min_tile[0], min(next_power_of_2(rows), size // min(next_power_of_2(columns), 256)))
    width = max(min_tile[1], min(next_power_of_2(columns), size // height))
    return Tiling((height, width), (1, run), _warps((height, width), size // 128))


def for_amax(rows: int, columns: int, rowwise: Scheme | None, columnwise: Scheme | None) -> Tiling:
    if rowwise is None or columnwise is not None:
        return for_quantizing(rows, columns, rowwise, columnwise, False)
    return along_rows(rows, columns, size=16384, run=HADAMARD_WIDTH if rowwise.hadamard else 8)


@functools.lru_cache(maxsize=1024)
def for_quantizing(
    rows: int, columns: int, rowwise: Scheme | None, columnwise: Scheme | None, measures: bool
) -> Tiling:
    """`measures` says that tiles must find their own outer scale, which they do if they cover all that shares it."""
    min_tile = _min_tile(rowwise)
    run = 8 if rowwise is None or (rowwise.format == "fp8" and not rowwise.hadamard) else 16
    if columnwise is None:
        if rowwise is not None and measures:
            height = next_power_of_2(rows)
            if rowwise.per == "row":
                height = min(height, 2048 // next_power_of_2(columns))
            whole = max(min_tile[0], height), max(min_tile[1], next_power_of_2(columns))
            if whole[0] * whole[1] <= _MAX_TILE:
                return Tiling(whole, (1, run), _warps(whole, 32))
        # Four-bit codes take more arithmetic, so their threads spread the cost of a scale over more of them.
        if rowwise is not None and rowwise.is_four_bit:
            return along_rows(rows, columns, min_tile, size=8192, run=32)
        return along_rows(rows, columns, min_tile, size=4096, run=run)
    across, down = _min_tile(columnwise)
    tile = (
        max(min_tile[0], down, min(next_power_of_2(rows), 128)),
        max(min_tile[1], across, min(next_power_of_2(columns), 64)),
    )
    if columnwise.format == "fp8" and not columnwise.hadamard:
        # Bytes that depend on no neighbour are transposed in shared memory.
        return Tiling(tile, (1, 8), _warps(tile, 64))
    if columnwise.format == "fp8_block":
        return Tiling(tile, (1, 16) if columnwise.block_rows == 1 else (8, 8), _warps(tile, 64), (8, 8))
    return Tiling(tile, (1, run), _warps(tile, 64), (16, 4))


def for_fused_cast(tiles_read: int, transposes: bool, converts_fp8: bool) -> Tiling:
    """For the FP8 cast of a layer. The more tiles its prologue reads the smaller they are, to keep several on an SM."""
    if transposes:
        # Left alone, ptxas gives a gated gradient 125 registers. Where one instruction converts to FP8 it fits in 96,
        # which allows a fifth block on an SM.
        registers = 96 if tiles_read == 3 and converts_fp8 else None
        return Tiling((128 if tiles_read == 1 else 64, 64), (1, 8), warps=4, max_registers=registers)
    return Tiling((32 if tiles_read == 1 else 16, 256), (1, 8), warps=4)
