"""The activation of vLLM's experts, in the terms of Despina's operators."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import activation as vllm_activations
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from despina.ops import Activation

_WITHOUT_SETTINGS = {
    "gelu": Activation("geglu"),
    "gelu_tanh": Activation("geglu_tanh"),
    "swigluoai": Activation("clamped_swiglu", interleaved=True),
    "silu_no_mul": Activation("silu"),
    "gelu_no_mul": Activation("gelu"),
    "gelu_tanh_no_mul": Activation("gelu_tanh"),
    "relu2_no_mul": Activation("srelu"),
}


class ByVllm:
    """An activation that the operators lack, on vLLM's own kernel. `moe` is vLLM's description of the layer."""

    def __init__(self, moe: Any) -> None:
        self.kind, self.name = moe.activation, moe.activation.value
        self.settings: dict[str, Any] = {}
        # In vLLM 0.26 none of the activations that come here has a setting.
        if config := getattr(vllm_activations, "ApplyMoEActivationConfig", None):
            self.settings["activation_config"] = config.from_configs(moe, FUSED_MOE_UNQUANTIZED_CONFIG)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // (2 if self.kind.is_gated else 1))
        vllm_activations.apply_moe_activation(self.kind, out, x, **self.settings)
        return out


def activation_of(moe: Any) -> Activation | ByVllm:
    name = moe.activation.value
    if name == "silu":
        return Activation("swiglu", limit=moe.swiglu_limit)
    if name == "swigluoai_uninterleave":
        return Activation("swiglu", alpha=moe.swiglu_alpha, limit=moe.swiglu_limit, offset=moe.swiglu_beta)
    return _WITHOUT_SETTINGS.get(name) or ByVllm(moe)
