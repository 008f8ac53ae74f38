"""Attention for a few queries and many keys, which may lie in pages.

A program's rows are some tokens times the heads of a group, so a key is read once for all of them. Several programs may
split a sequence's keys. Each then writes a complete result for its part, which `merge` weighs by its log-sum-exp.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import despina.language as tl
from despina.ops.flash_attention.kernels.scores import HIDDEN, band_of, head_of, hide_unseen, is_cut, pair_of, scored
from despina.ops.flash_attention.kernels.sequences import locate, span_of, without_padding
from despina.ops.flash_attention.kernels.softmax import LEAST_SCORE, absorb, conclude, nothing_seen, row_places
from despina.ops.flash_attention.kernels.tensors import load_or, load_tokens, product, store_tokens
from despina.runtime.jit import jit


class Pages(NamedTuple):
    """A block table, by its strides, and the `count` and `size` of the cache's pages."""

    table: Any
    row: Any
    entry: Any
    count: Any
    size: tl.constexpr


class Shares(NamedTuple):
    """How many programs there are along each axis of the work, from the one that varies fastest.

    A sequence uses `least_splits`, and as many more as it has runs of `long_run` keys for. The others stay idle.
    """

    head_tiles: Any
    slots: Any
    batch: Any
    splits: Any
    least_splits: Any
    long_run: tl.constexpr


@jit
def page_of(pages: Any, row: Any, position: Any, wanted: Any) -> Any:
    """The page that holds a position, and whether there is one. An entry that names no page is never followed."""
    entry = pages.table + row * tl.cast(pages.row, tl.int64) + position // pages.size * tl.cast(pages.entry, tl.int64)
    page = tl.load(entry, mask=wanted, other=0)
    return page, (page >= 0) & (page < pages.count)


@jit
def _cached(pages: Any, span: Any, head: Any, first: Any, present: Any, KEYS: tl.constexpr) -> Any:
    """Where a tile of keys is, as the arguments of `load_tokens`."""
    within = tl.arange(0, KEYS)[:, None]
    if pages is None:
        return span.batch, head, span.start + first + within, present
    if pages.size % KEYS == 0:
        page, exists = page_of(pages, span.batch, span.start + first, True)
        return page, head, first % pages.size + within, present & exists
    positions = (span.start + first + within).to(tl.uint32)
    page, exists = page_of(pages, span.batch, positions, present)
    return page, head, (positions % pages.size).to(tl.int32), present & exists


@jit
def _run_of(shares: Any, split: Any, start: Any, stop: Any, KEYS: tl.constexpr) -> Any:
    """One split's part of some keys."""
    count = tl.maximum(stop - start, 0)
    active = tl.minimum(tl.maximum(count // shares.long_run, shares.least_splits), shares.splits)
    each = tl.cdiv(count, active * KEYS) * KEYS
    start += tl.minimum(split, active) * each
    return start, tl.minimum(start + each, stop)


@jit
def _widened(tile: Any, dtype: tl.constexpr) -> Any:
    """FP16 holds every FP8 number, and is the quickest to convert to."""
    if tile.dtype.primitive_bitwidth == 8:
        tile = tile.to(tl.float32 if dtype == tl.float32 else tl.float16)
    return tile


@jit(do_not_specialize=["rule", "queries", "keys", "pages", "shares", "lse"])
def decode(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    rule: Any,
    terms: Any,
    queries: Any,
    keys: Any,
    pages: Any,
    shares: Any,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Split s writes the rows of the batch from `s * shares.batch` on, in `out` and `lse`."""
    HEADS: tl.constexpr = min(GROUP, QUERIES)
    TOKENS: tl.constexpr = QUERIES // HEADS
    TILES_IN_A_GROUP: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    head_tile, rest = tl.program_id(0) % shares.head_tiles, tl.program_id(0) // shares.head_tiles
    slot, rest = rest % shares.slots, rest // shares.slots
    batch, split, key_head = rest % shares.batch, rest // shares.batch, head_tile // TILES_IN_A_GROUP
    sequence, top = locate(queries, batch, slot, TOKENS)
    own, other = span_of(queries, sequence), span_of(keys, sequence, 1 if pages is None else pages.size)
    pair = pair_of(rule, sequence, own, other)
    band = band_of(queries, own, other, top, TOKENS, pair.shift, rule.left, rule.right)

    lanes = tl.arange(0, QUERIES)[:, None]
    member, rows = head_tile % TILES_IN_A_GROUP * HEADS + lanes % HEADS, top + lanes // HEADS
    used, head = (lanes < TOKENS * HEADS) & (member < GROUP), key_head * GROUP + tl.minimum(member, GROUP - 1)
    results, written = (split * shares.batch + batch, head, own.start + rows), used & (rows < own.room)
    start, stop = _run_of(shares, split, band.start // KEYS * KEYS, band.stop, KEYS)
    if ((split > 0) & (start >= stop)) | (top >= own.room):
        tl.store(row_places(lse, rule, queries, *results), HIDDEN, mask=written)
        return

    q_tile = _widened(load_tokens(q, batch, head, own.start + rows, used & (rows < own.length)), tl.float16)
    scoring = head_of(rule, pair, head, key_head)
    total, peak, mass = nothing_seen(QUERIES, v.width)
    for first in range(start, stop, KEYS):
        tokens = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        present, columns = tokens[:, None] < band.stop, tokens[None, :]
        if rule.left is not None:
            # What has left the window may have been freed, or overwritten with anything.
            present = present & (tokens[:, None] >= band.start)
        where = _cached(pages, other, key_head, first, present, KEYS)
        products = product(q_tile, load_tokens(k, *where).to(q_tile.dtype).T)
        scores, factor, _ = scored(rule, terms, pair, scoring, rows, columns, products)
        if is_cut(band, first, KEYS):
            scores = hide_unseen(rule, pair, rows, columns, scores)
        peak, mass, weights, decay = absorb(peak, mass, scores, factor)
        values = _widened(load_tokens(v, *where), q_tile.dtype)
        total = product(weights.to(values.dtype), values, total * decay)

    sink = load_or(rule.sinks, head, None)
    share, logarithm = conclude(peak, mass, None if sink is None else tl.where(split == 0, sink, HIDDEN))
    total = without_padding(queries, own, rows, total * (share * load_or(rule.v_scale, key_head, 1.0)), 0.0)
    store_tokens(out, *results, written, total)
    tl.store(row_places(lse, rule, queries, *results), without_padding(queries, own, rows, logarithm, HIDDEN), written)


@jit(do_not_specialize=["splits", "tokens", "heads"])
def merge(
    parts: Any,
    part_lse: Any,
    out: Any,
    lse: Any,
    splits: Any,
    tokens: Any,
    heads: Any,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """All four are contiguous, and the parts have a leading axis of splits. A program takes `DIMS` of one row."""
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    index = tl.program_id(0)
    by_head = (index // (tokens * heads) * heads + index % heads) * tokens + index // heads % tokens
    split, dims = tl.arange(0, SPLITS)[:, None], tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    logarithms = tl.load(part_lse + split * rows + by_head, mask=split < splits, other=HIDDEN)
    at = parts + (split * rows + row) * SIZE + dims[None, :]
    results = tl.load(at, mask=(split < splits) & (dims[None, :] < SIZE), other=0.0)
    peak = tl.maximum(tl.max(logarithms), LEAST_SCORE)
    weights = tl.exp(logarithms - peak)
    mass = tl.sum(weights)
    # An idle split writes nothing but its -inf.
    merged = tl.sum(tl.where(logarithms == HIDDEN, 0.0, weights * results), axis=0)
    merged *= tl.where(mass == 0, 0.0, 1 / mass)
    tl.store(out + row * SIZE + dims, merged, mask=dims < SIZE)
    tl.store(lse + by_head, peak + tl.log(mass), mask=tl.program_id(1) == 0)
