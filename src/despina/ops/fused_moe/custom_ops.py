"""The custom operators of a mixture of experts: their results, where each runs, and the router's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from despina.ops.custom_op import custom_op
from despina.ops.device import device_info, launching_on
from despina.ops.fused_moe import launch, reference
from despina.ops.quantization.tensor import unflatten_operand
from despina.ops.rowwise.activation import as_activation


def _route_results(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@custom_op("route")
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    indices, weights = _route_results(logits, top_k, renormalize)
    if device_info(logits.device) is None:
        reference.route(logits, indices, weights, renormalize)
    elif indices.numel():
        with launching_on(logits.device):
            launch.route(logits, indices, weights, renormalize)
    return indices, weights


@custom_op("route_backward")
def route_backward(logits: Tensor, indices: Tensor, weights: Tensor, gradient: Tensor, renormalize: bool) -> Tensor:
    out = logits.new_empty(logits.shape)
    if device_info(logits.device) is None:
        reference.route_backward(logits, indices, weights, gradient, out, renormalize)
    elif out.numel():
        with launching_on(logits.device):
            launch.route_backward(logits, indices, weights, gradient, out, renormalize)
    return out


def _route_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, ctx.renormalize = inputs
    ctx.save_for_backward(logits, *output)


def _route_gradients(ctx: Any, _: Tensor | None, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return route_backward(*ctx.saved_tensors, gradient, ctx.renormalize), None, None


route.register_fake(_route_results)
route.register_autograd(_route_gradients, setup_context=_route_context)
route_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


def _sort_results(indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, order = [indices.new_full((indices.numel(),), -1, dtype=torch.int32) for _ in range(2)]
    return tokens, order, indices.new_zeros(experts + 1, dtype=torch.int32)


@custom_op("sort_by_expert")
def sort_by_expert(indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's token and assignment, or -1 after the last, and the experts' offsets."""
    tokens, order, offsets = _sort_results(indices, experts)
    if device_info(indices.device) is None:
        reference.sort_by_expert(indices, experts, tokens, order, offsets)
    elif indices.numel() and experts:
        with launching_on(indices.device):
            launch.sort_by_expert(indices, experts, tokens, order, offsets)
    return tokens, order, offsets


sort_by_expert.register_fake(_sort_results)


@custom_op("experts")
def experts(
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
    """For inference, as kernels. `x` is [tokens, hidden], and there is at least one assignment and one expert."""
    gate_up, down = unflatten_operand(gate_up_parts, gate_up_text), unflatten_operand(down_parts, down_text)
    gpu = device_info(x.device)
    assert gpu is not None
    with launching_on(x.device):
        return launch.experts(
            gpu, x, indices, weights, gate_up, down, gate_up_bias, down_bias, residual, as_activation(activation)
        )


@experts.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    down = unflatten_operand(arguments[4], arguments[5])
    return x.new_empty(x.shape[0], down.shape[1])
