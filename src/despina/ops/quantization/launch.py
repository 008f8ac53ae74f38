"""From tensors to kernel launches. Every tensor here has elements, and outputs are contiguous."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

import despina.language as tl
from despina.ops.device import launching_on
from despina.ops.quantization import tuning
from despina.ops.quantization.formats import Parts, Scheme, scale_shape
from despina.ops.quantization.kernels import cast_transpose
from despina.ops.quantization.kernels import quantize as kernels
from despina.ops.quantization.kernels.tiles import Plain
from despina.runtime.helpers import cdiv
from despina.runtime.jit import JITFunction


class Request(NamedTuple):
    """One quantised copy to make."""

    scheme: Scheme
    out: Parts
    scale: torch.Tensor | None = None
    amax: torch.Tensor | None = None


def _matrices(tensor: torch.Tensor, keeps_matrices: bool) -> torch.Tensor:
    """[matrices, rows, columns]. This copies only a tensor whose leading axes have no common stride."""
    axes = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride()) if size > 1]
    has_one_row_stride = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
    if tensor.ndim == 1 or (has_one_row_stride and not keeps_matrices):
        return tensor.view(1, -1, tensor.shape[-1])
    return tensor.reshape(-1, *tensor.shape[-2:])


def _lies_transposed(matrices: torch.Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1 and min(matrices.shape[1:]) > 1


def index_type(*extents: int) -> tl.dtype:
    return tl.int32 if max(extents) < 1 << 30 else tl.int64


def _extents(matrices: int, rows: int, columns: int) -> tuple[int, int, int | None]:
    """With one matrix, a program finds its tile by one division less."""
    return rows, columns, None if matrices == 1 else matrices


def _strides(source: torch.Tensor) -> tuple[int, ...]:
    """Those that are never used would only make variants, and are 0."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(source.shape, source.stride()))


def _run(kernel: JITFunction[Any], source: torch.Tensor, tiles: tuning.Tiling, *arguments: Any) -> None:
    matrices, *shape = source.shape
    constants = tiles.tile, tiles.patch, tiles.columnwise_patch, index_type(*shape)
    with launching_on(source.device):
        kernel[(tiles.programs(matrices, *shape),)](
            source, _extents(*source.shape), _strides(source), *arguments, *constants, **tiles.options
        )


def _find_shared_amax(source: torch.Tensor, sides: list[kernels.Side | None], schemes: list[Scheme | None]) -> None:
    sides = [None if side is None or side.shared_amax is None else side for side in sides]
    if any(side is not None for side in sides):
        schemes = [None if side is None else scheme for side, scheme in zip(sides, schemes)]
        _run(kernels.amax_kernel, source, tuning.for_amax(*source.shape[1:], *schemes), *sides, *_texts(schemes))


def _texts(schemes: list[Scheme | None]) -> list[str | None]:
    return [None if scheme is None else scheme.text for scheme in schemes]


def record_amax(tensor: torch.Tensor, scheme: Scheme, amax: torch.Tensor) -> None:
    source = _matrices(tensor, False)
    sides = [kernels.Side(out=None, given_scale=None, shared_amax=amax, amax=None), None]
    schemes = [scheme, None]
    if _lies_transposed(source):
        source = source.mT
        if scheme.hadamard:
            sides, schemes = sides[::-1], schemes[::-1]
    _find_shared_amax(source, sides, schemes)


def _side(request: Request, shape: tuple[int, ...], tile: tuple[int, int], found: torch.Tensor | None) -> kernels.Side:
    """`shape` is [matrices, rows, columns] and `tile` is the tile, both as this side sees them."""
    scheme, (_, block_scales, scale, _) = request.scheme, request.out
    given, shared_amax = request.scale, None
    if scale is not None and given is not None:
        given = given.expand(scale.shape).contiguous()
    elif scale is not None:
        spans_columns = shape[2] <= tile[1]
        spans_rows = shape[1] <= tile[0] or scheme.per == "row"
        spans_matrices = shape[0] == 1 or scheme.per != "tensor"
        if not (spans_columns and spans_rows and spans_matrices):
            shared_amax = torch.zeros_like(scale) if found is None else found
    elif block_scales is not None and tile[1] % scheme.block_columns:
        shared_amax = block_scales.new_zeros((*block_scales.shape, 2), dtype=torch.float32)
    return kernels.Side(Plain.of(request.out, shape[2]), given, shared_amax, request.amax)


def quantize(
    tensor: torch.Tensor,
    rowwise: Request,
    columnwise: Request | None = None,
    seed: torch.Tensor | None = None,
    column_sums: torch.Tensor | None = None,
) -> None:
    """One pass makes both copies, after another if a scale depends on more than one tile."""
    first = rowwise.scheme
    source = _matrices(tensor, columnwise is not None or first.block_rows > 1 or first.per == "matrix")
    same_scale = (
        columnwise is not None
        and first == columnwise.scheme
        and first.is_scaled
        and first.per != "row"
        and not first.hadamard
        and rowwise.scale is columnwise.scale
    )
    requests = [rowwise, columnwise]
    if column_sums is None and _lies_transposed(source):
        source, requests = source.mT, requests[::-1]
    matrices, rows, columns = source.shape
    schemes = [None if request is None else request.scheme for request in requests]
    tiles = tuning.for_quantizing(rows, columns, *schemes, first.is_scaled and rowwise.scale is None)

    sides: list[kernels.Side | None] = [None, None]
    shared_amax = None
    if requests[0] is not None:
        sides[0] = side = _side(requests[0], (matrices, rows, columns), tiles.tile, None)
        shared_amax = side.shared_amax if same_scale else None
    if requests[1] is not None:
        sides[1] = _side(requests[1], (matrices, columns, rows), tiles.tile[::-1], shared_amax)
    _find_shared_amax(source, [sides[0], None] if same_scale else sides, schemes)

    tile_rows = cdiv(rows, tiles.tile[0])
    partial_sums = column_sums
    if column_sums is not None and tile_rows > 1:
        partial_sums = column_sums.new_empty(matrices, tile_rows, columns)
    if same_scale and first.format == "fp8" and seed is None:
        _cast_transpose(source, tiles, first, sides, rowwise.amax, partial_sums)
    else:
        _run(kernels.quantize_kernel, source, tiles, *sides, seed, partial_sums, *_texts(schemes))
    if partial_sums is not None and column_sums is not None and tile_rows > 1:
        add_rows(partial_sums, column_sums)


def _cast_transpose(
    source: torch.Tensor,
    tiles: tuning.Tiling,
    scheme: Scheme,
    sides: list[Any],
    running_amax: torch.Tensor | None,
    partial_sums: torch.Tensor | None,
) -> None:
    """Both sides of FP8 that share their scale, and so their codes."""
    rowwise, columnwise = sides
    arguments = (
        cast_transpose.Source(source, _strides(source)),
        _extents(*source.shape),
        cast_transpose.Outputs(rowwise.out.data, columnwise.out.data, partial_sums, source.shape[2]),
        cast_transpose.Scales(rowwise.given_scale, rowwise.shared_amax, (rowwise.out.scale, columnwise.out.scale)),
        running_amax,
    )
    config = cast_transpose.Config(scheme, tiles.tile, index_type(*source.shape[1:]))
    grid = (tiles.programs(*source.shape),)
    with launching_on(source.device):
        if rowwise.given_scale is None:
            cast_transpose.cast_by_amax_kernel[grid](*arguments, None, config, **tiles.options)
        else:
            cast_transpose.cast_kernel[grid](*arguments, config, **tiles.options)


def add_rows(partial_sums: torch.Tensor, out: torch.Tensor) -> None:
    """Sums contiguous FP32 [..., rows, columns] into [..., columns], in the same order every time."""
    *matrices, rows, columns = partial_sums.shape
    with launching_on(out.device):
        grid = (math.prod(matrices) * cdiv(columns, tuning.SUM_TILE[1]),)
        kernels.add_rows_kernel[grid](partial_sums, _extents(math.prod(matrices), rows, columns), out, tuning.SUM_TILE)


def dequantize(parts: Parts, format: str, block: tuple[int, int], out: torch.Tensor) -> None:
    data, block_scales, scale, zero_points = parts
    per = "tensor"
    if scale is not None and scale.numel() > 1:
        per = "matrix" if scale.shape[-2] == 1 else "row"
        scale = scale.expand(scale_shape(out.shape, per))
    matrices, rows, columns = _matrices(out, block[0] > 1 or per == "matrix").shape
    arrays = [None if part is None else part.contiguous() for part in (data, block_scales, scale, zero_points)]
    tiles = tuning.along_rows(rows, columns)
    with launching_on(out.device):
        kernels.dequantize_kernel[(tiles.programs(matrices, rows, columns),)](
            Plain.of(arrays, columns),
            _extents(matrices, rows, columns),
            out,
            format,
            block,
            per,
            tiles.tile,
            index_type(rows, columns),
            **tiles.options,
        )
