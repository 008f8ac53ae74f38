"""The formats that have a scale for each block."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from despina import ops
from despina.nn.kernels import prologues
from despina.nn.kernels.block_cast import block_cast_kernel
from despina.nn.operands import Operand, Quantized, Source, column_sums
from despina.ops.device import device_info, launching_on
from despina.ops.quantization import launch
from despina.ops.quantization.formats import SCALED, scheme_of
from despina.ops.quantization.kernels import cast_transpose
from despina.ops.quantization.kernels.tiles import Plain
from despina.ops.quantization.tuning import Tiling
from despina.runtime.helpers import cdiv

# A tile holds whole blocks along both axes.
_TILINGS = {"fp8_block": Tiling((128, 128), (8, 8), warps=8), "mxfp8": Tiling((64, 64), (4, 8), warps=4)}


class BlockScaled(NamedTuple):
    """`options` are those of `ops.quantize`, and `hadamard` transforms the columnwise copy."""

    format: str
    options: dict[str, Any]
    hadamard: bool = False

    def __call__(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None = None) -> Quantized:
        if rowwise and columnwise and self._can_fuse(source):
            with launching_on(source.matrix.device):
                return self._launch(source, sums)
        matrix = source.values()
        if rowwise and columnwise:
            options = {"hadamard": self.hadamard, "column_sums": sums is not None, **self.options}
            both: Any = ops.quantize_both(matrix, self.format, **options)
            return Quantized(both[0], both[1], sums and both[2].to(sums))
        rows = ops.quantize(matrix, self.format, layout="plain", **self.options) if rowwise else None
        return Quantized(rows, self.columnwise_of(matrix, None) if columnwise else None, column_sums(matrix, sums))

    def columnwise_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        return ops.quantize(matrix.mT, self.format, scale=scale, hadamard=self.hadamard, layout="plain", **self.options)

    def _can_fuse(self, source: Source) -> bool:
        """A scale for the whole tensor takes a pass of its own. With a gate, two kernels were quicker on an H200."""
        x, activation, _, _ = source
        if activation is None or activation.is_gated or self.format in SCALED:
            return False
        return x.numel() > 0 and device_info(x.device) is not None

    def _launch(self, source: Source, sums: torch.dtype | None) -> Quantized:
        x, activation, gradient, _ = source
        assert activation is not None
        (rows, columns), tiling = x.shape, _TILINGS[self.format]
        scheme = scheme_of(self.format, **self.options)
        shapes = (rows, columns), (columns, rows)
        copies = [ops.QuantizedTensor.empty(shape, scheme, x.dtype, x.device) for shape in shapes]
        partial_sums = sums and x.new_empty(cdiv(rows, tiling.tile[0]), columns, dtype=torch.float32)
        prologue, arguments = prologues.of_activation(activation, gradient is not None, tiling.patch)
        block_cast_kernel[(tiling.programs(1, rows, columns),)](
            cast_transpose.Source(x, (0, *x.stride()), gradient, None if gradient is None else gradient.stride()),
            (rows, columns, None),
            *[Plain.of(copy.parts, copy.shape[1]) for copy in copies],
            partial_sums,
            cast_transpose.Config(scheme, tiling.tile, launch.index_type(*x.shape), arguments),
            prologue,
            num_warps=tiling.warps,
            exact_warps=True,
        )
        summed = None
        if partial_sums is not None:
            summed = partial_sums.new_empty(columns, dtype=sums)
            launch.add_rows(partial_sums, summed)
        return Quantized(copies[0], copies[1], summed)
