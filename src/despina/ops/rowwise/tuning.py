"""The tiles of the row-wise kernels. They are rules of thumb from timings on an H100, and no script fits them."""

from __future__ import annotations

from typing import NamedTuple

from despina.core.targets import SM_REGISTERS, WARP_SIZE
from despina.ops.device import DeviceInfo
from despina.ops.rowwise.kernels.sampling import VECTOR
from despina.ops.rowwise.output import Output
from despina.runtime.helpers import cdiv, next_power_of_2

_MAX_WARPS = 16
# 32 values for each thread, which leaves registers to work with.
MAX_ROW_WIDTH = 16384
# The norms' backward pass also holds the gain, its partial sums and the next tile.
MAX_BACKWARD_ROW_WIDTH = MAX_ROW_WIDTH // 2
# A norm takes a wider row in strips of this many.
_NORM_STRIP = 4096
BACKWARD_WARPS_PER_SM = 16
# Fewer tiles for each program would make the partial sums a large part of the traffic.
_MIN_STEPS = 4
# An activation's strip holds whole blocks of every format.
_MIN_STRIP = 128
_MAX_STRIP = 1024
_ROPE_TILE_PAIRS = 1024
_ROPE_PAIRS_PER_THREAD = 8
# Smaller groups of tokens let a filter skip more of a row, and fewer groups are quicker to choose among.
_MAX_GROUPS_FILTERED = 4096
_MAX_GROUPS_UNFILTERED = 1024
_MIN_GROUP = 32
_SCANNED_AT_ONCE = 8192


def _power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return max(1, next_power_of_2(count))


def registers_for(warps: int) -> int:
    """The most that a thread may use if an SM is to hold this many warps."""
    return SM_REGISTERS // (WARP_SIZE * warps) // 8 * 8


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    @classmethod
    def of(cls, elements: int, rows: int, columns: int, per_thread: int) -> Tile:
        """`columns` wide, and as many of the `rows` high as make `elements`."""
        rows = max(1, min(elements // columns, _power_of_two(rows)))
        return cls(rows, columns, max(1, min(rows * columns // (32 * per_thread), _MAX_WARPS)))

    @property
    def arguments(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "exact_warps": True}


def has_few_rows(gpu: DeviceInfo, rows: int, width: int) -> bool:
    """Whether a norm takes as long as its latency, and not as its bytes."""
    return rows * width <= gpu.sms * 8192


def norm_tile(output: Output, rows: int, width: int, few_rows: bool) -> Tile:
    columns = _NORM_STRIP
    if width <= MAX_ROW_WIDTH:
        columns = max(_power_of_two(width), output.scheme.block_columns if output.scheme else 1)
    if few_rows:
        return Tile.of(1024, rows, columns, per_thread=8)
    return Tile.of(4096, rows, columns, per_thread=32)


def norm_backward_tile(rows: int, width: int) -> Tile:
    columns = _power_of_two(width) if width <= MAX_BACKWARD_ROW_WIDTH else _NORM_STRIP
    return Tile.of(4096, rows, columns, per_thread=16)


def norm_backward_programs(gpu: DeviceInfo, tile: Tile, row_tiles: int, strips: int) -> int:
    """For each strip of columns."""
    resident = gpu.sms * BACKWARD_WARPS_PER_SM // (tile.warps * strips)
    return max(1, min(cdiv(row_tiles, _MIN_STEPS), resident))


def activation_tile(gpu: DeviceInfo, output: Output, rows: int, width: int, whole_rows: bool, sums: bool) -> Tile:
    columns = max(_MIN_STRIP, _power_of_two(width))
    if output.columnwise is not None:
        return Tile.of(4096, max(rows, 32), 64, per_thread=64)
    if sums:
        # Each band of tiles writes a row of FP32 sums, so they are tall.
        return Tile.of(8192, rows, _MIN_STRIP, per_thread=32)
    if not whole_rows:
        # The widest strip that leaves at most a sixteenth of its threads beyond the row's end.
        columns = min(columns, _MAX_STRIP)
        while columns > _MIN_STRIP and -width % columns > width // 16:
            columns //= 2
    if rows * width < gpu.sms * 4096:
        # Small tiles reach more SMs.
        return Tile.of(1024, rows, columns, per_thread=8)
    # An amax costs each tile an atomic and an exchange between its warps.
    per_thread = 16 if output.scheme is None and output.amax is None else 32
    return Tile.of(128 * per_thread, rows, columns, per_thread)


def rope_tile(tokens: int, heads: int, head_size: int) -> dict[str, int]:
    pairs = _power_of_two(cdiv(head_size, 2))
    tile_heads = max(1, min(_ROPE_TILE_PAIRS // pairs, _power_of_two(heads)))
    rows = max(1, min(_ROPE_TILE_PAIRS // (pairs * tile_heads), _power_of_two(tokens)))
    warps = max(1, min(rows * tile_heads * pairs // (32 * _ROPE_PAIRS_PER_THREAD), 4))
    return {"ROWS": rows, "HEADS": tile_heads, "num_warps": warps, "exact_warps": True}


def sampling_tiles(gpu: DeviceInfo, rows: int, vocabulary: int, filtered: bool) -> tuple[int, Tile, Tile]:
    """How many groups a row is cut into, and the tiles of the two kernels, which are one group wide."""
    max_groups = _MAX_GROUPS_FILTERED if filtered else _MAX_GROUPS_UNFILTERED
    group = max(_MIN_GROUP, _power_of_two(cdiv(vocabulary, max_groups)))
    groups = _power_of_two(cdiv(vocabulary, group))
    # Small tiles reach more SMs.
    elements, per_thread = (1024, 8) if rows * vocabulary < gpu.sms * 4096 else (4096, 32)
    summarizing = Tile.of(max(elements, VECTOR.value * group), groups, group, per_thread)
    return groups, summarizing, Tile.of(_SCANNED_AT_ONCE if filtered else 2048, groups, group, per_thread=16)
