"""Routing and sorting in PyTorch, for the CPU. There the experts themselves are two calls of `linear`."""

from __future__ import annotations

import torch
from torch import Tensor


def route(logits: Tensor, indices: Tensor, weights: Tensor, renormalize: bool) -> None:
    top_k = indices.shape[-1]
    scores, order = logits.float().sort(dim=-1, descending=True, stable=True)
    indices.copy_(order[..., :top_k])
    weights.copy_((scores[..., :top_k] if renormalize else scores).softmax(-1)[..., :top_k])


def route_backward(
    logits: Tensor, indices: Tensor, weights: Tensor, gradient: Tensor, out: Tensor, renormalize: bool
) -> None:
    """That of a softmax p: `p * g - p * sum(p * g)`, where g is zero for the experts that were not chosen."""
    zeros, places = logits.new_zeros(logits.shape, dtype=torch.float32), indices.long()
    weighted = zeros.scatter(-1, places, weights * gradient)
    shares = zeros.scatter(-1, places, weights) if renormalize else logits.float().softmax(-1)
    out.copy_(weighted - shares * weighted.sum(-1, keepdim=True))


def sort_by_expert(indices: Tensor, experts: int, tokens: Tensor, order: Tensor, offsets: Tensor) -> None:
    flat = indices.flatten()
    real = ((flat >= 0) & (flat < experts)).nonzero()[:, 0]
    chosen = real[flat[real].argsort(stable=True)]
    tokens[: len(chosen)] = chosen // max(1, indices.shape[-1])
    order[: len(chosen)] = chosen
    offsets[1:] = flat[real].bincount(minlength=experts).cumsum(0)
