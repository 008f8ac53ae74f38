"""FP8 with one scale for a tensor: current, delayed or static."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from despina import ops
from despina.nn.kernels import casts
from despina.nn.operands import Copies, Operand, Source
from despina.ops.device import DeviceInfo, device_info, launching_on
from despina.ops.quantization import launch
from despina.ops.quantization.formats import FP8_DTYPES, MIN_NORMAL, Scheme, scheme_of
from despina.ops.rowwise.activation import activated, activation_gradient

_PROGRAMS_PER_SM = 4


class _How(NamedTuple):
    """What the kernels are compiled for. `moves_zero` says that the activation of zero is not zero."""

    scheme: Scheme
    activation: str | None
    is_gated: bool
    moves_zero: bool


@functools.cache
def tiling_for(tiles_read: int, transposes: bool) -> tuple[tuple[int, int], int]:
    """The tile and the warps. The more tiles a program reads the smaller they are, to keep several on an SM."""
    if transposes:
        return (128 if tiles_read == 1 else 64, 64), 4
    return (32 if tiles_read == 1 else 16, 256), 4


@functools.cache
def _how(element: str, power_of_two: bool, activation: ops.Activation | None) -> _How:
    scheme = scheme_of("fp8", element=element, power_of_two=power_of_two)
    if activation is None:
        return _How(scheme, None, False, False)
    moves_zero = bool(activated(torch.zeros(2, device="cpu"), activation).any())
    return _How(scheme, activation.text, activation.is_gated, moves_zero)


class PerTensor(NamedTuple):
    """Without a `proposed` scale, one pass measures the amax and a second casts.

    With one, the first pass casts as it measures, and the second does nothing unless that cast clipped. The device
    decides, so the host never waits. `saturates` keeps the proposed scale whatever happens. `record` is raised to the
    amax, which is that of all the ranks in `group`.
    """

    element: str
    power_of_two: bool = False
    proposed: torch.Tensor | None = None
    saturates: bool = False
    record: torch.Tensor | None = None
    group: Any = None

    def __call__(self, source: Source, by_rows: bool, by_columns: bool, sums: bool = False) -> Copies:
        gpu = device_info(source.matrix.device)
        if gpu is None or not source.matrix.numel():
            return self._in_pytorch(source, by_rows, by_columns, sums)
        with launching_on(source.matrix.device):
            return self._in_kernels(source, by_rows, by_columns, sums, gpu)

    def transpose_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        return PerTensor(self.element, proposed=scale, saturates=True)(Source(matrix), False, True).by_columns

    def _share(self, amax: torch.Tensor) -> None:
        if self.group is not None:
            dist.all_reduce(amax, dist.ReduceOp.MAX, self.group)

    def _in_kernels(self, source: Source, by_rows: bool, by_columns: bool, sums: bool, gpu: DeviceInfo) -> Copies:
        x, activation, gradient = source
        rows, is_gated = len(x), activation is not None and activation.is_gated
        shape = rows, x.shape[1] // (1 + is_gated)
        width = shape[1] if gradient is None else x.shape[1]
        inputs = x, x.stride(), gradient, None if gradient is None else gradient.stride()
        upright = x.new_empty(rows, width, dtype=FP8_DTYPES[self.element]) if by_rows else None
        turned = x.new_empty(width, rows, dtype=FP8_DTYPES[self.element]) if by_columns else None

        how = _how(self.element, self.power_of_two, activation)

        def planned(transposes: bool) -> tuple[int, dict[str, Any]]:
            tile, warps = tiling_for(1 + is_gated + (gradient is not None), transposes)
            return -(-rows // tile[0]) * -(-shape[1] // tile[1]), {"HOW": how, "TILE": tile, "num_warps": warps}

        count, options = planned(by_columns)
        partial_sums = x.new_empty(-(-rows // options["TILE"][0]), width, dtype=torch.float32) if sums else None
        outputs = upright, turned, partial_sums, width
        scale = self.proposed
        if self.saturates:
            casts.first_pass[(count,)](inputs, shape, outputs, scale, None, **options)
        else:
            amax, scale = x.new_zeros((), dtype=torch.float32), x.new_empty((), dtype=torch.float32)
            if self.proposed is None:
                programs, measuring = planned(transposes=False)
                casts.first_pass[(programs,)](inputs, shape, (None, None, None, width), None, amax, **measuring)
                programs = count
            else:
                casts.first_pass[(count,)](inputs, shape, outputs, self.proposed, amax, **options)
                programs, outputs = min(count, _PROGRAMS_PER_SM * gpu.sms), (upright, turned, None, width)
            self._share(amax)
            casts.second_pass[(programs,)](
                inputs, shape, outputs, self.proposed, amax, scale, self.record, count, **options
            )
        total = None
        if partial_sums is not None:
            launch.add_rows(partial_sums, total := partial_sums.new_empty(width))
        return Copies(as_fp8(upright, scale, x.dtype), as_fp8(turned, scale, x.dtype), total)

    def _in_pytorch(self, source: Source, by_rows: bool, by_columns: bool, sums: bool) -> Copies:
        x, activation, gradient = source
        values = x.float()
        if activation is not None and gradient is not None:
            values = activation_gradient(gradient.float(), values, activation)
        elif activation is not None:
            values = activated(values, activation)
        scale = self.proposed
        if not self.saturates:
            amax = ops.amax(values)
            self._share(amax)
            if self.record is not None:
                self.record.copy_(self.record.maximum(amax))
            scale = ops.quantize(amax[None], "fp8", element=self.element, power_of_two=self.power_of_two).scale
            if self.proposed is not None:
                reaches = (self.proposed >= MIN_NORMAL) & (amax <= self.proposed * casts.reach_of(self.element))
                scale = torch.where(reaches, self.proposed, scale)
        data = ops.quantize(values, "fp8", element=self.element, scale=scale, layout="plain").data
        return Copies(
            as_fp8(data if by_rows else None, scale, x.dtype),
            as_fp8(data.view(torch.uint8).mT.contiguous().view(data.dtype) if by_columns else None, scale, x.dtype),
            values.sum(0) if sums else None,
        )


def as_fp8(data: torch.Tensor | None, scale: torch.Tensor | None, dtype: torch.dtype) -> Any:
    return None if data is None else ops.QuantizedTensor("fp8", tuple(data.shape), dtype, data, scale=scale)
