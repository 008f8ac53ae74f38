"""What in a model runs on Despina's operators, what does not, and the memory of its weights."""

from __future__ import annotations

import collections
import dataclasses
import math
import re

from torch import nn

from despina.models import attention, fusion, layers, obstacles


@dataclasses.dataclass(frozen=True)
class Report:
    """`replaced` says what each module has become, and `left` why another was not replaced.

    `bytes_before` is what the weights would take if none were quantised.
    """

    replaced: dict[str, str]
    left: dict[str, str]
    bytes_before: int
    bytes_after: int

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after

    def __str__(self) -> str:
        share = self.bytes_saved / max(self.bytes_before, 1)
        sizes = f"{size_text(self.bytes_before)} -> {size_text(self.bytes_after)}"
        memory = f"Weights: {sizes}, {size_text(self.bytes_saved)} ({share:.0%}) saved"
        return "\n".join([*_section("Replaced", self.replaced), *_section("Left", self.left), memory])

    __repr__ = __str__


def unwrapped(model: nn.Module) -> nn.Module:
    """The transformers model inside a `PeftModel`, which holds the adapters' layers."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def note_unquantized(model: nn.Module, reasons: dict[str, str]) -> None:
    """Keeps for the report why some weights were not quantised, which the model no longer shows afterwards."""
    model._despina_unquantized = {name: f"not quantised, since {reason}" for name, reason in reasons.items()}


def report(model: nn.Module) -> Report:
    """Describes a model as it stands."""
    model = unwrapped(model)
    replaced, left = {}, dict(getattr(model, "_despina_unquantized", {}))
    reasons, pinned = obstacles.modules_to_leave(model), obstacles.pinned_parameters(model)
    fuses = attention.is_fused_family(model)
    before = after = sum(parameter.nbytes for parameter in model.parameters())
    for name, module in model.named_modules():
        if isinstance(module, (layers.Layer, attention.SelfAttention)):
            replaced[name] = module.describe()
        elif fuses and fusion.parts_of(module) and (reason := fusion.why_not(module, pinned)):
            left[name] = f"not fused, since {reason}"
        elif next(module.parameters(recurse=False), None) is not None:
            left[name] = reasons.get(name) or _reason(module)
        for weight in module.quantized().values() if isinstance(module, layers.Layer) else ():
            before += math.prod(weight.shape) * weight.dtype.itemsize
            after += weight.nbytes
    if attention.NAME not in model.config._attn_implementation:
        left["attention"] = attention.why_not(model) or f"the model is set to {model.config._attn_implementation!r}"
    elif not any(isinstance(module, attention.SelfAttention) for module in model.modules()):
        replaced["attention"] = "in every layer"
    return Report(replaced, left, before, after)


def size_text(count: int) -> str:
    unit, size = next(
        (unit, size) for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= size or unit == "kB"
    )
    return f"{count / size:.{2 if unit == 'GB' else 0}f} {unit}"


def _reason(module: nn.Module) -> str:
    kind = type(module).__name__
    if isinstance(module, nn.Embedding):
        return "a look-up table"
    if "Router" in kind:
        return "a router, which is tiny and decides which experts run"
    return f"no operator equals a {kind}"


def _section(title: str, entries: dict[str, str]) -> list[str]:
    """Layers that differ only in their numbers share a line."""
    counts = collections.Counter((re.sub(r"\.\d+(?=\.|$)", ".*", name), text) for name, text in entries.items())
    width = max((len(name) for name, _ in counts), default=0)
    lines = [f"  {count:4} x {name:{width}}  {text}" for (name, text), count in counts.items()]
    return [title, *lines] if lines else []
