"""FP8 with one scale for a tensor: current, delayed or static."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from despina import ops
from despina.core.targets import Target
from despina.nn.kernels import prologues
from despina.nn.operands import Operand, Quantized, Source
from despina.ops.device import DeviceInfo, device_info, launching_on
from despina.ops.quantization import launch, tuning
from despina.ops.quantization.formats import FP8_DTYPES, MIN_NORMAL, max_unclipped, scheme_of
from despina.ops.quantization.kernels import cast_transpose as kernels
from despina.ops.quantization.kernels.cast_transpose import Outputs, Scales
from despina.ops.rowwise.activation import activated, activation_gradient
from despina.runtime.helpers import cdiv

# Enough to fill the card when a cast has to be repeated.
_PROGRAMS_PER_SM = 4


class PerTensor(NamedTuple):
    """Without a `given_scale`, one pass measures the amax and a second casts.

    With one, the first pass casts as it measures, and the second does nothing unless that cast clipped. The device
    decides, so the host never waits. `saturates` keeps the given scale whatever happens. `running_amax` is raised to
    the amax, which is that of all the ranks in `group`. The amax is found in `amax`, which must hold zero unless the
    source `is_measured`; then one pass casts.
    """

    element: str
    power_of_two: bool = False
    given_scale: torch.Tensor | None = None
    saturates: bool = False
    running_amax: torch.Tensor | None = None
    group: dist.ProcessGroup | None = None
    amax: torch.Tensor | None = None

    def __call__(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None = None) -> Quantized:
        gpu = device_info(source.matrix.device)
        if gpu is None or not source.matrix.numel():
            return self._reference(source, rowwise, columnwise, sums)
        with launching_on(source.matrix.device):
            return self._launch(source, rowwise, columnwise, sums, gpu)

    def columnwise_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        quantizer = PerTensor(self.element, given_scale=scale, saturates=True)
        return quantizer(Source(matrix), rowwise=False, columnwise=True).columnwise

    def _reduce_over_ranks(self, amax: torch.Tensor) -> None:
        if self.group is not None:
            dist.all_reduce(amax, dist.ReduceOp.MAX, self.group)

    def _launch(
        self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None, gpu: DeviceInfo
    ) -> Quantized:
        x, activation, gradient, _ = source
        rows, section = len(x), source.section
        columns = section if gradient is None else x.shape[1]
        gradient_strides = None if gradient is None else gradient.stride()
        inputs = kernels.Source(x, (0, *x.stride()), gradient, gradient_strides), (rows, section, None)

        variant = self.element, self.power_of_two, activation, gradient is not None, launch.index_type(*x.shape)
        tiling, options = _plan(*variant, gpu.target, transposes=columnwise)
        tile_count = tiling.programs(1, rows, section)
        out = Outputs(
            x.new_empty(rows, columns, dtype=FP8_DTYPES[self.element]) if rowwise else None,
            x.new_empty(columns, rows, dtype=FP8_DTYPES[self.element]) if columnwise else None,
            x.new_empty(cdiv(rows, tiling.tile[0]), columns, dtype=torch.float32) if sums else None,
            columns,
        )

        scale = self.given_scale
        if self.saturates:
            kernels.cast_kernel[(tile_count,)](*inputs, out, Scales(scale), None, **options)
        else:
            amax = x.new_zeros((), dtype=torch.float32) if self.amax is None else self.amax
            scale = x.new_empty((), dtype=torch.float32)
            programs, left_to_store, tiles_cast = tile_count, out, None
            if not source.is_measured and self.given_scale is None:
                amax_tiling, amax_options = _plan(*variant, gpu.target, transposes=False)
                grid = (amax_tiling.programs(1, rows, section),)
                kernels.cast_kernel[grid](*inputs, Outputs(None, None, None, columns), Scales(), amax, **amax_options)
            elif not source.is_measured:
                kernels.cast_kernel[(tile_count,)](*inputs, out, Scales(self.given_scale), amax, **options)
                programs, tiles_cast = min(tile_count, _PROGRAMS_PER_SM * gpu.sms), tile_count
                left_to_store = out._replace(partial_sums=None)
            self._reduce_over_ranks(amax)
            scales = Scales(self.given_scale, amax, used=(scale,))
            kernels.cast_by_amax_kernel[(programs,)](
                *inputs, left_to_store, scales, self.running_amax, tiles_cast, **options
            )

        summed = None
        if out.partial_sums is not None:
            summed = out.partial_sums.new_empty(columns, dtype=sums)
            launch.add_rows(out.partial_sums, summed)
        return Quantized(as_fp8(out.rowwise, scale, x.dtype), as_fp8(out.columnwise, scale, x.dtype), summed)

    def scale_for(self, amax: torch.Tensor) -> torch.Tensor:
        """The twin of what `cast_by_amax_kernel` decides, for one amax or for a vector of them."""
        self._reduce_over_ranks(amax)
        if self.running_amax is not None:
            self.running_amax.copy_(self.running_amax.maximum(amax))
        scale = scales_of_rows(amax.view(-1, 1), "fp8", element=self.element, power_of_two=self.power_of_two)
        scale = scale.view(amax.shape)
        if self.given_scale is None:
            return scale
        fits = (self.given_scale >= MIN_NORMAL) & (amax <= self.given_scale * max_unclipped(self.element))
        return torch.where(fits, self.given_scale, scale)

    def _reference(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None) -> Quantized:
        x, activation, gradient, _ = source
        values = x.float()
        if activation is not None and gradient is not None:
            values = activation_gradient(gradient.float(), values, activation)
        elif activation is not None:
            values = activated(values, activation)
        scale = self.given_scale if self.saturates else self.scale_for(ops.amax(values))
        data = ops.quantize(values, "fp8", element=self.element, scale=scale, layout="plain").data
        transposed = data.view(torch.uint8).mT.contiguous().view(data.dtype) if columnwise else None
        return Quantized(
            as_fp8(data if rowwise else None, scale, x.dtype),
            as_fp8(transposed, scale, x.dtype),
            sums and values.sum(0).to(sums),
        )


@functools.cache
def _plan(
    element: str,
    power_of_two: bool,
    activation: ops.Activation | None,
    is_gradient: bool,
    index: Any,
    target: Target,
    transposes: bool,
) -> tuple[tuning.Tiling, dict[str, Any]]:
    """The tiling, and the keywords of a launch."""
    prologue, prologue_args, tiles_read = None, None, 1
    if activation is not None:
        prologue, prologue_args = prologues.of_activation(activation, is_gradient, patch=(1, 8))
        tiles_read += int(activation.is_gated) + int(is_gradient)
    tiling = tuning.for_fused_cast(tiles_read, transposes, target.has("fp8"))
    scheme = scheme_of("fp8", element=element, power_of_two=power_of_two)
    config = kernels.Config(scheme, tiling.tile, index, prologue_args)
    resources = {"num_warps": tiling.warps, "exact_warps": True, "maxnreg": tiling.max_registers}
    return tiling, {"CONFIG": config, "PROLOGUE": prologue, **resources}


def scales_of_rows(matrix: torch.Tensor, format: str, **options: Any) -> torch.Tensor:
    """Of a column of amaxes, these are the scales that they call for."""
    return ops.quantize(matrix, format, per="row", layout="plain", **options).scale


def as_fp8(data: torch.Tensor | None, scale: torch.Tensor | None, dtype: torch.dtype) -> Any:
    return None if data is None else ops.QuantizedTensor("fp8", tuple(data.shape), dtype, data, scale=scale)
