"""The FP8 cast with one scale for a tensor or matrix. It stores the codes, their transpose and the column sums.

`ops.quantize_both` and the layers' per-tensor recipes both run it. Each program casts a tile once, and the columnwise
copy is the same bytes transposed. It has two entry points, by where the scale comes from:

    a given scale       cast_kernel
    current scaling     a pass that finds the amax, then cast_by_amax_kernel
    delayed scaling     cast_kernel, which also finds the amax, then cast_by_amax_kernel, which repeats a clipped cast

Where the kernel that made the tensor has found its amax, `cast_by_amax_kernel` alone serves both kinds of scaling.

A `PROLOGUE` fuses an elementwise function, such as an activation, in front of the cast. It is a device function
`(source, corner, shape, TILE, PROLOGUE_ARGS)` that returns a tuple of zero-padded FP32 tiles, one for each section of
the result. The sections lie side by side, and each is as large as `shape`.
"""

from typing import NamedTuple

import torch

import despina
import despina.language as tl
from despina.ops.quantization import formats
from despina.ops.quantization.kernels import codecs, tiles
from despina.ops.quantization.kernels.tiles import Corner, Shape

_MIN_NORMAL = tl.constexpr(formats.MIN_NORMAL)
_max_unclipped = despina.constexpr_function(formats.max_unclipped)


class Source(NamedTuple):
    """`x` has the strides of its matrices, rows and columns. Only a prologue reads `other`, which is one matrix."""

    x: torch.Tensor
    strides: tuple[int, ...]
    other: torch.Tensor | None = None
    other_strides: tuple[int, ...] | None = None


class Outputs(NamedTuple):
    """Contiguous, and None if not wanted. `partial_sums` has a row for each row of tiles."""

    rowwise: torch.Tensor | None
    columnwise: torch.Tensor | None
    partial_sums: torch.Tensor | None
    columns: int


class Scales(NamedTuple):
    """`given` and `amax` have an entry for each scale. The scale that was used is stored in each of `used`."""

    given: torch.Tensor | None = None
    amax: torch.Tensor | None = None
    used: tuple[torch.Tensor, ...] = ()


class Config(NamedTuple):
    """What the kernels are compiled for. `index` is the type of a row's or a column's number."""

    scheme: formats.Scheme
    tile: tuple[int, int]
    index: tl.dtype
    prologue_args: object = None


Sections = tuple[tl.tensor, ...]


@despina.jit
def _load(
    source: Source, matrix: tl.tensor, corner: Corner, shape: Shape, CONFIG: tl.constexpr, PROLOGUE: tl.constexpr
) -> Sections:
    if PROLOGUE is not None:
        return PROLOGUE(source, corner, shape, CONFIG.tile, CONFIG.prologue_args)
    return (tiles.load_tile(source.x + matrix * source.strides[0], corner, shape, source.strides[1:], CONFIG.tile),)


@despina.jit
def _amax_of(sections: Sections) -> tl.tensor:
    magnitudes = tl.abs(codecs.finite_or_nan(sections[0]))
    for section in tl.static_range(1, len(sections)):
        magnitudes = tl.maximum(magnitudes, tl.abs(codecs.finite_or_nan(sections[section])))
    return tl.maximum(tl.max(magnitudes), 0.0)


@despina.jit
def _cast_and_store(
    out: Outputs,
    sections: Sections,
    scale: tl.tensor,
    matrix: tl.tensor,
    corner: Corner,
    tile_row: tl.tensor,
    shape: Shape,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns the amax. Taking it section by section frees a section's registers before the next is cast."""
    amax = 0.0
    rows = corner[0] + tl.arange(0, CONFIG.tile[0])
    columns = corner[1] + tl.arange(0, CONFIG.tile[1])
    inside = (rows < shape[0])[:, None] & (columns < shape[1])[None, :]
    for section in tl.static_range(len(sections)):
        out_columns = section * shape[1] + columns
        if out.partial_sums is not None:
            at = out.partial_sums + tile_row.to(tl.int64) * out.columns + out_columns
            tl.store(at, tl.sum(sections[section], 0), columns < shape[1])
        codes = codecs.encode_fp8(sections[section], scale, CONFIG.scheme.element)
        if out.rowwise is not None:
            at = out.rowwise + (matrix * shape[0] + rows)[:, None] * out.columns + out_columns[None, :]
            tl.store(at, codes, inside)
        if out.columnwise is not None:
            at = out.columnwise + (matrix * out.columns + out_columns)[:, None] * shape[0] + rows[None, :]
            tl.store(at, codes.T, inside.T)
        amax = tl.maximum(amax, codecs.finite_amax(sections[section]))
    return amax


@despina.jit
def _scale_index(matrix: tl.tensor, corner: Corner, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which scale a tile has, and whether it is the first tile that has it."""
    index = matrix if CONFIG.scheme.per == "matrix" else 0
    return index, (corner[0] == 0) & (corner[1] == 0) & (matrix == index)


@despina.jit
def _store_scale(scales: Scales, scale: tl.tensor, index: tl.tensor, is_first: tl.tensor) -> None:
    for copy in tl.static_range(len(scales.used)):
        tl.store(scales.used[copy] + index, scale, is_first)


@despina.jit
def _fits(amax: tl.tensor, scale: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return (scale >= _MIN_NORMAL) & (amax <= scale * _max_unclipped(CONFIG.scheme.element))


@despina.jit
def cast_kernel(
    source: Source,
    shape: Shape,
    out: Outputs,
    scales: Scales,
    running_amax: tl.tensor | None,
    CONFIG: tl.constexpr,
    PROLOGUE: tl.constexpr = None,
) -> None:
    """Casts with the given scale, if there is one, and raises `running_amax` to the amax of what it read.

    It runs backward: the end of a tensor that was just written is still in the L2 cache.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    matrix, corner, tile_row = tiles.locate(tile, shape, CONFIG.tile, CONFIG.index)
    sections = _load(source, matrix, corner, shape, CONFIG, PROLOGUE)
    if scales.given is not None:
        index, is_first = _scale_index(matrix, corner, CONFIG)
        scale = tl.load(scales.given + index)
        _store_scale(scales, scale, index, is_first)
        amax = _cast_and_store(out, sections, scale, matrix, corner, tile_row, shape, CONFIG)
    else:
        amax = _amax_of(sections)
    if running_amax is not None:
        tiles.atomic_amax(running_amax, amax)


@despina.jit
def cast_by_amax_kernel(
    source: Source,
    shape: Shape,
    out: Outputs,
    scales: Scales,
    running_amax: tl.tensor | None,
    tile_count: tl.tensor | None,
    CONFIG: tl.constexpr,
    PROLOGUE: tl.constexpr = None,
) -> None:
    """Casts with the scale that `scales.amax` calls for. Without that, a tile is all that shares its scale.

    A given scale stays unless it would clip. With a `tile_count`, `cast_kernel` has already cast the whole tensor with
    it. That has seldom clipped, so the grid is then smaller than `tile_count`, which makes finding nothing to do quick.
    """
    matrix, corner, tile_row = tiles.locate(tl.program_id(0), shape, CONFIG.tile, CONFIG.index)
    index, is_first = _scale_index(matrix, corner, CONFIG)
    if tile_count is None:
        sections = _load(source, matrix, corner, shape, CONFIG, PROLOGUE)
        amax = _amax_of(sections) if scales.amax is None else tl.load(scales.amax + index)
        scale = codecs.scale_for(amax, CONFIG.scheme)
        if scales.given is not None:
            given = tl.load(scales.given + index)
            scale = tl.where(_fits(amax, given, CONFIG), given, scale)
        _cast_and_store(out, sections, scale, matrix, corner, tile_row, shape, CONFIG)
    else:
        tl.static_assert(CONFIG.scheme.per == "tensor", "only a tensor with one scale can be cast again")
        amax, scale = tl.load(scales.amax), tl.load(scales.given)
        if not _fits(amax, scale, CONFIG):
            scale = codecs.scale_for(amax, CONFIG.scheme)
            for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), num_stages=1, independent=True):
                _cast_again(tile, source, shape, out, scale, CONFIG, PROLOGUE)
    _store_scale(scales, scale, index, is_first)
    if running_amax is not None:
        tiles.atomic_amax(running_amax, amax, is_first)


@despina.jit
def _cast_again(
    tile: tl.tensor,
    source: Source,
    shape: Shape,
    out: Outputs,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
    PROLOGUE: tl.constexpr,
) -> None:
    matrix, corner, tile_row = tiles.locate(tile, shape, CONFIG.tile, CONFIG.index)
    sections = _load(source, matrix, corner, shape, CONFIG, PROLOGUE)
    _cast_and_store(out, sections, scale, matrix, corner, tile_row, shape, CONFIG)
