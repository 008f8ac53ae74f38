"""The norms as PyTorch operators. One cannot return None, so a result that was not asked for has no elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from despina.ops.custom_op import custom_op
from despina.ops.device import device_info, launching_on
from despina.ops.rowwise import norm_launches
from despina.ops.rowwise.output import Blank, FusingOperator, Output


def _forward_results(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    subtract_mean: bool,
    zero_centered: bool,
    out_dtype: torch.dtype,
) -> tuple[Blank, Tensor, Tensor, Tensor]:
    total = x.new_empty(0)
    if residual is not None:
        total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    mean = x.new_empty(x.shape[:-1] if subtract_mean else 0, dtype=torch.float32)
    return (x.shape, out_dtype), total, mean, x.new_empty(x.shape[:-1], dtype=torch.float32)


def _forward(output: Output, total: Tensor, mean: Tensor, rstd: Tensor, *operands: Any) -> None:
    x, weight, bias, residual, eps, subtract_mean, zero_centered, _ = operands
    if (gpu := device_info(x.device)) is not None and x.numel():
        statistics = mean if subtract_mean else None, rstd
        with launching_on(x.device):
            norm_launches.forward(gpu, output, (x, residual, total), weight, bias, statistics, eps, zero_centered)
        return
    values = (x if residual is None else torch.add(x, residual, out=total)).float()
    if subtract_mean:
        values = values - mean.copy_(values.mean(-1))[..., None]
    values = values * rstd.copy_((values.square().mean(-1) + eps).rsqrt())[..., None]
    if weight is not None:
        values = values * _gain(weight, zero_centered)
    output.write(values if bias is None else values + bias)


norm = FusingOperator(
    "norm",
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, float eps, bool subtract_mean, bool zero_centered, "
    "ScalarType out_dtype",
    _forward_results,
    _forward,
    others=3,
    transposes=False,
)


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return weight.float() + 1 if zero_centered else weight.float()


def _backward_results(
    gradient: Tensor,
    total: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    grad_total: Tensor | None,
    zero_centered: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    of_weight = total.new_empty(total.shape[-1] if weight_dtype else 0, dtype=weight_dtype)
    of_bias = total.new_empty(total.shape[-1] if bias_dtype else 0, dtype=bias_dtype)
    return total.new_empty(total.shape), of_weight, of_bias


@custom_op("norm_backward")
def norm_backward(
    gradient: Tensor,
    total: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    grad_total: Tensor | None,
    zero_centered: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = gradient, total, weight, mean, rstd, grad_total, zero_centered
    of_total, of_weight, of_bias = _backward_results(*operands, weight_dtype, bias_dtype)
    if (gpu := device_info(total.device)) is not None and total.numel():
        results = of_total, of_weight, of_bias
        with launching_on(total.device):
            norm_launches.backward(gpu, results, (gradient, total, mean, rstd), weight, grad_total, zero_centered)
        return results
    gradient, rstd = gradient.float(), rstd[..., None]
    normalized = (total.float() if mean is None else total.float() - mean[..., None]) * rstd
    if weight_dtype:
        of_weight.copy_((gradient * normalized).sum_to_size(of_weight.shape))
    if bias_dtype:
        of_bias.copy_(gradient.sum_to_size(of_bias.shape))
    scaled = gradient if weight is None else gradient * _gain(weight, zero_centered)
    result = scaled - normalized * (scaled * normalized).mean(-1, keepdim=True)
    if mean is not None:
        result -= scaled.mean(-1, keepdim=True)
    of_total.copy_(result * rstd if grad_total is None else result * rstd + grad_total)
    return of_total, of_weight, of_bias


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, residual, _, subtract_mean, ctx.zero_centered, _ = inputs
    _, total, mean, rstd = output
    ctx.save_for_backward(x if residual is None else total, weight, mean if subtract_mean else None, rstd)
    ctx.mark_non_differentiable(mean, rstd, *([total] if residual is None else []))
    ctx.set_materialize_grads(False)
    ctx.bias_dtype, ctx.has_residual = None if bias is None else bias.dtype, residual is not None


def _differentiate(ctx: Any, gradient: Tensor | None, grad_total: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    total, weight, mean, rstd = ctx.saved_tensors
    of_total = grad_total if ctx.has_residual else None
    gradients = [of_total, None, None]
    if gradient is not None:
        weight_dtype = weight.dtype if ctx.needs_input_grad[1] else None
        bias_dtype = ctx.bias_dtype if ctx.needs_input_grad[2] else None
        operands = gradient, total, weight, mean, rstd, of_total, ctx.zero_centered
        gradients = norm_backward(*operands, weight_dtype, bias_dtype)
    # Autograd converts the gradient of the sum to the dtype of each of its terms.
    gradients = [*gradients, gradients[0], None, None, None, None]
    return tuple(result if needed else None for result, needed in zip(gradients, ctx.needs_input_grad))


norm.dense.register_autograd(_differentiate, setup_context=_remember)
norm_backward.register_fake(_backward_results)
