"""Writes new keys and values into a cache."""

from __future__ import annotations

import despina.language as tl
from despina.ops.flash_attention.kernels.decode import PageTable, page_of
from despina.ops.flash_attention.kernels.tensors import Tokens, Vector, load_or, load_tokens, store_tokens
from despina.ops.flash_attention.kernels.varlen import CHECKED_AT_ONCE
from despina.runtime.jit import jit


@jit
def _stored(
    new: Tokens,
    cache: Tokens,
    scale: Vector | None,
    sequence: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Tokens as their cache will hold them. A conversion to FP8 saturates."""
    tile = load_tokens(new, sequence, head, token, inside)
    if scale is not None:
        tile = tl.div_rn(tile.to(tl.float32), load_or(scale, tl.where(inside, head, 0), 1.0))
    return tile.to(cache.pointer.dtype.element_ty)


@jit
def _assert_idle(pages: PageTable, sequence: tl.tensor, capacity: tl.tensor) -> None:
    """Only a sequence whose row of the table is all negative may have a token without a page."""
    tl.device_assert(capacity > 0, "`block_table` has no entry for a new token")
    for first in range(0, capacity, CHECKED_AT_ONCE * pages.size):
        positions = first + tl.arange(0, CHECKED_AT_ONCE) * pages.size
        page, _ = page_of(pages, sequence, positions, positions < capacity)
        tl.device_assert(page < 0, "`block_table` has no page in the cache for a new token", positions < capacity)


@jit(debug=True, do_not_specialize=["k_scale", "v_scale", "pages", "lengths", "slots", "tokens", "heads", "capacity"])
def append_kv_kernel(
    k: Tokens,
    v: Tokens,
    k_cache: Tokens,
    v_cache: Tokens,
    k_scale: Vector | None,
    v_scale: Vector | None,
    pages: PageTable,
    lengths: Vector | None,
    slots: Vector | None,
    tokens: tl.tensor,
    heads: tl.tensor,
    capacity: tl.tensor,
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
        tl.device_assert(exists | (position < 0), "`slots` names a slot past the end of the cache")
    else:
        length = tl.load(lengths.pointer + sequence * lengths.stride)
        position = length + token
        page, exists = sequence, (length >= 0) & (length <= capacity - tokens)
        if pages.table is None:
            tl.device_assert(exists, "the new tokens of a sequence do not fit in its cache")
        else:
            page, listed = page_of(pages, sequence, position, exists)
            exists = exists & listed
            if not exists:
                _assert_idle(pages, sequence, capacity)
    store_tokens(k_cache, page, head, position % pages.size, exists & (head < heads), k_tile)
    store_tokens(v_cache, page, head, position % pages.size, exists & (head < heads), v_tile)
