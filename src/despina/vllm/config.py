"""What `--quantization despina` and `--quantization despina_FORMAT` stand for: which layers Despina takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from despina.vllm.checkpoint import Checkpoint


class Config(QuantizationConfig):
    """Quantised weights are multiplied as they are stored. The others are quantised to `format`.

    Without a `format` they stay as they are, unless the checkpoint has nothing else; then they become FP8.
    """

    format: ClassVar[str | None] = None
    checkpoint: Checkpoint

    @classmethod
    def get_name(cls) -> str:
        return f"despina_{cls.format}" if cls.format else "despina"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Config:
        """vLLM has edited these settings, and they are not all of them. `maybe_update_config` reads the files."""
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, **_: Any) -> str | None:
        return user_quant if user_quant == cls.get_name() else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from despina.vllm.checkpoint import Checkpoint

        self.checkpoint = Checkpoint(model_name, revision, self.format)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.checkpoint.rename(hf_to_vllm_mapper.apply_list)

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """vLLM's own drops GPTQ's `g_idx`, without which a weight in activation order is wrong."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from despina.vllm.methods import method_for

        return method_for(self, layer, prefix)


# vLLM pickles a config for its workers, so each format needs a class that can be found by name.
class Fp8(Config):
    format = "fp8"


class Fp8Block(Config):
    format = "fp8_block"


class Mxfp8(Config):
    format = "mxfp8"


class Mxfp4(Config):
    format = "mxfp4"


class Nvfp4(Config):
    format = "nvfp4"


class Int4(Config):
    format = "int4"


CONFIGS = (Config, Fp8, Fp8Block, Mxfp8, Mxfp4, Nvfp4, Int4)
