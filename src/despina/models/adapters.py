"""Lends PEFT a quantised or fused weight as a tensor: to merge into, or for a method that reads it, such as DoRA.

PEFT uses `base_layer.weight` directly, and has no registry of other kinds of layer. So when one of its layers takes one
of ours for its base, the methods that need the weight are wrapped, and see an ordinary `nn.Linear` while they run.

A weight that PEFT has changed is left unquantised. What an adapter adds is mostly less than half a step of a 4-bit
grid, so rounding the sum again would return the old codes, and lose the training.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from despina.models import fusion, layers
from despina.models.errors import ModelError

# The values of LoRA's `init_lora_weights` that do not look at the weight.
_RANDOM_STARTS = (True, False, "gaussian")


def watch_for_adapters() -> None:
    register_module_module_registration_hook(_adopt)


def _adopt(layer: nn.Module, name: str, base: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(base, (layers.Linear, fusion.Part)) and hasattr(layer, "merged_adapters"):
        for method in ("merge", "unmerge"):
            setattr(layer, method, layers.WeakMethod(layer, functools.partial(_changing_the_weight, method)))
        layer.update_layer = layers.WeakMethod(layer, _update_layer)


class _Lent(nn.Linear):
    """Holds a copy of a layer's values, and leaves the multiplying to that layer."""

    def __init__(self, base: layers.Linear | fusion.Part) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.forward = base.__call__
        self.holder_and_rows = base.place() if isinstance(base, fusion.Part) else (base, slice(None))
        for name, values in self.originals().items():
            layers.put(self, name, values.clone(memory_format=torch.contiguous_format))

    def originals(self) -> dict[str, torch.Tensor]:
        """Views of the layer's own parameters, unless it is quantised."""
        holder, rows = self.holder_and_rows
        held = {"weight": holder.values(), "bias": holder.bias}
        return {name: values.data[rows] for name, values in held.items() if values is not None}

    def write_back(self) -> None:
        if not all(torch.equal(getattr(self, name), values) for name, values in self.originals().items()):
            self.holder_and_rows[0].expand()
            for name, values in self.originals().items():
                values.copy_(getattr(self, name).data)


@contextlib.contextmanager
def _lending(layer: nn.Module, may_change: bool) -> Iterator[None]:
    base = layer.base_layer
    if not isinstance(base, fusion.Part) and not (isinstance(base, layers.Linear) and base.quantized()):
        yield
        return
    layer._modules["base_layer"] = lent = _Lent(base)
    try:
        yield
    finally:
        layer._modules["base_layer"] = base
        if may_change:
            lent.write_back()
            if isinstance(base, fusion.Part):
                base.note_change()


def _changing_the_weight(method: str, layer: nn.Module, *arguments: Any, **named: Any) -> Any:
    with _lending(layer, may_change=True):
        return getattr(type(layer), method)(layer, *arguments, **named)


def _update_layer(layer: nn.Module, *arguments: Any, **named: Any) -> Any:
    """Adds an adapter. PiSSA and its kin take their first values out of the weight, and DoRA reads it in every call."""
    config = named.get("config")
    if (bias := getattr(config, "bias", "none")) != "none":
        raise ModelError(
            f"an optimised model takes no adapter with bias={bias!r}: its fused biases have other names than "
            "the original's, so PEFT would drop them between the two. Use bias='none', or add it before `optimize`"
        )
    if getattr(config, "use_dora", False):
        layer.forward = layers.WeakMethod(layer, _forward_with_the_weight)
    elif getattr(config, "init_lora_weights", True) in _RANDOM_STARTS:
        return type(layer).update_layer(layer, *arguments, **named)
    return _changing_the_weight("update_layer", layer, *arguments, **named)


def _forward_with_the_weight(layer: nn.Module, *arguments: Any, **named: Any) -> Any:
    is_applied = not (layer.disable_adapters or layer.merged)
    with _lending(layer, may_change=False) if is_applied else contextlib.nullcontext():
        return type(layer).forward(layer, *arguments, **named)
