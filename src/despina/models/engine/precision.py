"""Which activations are rounded to FP8 before their matmul, whether the KV cache is, and with what scales."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from despina import ops
from despina.models import fusion, layers
from despina.models.checkpoints.calibration import Calibration
from despina.models.errors import ModelError
from despina.ops import QuantizedTensor
from despina.ops.device import device_info
from despina.ops.quantization.formats import Scheme, scheme_of

CHOICES = ("auto", "fp8", "model")
_FUSED_FROM = {"qkv_proj": fusion.ATTENTION_PARTS, "gate_up_proj": fusion.MLP_PARTS}
# The formats that `ops.linear` multiplies by FP8 activations.
_WEIGHT_BITS = {"fp8": 8, "fp8_block": 8, "mxfp4": 4, "nvfp4": 4, "int4": 4}


class Rounding(NamedTuple):
    """Of a layer's input: its format, if it is rounded, and its scale, if that is static."""

    scheme: Scheme | None = None
    scale: torch.Tensor | None = None


def check_choices(**choices: str) -> None:
    for name, choice in choices.items():
        if choice not in CHOICES:
            raise ModelError(f"`{name}` is {choice!r}; choose from {', '.join(CHOICES)}")


class Precision:
    """Each choice is "fp8", "model" for the model's own dtype, or "auto" for what its checkpoint asks."""

    def __init__(self, model: nn.Module, activations: str, kv_cache: str) -> None:
        check_choices(activations=activations, kv_cache=kv_cache)
        self._calibration: Calibration = getattr(model, "calibration", Calibration())
        self._device = model.device
        is_fp8_cache = kv_cache == "fp8" or (kv_cache == "auto" and self._calibration.fp8_kv_cache)
        self.cache_dtype = torch.float8_e4m3fn if is_fp8_cache else model.dtype
        self.inputs: dict[nn.Module, Rounding] = {}
        # Without FP8 tensor cores the rounding would cost both accuracy and time.
        gpu = device_info(model.device)
        follows_checkpoint = activations == "auto" and gpu is not None and gpu.target.has("fp8")
        for name, module in model.named_modules():
            if (format := _weight_format(module)) not in _WEIGHT_BITS or module is model.get_output_embeddings():
                continue
            is_asked = _WEIGHT_BITS[format] in self._calibration.fp8_activations
            # Experts decode faster with 16-bit inputs, which are only more exact.
            if activations == "fp8" or (follows_checkpoint and is_asked and isinstance(module, layers.Projection)):
                self.inputs[module] = self._rounding(name, format, is_asked)
        if activations == "fp8" and not self.inputs:
            raise ModelError("FP8 activations need weights in fp8, fp8_block or 4 bits; choose `weights` (--weights)")

    def _rounding(self, name: str, weight_format: str, is_asked: bool) -> Rounding:
        if weight_format == "fp8_block":
            return Rounding(scheme_of("fp8_block", block=(1, 128)))
        parent, _, own = name.rpartition(".")
        names = [name, *(f"{parent}.{part}" for part in _FUSED_FROM.get(own, ()))]
        scales = [self._calibration.scales.get(f"{each}.input_scale") for each in names]
        static = [scale.max() for scale in scales if scale is not None]
        # Where the checkpoint does not ask for FP8, such a scale is for activations in another format.
        if static and is_asked:
            return Rounding(scheme_of("fp8"), max(static).to(self._device))
        return Rounding(scheme_of("fp8", per="row"))

    def cache_scales(self, name: str, heads: int) -> list[torch.Tensor | None]:
        """Of the keys and of the values in the attention block `name`, for each head. None stands for 1."""
        found: list[torch.Tensor | None] = []
        for own in "kv":
            names = f"{name}.{own}_scale", f"{name}.{own}_proj.{own}_scale", f"{name}.kv_scale"
            scale = next((self._calibration.scales[each] for each in names if each in self._calibration.scales), None)
            if scale is None or self.cache_dtype.itemsize > 1 or not self._calibration.fp8_kv_cache:
                found.append(None)
            elif scale.numel() in (1, heads):
                found.append(scale.flatten().expand(heads).to(self._device).contiguous())
            else:
                raise ModelError(
                    f"{names[0]} has {scale.numel()} scales for {heads} heads; choose kv_cache='model' (--kv-cache)"
                )
        return found

    def rounding_for(self, layer: nn.Module | None) -> Rounding:
        """What the kernel that makes a layer's input may do for it. One that reorders its input rounds it itself."""
        return (
            self.inputs.get(layer, Rounding())
            if isinstance(layer, layers.Projection) and layer.columns is None
            else Rounding()
        )

    def options(self, layer: nn.Module, x: torch.Tensor | QuantizedTensor) -> dict[str, Any]:
        """Those of `ops.linear` for a `Projection`, whose input may have been rounded already."""
        if layer not in self.inputs:
            return {}
        scale = self.inputs[layer].scale if isinstance(x, torch.Tensor) else None
        return {"activation_format": "fp8", "activation_scale": scale}

    def expert_options(self, layer: nn.Module) -> dict[str, Any]:
        scheme = self.inputs.get(layer, Rounding()).scheme
        return {"activation_format": scheme.format} if scheme else {}

    def linear(self, layer: nn.Module, x: Any, **fused: Any) -> torch.Tensor:
        """`layer(x)` for a `Projection` in `inputs`."""
        x = x if layer.columns is None else x.index_select(-1, layer.columns)
        return ops.linear(x, layer.weight, layer.bias, **self.options(layer, x), **fused)


def _weight_format(module: nn.Module) -> str:
    weights = module.quantized().values() if isinstance(module, (layers.Projection, layers.Experts)) else ()
    return next((weight.format for weight in weights), "")
