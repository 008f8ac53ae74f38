"""The custom operators: their results, where each runs, and their gradients.

A custom operator cannot return None, so a result that was not asked for has no elements.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from despina.ops.custom_op import custom_op
from despina.ops.device import device_info, launching_on
from despina.ops.rowwise import launch, reference
from despina.ops.rowwise.activation import activated_shape
from despina.ops.rowwise.output import Blank, FusingOperator, Output


def _norm_results(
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


def _norm(output: Output, total: Tensor, mean: Tensor, rstd: Tensor, *operands: Any) -> None:
    x, weight, bias, residual, eps, subtract_mean, zero_centered, _ = operands
    statistics = mean if subtract_mean else None, rstd
    arguments = output, (x, residual, total), weight, bias, statistics, eps, zero_centered
    gpu = device_info(x.device)
    if gpu is None or not x.numel():
        reference.norm(*arguments)
    else:
        with launching_on(x.device):
            launch.norm(gpu, *arguments)


norm = FusingOperator(
    "norm",
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, float eps, bool subtract_mean, bool zero_centered, "
    "ScalarType out_dtype",
    _norm_results,
    _norm,
    others=3,
    transposes=False,
)


def _norm_backward_results(gradient: Tensor, total: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, weight_dtype, bias_dtype = others
    grad_weight = total.new_empty(total.shape[-1] if weight_dtype else 0, dtype=weight_dtype)
    grad_bias = total.new_empty(total.shape[-1] if bias_dtype else 0, dtype=bias_dtype)
    return total.new_empty(total.shape), grad_weight, grad_bias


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
    results = _norm_backward_results(gradient, total, weight_dtype, bias_dtype)
    arguments = results, (gradient, total, mean, rstd), weight, grad_total, zero_centered
    gpu = device_info(total.device)
    if gpu is None or not total.numel():
        reference.norm_backward(*arguments)
    else:
        with launching_on(total.device):
            launch.norm_backward(gpu, *arguments)
    return results


def _norm_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, residual, _, subtract_mean, ctx.zero_centered, _ = inputs
    _, total, mean, rstd = output
    ctx.save_for_backward(x if residual is None else total, weight, mean if subtract_mean else None, rstd)
    ctx.mark_non_differentiable(mean, rstd, *([total] if residual is None else []))
    ctx.set_materialize_grads(False)
    ctx.bias_dtype, ctx.has_residual = None if bias is None else bias.dtype, residual is not None


def _norm_gradients(ctx: Any, gradient: Tensor | None, grad_total: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    total, weight, mean, rstd = ctx.saved_tensors
    grad_x = grad_total if ctx.has_residual else None
    gradients = [grad_x, None, None]
    if gradient is not None:
        weight_dtype = weight.dtype if ctx.needs_input_grad[1] else None
        bias_dtype = ctx.bias_dtype if ctx.needs_input_grad[2] else None
        operands = gradient, total, weight, mean, rstd, grad_x, ctx.zero_centered
        gradients = norm_backward(*operands, weight_dtype, bias_dtype)
    # Autograd converts the gradient of the sum to the dtype of each of its terms.
    gradients = [*gradients, gradients[0], None, None, None, None]
    return tuple(result if needed else None for result, needed in zip(gradients, ctx.needs_input_grad))


norm.dense.register_autograd(_norm_gradients, setup_context=_norm_context)
norm_backward.register_fake(_norm_backward_results)


def _activate_results(x: Tensor, bias: Tensor | None, activation: str) -> tuple[Blank]:
    return ((activated_shape(x, activation), x.dtype),)


def _activate(output: Output, x: Tensor, bias: Tensor | None, activation: str) -> None:
    gpu = device_info(x.device)
    if gpu is None or not x.numel():
        reference.activate(output, x, bias, activation)
    else:
        with launching_on(x.device):
            launch.activate(gpu, output, x, bias, activation)


def _activate_backward_results(
    gradient: Tensor, x: Tensor, bias: Tensor | None, activation: str, bias_dtype: torch.dtype | None
) -> tuple[Blank, Tensor]:
    return (x.shape, x.dtype), x.new_empty(x.shape[-1] if bias_dtype else 0, dtype=bias_dtype)


def _activate_backward(output: Output, grad_bias: Tensor, *operands: Any) -> None:
    gradient, x, bias, activation, bias_dtype = operands
    arguments = output, grad_bias if bias_dtype else None, gradient, x, bias, activation
    gpu = device_info(x.device)
    if gpu is None or not x.numel():
        reference.activate_backward(*arguments)
    else:
        with launching_on(x.device):
            launch.activate_backward(gpu, *arguments)


def _activate_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, ctx.activation = inputs
    ctx.save_for_backward(x, bias)


def _activate_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, bias = ctx.saved_tensors
    bias_dtype = bias.dtype if ctx.needs_input_grad[1] else None
    grad_x, grad_bias = activate_backward.dense(gradient, x, bias, ctx.activation, bias_dtype)
    return grad_x, grad_bias if bias_dtype else None, None


activate = FusingOperator(
    "activate", "Tensor x, Tensor? bias, str activation", _activate_results, _activate, others=0, transposes=True
)
activate.dense.register_autograd(_activate_gradients, setup_context=_activate_context)
activate_backward = FusingOperator(
    "activate_backward",
    "Tensor gradient, Tensor x, Tensor? bias, str activation, ScalarType? bias_dtype",
    _activate_backward_results,
    _activate_backward,
    others=1,
    transposes=True,
)


def as_bshd(x: Tensor, layout: str) -> Tensor:
    """A view as [batch, tokens, heads, dim]."""
    return x[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"])


def _rope_results(q: Tensor, k: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty(0) if k is None else torch.empty_like(k)


@custom_op("rope")
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    rotary_dim: int,
    layout: str,
    backward: bool,
) -> tuple[Tensor, Tensor]:
    """The gradient of a rotation is the `backward` one, by the opposite angles."""
    results = _rope_results(q, k)
    jobs = [
        (as_bshd(x, layout), as_bshd(out, layout)) for x, out in zip((q, k), results) if x is not None and x.numel()
    ]
    if not jobs:
        return results
    batch, tokens = jobs[0][0].shape[:2]
    cos, sin = ((table[:, 0, 0] if table.ndim == 4 else table).expand(batch, -1, -1) for table in (cos, sin))
    positions = None if positions is None else positions.expand(batch, tokens)
    rotate = reference.rope if device_info(q.device) is None else launch.rope
    with launching_on(q.device):
        rotate(jobs, cos, sin, positions, interleaved, rotary_dim, backward)
    return results


def _rope_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, k, cos, sin, positions, *ctx.form, ctx.backward_form = inputs
    ctx.has_k = k is not None
    ctx.save_for_backward(cos, sin, positions)


def _rope_gradients(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    grad_q, grad_k = rope(grad_q, grad_k if ctx.has_k else None, *ctx.saved_tensors, *ctx.form, not ctx.backward_form)
    return grad_q, grad_k if ctx.has_k else None, *[None] * 7


rope.register_fake(_rope_results)
rope.register_autograd(_rope_gradients, setup_context=_rope_context)


def _sample_result(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


@custom_op("sample")
def sample(
    logits: Tensor,
    seeds: Tensor | None,
    temperatures: Tensor | None,
    top_ks: Tensor | None,
    top_ps: Tensor | None,
    temperature: float,
    top_k: int,
    top_p: float,
) -> Tensor:
    """With no seeds it is greedy. One seed gives each row a stream; a row's own seed gives the same one in any row."""
    tokens = _sample_result(logits)
    if not tokens.numel():
        return tokens

    def setting(each: Tensor | None, number: float | None) -> launch.Setting:
        if seeds is None:
            return None
        return number if each is None else each.expand(tokens.shape).reshape(-1)

    settings = (
        setting(temperatures, float(temperature)),
        setting(top_ks, top_k if 0 < top_k < logits.shape[-1] else None),
        setting(top_ps, top_p if top_p < 1 else None),
    )
    gpu = device_info(logits.device)
    if gpu is None:
        return tokens.copy_(reference.sample(launch.as_rows(logits), seeds, *settings).view(tokens.shape))
    with launching_on(logits.device):
        launch.sample(gpu, launch.as_rows(logits), tokens, seeds, *settings)
    return tokens


sample.register_fake(_sample_result)
