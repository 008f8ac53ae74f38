"""Writes new keys and values into a cache."""

from __future__ import annotations

from typing import Any

import despina.language as tl
from despina.ops.flash_attention.kernels.decode import page_of
from despina.ops.flash_attention.kernels.tensors import load_or, load_tokens, store_tokens
from despina.runtime.jit import jit


@jit
def _stored(new: Any, cache: Any, scale: Any, sequence: Any, token: Any, head: Any, inside: Any) -> Any:
    """Tokens as their cache will hold them. A conversion to FP8 saturates."""
    tile = load_tokens(new, sequence, head, token, inside)
    if scale is not None:
        tile = tl.div_rn(tile.to(tl.float32), load_or(scale, tl.where(inside, head, 0), 1.0))
    return tile.to(cache.pointer.dtype.element_ty)


@jit(do_not_specialize=["k_scale", "v_scale", "pages", "lengths", "slots", "tokens", "heads", "capacity"])
def append(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    k_scale: Any,
    v_scale: Any,
    pages: Any,
    lengths: Any,
    slots: Any,
    tokens: Any,
    heads: Any,
    capacity: Any,
    HEADS: tl.constexpr,
) -> None:
    """A program takes `HEADS` heads of one token. `capacity` is the tokens that one sequence's pages hold."""
    sequence, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    k_tile = _stored(k, k_cache, k_scale, sequence, token, head, head < heads)
    v_tile = _stored(v, v_cache, v_scale, sequence, token, head, head < heads)
    if slots is not None:
        position = tl.load(slots.pointer + tl.program_id(0) * slots.stride)
        page = position // pages.size
        exists = (position >= 0) & (page < pages.count)
    else:
        position = tl.load(lengths.pointer + sequence * lengths.stride) + token
        page, exists = sequence, (position >= 0) & (position < capacity)
        if pages.table is not None:
            page, listed = page_of(pages, sequence, position, exists)
            exists = exists & listed
    store_tokens(k_cache, page, head, position % pages.size, exists & (head < heads), k_tile)
    store_tokens(v_cache, page, head, position % pages.size, exists & (head < heads), v_tile)
