"""Quantisers for a matrix whose rows come in groups, each with a weight and scales of its own.

The forward and the input's gradient are ragged in M, and read a rowwise copy as it is. The weights' gradient is ragged
in K: it sums over each group's rows, so no block of scales and no Hadamard transform may straddle two groups. In the
columnwise copy each group therefore starts at a multiple of a *band*, and zeros fill the gaps:

    offsets   0     70        200 200       rows of the matrix        | 70 | 130 | 0 |
    starts    0       128         320 320   columns of the copy       | 70 + 58 | 130 + 62 | 0 | unused

The copy has room for the worst case, so the host never needs to know the counts.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from despina import ops
from despina.nn.block_scaled import BlockScaled
from despina.nn.kernels import ragged_cast as kernels
from despina.nn.operands import Operand, Quantized, Quantizer, Source
from despina.nn.per_tensor import PerTensor, as_fp8, scales_of_rows
from despina.ops.device import device_info, launching_on
from despina.ops.quantization.formats import FP8_DTYPES, MIN_NORMAL, SCALED
from despina.runtime.helpers import cdiv, next_power_of_2
from despina.runtime.jit import JITFunction

# A band and a strip of columns are a tile of the cast. No block is longer than a band, but those of "fp8_block".
_BAND, _LONG_BAND, _STRIP = 64, 128, 128


class Groups(NamedTuple):
    """`offsets` and `starts` have an entry for each group, and then the end."""

    offsets: torch.Tensor
    starts: torch.Tensor
    band: int

    @classmethod
    def of(cls, offsets: torch.Tensor, cast: PerTensor | BlockScaled | None) -> Groups:
        """For a columnwise copy that `cast` makes. Without a cast, the transpose serves as it is."""
        band = band_of(cast)
        if band == 1:
            return cls(offsets, offsets, band)
        lengths = (offsets.diff() + (band - 1)) & -band
        return cls(offsets, functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), band)

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    def room(self, rows: int) -> int:
        return min(rows, rows // self.band + self.size) * self.band

    def of_rows(self, rows: int) -> torch.Tensor:
        """Each row's group."""
        numbers = torch.arange(rows, dtype=torch.int32, device=self.offsets.device)
        return torch.searchsorted(self.offsets[1:], numbers, right=True)

    def padded(self, matrix: torch.Tensor) -> torch.Tensor:
        """The matrix, with each group at its start."""
        rows = len(matrix)
        shifts = (self.starts - self.offsets).index_select(0, self.of_rows(rows))
        places = torch.arange(rows, device=matrix.device) + shifts
        return matrix.new_zeros(self.room(rows), matrix.shape[1]).index_copy_(0, places, matrix)

    def sums(self, matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Of each group's rows. Eight rows of ones are the fewest that the tensor cores take."""
        ones = matrix.new_ones(len(matrix), 8).mT
        return ops.matmul(ones, matrix, ragged_k=self.offsets, out_dtype=dtype)[:, 0].contiguous()


def band_of(cast: PerTensor | BlockScaled | None) -> int:
    if cast is None:
        return 1
    return _LONG_BAND if isinstance(cast, BlockScaled) and cast.format == "fp8_block" else _BAND


def for_groups(cast: PerTensor | BlockScaled, groups: Groups, is_weight: bool) -> Quantizer:
    """A weight is a stack of matrices, one for each group."""
    if isinstance(cast, PerTensor):
        return _StackPerTensor(cast) if is_weight else _RowsPerTensor(cast, groups)
    if not is_weight:
        return _RowsInBlocks(cast, groups)
    return cast._replace(options=cast.options | {"per": "matrix"}) if cast.format in SCALED else cast


def amaxes(matrix: torch.Tensor, groups: Groups) -> torch.Tensor:
    """The largest finite magnitude in each group."""
    if device_info(matrix.device) is None:
        pairs = itertools.pairwise(groups.offsets.tolist())
        return torch.stack([ops.amax(matrix[start:end]) for start, end in pairs])
    found = matrix.new_zeros(groups.size, dtype=torch.float32)
    # Calibration measures under any recipe, or under none.
    groups = groups if groups.band == _BAND else Groups.of(groups.offsets, PerTensor("e4m3"))
    _launch(kernels.ragged_amax_kernel, matrix, groups, found)
    return found


def _launch(kernel: JITFunction[Any], matrix: torch.Tensor, groups: Groups, *arguments: object) -> None:
    rows, columns = matrix.shape
    source = kernels.RaggedMatrix(matrix, matrix.stride(), columns, groups.offsets, groups.starts, groups.size)
    grid = groups.room(rows) // _BAND, cdiv(columns, _STRIP)
    if all(grid):
        with launching_on(matrix.device):
            constants = (_BAND, _STRIP), next_power_of_2(groups.size)
            kernel[grid](source, *arguments, *constants, num_warps=4, exact_warps=True)


def _scales(cast: PerTensor, amax: torch.Tensor) -> torch.Tensor:
    """A group that calibration never reached has the least scale, and takes its current one."""
    if not cast.saturates:
        return cast.scale_for(amax)
    assert cast.given_scale is not None
    current = PerTensor(cast.element).scale_for(amax)
    return torch.where(cast.given_scale > MIN_NORMAL, cast.given_scale, current)


class _RowsPerTensor(NamedTuple):
    """The rowwise copy has its group's scale for each row, and the columnwise one has a scale for each group."""

    cast: PerTensor
    groups: Groups

    def __call__(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None = None) -> Quantized:
        matrix, groups, element = source.values(), self.groups, self.cast.element
        (rows, columns), codes = matrix.shape, FP8_DTYPES[element]
        scales = _scales(self.cast, amaxes(matrix, groups))
        if device_info(matrix.device) is None or not matrix.numel():
            row_scales = scales.index_select(0, groups.of_rows(rows))[:, None]
            by_row = ops.quantize(matrix, "fp8", element=element, scale=row_scales, layout="plain").data
            by_column = groups.padded(by_row.view(torch.uint8)).mT.contiguous().view(codes)
        else:
            by_row, row_scales = matrix.new_empty(rows, columns, dtype=codes), scales.new_empty(rows, 1)
            by_column = matrix.new_empty(columns, groups.room(rows), dtype=codes)
            out = by_row if rowwise else None, row_scales, by_column if columnwise else None, by_column.shape[1]
            _launch(kernels.ragged_cast_kernel, matrix, groups, scales, kernels.Copies(*out), element)
        return Quantized(
            as_fp8(by_row if rowwise else None, row_scales, matrix.dtype),
            as_fp8(by_column if columnwise else None, scales[:, None, None], matrix.dtype),
            sums and groups.sums(matrix, sums),
        )

    def columnwise_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        """The same amaxes choose the same scales again."""
        again = self._replace(cast=self.cast._replace(running_amax=None))
        return again(Source(matrix), rowwise=False, columnwise=True).columnwise


class _RowsInBlocks(NamedTuple):
    """NVFP4's FP32 scale is that of each row's group in the rowwise copy. The columnwise one has one for all groups."""

    cast: BlockScaled
    groups: Groups

    def __call__(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None = None) -> Quantized:
        matrix = source.values()
        return Quantized(
            self._rowwise(matrix) if rowwise else None,
            self.columnwise_of(matrix, None) if columnwise else None,
            sums and self.groups.sums(matrix, sums),
        )

    def _rowwise(self, matrix: torch.Tensor) -> Operand:
        format, scale = self.cast.format, None
        if format in SCALED:
            scales = scales_of_rows(amaxes(matrix, self.groups)[:, None], format)
            scale = scales.index_select(0, self.groups.of_rows(len(matrix)))
        return ops.quantize(matrix, format, scale=scale, layout="plain", **self.cast.options)

    def columnwise_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        return self.cast.columnwise_of(self.groups.padded(matrix), None)


class _StackPerTensor(NamedTuple):
    cast: PerTensor

    def __call__(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None = None) -> Quantized:
        stack = source.matrix
        count, rows, _ = stack.shape
        numbers = torch.arange(count + 1, dtype=torch.int32, device=stack.device)
        groups = Groups(numbers * rows, numbers * (cdiv(rows, _BAND) * _BAND), _BAND)
        scales = _scales(self.cast, amaxes(stack.flatten(0, 1), groups))[:, None, None]
        return Quantized(
            self._quantized(stack, scales) if rowwise else None,
            self.columnwise_of(stack, scales) if columnwise else None,
        )

    def columnwise_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        return self._quantized(matrix.mT, scale)

    def _quantized(self, stack: torch.Tensor, scales: torch.Tensor | None) -> Operand:
        return ops.quantize(stack, "fp8", element=self.cast.element, per="matrix", scale=scales, layout="plain")


def weight_gradients(
    gradient: Operand, x: Operand, starts: torch.Tensor, dtype: torch.dtype, is_fast: bool
) -> torch.Tensor:
    """`gradient @ x.T` over each group's columns. The kernel takes a scale for each group as one for each result."""
    has_group_scales = isinstance(x, ops.QuantizedTensor) and x.format == "fp8"
    if not has_group_scales or device_info(x.device) is not None:
        return ops.matmul(gradient, x.mT, ragged_k=starts, out_dtype=dtype, fast_accumulation=is_fast)
    one = starts.new_ones((), dtype=torch.float32)
    left, right = (dataclasses.replace(operand, scale=one) for operand in (gradient, x))
    product = ops.matmul(left, right.mT, ragged_k=starts, out_dtype=torch.float32)
    return (product * gradient.scale * x.scale).to(dtype)
