"""Sorts the assignments of tokens by expert, without the host."""

from __future__ import annotations

import torch
from torch import Tensor

from despina.ops.custom_op import custom_op
from despina.ops.device import device_info, launching_on
from despina.ops.fused_moe import kernels
from despina.ops.gemm.launch import table_for
from despina.runtime.helpers import next_power_of_2

_LARGEST_CHUNK = 8192
_CHUNK_PER_WARP = 512


def _sort(indices: Tensor, experts: int, block_m: int, *results: Tensor | None) -> None:
    count = indices.numel()
    chunk = min(_LARGEST_CHUNK, max(128, next_power_of_2(count)))
    constants = indices.shape[-1], max(32, next_power_of_2(experts)), chunk
    warps = max(min(chunk // 128, 4), chunk // _CHUNK_PER_WARP)
    kernels.sort[(experts,)](indices, *results, count, experts, block_m, *constants, num_warps=warps)


def tabulate(indices: Tensor, experts: int, block_m: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Fills `tokens` with each sorted row's token. Returns each assignment's row, and the matmul's table of tiles."""
    positions, table = torch.empty_like(tokens), table_for(experts, indices.numel(), block_m, indices.device)
    _sort(indices, experts, block_m, tokens, positions, None, None, table)
    return positions, table


def _results(indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, order = [indices.new_full((indices.numel(),), -1, dtype=torch.int32) for _ in range(2)]
    return tokens, order, indices.new_zeros(experts + 1, dtype=torch.int32)


@custom_op("sort_by_expert")
def sort_by_expert(indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's token and assignment, or -1 after the last, and the experts' offsets."""
    tokens, order, offsets = _results(indices, experts)
    if device_info(indices.device) is None:
        flat = indices.flatten()
        real = ((flat >= 0) & (flat < experts)).nonzero()[:, 0]
        chosen = real[flat[real].argsort(stable=True)]
        tokens[: len(chosen)], order[: len(chosen)] = chosen // max(1, indices.shape[-1]), chosen
        offsets[1:] = flat[real].bincount(minlength=experts).cumsum(0)
    elif indices.numel() and experts:
        with launching_on(indices.device):
            _sort(indices.contiguous(), experts, 0, tokens, None, order, offsets, None)
    return tokens, order, offsets


sort_by_expert.register_fake(_results)
