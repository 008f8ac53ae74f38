"""The backward pass, as one kernel for the gradient of the queries and then one for those of the keys and values.

Each recomputes the weights from the log-sum-exp. That makes seven dots where five would do, but no gradient of `q`,
`k` or `v` is summed by atomics, so they are the same in every run.

The first kernel leaves two numbers about each row for the second, in whole slots, so that tiles of them are aligned and
need no mask: the log-sum-exp in units of log 2, which is +inf for a row without weights, and the *baseline* that the
softmax takes off the gradient of each weight.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import despina.language as tl
from despina.ops.flash_attention.kernels.scores import (
    HIDDEN,
    LOG2_E,
    band_of,
    head_of,
    hide_unseen,
    is_cut,
    pair_of,
    score_places,
    scored,
    seed_of,
    survives,
)
from despina.ops.flash_attention.kernels.sequences import first_slot, locate, span_of, tile_at, without_padding
from despina.ops.flash_attention.kernels.softmax import row_places
from despina.ops.flash_attention.kernels.tensors import load_or, load_tokens, product, store_tokens
from despina.runtime.jit import jit


class Statistics(NamedTuple):
    """Two contiguous FP32 tensors of [batch, heads, rows], where `rows` are whole slots of `tile` queries."""

    logarithms: Any
    baselines: Any
    rows: Any
    tile: tl.constexpr


@jit
def _statistics_of(statistics: Any, rule: Any, batch: Any, head: Any) -> Any:
    return (tl.cast(batch, tl.int64) * rule.heads + head) * statistics.rows


@jit
def _record_bias_gradient(
    x: Any, pair: Any, head: Any, rows: Any, columns: Any, gradient: Any, SHARED: tl.constexpr
) -> None:
    """With `SHARED`, other scores have the same element of the bias."""
    if x.query is None:
        gradient = tl.sum(gradient, axis=0, keep_dims=True)
    if x.key is None:
        gradient = tl.sum(gradient, axis=1, keep_dims=True)
    addresses, inside = score_places(x, pair, head, rows, columns)
    addresses = tl.broadcast_to(addresses, gradient.shape)
    if SHARED:
        tl.atomic_add(addresses, gradient, mask=inside, sem="relaxed")
    else:
        tl.store(addresses, gradient, mask=inside)


@jit(do_not_specialize=["rule", "queries", "keys", "order", "lse", "lse_gradient", "sink_parts"])
def query_gradients(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    upstream: Any,
    lse: Any,
    lse_gradient: Any,
    of_q: Any,
    of_bias: Any,
    sink_parts: Any,
    statistics: Any,
    rule: Any,
    terms: Any,
    queries: Any,
    keys: Any,
    order: Any,
    SHARED_BIAS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    batch, head, slot = tile_at(order, tl.program_id(0), LAST_IS_LONGEST=True)
    sequence, top = locate(queries, batch, slot, QUERIES)
    own, other, key_head = span_of(queries, sequence), span_of(keys, sequence), head // rule.group
    pair = pair_of(rule, sequence, own, other)
    band = band_of(queries, own, other, top, QUERIES, pair.shift, rule.left, rule.right)
    rows = top + tl.arange(0, QUERIES)[:, None]
    own_tokens = (batch, head, own.start + rows, rows < own.length)
    q_tile, upstream_tile = load_tokens(q, *own_tokens), load_tokens(upstream, *own_tokens)

    baseline = tl.sum(upstream_tile.to(tl.float32) * load_tokens(out, *own_tokens).to(tl.float32), 1, keep_dims=True)
    by_row = row_places(0, rule, queries, batch, head, own.start + rows)
    if lse_gradient is not None:
        baseline -= tl.load(lse_gradient + by_row, mask=rows < own.length, other=0.0)
    logarithm = tl.load(lse + by_row, mask=rows < own.length, other=HIDDEN)
    logarithm = tl.where(logarithm == HIDDEN, -HIDDEN, logarithm * LOG2_E)
    recorded = _statistics_of(statistics, rule, batch, head) + slot * QUERIES + tl.arange(0, QUERIES)[:, None]
    tl.store(statistics.logarithms + recorded, logarithm)
    tl.store(statistics.baselines + recorded, baseline)
    if sink_parts is not None:
        part = tl.sum(tl.exp2(load_or(rule.sinks, head, None) * LOG2_E - logarithm) * baseline)
        tl.store(sink_parts + (batch * rule.heads + head) * order.slots + slot, -part)

    scoring, seed = head_of(rule, pair, head, key_head), seed_of(rule)
    total = tl.zeros((QUERIES, q.width), tl.float32)
    for first in range(band.start // KEYS * KEYS, band.stop, KEYS):
        tokens = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        key_tokens = (batch, key_head, other.start + tokens[:, None], tokens[:, None] < other.length)
        k_tile, columns = load_tokens(k, *key_tokens), tokens[None, :]
        products = product(q_tile, k_tile.T)
        of_weights = product(upstream_tile, load_tokens(v, *key_tokens).T)
        scores, factor, slope = scored(rule, terms, pair, scoring, rows, columns, products)
        if is_cut(band, first, KEYS):
            scores = hide_unseen(rule, pair, rows, columns, scores)
        weights = tl.exp2(scores * factor - logarithm)
        if seed is not None:
            kept = survives(rule, seed, pair, head, rows, columns)
            of_weights = tl.where(kept, of_weights * rule.survivors_gain, 0.0)
        of_scores = weights * (of_weights - baseline)
        if of_bias is not None:
            _record_bias_gradient(of_bias, pair, head, rows, columns, of_scores, SHARED_BIAS)
        if slope is not None:
            of_scores *= slope
        total = product(of_scores.to(k_tile.dtype), k_tile, total)

    total = without_padding(queries, own, rows, total * rule.scale, 0.0)
    store_tokens(of_q, batch, head, own.start + rows, rows < own.room, total)


@jit(do_not_specialize=["rule", "queries", "keys", "order", "heads_each"])
def key_gradients(
    q: Any,
    k: Any,
    v: Any,
    upstream: Any,
    of_k: Any,
    of_v: Any,
    statistics: Any,
    rule: Any,
    terms: Any,
    queries: Any,
    keys: Any,
    order: Any,
    heads_each: Any,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program sums over `heads_each` query heads of one group. `of_k` and `of_v` have a head for each such part."""
    batch, part, slot = tile_at(order, tl.program_id(0), LAST_IS_LONGEST=False)
    sequence, top = locate(keys, batch, slot, KEYS)
    own, other, key_head = span_of(keys, sequence), span_of(queries, sequence), part * heads_each // rule.group
    pair = pair_of(rule, sequence, other, own)
    band = band_of(keys, own, other, top, KEYS, -pair.shift, rule.right, rule.left)
    columns = top + tl.arange(0, KEYS)[:, None]
    own_tokens = (batch, key_head, own.start + columns, columns < own.length)
    k_tile, v_tile = load_tokens(k, *own_tokens), load_tokens(v, *own_tokens)
    origin = first_slot(queries, sequence, statistics.tile) * statistics.tile

    k_total, v_total = tl.zeros((KEYS, k.width), tl.float32), tl.zeros((KEYS, v.width), tl.float32)
    start, seed = band.start // QUERIES * QUERIES, seed_of(rule)
    head, first = part * heads_each, start
    # One loop goes through the tiles of all the heads, so that its pipeline never drains.
    for _ in range(heads_each * tl.cdiv(tl.maximum(band.stop - start, 0), QUERIES)):
        tokens = tl.multiple_of(first, QUERIES) + tl.arange(0, QUERIES)
        query_tokens = (batch, head, other.start + tokens[:, None], tokens[:, None] < other.length)
        q_tile, upstream_tile, rows = (
            load_tokens(q, *query_tokens),
            load_tokens(upstream, *query_tokens),
            tokens[None, :],
        )
        recorded = _statistics_of(statistics, rule, batch, head) + origin + tokens
        products = product(k_tile, q_tile.T)
        of_weights = product(v_tile, upstream_tile.T)
        scores, factor, slope = scored(rule, terms, pair, head_of(rule, pair, head, key_head), rows, columns, products)
        if is_cut(band, first, QUERIES):
            scores = hide_unseen(rule, pair, rows, columns, scores)
        weights = tl.exp2(scores * factor - tl.load(statistics.logarithms + recorded)[None, :])
        used = weights
        if seed is not None:
            kept = survives(rule, seed, pair, head, rows, columns)
            used, of_weights = tl.where(kept, weights, 0.0), tl.where(kept, of_weights * rule.survivors_gain, 0.0)
        of_scores = weights * (of_weights - tl.load(statistics.baselines + recorded)[None, :])
        if slope is not None:
            of_scores *= slope
        v_total = product(used.to(q_tile.dtype), upstream_tile, v_total)
        k_total = product(of_scores.to(q_tile.dtype), q_tile, k_total)
        more = first + QUERIES < band.stop
        head, first = tl.where(more, head, head + 1), tl.where(more, first + QUERIES, start)

    results = (batch, part, own.start + columns, columns < own.room)
    store_tokens(of_k, *results, without_padding(keys, own, columns, k_total * rule.scale, 0.0))
    store_tokens(of_v, *results, without_padding(keys, own, columns, v_total * rule.survivors_gain, 0.0))
