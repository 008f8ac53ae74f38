"""What a user or a library has attached to a module, which a replacement would drop."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers.pytorch_utils import Conv1D

from despina.models import inspection, layers


def _is_recorder(hook: Callable[..., Any]) -> bool:
    """transformers collects hidden states and router logits with hooks, which stay once it has been asked for any."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def why_customised(module: nn.Module) -> str | None:
    """Why a call of this module may do more than its class's `forward`."""
    calls = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    if not all(_is_recorder(hook) for hooks in calls for hook in hooks.values()):
        return "it has a hook"
    forward = vars(module).get("forward")
    # accelerate wraps `forward` to move the inputs of a model that is spread over several devices.
    if type(getattr(module, "_hf_hook", None)) is AlignDevicesHook:
        forward = module._old_forward
    function = getattr(forward, "__func__", None)
    # transformers may itself put a kernel from the Hub in a layer's place, which computes what the class does.
    is_from_hub = "_kernel_repo" in vars(module) and getattr(function, "__qualname__", "").endswith(".forward")
    if forward is not None and function is not type(module).forward and not is_from_hub:
        return "its `forward` has been replaced"
    return None


def why_irreplaceable(module: nn.Module) -> str | None:
    """Why no other module can stand for this one, whatever its class computes."""
    if reason := why_customised(module):
        return reason
    saving = module._state_dict_pre_hooks, module._state_dict_hooks
    if any(saving) or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        return "it has a hook on its `state_dict`"
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) is not nn.Parameter:
            return f"its {name} is a {type(parameter).__name__}"
    if buffer := next((name for name, _ in module.named_buffers(recurse=False) if name != "columns"), None):
        return f"it has the buffer `{buffer}`"
    return None


def modules_to_leave(model: nn.Module) -> dict[str, str]:
    """The modules that stay as they are, by name, with the reasons. The modules inside them may still be replaced."""
    adapters, read, pinned = adapter_parts(model), read_as_tensors(model), pinned_parameters(model)
    reasons = {}
    for name, module in model.named_modules():
        # Our layers hold a weight as [..., out, in], so theirs would be another parameter.
        is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        if isinstance(module, layers.Layer):
            continue
        if reason := why_irreplaceable(module) or _why_gate_customised(module):
            reasons[name] = reason
        elif name in adapters and not (name.endswith(".base_layer") and type(module) is nn.Linear):
            reasons[name] = "it belongs to an adapter"
        elif is_transposed and (name in read or any(id(each) in pinned for each in module.parameters())):
            reasons[name] = "its weight is used elsewhere, or has a hook"
    return reasons


def _why_gate_customised(module: nn.Module) -> str | None:
    """Our experts apply the activation themselves, and call no module for it."""
    inner = module.children() if hasattr(module, "_apply_gate") else ()
    return "its activation has a hook" if any(why_customised(child) for child in inner) else None


def hand_over(old: nn.Module, new: nn.Module) -> None:
    """Gives a replacement the hooks that `why_customised` lets pass."""
    for hook in old._forward_hooks.values():
        new.register_forward_hook(hook)
    if hook := getattr(old, "_hf_hook", None):
        add_hook_to_module(new, hook)


def pinned_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters that no copy can stand for: those that are tied to another, or have a hook.

    An adapter that trains biases saves them by their names, so with one they all count.
    """
    held = [parameter for module in model.modules() for parameter in module.parameters(recurse=False)]
    tied = {key for key, count in collections.Counter(map(id, held)).items() if count > 1}
    pinned = tied | {id(parameter) for parameter in held if has_hook(parameter)}
    if any(getattr(config, "bias", "none") != "none" for config in getattr(model, "peft_config", {}).values()):
        pinned |= {id(parameter) for name, parameter in model.named_parameters() if name.endswith("bias")}
    return pinned


def has_hook(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def adapter_parts(model: nn.Module) -> dict[str, nn.Module]:
    """Each module that a layer of PEFT holds, by name, with that layer."""
    parts: dict[str, nn.Module] = {}
    for name, layer in model.named_modules():
        if _is_peft(type(layer)):
            parts |= {inner: layer for inner, _ in layer.named_modules(prefix=name) if inner != name}
    return parts


def read_as_tensors(model: nn.Module) -> set[str]:
    """The names of the modules whose `weight` some other module may use as a tensor."""
    # Which of PEFT's layers use the weight that they wrap depends on their settings, and `slots` decides it.
    kinds = {kind for kind in map(type, model.modules()) if not _is_peft(kind)}
    read_by = {kind: inspection.weights_read_by(kind) for kind in kinds}
    names = set()
    for name, module in model.named_modules():
        if read := read_by.get(type(module), set()):
            names |= {inner for inner, _ in module.named_modules(prefix=name) if inner.rpartition(".")[2] in read}
        if inspection.ANY_LAYER in read:
            names |= set(_own_layers(module, name))
    return names | {f"{name}.base_layer" for name in names}


def _is_peft(kind: type) -> bool:
    return kind.__module__.startswith("peft.")


def _own_layers(module: nn.Module, name: str) -> Iterator[str]:
    for own, child in module.named_children():
        yield (inner := f"{name}.{own}" if name else own)
        if isinstance(child, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
            yield from _own_layers(child, inner)
