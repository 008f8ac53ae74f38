"""The experts without gradients, in four kernels: the sort, both products, and the weighted sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from despina.ops.custom_op import CustomOp
from despina.ops.device import device_info, launching_on
from despina.ops.fused_moe import dispatch, kernels
from despina.ops.gemm.launch import Launch
from despina.ops.gemm.request import Request
from despina.ops.quantization.tensor import unflatten_operand
from despina.ops.rowwise.activation import as_activation
from despina.runtime.helpers import cdiv

_COMBINED_COLUMNS = 1024


def compute(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_parts: Sequence[Tensor | None],
    gate_up_text: str,
    down_parts: Sequence[Tensor | None],
    down_text: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> Tensor:
    """`x` is [tokens, hidden], and there is at least one assignment and one expert."""
    gate_up, down = unflatten_operand(gate_up_parts, gate_up_text), unflatten_operand(down_parts, down_text)
    gpu, (experts, width, inner), count = device_info(x.device), down.shape, indices.numel()
    assert gpu is not None
    indices, tokens = indices.contiguous(), indices.new_empty(count, dtype=torch.int32)
    hidden, results, out = x.new_empty(count, inner), x.new_empty(count, width), x.new_empty(x.shape[0], width)
    # The sort writes the table of tiles itself, so the offsets are never read, and any tensor can stand for them.
    first = Request(x, gate_up.mT, x.dtype, gate_up_bias, tokens, gather=tokens, activation=as_activation(activation))
    up = Launch(first, gpu, hidden)
    same_tiles = (("block_m", up.plan.block_m),)
    back = Launch(Request(hidden, down.mT, x.dtype, down_bias, tokens, constraints=same_tiles), gpu, results)
    with launching_on(x.device):
        positions, table = dispatch.tabulate(indices, experts, up.plan.block_m, tokens)
        up.run(table)
        back.run(table)
        residual = None if residual is None else residual.contiguous()
        arrays = results, indices, positions, weights.contiguous(), residual, out
        grid = x.shape[0], cdiv(width, _COMBINED_COLUMNS)
        kernels.combine[grid](*arrays, width, experts, indices.shape[1], _COMBINED_COLUMNS)
    return out


operator = CustomOp("experts", compute)


@operator.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape[0], unflatten_operand(arguments[4], arguments[5]).shape[1])
