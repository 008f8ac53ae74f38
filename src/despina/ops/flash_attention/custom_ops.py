"""The custom operators: where each runs, its shapes, and attention's gradient."""

from __future__ import annotations

import math
from typing import Any

import torch

from despina.ops.checks import OperandError
from despina.ops.custom_op import CustomOp, custom_op
from despina.ops.device import device_info, launching_on
from despina.ops.flash_attention import launch, reference
from despina.ops.flash_attention.problem import FP8, SCHEMA, TENSORS, Gradients, Problem

_FORWARD_SCHEMA = f"({SCHEMA}) -> (Tensor, Tensor)"
_BACKWARD_SCHEMA = (
    f"(Tensor out_gradient, Tensor? lse_gradient, Tensor out, Tensor lse, bool needs_grad_bias, {SCHEMA}) "
    f"-> ({', '.join(['Tensor'] * len(Gradients._fields))})"
)


def _forward(*fields: Any) -> tuple[torch.Tensor, torch.Tensor]:
    problem = Problem(*fields)
    out, lse = problem.empty_results()
    gpu = device_info(out.device)
    if lse.numel() == 0 or problem.sequences == 0:
        return out.zero_(), lse.fill_(-math.inf)
    if gpu is None:
        reference.forward(problem, out, lse)
    else:
        if out.device.type == "cpu":
            reference.check_values(problem)
        with launching_on(out.device):
            launch.forward(problem, out, lse, gpu)
    return out, lse


_attention = CustomOp("attention", _forward, schema=_FORWARD_SCHEMA)
_paged_attention = CustomOp("paged_attention", _forward, schema=_FORWARD_SCHEMA)


@custom_op("attention_backward", schema=_BACKWARD_SCHEMA)
def attention_backward(
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    needs_grad_bias: bool,
    *fields: Any,
) -> tuple[torch.Tensor, ...]:
    problem = Problem(*fields)
    if problem.q.dtype in FP8:
        raise OperandError("attention on FP8 inputs has no backward pass; detach `bias` and `sinks`, or dequantise")
    gradients, gpu = Gradients.empty(problem, needs_grad_bias), device_info(out.device)
    if lse.numel() == 0 or problem.sequences == 0:
        return tuple(gradient.zero_() for gradient in gradients)
    if gpu is None:
        reference.backward(problem, out_gradient, lse_gradient, out, lse, gradients)
    else:
        if out.device.type == "cpu":
            reference.check_values(problem)
        with launching_on(out.device):
            launch.backward(problem, out_gradient, lse_gradient, out, lse, gradients, gpu)
    return tuple(gradients)


def _append(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    lengths: torch.Tensor | None,
    slots: torch.Tensor | None,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
) -> None:
    if not k.shape[:3].numel():
        return
    if not k_cache.shape[:2].numel():
        raise OperandError(f"`k_cache` has shape {list(k_cache.shape)}, and so no room for a token")
    parts = (k, k_cache, k_scale), (v, v_cache, v_scale)
    if k.device.type == "cpu":
        checked_slots = reference.slots_of(k, k_cache, block_table, lengths, slots)
        if device_info(k.device) is None:
            return reference.append(parts, checked_slots)
    with launching_on(k.device):
        launch.append(parts, block_table, lengths, slots)


append_to_cache = CustomOp("append_to_cache", _append, mutates_args=("k_cache", "v_cache"))


def attend(problem: Problem, paged: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The two operators differ only in that the paged one has no gradient."""
    operator = _paged_attention if paged else _attention
    return operator(*problem)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS])
    ctx.settings = inputs[TENSORS:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, out_gradient: torch.Tensor | None, lse_gradient: torch.Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    out_gradient = torch.zeros_like(out) if out_gradient is None else out_gradient
    needs_grad_bias = ctx.needs_input_grad[Problem._fields.index("bias")]
    gradients = attention_backward(out_gradient, lse_gradient, out, lse, needs_grad_bias, *tensors, *ctx.settings)
    wanted = [gradient if needed else None for gradient, needed in zip(gradients, ctx.needs_input_grad)]
    return (*wanted, *[None] * (len(Problem._fields) - len(wanted)))


_attention.register_fake(lambda *fields: Problem(*fields).empty_results())
_attention.register_autograd(_backward, setup_context=_setup_context)
_paged_attention.register_fake(lambda *fields: Problem(*fields).empty_results())
attention_backward.register_fake(lambda *given: tuple(Gradients.empty(Problem(*given[5:]), given[4])))
