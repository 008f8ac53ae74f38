"""An attention back end for vLLM, on `ops.paged_attention`."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from despina import ops
from despina.ops.flash_attention.checks import MAX_HEAD_SIZE
from despina.vllm import register_attention

_FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclasses.dataclass
class Metadata:
    """The fields have vLLM's names, since its speculative decoding reads them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    causal: bool


class Builder(AttentionMetadataBuilder[Metadata]):
    # The kernel reads every length on the device, so one graph serves any mix of prompts and single tokens.
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        batch = common_attn_metadata
        table = batch.block_table_tensor
        # The batches that vLLM makes up to warm up with may be longer than any real sequence.
        if batch.max_seq_len > (capacity := table.shape[1] * self.kv_cache_spec.block_size):
            batch.seq_lens.clamp_(max=capacity)
        return Metadata(batch.num_actual_tokens, batch.query_start_loc, batch.seq_lens, table, batch.causal)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        metadata = self.build(0, common_attn_metadata)
        # The capture runs on pages that no sequence owns, and the fewer the faster.
        metadata.seq_lens.fill_(1)
        return metadata


class Impl(AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if asked := [name for name, value in others.items() if value not in (None, False, -1)]:
            raise ValueError(f"Despina's attention has no {asked[0]}, which this model needs; choose another back end")
        self.num_heads, self.head_size, self.num_kv_heads, self.scale = num_heads, head_size, num_kv_heads, float(scale)
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype, self.logits_soft_cap, self.sinks = kv_cache_dtype, logits_soft_cap or None, sinks
        self.attn_type, self.kv_sharing_target_layer_name = attn_type, kv_sharing_target_layer_name

    def _cache(self, layer: Any, kv_cache: Tensor) -> dict[str, Tensor]:
        """vLLM's cache is [pages, key heads, page size, key and value], and holds FP8 as bytes."""
        scales = {}
        if self.kv_cache_dtype in _FP8_CACHES:
            kv_cache = kv_cache.view(_FP8_CACHES[self.kv_cache_dtype])
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, -1)
        return {"k_cache": keys, "v_cache": values, **scales}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = len(slot_mapping)
        ops.append_to_cache(key[:tokens], value[:tokens], slots=slot_mapping, **self._cache(layer, kv_cache))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:
            # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        tokens = attn_metadata.num_actual_tokens
        output[:tokens] = ops.paged_attention(
            query[:tokens],
            block_table=attn_metadata.block_table,
            lengths=attn_metadata.seq_lens,
            query_offsets=attn_metadata.query_start_loc,
            causal=attn_metadata.causal,
            scale=self.scale,
            window=self.sliding_window,
            alibi_slopes=self.alibi_slopes,
            sinks=self.sinks,
            softcap=self.logits_soft_cap,
            **self._cache(layer, kv_cache),
        )
        return output


class Backend(AttentionBackend):
    """Causal attention of decoders. vLLM refuses a model that needs anything which is not declared here."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return register_attention().name

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @staticmethod
    def get_kv_cache_shape(*arguments: Any, **keywords: Any) -> tuple[int, ...]:
        """Only vLLM 0.26 asks for this and the next. The cache is laid out as for its Triton attention."""
        return TritonAttentionBackend.get_kv_cache_shape(*arguments, **keywords)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return TritonAttentionBackend.get_kv_cache_stride_order(include_num_layers_dimension)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
