"""Lets PEFT merge an adapter into a weight that is quantised, or fused with others.

PEFT adds to `base_layer.weight` in place, and has no registry of other kinds of layer. So each of its layers that
takes one of ours for its base gets a `merge` and an `unmerge` that lend it an ordinary `nn.Linear` meanwhile.

A merged weight is left unquantised. What an adapter adds is mostly less than half a step of a 4-bit grid, so rounding
the sum again would return the old codes, and lose the training.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from despina.models import fusion, layers


def watch_for_adapters() -> None:
    register_module_module_registration_hook(_adopt)


def _adopt(layer: nn.Module, name: str, base: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(base, (layers.Linear, fusion.Part)) and hasattr(layer, "merged_adapters"):
        for method in ("merge", "unmerge"):
            setattr(layer, method, layers.WeakMethod(layer, functools.partial(_on_plain_base, method)))


def _on_plain_base(method: str, layer: nn.Module, *arguments: Any, **named: Any) -> None:
    original, base = getattr(type(layer), method), layer.base_layer
    if not isinstance(base, (layers.Linear, fusion.Part)) or (method == "unmerge" and not layer.merged):
        original(layer, *arguments, **named)
        return
    holder, rows = base.place() if isinstance(base, fusion.Part) else (base, slice(None))
    holder.expand()
    held = {name: each.data[rows] for name, each in holder.named_parameters(recurse=False)}
    plain = nn.Linear(base.in_features, base.out_features, bias="bias" in held, device="meta")
    for name, values in held.items():
        layers.put(plain, name, values.clone(memory_format=torch.contiguous_format))
    layer._modules["base_layer"] = plain
    try:
        original(layer, *arguments, **named)
    finally:
        layer._modules["base_layer"] = base
        for name, values in held.items():
            values.copy_(getattr(plain, name).data)
        if isinstance(base, fusion.Part):
            base.note_change()
