"""`paged_attention` and `append_to_cache`: the arguments of the two operators on a KV cache."""

from __future__ import annotations

from typing import Any

import torch

from despina.ops.checks import FLOATS, INDICES, OperandError, check_shape, check_tensor, common_device
from despina.ops.flash_attention import arguments, operators
from despina.ops.flash_attention.problem import FP8, Problem

_PUBLIC_NAMES = {
    "k": "k_cache",
    "v": "v_cache",
    "table": "block_table",
    "key_lengths": "lengths",
    "key_offsets": "table_offsets",
}


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    lengths: torch.Tensor | None,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: arguments.Window | None = None,
    mask: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    softcap: float | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
    query_offsets: torch.Tensor | None = None,
    table_offsets: torch.Tensor | None = None,
    splits: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of each sequence's newest tokens, `q`, to caches of [pages, page size, key heads, dim], read in place.

    `q` is [sequences, tokens, heads, dim], or with `query_offsets` [tokens, heads, dim]. `block_table` lists the pages
    of each sequence: in its rows, or end to end in one vector that `table_offsets` divides. Without a table, sequence
    i has page i. `lengths` count the keys, those of `q`'s own tokens included; None means that every page is full.

    `k_scale` and `v_scale` dequantise an FP8 cache. `splits` programs share the keys of each sequence. The other
    arguments are `attention`'s. There is no gradient.
    """
    queries = arguments.as_batch("q", q, FLOATS, packed=query_offsets is not None)
    _check_caches(k_cache, v_cache, q.dtype)
    arguments.check_heads(queries, k_cache, v_cache, "k_cache", "v_cache")
    left, right = arguments.reach(causal, window)
    problem = Problem(queries, k_cache, v_cache, query_offsets=arguments.offsets("query_offsets", query_offsets, None))
    sequences = problem.sequences
    _check_table(block_table, k_cache, sequences, flat=table_offsets is not None)
    if mask is not None and query_offsets is not None:
        raise OperandError("a `mask` needs `q` as [sequences, tokens, heads, dim]; leave out `query_offsets`")
    if block_table is None and query_offsets is not None:
        block_table = torch.arange(sequences, dtype=torch.int32, device=q.device)[:, None]
    problem = problem._replace(
        sinks=sinks,
        mask=mask,
        slopes=alibi_slopes,
        key_offsets=arguments.offsets("table_offsets", table_offsets, sequences),
        key_lengths=arguments.one_for_each("lengths", lengths, sequences, "[sequences]"),
        table=block_table,
        k_scale=arguments.cache_scale("k_scale", k_scale, k_cache),
        v_scale=arguments.cache_scale("v_scale", v_scale, v_cache),
        scale=scale,
        left=left,
        right=right,
        softcap=softcap,
        splits=splits,
        dtype=q.dtype,
    )
    problem = arguments.completed(problem)
    arguments.check_devices(problem, **_PUBLIC_NAMES)
    out, lse = operators.attend(problem, paged=True)
    if q.dim() == 3:
        out, lse = out[0], lse[0]
    return (out, lse) if return_lse else out


def append_to_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None = None,
    lengths: torch.Tensor | None = None,
    *,
    slots: torch.Tensor | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
) -> None:
    """Writes new keys and values, [sequences, tokens, key heads, dim], into their caches.

    They follow the `lengths` tokens that each sequence had before, which this leaves for the caller to advance. Or
    `slots` gives `page * page size + position` for each token, and then the sequence axis is optional. A token whose
    place is negative or beyond the cache is skipped. An FP8 cache receives `k / k_scale`, saturated.
    """
    if (slots is None) == (lengths is None) or (slots is not None and block_table is not None):
        raise OperandError("give either `slots`, or `lengths` with an optional `block_table`, to say where tokens go")
    keys, values = (
        arguments.as_batch(name, x, FLOATS, packed=slots is not None and getattr(x, "ndim", 4) == 3)
        for name, x in (("k", k), ("v", v))
    )
    _check_caches(k_cache, v_cache, None)
    check_shape("v_cache", v_cache.shape, (*k_cache.shape[:3], None), "like `k_cache` on all but the last axis")
    check_shape("k", keys.shape, (None, None, *k_cache.shape[2:]), "tokens with the heads and dim of `k_cache`")
    check_shape("v", values.shape, (*keys.shape[:2], *v_cache.shape[2:]), "`k`'s tokens with the heads of `v_cache`")
    if slots is None:
        _check_table(block_table, k_cache, keys.shape[0], flat=False)
    else:
        check_tensor("slots", slots, INDICES)
        if slots.numel() != keys.shape[0] * keys.shape[1]:
            raise OperandError(
                f"`slots` has shape {list(slots.shape)}, and `k` has {list(k.shape)}; give one per token"
            )
    given = {
        "k": keys.detach(),
        "v": values.detach(),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": block_table,
        "lengths": arguments.one_for_each("lengths", lengths, keys.shape[0], "[sequences]"),
        "slots": None if slots is None else slots.reshape(keys.shape[:2]),
        "k_scale": arguments.cache_scale("k_scale", k_scale, k_cache),
        "v_scale": arguments.cache_scale("v_scale", v_scale, v_cache),
    }
    common_device(**given)
    operators.append_to_cache(*given.values())


def _check_caches(k_cache: torch.Tensor, v_cache: torch.Tensor, dtype: torch.dtype | None) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, cache, (*(FLOATS if dtype is None else (dtype,)), *FP8))
        meaning = "[pages, page size, key heads, dim] (`cache[:, None]` makes pages of one token)"
        check_shape(name, cache.shape, (None,) * 4, meaning)


def _check_table(table: torch.Tensor | None, cache: torch.Tensor, sequences: int, flat: bool) -> None:
    if table is not None:
        check_tensor("block_table", table, INDICES)
        wanted, meaning = ((None,), "[entries]") if flat else ((sequences, None), "[sequences, pages of each]")
        check_shape("block_table", table.shape, wanted, meaning)
    elif flat:
        raise OperandError("`table_offsets` divide a `block_table`, which is None")
    else:
        meaning = "[sequences, tokens, key heads, dim] where there is no `block_table`"
        check_shape("k_cache", cache.shape, (sequences, None, None, None), meaning)
