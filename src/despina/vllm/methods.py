"""Chooses who runs each layer of vLLM's model."""

from __future__ import annotations

import fnmatch
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from despina.models.errors import CheckpointError
from despina.models.weights import ROUTERS
from despina.vllm.config import Config
from despina.vllm.experts import DespinaExpertsMethod
from despina.vllm.linear import DespinaLinearMethod
from despina.vllm.loading import Loading

# Never quantised at load: the routers, and the encoders of images and sound, which run once for a request.
_KEPT = (*ROUTERS, "visual", "vision*", "audio*", "*projector")


def method_for(config: Config, layer: torch.nn.Module, prefix: str) -> Any:
    """None leaves the layer to vLLM."""
    checkpoint = config.checkpoint
    is_kept = any(fnmatch.filter(prefix.split("."), pattern) for pattern in _KEPT)
    format = None if is_kept else checkpoint.format
    parent, dot, own = prefix.rpartition(".")
    stored_as = [parent + dot + each for each in config.packed_modules_mapping.get(own, [own])]

    if isinstance(layer, RoutedExperts):
        return DespinaExpertsMethod(layer.moe_config, _loading(config, prefix, format))
    if isinstance(layer, LinearBase):
        if format is None and (checkpoint.is_dense(stored_as) or checkpoint.is_dense([prefix])):
            return UnquantizedLinearMethod()
        return DespinaLinearMethod(_loading(config, prefix, format))
    if isinstance(layer, VocabParallelEmbedding) and checkpoint.is_quantized(prefix):
        if isinstance(layer, ParallelLMHead):
            return DespinaLinearMethod(_loading(config, prefix, None))
        raise CheckpointError(f"{prefix} is quantised, and the plugin takes embeddings only in 16 bits")
    if isinstance(layer, (Attention, MLAAttention)) and checkpoint.has_cache_scales:
        return BaseKVCacheMethod(config) if layer.kv_cache_dtype.startswith("fp8") else None
    return None


def _loading(config: Config, prefix: str, format: str | None) -> Loading:
    is_dummy = get_current_vllm_config().load_config.load_format == "dummy"
    config.checkpoint.check_readable(is_dummy)
    return Loading(config.checkpoint, prefix, format, is_dummy)
