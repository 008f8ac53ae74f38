"""Launches the row-wise kernels. No tensor here is empty."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from despina.ops.device import DeviceInfo
from despina.ops.quantization.launch import add_rows
from despina.ops.rowwise import tuning
from despina.ops.rowwise.activation import as_activation, seam_of
from despina.ops.rowwise.kernels.bias_activation import bias_activation_backward_kernel, bias_activation_kernel
from despina.ops.rowwise.kernels.norms import norm_backward_kernel, norm_kernel, row_means_kernel
from despina.ops.rowwise.kernels.rotary import rope_kernel
from despina.ops.rowwise.kernels.sampling import draw_kernel, summarize_kernel
from despina.ops.rowwise.output import Output
from despina.runtime.helpers import cdiv

# A setting of `sample`: one value for each row, one for all, or None where it has no effect.
Setting: TypeAlias = Tensor | float | None


def as_rows(tensor: Tensor) -> Tensor:
    """[rows, width]. This is a view unless the leading axes have no common stride."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _strided(tensor: Tensor | None) -> tuple[Tensor, int, int] | None:
    """What `kernels.rows.load_rows` reads. A vector is one row."""
    if tensor is None:
        return None
    rows = as_rows(tensor)
    # PyTorch leaves any stride on an axis of one element, and an odd one would narrow the loads.
    return rows, rows.stride(0) if rows.shape[0] > 1 else 0, rows.stride(1)


def norm(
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
    whole, few_rows = width <= tuning.MAX_ROW_WIDTH, tuning.has_few_rows(gpu, rows, width)
    tile = tuning.norm_tile(output, rows, width, few_rows)
    operands = _strided(x), _strided(residual), None if residual is None else total
    form: dict[str, int] = {"ZERO_CENTERED": zero_centered, "WHOLE": whole, "FEW_ROWS": few_rows, **tile.arguments}
    if whole and not few_rows:
        # While one block sums its row, others must be loading theirs.
        form["maxnreg"] = tuning.registers_for(max(24, 2 * tile.warps))
    for output_args in output.launches(whole):
        norm_kernel[(cdiv(rows, tile.rows),)](
            operands, _strided(weight), _strided(bias), *statistics, rows, width, float(eps), **output_args, **form
        )
        if residual is not None:
            operands = _strided(total), None, None


def norm_backward(
    gpu: DeviceInfo,
    results: tuple[Tensor, Tensor, Tensor],
    saved: tuple[Tensor, Tensor, Tensor | None, Tensor],
    weight: Tensor | None,
    grad_total: Tensor | None,
    zero_centered: bool,
) -> None:
    (grad_x, *vectors), (gradient, total, mean, rstd) = results, saved
    rows, width = rstd.numel(), total.shape[-1]
    whole = width <= tuning.MAX_BACKWARD_ROW_WIDTH
    tile = tuning.norm_backward_tile(rows, width)
    tiles, strips = cdiv(rows, tile.rows), cdiv(width, tile.columns)
    programs = tuning.norm_backward_programs(gpu, tile, tiles, strips)
    sums = [total.new_empty(programs, width, dtype=torch.float32) if len(vector) else None for vector in vectors]
    statistics = None if mean is None else mean.contiguous(), rstd.contiguous()
    row_means = None if whole else total.new_empty(rows, 2, dtype=torch.float32)
    operands = (_strided(gradient), _strided(total), *statistics), _strided(weight), row_means
    form = {"ZERO_CENTERED": zero_centered, **tile.arguments}
    if not whole:
        row_means_kernel[(tiles,)](*operands, rows, width, **form)
    registers = tuning.registers_for(tuning.BACKWARD_WARPS_PER_SM)
    norm_backward_kernel[programs, strips](
        *operands, _strided(grad_total), grad_x, *sums, rows, width, **form, maxnreg=registers
    )
    for partial_sums, vector in zip(sums, vectors):
        if partial_sums is not None:
            add_rows(partial_sums, vector)


def _activation_constants(activation: str, tile: tuning.Tile, output: Output) -> dict[str, Any]:
    """A thread that holds 8 by 8 neighbours transposes them in its registers."""
    form = {"ACTIVATION": as_activation(activation), "TILE": tile[:2], "PATCH": (1, 8), "num_warps": tile.warps}
    form["exact_warps"] = True
    return form if output.columnwise is None else {**form, "PATCH": (8, 8)}


def activate(gpu: DeviceInfo, output: Output, x: Tensor, bias: Tensor | None, activation: str) -> None:
    rows, width = x.numel() // x.shape[-1], output.shape[-1]
    whole_rows = output.needs_rows and width <= tuning.MAX_ROW_WIDTH
    tile = tuning.activation_tile(gpu, output, rows, width, whole_rows, sums=False)
    grid = (cdiv(rows, tile.rows) * cdiv(width, tile.columns),)
    operands = _strided(x), _strided(bias), rows, width
    for output_args in output.launches(whole_rows):
        bias_activation_kernel[grid](*operands, **output_args, **_activation_constants(activation, tile, output))


def activate_backward(
    gpu: DeviceInfo,
    output: Output,
    grad_bias: Tensor | None,
    gradient: Tensor,
    x: Tensor,
    bias: Tensor | None,
    activation: str,
) -> None:
    rows, width = x.numel() // x.shape[-1], gradient.shape[-1]
    tile = tuning.activation_tile(gpu, output, rows, width, whole_rows=False, sums=grad_bias is not None)
    bands = cdiv(rows, tile.rows)
    sums = None if grad_bias is None else x.new_empty(bands, x.shape[-1], dtype=torch.float32)
    grid = (bands * cdiv(width, tile.columns),)
    operands = _strided(gradient), _strided(x), _strided(bias), sums, rows, width
    for output_args in output.launches(whole_rows=False, pieces=2 if seam_of(x, activation) else 1):
        bias_activation_backward_kernel[grid](
            *operands, **output_args, **_activation_constants(activation, tile, output)
        )
    if sums is not None:
        add_rows(sums, grad_bias)


def rope(
    jobs: list[tuple[Tensor, Tensor]],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    width: int,
    backward: bool,
) -> None:
    batch, tokens, _, head_size = jobs[0][0].shape
    tile = tuning.rope_tile(batch * tokens, min(x.shape[2] for x, _ in jobs), head_size)
    head_tiles = sum(cdiv(x.shape[2], tile["HEADS"]) for x, _ in jobs)
    rope_kernel[(cdiv(batch * tokens, tile["ROWS"]) * head_tiles,)](
        tuple((_with_strides(x), _with_strides(out), x.shape[2]) for x, out in jobs),
        _with_strides(cos),
        _with_strides(sin),
        None if positions is None else _with_strides(positions),
        batch,
        tokens,
        cos.shape[1],
        head_tiles,
        HEAD_SIZE=head_size,
        WIDTH=width,
        PAIRED_TABLES=cos.shape[-1] != width,
        INTERLEAVED=interleaved,
        BACKWARD=backward,
        **tile,
    )


def _with_strides(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride()))


def sample(
    gpu: DeviceInfo,
    logits: Tensor,
    tokens: Tensor,
    seeds: Tensor | None,
    temperature: Setting,
    top_k: Setting,
    top_p: Setting,
) -> None:
    rows, vocabulary = logits.shape
    filtered = top_k is not None or top_p is not None
    groups, summarizing, drawing = tuning.sampling_tiles(gpu, rows, vocabulary, filtered)
    group_maxes = logits.new_empty(rows, groups, dtype=torch.float32)
    group_sums = None if seeds is None else torch.empty_like(group_maxes)
    listed = torch.empty_like(group_maxes, dtype=torch.int32) if filtered else None
    temperature, top_k, top_p = (
        (given, given.stride(0)) if isinstance(given, Tensor) else given for given in (temperature, top_k, top_p)
    )
    shared = _strided(logits), group_maxes, group_sums, temperature, vocabulary
    programs = rows * cdiv(vocabulary, summarizing.rows * summarizing.columns)
    summarize_kernel[(programs,)](*shared, GROUPS=groups, **summarizing.arguments)
    per_row = seeds is not None and seeds.ndim > 0
    seeds = None if seeds is None else seeds.contiguous()
    draw_kernel[(rows,)](*shared, top_k, top_p, seeds, listed, tokens, per_row, GROUPS=groups, **drawing.arguments)
