"""`parallel_cross_entropy`, for logits whose vocabulary is split over the ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from despina.nn import parallel
from despina.nn.arguments import require
from despina.nn.kernels.cross_entropy import gradient_kernel, statistics_kernel
from despina.ops import OperandError
from despina.ops.checks import INDICES, check_tensor, common_device
from despina.ops.device import has_kernels, launching_on
from despina.runtime.helpers import cdiv, next_power_of_2

_LARGEST_CHUNK = 4096


@torch.compiler.disable
def parallel_cross_entropy(
    inp: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> torch.Tensor:
    """Each token's FP32 loss, or with `reduce_loss` their mean over the tokens that are not ignored.

    `inp` is [..., vocabulary], of which each rank of the group holds an equal run. It is left as it is, and no FP32
    copy is made. The host never waits, so a CUDA graph can hold it whatever `is_cg_capturable` says.
    """
    check_tensor("inp", inp)
    check_tensor("target", target, INDICES)
    common_device(inp=inp, target=target)
    if not inp.ndim or not inp.shape[-1] or target.numel() != inp.shape[:-1].numel():
        raise OperandError(
            f"`target` has shape {list(target.shape)}, and needs one class for each row of {list(inp.shape)}"
        )
    if not 0 <= label_smoothing <= 1:
        raise OperandError(f"`label_smoothing` is {label_smoothing!r}, and must be from 0 to 1")
    logits, targets = inp.reshape(-1, inp.shape[-1]), target.flatten().long()
    vocabulary = logits.shape[1] * parallel.size_of(dist_process_group)
    is_counted = targets != ignore_idx
    is_valid = (~is_counted | ((targets >= 0) & (targets < vocabulary))).all()
    require(is_valid, f"`target` must hold classes from 0 to {vocabulary - 1}, or `ignore_idx`")
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    losses = torch.where(is_counted, _CrossEntropy.apply(logits, targets, label_smoothing, dist_process_group), 0)
    return losses.sum() / is_counted.sum().clamp(min=1) if reduce_loss else losses.view(inp.shape[:-1])


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, smoothing: float, group: Any) -> torch.Tensor:
        width, ranks = logits.shape[1], parallel.size_of(group)
        columns = targets - (0 if group is None else dist.get_rank(group) * width)
        chosen = logits.gather(1, columns.clamp(0, width - 1)[:, None])
        chosen = torch.where((columns >= 0) & (columns < width), chosen[:, 0].float(), 0)
        of_ranks = parallel.gathered(torch.cat([_statistics(logits), chosen[:, None]], 1)[None], group)
        log_sum_exps = of_ranks[..., 0].logsumexp(0)
        ctx.labels = 1.0 - smoothing, smoothing / (width * ranks)
        ctx.save_for_backward(logits, log_sum_exps, columns)
        losses = log_sum_exps
        # A logit of -inf that has no label adds nothing, where a product with zero would give NaN.
        for label, terms in zip(ctx.labels, (of_ranks[..., 2], of_ranks[..., 1])):
            losses = losses - label * terms.sum(0) if label else losses
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: torch.Tensor) -> tuple[Any, ...]:
        logits, log_sum_exps, columns = ctx.saved_tensors
        return _gradient(logits, log_sum_exps, columns, weights.contiguous(), *ctx.labels), None, None, None


def _chunk(logits: torch.Tensor) -> int:
    return min(_LARGEST_CHUNK, max(128, next_power_of_2(logits.shape[1])))


def _statistics(logits: torch.Tensor) -> torch.Tensor:
    if not has_kernels(logits.device) or not len(logits):
        values = logits.float()
        return torch.stack([values.logsumexp(1), values.sum(1)], 1)
    out = logits.new_empty(len(logits), 2, dtype=torch.float32)
    with launching_on(logits.device):
        statistics_kernel[(len(logits),)](logits, logits.stride(0), out, logits.shape[1], _chunk(logits))
    return out


def _gradient(
    logits: torch.Tensor,
    log_sum_exps: torch.Tensor,
    columns: torch.Tensor,
    weights: torch.Tensor,
    on_target: float,
    on_each: float,
) -> torch.Tensor:
    rows, width = logits.shape
    if not has_kernels(logits.device) or not rows:
        labels = on_each + on_target * (torch.arange(width, device=logits.device) == columns[:, None]).float()
        gradient = weights[:, None] * ((logits.float() - log_sum_exps[:, None]).exp() - labels)
        return torch.where(weights[:, None] == 0, 0, gradient).to(logits.dtype)
    out, chunk = logits.new_empty(rows, width), _chunk(logits)
    with launching_on(logits.device):
        gradient_kernel[rows, cdiv(width, chunk)](
            logits, logits.stride(0), log_sum_exps, columns, weights, out, width, on_target, on_each, chunk
        )
    return out
