"""The public functions: a router, a layer of experts, and both."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from despina.ops.checks import INDICES, OperandError, check_shape, check_tensor, common_device
from despina.ops.device import has_kernels
from despina.ops.fused_moe import custom_ops
from despina.ops.gemm.functions import check_matrix, linear
from despina.ops.gemm.request import Matrix
from despina.ops.quantization import quantize
from despina.ops.quantization.formats import SCALED, as_scheme
from despina.ops.quantization.tensor import flatten_operand
from despina.ops.replay import replayed
from despina.ops.rowwise.activation import Activation, as_activation


@replayed
def moe(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Matrix,
    down: Matrix,
    top_k: int,
    *,
    renormalize: bool = True,
    **options: Any,
) -> Tensor:
    """`route`, and then `experts`, which takes the `options`. `router_logits` is [..., experts]."""
    check_tensor("x", x)
    check_tensor("router_logits", router_logits)
    check_matrix("gate_up", gate_up, 3)
    check_shape("router_logits", router_logits.shape, (*x.shape[:-1], gate_up.shape[0]), "[..., experts]")
    common_device(x=x, router_logits=router_logits)
    return experts(x, *route(router_logits, top_k, renormalize), gate_up, down, **options)


@replayed
def route(logits: Tensor, top_k: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The `top_k` experts with the largest logits, best first, as int32, and their FP32 weights.

    The weights are a softmax over the chosen logits, or without `renormalize` over all. Ties go to the lower index.
    """
    check_tensor("logits", logits)
    if not logits.ndim:
        raise OperandError("`logits` has no axes, and must be [..., experts]")
    if not isinstance(top_k, int) or not 1 <= top_k <= logits.shape[-1]:
        raise OperandError(f"`top_k` is {top_k!r}, and must be from 1 to the {logits.shape[-1]} experts of `logits`")
    return custom_ops.route(logits, top_k, renormalize)


@replayed
def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    *,
    activation: Activation | str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation_format: str | None = None,
) -> Tensor:
    """For each token, the sum over its choices of `weight * down(activation(gate_up(x)))`, plus `residual`.

    `x` is [..., hidden], and `indices` and `weights` are [..., top_k]. An index that names no expert is skipped, which
    is how expert parallelism leaves a choice to another rank.

    `gate_up` is [experts, inner, hidden], with twice the rows for a gated activation, and `down` is
    [experts, out, inner]. With `activation_format`, the inputs of both products are quantised, and the gradients are
    those of the layer without it.
    """
    activation = as_activation(activation)
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    _check(x, indices, weights, gate_up, down, activation, biases, residual)
    tokens, top_k, width = math.prod(x.shape[:-1]), indices.shape[-1], down.shape[1]
    rows = x.reshape(tokens, x.shape[-1])
    choices = indices.reshape(tokens, top_k), weights.reshape(tokens, top_k)
    residual = None if residual is None else residual.reshape(tokens, width)
    (first, first_text), (second, second_text) = flatten_operand(gate_up), flatten_operand(down)
    tensors = [
        tensor for tensor in (x, weights, *first, *second, gate_up_bias, down_bias, residual) if tensor is not None
    ]
    differentiates = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
    is_empty = indices.numel() == 0 or math.prod(down.shape) == 0
    if differentiates or is_empty or activation_format is not None or not has_kernels(x.device):
        layer = rows, *choices, gate_up, down, activation, gate_up_bias, down_bias
        out = _composed(*layer, activation_format)
        if differentiates and activation_format is not None:
            # The straight-through estimator: the quantised layer's values, with the gradients of the other.
            unquantized = _composed(*layer, None)
            out = out.detach() + (unquantized - unquantized.detach())
        out = (out if residual is None else out + residual).to(x.dtype)
    else:
        operands = first, first_text, second, second_text
        out = custom_ops.experts(rows, *choices, *operands, gate_up_bias, down_bias, residual, activation.text)
    return out.reshape(*x.shape[:-1], width)


def _composed(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: Activation,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    format: str | None,
) -> Tensor:
    """From operators that have gradients. The result is FP32."""

    def operand(values: Tensor) -> Matrix:
        if format is None:
            return values
        per = "row" if format in SCALED else "tensor"
        return quantize(values, format, per=per, block=as_scheme(format).stored_block, layout="plain")

    tokens, order, offsets = custom_ops.sort_by_expert(indices, gate_up.shape[0])
    shared = {"ragged_m": offsets, "out_dtype": x.dtype}
    hidden = linear(operand(x), gate_up, gate_up_bias, gather=tokens, activation=activation, **shared)
    results = linear(operand(hidden), down, down_bias, scatter=order, gammas=weights.flatten()[order], **shared)
    return results.reshape(*indices.shape, down.shape[1]).sum(1, dtype=torch.float32)


def _check(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: Activation,
    biases: dict[str, Tensor | None],
    residual: Tensor | None,
) -> None:
    check_tensor("x", x)
    check_matrix("x", x, 1)
    check_tensor("indices", indices, INDICES)
    check_tensor("weights", weights)
    check_shape("indices", indices.shape, (*x.shape[:-1], None), "[..., top_k] for x of [..., hidden]")
    check_shape("weights", weights.shape, indices.shape, "that of `indices`")
    for name, weight in (("gate_up", gate_up), ("down", down)):
        check_matrix(name, weight, 3)
        if isinstance(weight, Tensor) and weight.dtype != x.dtype:
            raise OperandError(f"`x` has dtype {x.dtype} and `{name}` {weight.dtype}; convert one to the other's")
    check_shape("down", down.shape, (gate_up.shape[0], None, None), "[experts, out, inner]")
    rows = down.shape[2] * (2 if activation.is_gated else 1)
    meaning = f"[experts, {'2 * inner' if activation.is_gated else 'inner'}, hidden] for {activation.name!r}"
    check_shape("gate_up", gate_up.shape, (None, rows, x.shape[-1]), meaning)
    for (name, bias), weight in zip(biases.items(), (gate_up, down)):
        if bias is not None:
            check_tensor(name, bias)
            check_shape(name, bias.shape, weight.shape[:2], "a row for each expert")
    if residual is not None:
        check_tensor("residual", residual)
        check_shape("residual", residual.shape, (*x.shape[:-1], down.shape[1]), "that of the result")
    common_device(x=x, indices=indices, weights=weights, gate_up=gate_up, down=down, residual=residual, **biases)
