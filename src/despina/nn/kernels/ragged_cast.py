"""The FP8 cast of a matrix whose rows come in groups, with a scale for each. `nn/ragged.py` has the layout.

A program takes one band of the columnwise copy, so all its rows are of one group.
"""

from typing import NamedTuple

import torch

import despina.language as tl
from despina.ops.quantization.kernels import codecs, tiles
from despina.runtime.jit import jit


class RaggedMatrix(NamedTuple):
    x: torch.Tensor
    strides: tuple[int, ...]
    columns: int
    offsets: torch.Tensor
    starts: torch.Tensor
    groups: int


class Copies(NamedTuple):
    """Contiguous, and None if not wanted. `room` is the length of a row of `columnwise`."""

    rowwise: torch.Tensor | None
    row_scales: torch.Tensor
    columnwise: torch.Tensor | None
    room: int


@jit
def _band(source: RaggedMatrix, TILE: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's group, its first row, and the end of the group. A band past the last group has no rows."""
    place, numbers = tl.program_id(0) * TILE[0], tl.arange(0, GROUPS)
    ends = tl.load(source.starts + 1 + numbers, numbers < source.groups - 1, other=2**31 - 1)
    group = tl.sum((ends <= place).to(tl.int32))
    first = tl.load(source.offsets + group) + place - tl.load(source.starts + group)
    return group, first, tl.load(source.offsets + group + 1)


@jit
def _load(source: RaggedMatrix, first: tl.tensor, end: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    band = source.x + first.to(tl.int64) * source.strides[0]
    return tiles.load_tile(band, (0, tl.program_id(1) * TILE[1]), (end - first, source.columns), source.strides, TILE)


@jit
def ragged_amax_kernel(source: RaggedMatrix, amaxes: tl.tensor, TILE: tl.constexpr, GROUPS: tl.constexpr) -> None:
    group, first, end = _band(source, TILE, GROUPS)
    if first < end:
        tiles.record_amax(amaxes + group, _load(source, first, end, TILE))


@jit
def ragged_cast_kernel(
    source: RaggedMatrix,
    scales: tl.tensor,
    out: Copies,
    ELEMENT: tl.constexpr,
    TILE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group, first, end = _band(source, TILE, GROUPS)
    if first < end:
        scale = tl.load(scales + group)
        codes = codecs.encode_fp8(_load(source, first, end, TILE), scale, ELEMENT)
        rows = first.to(tl.int64) + tl.arange(0, TILE[0])
        columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
        has_row, has_column = rows < end, columns < source.columns
        if out.rowwise is not None:
            at = out.rowwise + rows[:, None] * source.columns + columns[None, :]
            tl.store(at, codes, has_row[:, None] & has_column[None, :])
            tl.store(out.row_scales + rows, scale, has_row & (tl.program_id(1) == 0))
        if out.columnwise is not None:
            places = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
            at = out.columnwise + columns.to(tl.int64)[:, None] * out.room + places[None, :]
            tl.store(at, codes.T, has_column[:, None])
