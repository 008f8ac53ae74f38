"""`memory_efficient_attention`, with xFormers' arguments."""

from __future__ import annotations

from typing import Any

import torch

from despina.ops.checks import OperandError, check_shape, check_tensor
from despina.ops.flash_attention.attn_bias import AttentionBias, PackedMask
from despina.ops.flash_attention.functions import attention


def memory_efficient_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: torch.Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: None = None,
    output_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Attention on [batch, tokens, heads, dim], [batch, tokens, dim] or [batch, tokens, groups, heads, dim].

    `attn_bias` is a tensor to add to the scores, or one of the classes of `ops.attn_bias`. `p` is the dropout.
    """
    if op is not None:
        raise OperandError("`op` chooses among xFormers' own kernels, and Despina has one set; leave it out")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.dim() != query.dim() or tensor.dim() not in (3, 4, 5):
            raise OperandError(
                f"`{name}` has shape {list(tensor.shape)}; all three inputs must be [batch, tokens, heads, dim], "
                "or all [batch, tokens, dim], or all [batch, tokens, groups, heads, dim]"
            )
    keywords = _keywords(attn_bias, query, key)
    q, k, v, bias = query, key, value, keywords.get("bias")
    if query.dim() == 3:
        q, k, v = query[:, :, None], key[:, :, None], value[:, :, None]
        keywords["bias"] = bias[:, None] if bias is not None and bias.dim() == 3 else bias
    elif query.dim() == 5:
        check_shape("key", key.shape, (None, None, query.shape[2], None, None), "[batch, tokens, groups, heads, dim]")
        if key.stride(3) == 0 and value.stride(3) == 0:
            k, v = key[:, :, :, :1], value[:, :, :, :1]
        q, k, v = q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3)
        keywords["bias"] = None if bias is None else _with_one_head_axis(bias, query)
    out = attention(q, k, v, scale=scale, dropout=p, **keywords)
    return out.view(*query.shape[:-1], value.shape[-1]).to(output_dtype or out.dtype)


def _keywords(attn_bias: torch.Tensor | AttentionBias | None, query: torch.Tensor, key: torch.Tensor) -> dict[str, Any]:
    if isinstance(attn_bias, PackedMask):
        attn_bias.check_tokens(query.shape[1], key.shape[1])
    if isinstance(attn_bias, AttentionBias):
        return attn_bias.keywords(query.device)
    if attn_bias is not None and not isinstance(attn_bias, torch.Tensor):
        raise OperandError(
            f"`attn_bias` is a {type(attn_bias).__name__}, and must be a tensor or come from `despina.ops.attn_bias`"
        )
    return {"bias": attn_bias}


def _with_one_head_axis(bias: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    bias = bias[(None,) * (5 - bias.dim())]
    shared = bias.shape[1] == 1 and bias.shape[2] == 1
    return (bias if shared else bias.expand(-1, *query.shape[2:4], -1, -1)).flatten(1, 2)
