"""The row-wise operators in PyTorch, for the CPU and for empty tensors. Each has a twin in `launch.py`."""

from __future__ import annotations

import torch
from torch import Tensor

from despina.ops.checks import OperandError
from despina.ops.rowwise.activation import activated, activation_gradient
from despina.ops.rowwise.launch import Setting
from despina.ops.rowwise.output import Output


def norm(
    output: Output,
    terms: tuple[Tensor, Tensor | None, Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: tuple[Tensor | None, Tensor],
    eps: float,
    zero_centered: bool,
) -> None:
    x, residual, total = terms
    mean, rstd = statistics
    values = (x if residual is None else torch.add(x, residual, out=total)).float()
    if mean is not None:
        mean.copy_(values.mean(-1))
        values = values - mean[..., None]
    rstd.copy_((values.square().mean(-1) + eps).rsqrt())
    values = values * rstd[..., None]
    if weight is not None:
        values = values * _gain(weight, zero_centered)
    output.write(values if bias is None else values + bias)


def norm_backward(
    results: tuple[Tensor, Tensor, Tensor],
    saved: tuple[Tensor, Tensor, Tensor | None, Tensor],
    weight: Tensor | None,
    grad_total: Tensor | None,
    zero_centered: bool,
) -> None:
    """With the normalised values y and g = gradient * gain, `dx = rstd * (g - y * mean(g * y) - mean(g))`.

    RMSNorm has no last term.
    """
    (grad_x, grad_weight, grad_bias), (gradient, total, mean, rstd) = results, saved
    gradient, rstd = gradient.float(), rstd[..., None]
    normalized = (total.float() if mean is None else total.float() - mean[..., None]) * rstd
    if len(grad_weight):
        grad_weight.copy_((gradient * normalized).sum_to_size(grad_weight.shape))
    if len(grad_bias):
        grad_bias.copy_(gradient.sum_to_size(grad_bias.shape))
    scaled = gradient if weight is None else gradient * _gain(weight, zero_centered)
    result = scaled - normalized * (scaled * normalized).mean(-1, keepdim=True)
    if mean is not None:
        result -= scaled.mean(-1, keepdim=True)
    grad_x.copy_(result * rstd if grad_total is None else result * rstd + grad_total)


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return weight.float() + 1 if zero_centered else weight.float()


def activate(output: Output, x: Tensor, bias: Tensor | None, activation: str) -> None:
    output.write(activated(_biased(x, bias), activation))


def activate_backward(
    output: Output, grad_bias: Tensor | None, gradient: Tensor, x: Tensor, bias: Tensor | None, activation: str
) -> None:
    values = activation_gradient(gradient.float(), _biased(x, bias), activation)
    if grad_bias is not None:
        grad_bias.copy_(values.sum_to_size(grad_bias.shape))
    output.write(values)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.float() if bias is None else x.float() + bias


def rope(
    jobs: list[tuple[Tensor, Tensor]],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    width: int,
    backward: bool,
) -> None:
    first, second = slice(0, width // 2), slice(width // 2, width)
    if interleaved:
        first, second = slice(0, width, 2), slice(1, width, 2)

    def entries(table: Tensor) -> tuple[Tensor, Tensor]:
        if positions is None:
            rows = table[:, : jobs[0][0].shape[1], None].float()
        else:
            known = (positions >= 0) & (positions < table.shape[1])
            rows = torch.full((*positions.shape, 1, table.shape[-1]), torch.nan, dtype=torch.float32)
            rows[known] = table[0, positions[known], None].float()
        return (rows[..., first], rows[..., second]) if table.shape[-1] == width else (rows, rows)

    (cos_a, cos_b), (sin_a, sin_b) = entries(cos), entries(sin)
    if backward:
        sin_a, sin_b = -sin_b, -sin_a
    for x, out in jobs:
        a, b = x[..., first], x[..., second]
        out[..., first], out[..., second] = a * cos_a - b * sin_a, b * cos_b + a * sin_b
        out[..., width:] = x[..., width:]


def sample(logits: Tensor, seeds: Tensor | None, temperature: Setting, top_k: Setting, top_p: Setting) -> Tensor:
    has_nan = logits.isnan().any(-1, keepdim=True)
    logits = logits.float().nan_to_num(-torch.inf, neginf=-torch.inf)
    row_max, greedy = logits.max(-1, keepdim=True)
    if (has_nan & (row_max == -torch.inf)).any():
        raise OperandError("a row of `logits` holds NaN and no token to draw; look for an overflow in the model")
    if seeds is None or not (temperature := torch.as_tensor(temperature, dtype=torch.float32).reshape(-1, 1)).any():
        return greedy
    # Sorting a vocabulary takes milliseconds, so a filter that keeps every token of every row is dropped.
    top_k = top_k if top_k is not None and (torch.as_tensor(top_k) > 0).any() else None
    top_p = top_p if top_p is not None and (torch.as_tensor(top_p) < 1).any() else None
    weights = ((logits - row_max).double() / temperature).exp().nan_to_num(0.0)
    if top_k is not None or top_p is not None:
        ordered, order = logits.sort(-1, descending=True)
    if top_k is not None:
        count = torch.as_tensor(top_k).expand_as(greedy[:, 0]).clamp(max=logits.shape[-1]).long()
        weights *= logits >= ordered.gather(-1, torch.where(count > 0, count, logits.shape[-1])[:, None] - 1)
    if top_p is not None:
        running = weights.gather(-1, order).cumsum(-1)
        last = (running < torch.as_tensor(top_p).reshape(-1, 1).nan_to_num(1.0) * running[:, -1:]).sum(-1, keepdim=True)
        weights *= logits >= ordered.gather(-1, last.clamp(max=logits.shape[-1] - 1))
    running = weights.cumsum(-1)
    drawn = (running <= _uniform(seeds, len(logits)) * running[:, -1:]).sum(-1, keepdim=True)
    return torch.where((torch.as_tensor(temperature) > 0) & (running[:, -1:] > 0), drawn, greedy)


def _uniform(seeds: Tensor, rows: int) -> Tensor:
    """A float64 in [0, 1) for each row."""
    streams = torch.zeros(rows, dtype=torch.int64) if seeds.ndim else torch.arange(rows)
    bits = _mixed(_mixed(seeds.reshape(-1).long()) + streams)
    return (bits & (2**52 - 1)).double()[:, None] * 2.0**-52


def _mixed(bits: Tensor) -> Tensor:
    """A step of SplitMix64, in PyTorch's signed integers."""
    bits = bits + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return bits
