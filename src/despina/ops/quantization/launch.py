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


def _index_type(*extents: int) -> tl.dtype:
    return tl.int32 if max(extents) < 1 << 30 else tl.int64


def _extents(matrices: int, rows: int, columns: int) -> tuple[int, int, int | None]:
    """With one matrix, a program finds its tile by one division less."""
    return rows, columns, None if matrices == 1 else matrices


def _run(kernel: JITFunction[Any], source: torch.Tensor, tiles: tuning.Tiling, *arguments: Any) -> None:
    matrices, *shape = source.shape
    # Strides that are never used would only make variants.
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(source.shape, source.stride()))
    constants = tiles.tile, tiles.patch, tiles.columnwise_patch, _index_type(*shape)
    with launching_on(source.device):
        kernel[(tiles.programs(matrices, *shape),)](
            source, _extents(*source.shape), strides, *arguments, *constants, **tiles.options
        )


def _find_shared_amax(source: torch.Tensor, sides: list[kernels.Side | None], schemes: list[Scheme | None]) -> None:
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
    same_codes = same_scale and first.format == "fp8" and seed is None
    requests = [rowwise, columnwise]
    if column_sums is None and _lies_transposed(source):
        source, requests = source.mT, requests[::-1]
    matrices, rows, columns = source.shape
    schemes = [None if request is None else request.scheme for request in requests]
    tiles = tuning.for_quantizing(rows, columns, *schemes, first.is_scaled and rowwise.scale is None)

    near = requests[0] and _side(requests[0], (matrices, rows, columns), tiles.tile, None)
    found = near.shared_amax if near and same_scale else None
    far = requests[1] and _side(requests[1], (matrices, columns, rows), tiles.tile[::-1], found)
    shared_amax = [
        side if side and side.shared_amax is not None else None for side in (near, None if same_scale else far)
    ]
    _find_shared_amax(source, shared_amax, schemes)
    if same_codes and near and far and far.amax is not None:
        near = near._replace(amax=far.amax)

    bands = cdiv(rows, tiles.tile[0])
    partial = column_sums
    if column_sums is not None and bands > 1:
        partial = column_sums.new_empty(matrices, bands, columns)
    _run(kernels.quantize_kernel, source, tiles, near, far, seed, partial, *_texts(schemes), same_codes)
    if partial is not None and column_sums is not None and bands > 1:
        add_rows(partial, column_sums)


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
            _index_type(rows, columns),
            **tiles.options,
        )
