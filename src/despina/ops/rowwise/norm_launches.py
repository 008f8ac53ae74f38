"""How the norms' kernels are tiled and launched."""

from __future__ import annotations

import torch
from torch import Tensor

from despina.ops.device import DeviceInfo
from despina.ops.quantization.launch import add_rows
from despina.ops.rowwise.kernels import norms as kernels
from despina.ops.rowwise.output import Output
from despina.ops.rowwise.rows import WIDEST_TILE, Tile, cdiv, power_of_two, registers_for, strided

_STRIP = 4096
# The backward pass also holds the gain, its partial sums and the next tile.
_WIDEST_BACKWARD = WIDEST_TILE // 2
_BACKWARD_WARPS_PER_SM = 16
# Fewer tiles for each program would make the partial sums a large part of the traffic.
_LEAST_STEPS = 4


def forward(
    gpu: DeviceInfo,
    output: Output,
    terms: tuple[Tensor, Tensor | None, Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: tuple[Tensor | None, Tensor],
    eps: float,
    zero_centered: bool,
) -> None:
    x, residual, total = terms
    rows, width = x.numel() // x.shape[-1], x.shape[-1]
    whole, few_rows = width <= WIDEST_TILE, rows * width <= gpu.sms * 8192
    columns = max(power_of_two(width), output.scheme.block_columns if output.scheme else 1) if whole else _STRIP
    tile = Tile.of(1024 if few_rows else 4096, rows, columns, per_thread=8 if few_rows else 32)
    operands = strided(x), strided(residual), None if residual is None else total
    form: dict[str, int] = {"ZERO_CENTERED": zero_centered, "WHOLE": whole, "FEW_ROWS": few_rows, **tile.arguments}
    if whole and not few_rows:
        # While one block sums its row, others must be loading theirs.
        form["maxnreg"] = registers_for(max(24, 2 * tile.warps))
    for sink in output.launches(whole):
        kernels.forward[(cdiv(rows, tile.rows),)](
            operands, strided(weight), strided(bias), *statistics, rows, width, float(eps), **sink, **form
        )
        if residual is not None:
            operands = strided(total), None, None


def backward(
    gpu: DeviceInfo,
    results: tuple[Tensor, Tensor, Tensor],
    saved: tuple[Tensor, Tensor, Tensor | None, Tensor],
    weight: Tensor | None,
    grad_total: Tensor | None,
    zero_centered: bool,
) -> None:
    (of_total, *vectors), (gradient, total, mean, rstd) = results, saved
    rows, width = rstd.numel(), total.shape[-1]
    whole = width <= _WIDEST_BACKWARD
    tile = Tile.of(4096, rows, power_of_two(width) if whole else _STRIP, per_thread=16)
    tiles, strips = cdiv(rows, tile.rows), cdiv(width, tile.columns)
    programs = max(1, min(cdiv(tiles, _LEAST_STEPS), gpu.sms * _BACKWARD_WARPS_PER_SM // (tile.warps * strips)))
    sums = [total.new_empty(programs, width, dtype=torch.float32) if len(vector) else None for vector in vectors]
    statistics = None if mean is None else mean.contiguous(), rstd.contiguous()
    projections = None if whole else total.new_empty(rows, 2, dtype=torch.float32)
    operands = (strided(gradient), strided(total), *statistics), strided(weight), projections
    form = {"ZERO_CENTERED": zero_centered, **tile.arguments}
    if not whole:
        kernels.project[(tiles,)](*operands, rows, width, **form)
    registers = registers_for(_BACKWARD_WARPS_PER_SM)
    kernels.backward[programs, strips](
        *operands, strided(grad_total), of_total, *sums, rows, width, **form, maxnreg=registers
    )
    for partial_sums, vector in zip(sums, vectors):
        if partial_sums is not None:
            add_rows(partial_sums, vector)
