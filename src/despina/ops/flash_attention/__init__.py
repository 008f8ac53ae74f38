"""Attention, forward and backward, and paged decoding."""

from despina.ops.flash_attention import attn_bias
from despina.ops.flash_attention.attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask
from despina.ops.flash_attention.functions import append_to_cache, attention, attention_backward, paged_attention
from despina.ops.flash_attention.xformers import memory_efficient_attention

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "append_to_cache",
    "attention",
    "attention_backward",
    "attn_bias",
    "memory_efficient_attention",
    "paged_attention",
]
