"""What is served, and how transformers' scheduler is set up for it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn
from transformers import ContinuousBatchingConfig, GenerationConfig

from despina.models import attention
from despina.models.errors import ModelError
from despina.models.loading import load

_BATCH_TOKENS = 2048
# A batch is padded to multiples of these, and each padded size gets a CUDA graph.
_QUERY_PADDING = 16
_KEY_PADDING = 16384 if attention.HANDS_OVER_PAGES else 2048


@dataclasses.dataclass(frozen=True)
class Options:
    """`name` is the model's name in requests, and `cache_share` the KV cache's share of the free memory."""

    name: str
    folder: Path
    weights: str | None
    device: str
    context: int
    max_requests: int
    cache_share: float

    def load(self) -> nn.Module:
        model = load(self.folder, self.weights, device=self.device)
        if reason := attention.why_not(model):
            raise ModelError(f"{self.name} cannot be served with a paged cache, because {reason}")
        blocks = [module for module in model.modules() if isinstance(module, attention.SelfAttention)]
        if blocks and all(block.sliding_window is None for block in blocks):
            # The scheduler would apply a window that the configuration names and the model never uses.
            model.config.sliding_window = None
        # The scheduler filters by a setting only if its first value is not the neutral one. Each request has its own.
        model.generation_config = GenerationConfig(
            do_sample=True, temperature=0.5, top_k=1, top_p=0.5, eos_token_id=model.generation_config.eos_token_id
        )
        return model

    def batching(self) -> ContinuousBatchingConfig:
        graphs: dict[str, Any] = {"use_cuda_graph": False}
        if self.device != "cpu":
            padding = {"q_padding_interval_size": _QUERY_PADDING, "kv_padding_interval_size": _KEY_PADDING}
            graphs = {"use_cuda_graph": True, **padding}
        return ContinuousBatchingConfig(
            max_batch_tokens=_BATCH_TOKENS,
            max_requests_per_batch=self.max_requests,
            max_memory_percent=self.cache_share,
            per_request_processors=True,
            **graphs,
        )
