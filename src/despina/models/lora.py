"""Computes PEFT's LoRA layers together with the matmul that they adapt.

PEFT calls each projection on its own, then widens, scales and adds full-size tensors. Here the adapters of all the
projections in one fused weight are two thin matmuls, whose result the fused matmul adds as it stores its own:

    [q | k | v] = x @ W.T + (x @ cat(Aq, Ak, Av).T) @ block_diag(Bq, Bk, Bv).T

The thin matmuls are PyTorch's, as in PEFT, and take the dtype of the large one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from despina.models import layers

_PLAIN_LORA = "peft.tuners.lora.layer", "Linear"


class Update(NamedTuple):
    """One adapter adds `dropout(x) @ a.T @ b.T * scaling`."""

    a: torch.Tensor
    b: torch.Tensor
    scaling: float
    dropout: nn.Module | None


class Adapted(NamedTuple):
    base: nn.Module
    updates: list[Update]


def taken_apart(module: nn.Module) -> Adapted:
    """Anything but a plain LoRA layer, such as one with a hook, a variant or a bias, counts as its own base."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != _PLAIN_LORA or not layers.is_untouched(module, kind):
        return Adapted(module, [])
    if module.lora_variant or module.merged:
        return Adapted(module, [])
    updates = []
    for name in () if module.disable_adapters else module.active_adapters:
        if name not in module.lora_A:
            continue
        a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
        if not (_is_plain(a) and _is_plain(b)):
            return Adapted(module, [])
        is_off = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
        updates.append(Update(a.weight, b.weight, module.scaling[name], None if is_off else dropout))
    return Adapted(module.base_layer, updates)


def _is_plain(factor: nn.Module) -> bool:
    return layers.is_untouched(factor, nn.Linear) and factor.bias is None and type(factor.weight) is nn.Parameter


def low_rank(x: torch.Tensor, projections: Sequence[Adapted], interleaved: bool = False) -> torch.Tensor:
    """What the adapters add to these projections' outputs, which lie in runs or take turns."""
    (x,) = layers.autocast(x)
    updates = [update for each in projections for update in each.updates]
    if any(update.dropout for update in updates):
        # Each adapter draws its own mask.
        inputs = [update.dropout(x) if update.dropout else x for update in updates]
        thin = torch.cat([functional.linear(each, update.a.to(x.dtype)) for each, update in zip(inputs, updates)], -1)
    else:
        thin = functional.linear(x, _side_by_side([update.a for update in updates], 0).to(x.dtype))
    blocks = [
        _side_by_side([update.b * update.scaling for update in each.updates], 1)
        if each.updates
        else updates[0].b.new_empty(each.base.out_features, 0)
        for each in projections
    ]
    b = (blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)).to(x.dtype)
    if interleaved:
        b = b.unflatten(0, (len(blocks), -1)).transpose(0, 1).flatten(0, 1)
    return functional.linear(thin, b)


def _side_by_side(matrices: list[torch.Tensor], axis: int) -> torch.Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices, axis)


def call(module: nn.Module, x: torch.Tensor, **fused: Any) -> torch.Tensor:
    """`module(x, **fused)`, for a projection that PEFT may have wrapped."""
    adapted = taken_apart(module)
    if fused or not adapted.updates or not layers.is_untouched(adapted.base, layers.Linear):
        return module(x, **fused)
    return adapted.base(x, residual=low_rank(x, [adapted]))
