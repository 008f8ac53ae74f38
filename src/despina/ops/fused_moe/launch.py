"""Launches the kernels of a mixture of experts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from despina.ops.device import DeviceInfo
from despina.ops.fused_moe import tuning
from despina.ops.fused_moe.kernels.dispatch import combine_kernel, sort_kernel
from despina.ops.fused_moe.kernels.routing import topk_softmax_backward_kernel, topk_softmax_kernel
from despina.ops.gemm.launch import Launch, empty_tile_table
from despina.ops.gemm.request import Matrix, Request
from despina.ops.rowwise.activation import Activation
from despina.runtime.helpers import cdiv, next_power_of_2


def route(logits: Tensor, indices: Tensor, weights: Tensor, renormalize: bool) -> None:
    _over_logits(topk_softmax_kernel, logits, (indices, weights), renormalize, SLOTS=next_power_of_2(indices.shape[-1]))


def route_backward(
    logits: Tensor, indices: Tensor, weights: Tensor, gradient: Tensor, out: Tensor, renormalize: bool
) -> None:
    _over_logits(topk_softmax_backward_kernel, logits, (indices, weights, gradient.contiguous(), out), renormalize)


def _over_logits(kernel: Any, logits: Tensor, arrays: tuple[Tensor, ...], renormalize: bool, **constants: int) -> None:
    tokens, experts, top_k = math.prod(logits.shape[:-1]), logits.shape[-1], arrays[0].shape[-1]
    rows, tile = logits.reshape(tokens, experts), tuning.route_tile(experts)
    grid = (cdiv(tokens, tile["ROWS"]),)
    kernel[grid](rows, *arrays, tokens, experts, *rows.stride(), top_k, renormalize, **tile, **constants)


def sort_by_expert(indices: Tensor, experts: int, tokens: Tensor, order: Tensor, offsets: Tensor) -> None:
    _sort(indices.contiguous(), experts, tokens, order=order, offsets=offsets)


def _sort(
    indices: Tensor,
    experts: int,
    tokens: Tensor,
    *,
    positions: Tensor | None = None,
    order: Tensor | None = None,
    offsets: Tensor | None = None,
    table: Tensor | None = None,
    block_m: int = 0,
) -> None:
    count, top_k = indices.numel(), indices.shape[-1]
    results = tokens, positions, order, offsets, table
    sort_kernel[(experts,)](indices, *results, count, experts, block_m, top_k, **tuning.sort_tile(count, experts))


def experts(
    gpu: DeviceInfo,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
) -> Tensor:
    """Four kernels: the sort by expert, two grouped GEMMs that share one table of tiles, and the weighted sum."""
    num_experts, width, inner = down.shape
    indices, count = indices.contiguous(), indices.numel()
    # Each sorted row's token, and each assignment's sorted row.
    tokens, positions = indices.new_empty(count, dtype=torch.int32), indices.new_empty(count, dtype=torch.int32)
    hidden, results, out = x.new_empty(count, inner), x.new_empty(count, width), x.new_empty(x.shape[0], width)

    # The sort writes the table of tiles itself, so `ragged_m` is never read, and any tensor can stand for it.
    first = Request(x, gate_up.mT, x.dtype, gate_up_bias, ragged_m=tokens, gather=tokens, activation=activation)
    up_gemm = Launch(first, gpu, hidden)
    block_m = up_gemm.plan.block_m
    second = Request(hidden, down.mT, x.dtype, down_bias, ragged_m=tokens, constraints=(("block_m", block_m),))
    down_gemm = Launch(second, gpu, results)

    table = empty_tile_table(num_experts, count, block_m, x.device)
    _sort(indices, num_experts, tokens, positions=positions, table=table, block_m=block_m)
    up_gemm.run(table)
    down_gemm.run(table)
    residual = None if residual is None else residual.contiguous()
    arrays = results, indices, positions, weights.contiguous(), residual, out
    grid = x.shape[0], cdiv(width, tuning.COMBINE_COLUMNS)
    combine_kernel[grid](*arrays, width, num_experts, indices.shape[1], tuning.COMBINE_COLUMNS)
    return out
