"""The forward pass. A program takes a tile of one head's queries through all the keys that they see."""

from __future__ import annotations

from typing import Any

import despina.language as tl
from despina.ops.flash_attention.kernels.scores import (
    HIDDEN,
    band_of,
    head_of,
    hide_unseen,
    is_cut,
    pair_of,
    scored,
    seed_of,
    survives,
)
from despina.ops.flash_attention.kernels.sequences import locate, span_of, tile_at, without_padding
from despina.ops.flash_attention.kernels.softmax import absorb, conclude, nothing_seen, row_places
from despina.ops.flash_attention.kernels.tensors import load_or, load_tokens, product, store_tokens
from despina.runtime.jit import jit


@jit(do_not_specialize=["rule", "queries", "keys", "order", "lse"])
def attend(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    rule: Any,
    terms: Any,
    queries: Any,
    keys: Any,
    order: Any,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program, step = tl.program_id(0), tl.num_programs(0)
    # The compiler inlines a loop of one trip.
    for index in range(program, order.heads_in_all * order.slots, step) if order.walks else range(1):
        batch, head, slot = tile_at(order, index if order.walks else program, LAST_IS_LONGEST=True)
        sequence, top = locate(queries, batch, slot, QUERIES)
        own, other, key_head = span_of(queries, sequence), span_of(keys, sequence), head // rule.group
        pair = pair_of(rule, sequence, own, other)
        band = band_of(queries, own, other, top, QUERIES, pair.shift, rule.left, rule.right)
        rows = top + tl.arange(0, QUERIES)[:, None]
        q_tile = load_tokens(q, batch, head, own.start + rows, rows < own.length)
        scoring, seed = head_of(rule, pair, head, key_head), seed_of(rule)

        total, peak, mass = nothing_seen(QUERIES, v.width)
        for first in range(band.start // KEYS * KEYS, band.stop, KEYS):
            tokens = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
            at, present, columns = other.start + tokens[:, None], tokens[:, None] < other.length, tokens[None, :]
            products = product(q_tile, load_tokens(k, batch, key_head, at, present).T)
            scores, factor, _ = scored(rule, terms, pair, scoring, rows, columns, products)
            # With the softmax inside both branches, the assembler cannot lift the wait for the other dot above it.
            if is_cut(band, first, KEYS):
                peak, mass, weights, decay = absorb(peak, mass, hide_unseen(rule, pair, rows, columns, scores), factor)
            else:
                peak, mass, weights, decay = absorb(peak, mass, scores, factor)
            if seed is not None:
                weights = tl.where(survives(rule, seed, pair, head, rows, columns), weights, 0.0)
            values = load_tokens(v, batch, key_head, at, present)
            total = product(weights.to(values.dtype), values, total * decay)

        share, logarithm = conclude(peak, mass, load_or(rule.sinks, head, None))
        total *= share * (rule.survivors_gain * load_or(rule.v_scale, key_head, 1.0))
        store_tokens(
            out, batch, head, own.start + rows, rows < own.room, without_padding(queries, own, rows, total, 0.0)
        )
        logarithm = without_padding(queries, own, rows, logarithm, HIDDEN)
        tl.store(row_places(lse, rule, queries, batch, head, own.start + rows), logarithm, mask=rows < own.room)
