"""Operators called eagerly on a few tokens, where a call takes as long as the host needs to make it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from despina import ops
from despina.bench.operators.case import Case, device_for

_TOKENS, _HEADS, _HEAD_SIZE = 4, 8, 64
# Despina's call, and PyTorch's.
Calls = tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]


def _linear(new: Callable[..., torch.Tensor], width: int, format: str | None = None) -> Calls:
    x, weight = new(_TOKENS, width), new(width, width)
    ours = weight if format is None else ops.quantize(weight, format)
    weight = weight if format is None else ours.dequantize()
    return lambda: ops.linear(x, ours), lambda: functional.linear(x, weight)


def _rms_norm(new: Callable[..., torch.Tensor], width: int) -> Calls:
    x, weight = new(_TOKENS, width), new(width)
    return lambda: ops.rms_norm(x, weight, 1e-5), lambda: functional.rms_norm(x, (width,), weight, 1e-5)


def _attention(new: Callable[..., torch.Tensor], width: int) -> Calls:
    """PyTorch has its order of axes ready. Despina's time includes a view that puts the result in that order."""
    q, k, v = (new(1, width // 8, _HEADS, _HEAD_SIZE) for _ in range(3))
    queries, keys, values = (x.transpose(1, 2) for x in (q, k, v))
    return (
        lambda: ops.attention(q, k, v, causal=True).transpose(1, 2),
        lambda: functional.scaled_dot_product_attention(queries, keys, values, is_causal=True),
    )


def call(build: Callable[..., Calls], requires_grad: bool, small: bool) -> Case:
    """With `requires_grad`, each call is a forward pass that autograd records."""

    def new(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device_for(small), dtype=torch.bfloat16, requires_grad=requires_grad)

    ours, theirs = build(new, 64 if small else 1024)
    return Case(lambda _: ours(), theirs, 0.02, {"PyTorch": lambda _: theirs()}, graphed=False)


CASES = {
    "linear": functools.partial(call, _linear, False),
    "linear, NVFP4 weights against BF16": functools.partial(call, functools.partial(_linear, format="nvfp4"), False),
    "rms_norm": functools.partial(call, _rms_norm, False),
    "attention": functools.partial(call, _attention, False),
    "linear, in autograd": functools.partial(call, _linear, True),
    "rms_norm, in autograd": functools.partial(call, _rms_norm, True),
    "attention, in autograd": functools.partial(call, _attention, True),
}
