"""Chooses each token's experts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from despina.ops.checks import OperandError, check_tensor
from despina.ops.custom_op import CustomOp, custom_op
from despina.ops.device import device_info, launching_on
from despina.ops.fused_moe import kernels
from despina.runtime.helpers import cdiv, next_power_of_2

# A program of one warp takes at least this many logits.
_LOGITS_AT_ONCE = 128


def route(logits: Tensor, top_k: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The `top_k` experts with the largest logits, best first, as int32, and their FP32 weights.

    The weights are a softmax over the chosen logits, or without `renormalize` over all. Ties go to the lower index.
    """
    check_tensor("logits", logits)
    if not logits.ndim:
        raise OperandError("`logits` has no axes, and must be [..., experts]")
    if not isinstance(top_k, int) or not 1 <= top_k <= logits.shape[-1]:
        raise OperandError(f"`top_k` is {top_k!r}, and must be from 1 to the {logits.shape[-1]} experts of `logits`")
    return _operator(logits, top_k, renormalize)


def _results(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _launch(kernel: Any, logits: Tensor, arrays: tuple[Tensor, ...], renormalize: bool, *constants: int) -> None:
    tokens, experts, top_k = math.prod(logits.shape[:-1]), logits.shape[-1], arrays[0].shape[-1]
    rows, padded = logits.reshape(tokens, experts), next_power_of_2(experts)
    each = max(1, _LOGITS_AT_ONCE // padded)
    with launching_on(logits.device):
        arguments = rows, *arrays, tokens, experts, *rows.stride(), top_k, renormalize, each, padded, *constants
        kernel[(cdiv(tokens, each),)](*arguments, num_warps=min(8, max(1, padded // 512)))


def _route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    indices, weights = _results(logits, top_k, renormalize)
    if device_info(logits.device) is None:
        scores, order = logits.float().sort(dim=-1, descending=True, stable=True)
        indices.copy_(order[..., :top_k])
        weights.copy_((scores[..., :top_k] if renormalize else scores).softmax(-1)[..., :top_k])
    elif indices.numel():
        _launch(kernels.choose, logits, (indices, weights), renormalize, next_power_of_2(top_k))
    return indices, weights


@custom_op("route_backward")
def _backward(logits: Tensor, indices: Tensor, weights: Tensor, gradient: Tensor, renormalize: bool) -> Tensor:
    out = logits.new_empty(logits.shape)
    if device_info(logits.device) is None:
        zeros, places = logits.new_zeros(logits.shape, dtype=torch.float32), indices.long()
        weighted = zeros.scatter(-1, places, weights * gradient)
        shares = zeros.scatter(-1, places, weights) if renormalize else logits.float().softmax(-1)
        out.copy_(weighted - shares * weighted.sum(-1, keepdim=True))
    elif out.numel():
        _launch(kernels.choose_backward, logits, (indices, weights, gradient.contiguous(), out), renormalize)
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.renormalize = inputs[2]


def _differentiate(ctx: Any, _: Tensor | None, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(*ctx.saved_tensors, gradient, ctx.renormalize), None, None


_operator = CustomOp("route", _route)
_operator.register_fake(_results)
_operator.register_autograd(_differentiate, setup_context=_remember)
_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
