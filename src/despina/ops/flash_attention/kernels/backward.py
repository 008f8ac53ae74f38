"""The backward pass, as one kernel for dQ and then one for dK and dV. With S = scale * Q @ K.T:

    P  = exp(S - lse)              delta = rowsum(dO * O) - dLSE
    dP = dO @ V.T                  dS = P * (dP - delta)
    dQ = scale * dS @ K            dK = scale * dS.T @ Q            dV = P.T @ dO

Both kernels compute S and dP. That makes seven dots where five would do, but no gradient of `q`, `k` or `v` is summed
by atomics, so they are the same in every run. The second kernel works on transposed tiles.

The first kernel leaves two numbers about each row for the second, in whole slots, so that tiles of them are aligned and
need no mask: delta, and the log-sum-exp in units of log 2, which is +inf for a row without weights.

A bias can make a row's log-sum-exp too large to give P back. So with one, `flash_bwd_lse_kernel` runs first. It splits
such a row's into a `shift`, which is its largest score, and the rest, and then P = exp((S - shift) - rest).
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import despina.language as tl
from despina.ops.flash_attention import problem
from despina.ops.flash_attention.kernels import softmax
from despina.ops.flash_attention.kernels.scores import (
    LOG2_E,
    NEG_INF,
    BiasAndMask,
    Params,
    SeqlenInfo,
    apply_mask,
    block_info,
    compute_scores,
    dropout_keep_mask,
    head_info,
    needs_mask,
    score_addresses,
    seed_of,
    seqlen_info,
)
from despina.ops.flash_attention.kernels.softmax import online_softmax, row_addresses
from despina.ops.flash_attention.kernels.tensors import Scores, Tokens, dot, load_or, load_tokens, store_tokens
from despina.ops.flash_attention.kernels.tile_scheduler import TileScheduler, scheduled_tile
from despina.ops.flash_attention.kernels.varlen import Sequences, first_slot, locate, span_of, without_padding
from despina.runtime.jit import jit

MAX_PRECISE_LSE = tl.constexpr(problem.MAX_PRECISE_LSE)
LSE_ROUNDING = tl.constexpr(problem.LSE_ROUNDING)
# Past this, the rounding of a log-sum-exp changes a weight by a tenth or more.
MAX_USABLE_LSE = tl.constexpr(2.0**20)


class SoftmaxStats(NamedTuple):
    """Contiguous FP32 tensors of [batch, heads, rows], where `rows` are whole slots of `tile` queries."""

    lse_log2: torch.Tensor
    deltas: torch.Tensor
    shifts: torch.Tensor | None
    rows: int
    tile: tl.constexpr


@jit
def _stats_offset(stats: SoftmaxStats, params: Params, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (tl.cast(batch, tl.int64) * params.heads + head) * stats.rows


@jit
def _record_bias_gradient(
    x: Scores,
    seqlen: SeqlenInfo,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    gradient: tl.tensor,
    SHARED: tl.constexpr,
) -> None:
    """With `SHARED`, other scores have the same element of the bias."""
    if x.query is None:
        gradient = tl.sum(gradient, axis=0, keep_dims=True)
    if x.key is None:
        gradient = tl.sum(gradient, axis=1, keep_dims=True)
    addresses, inside = score_addresses(x, seqlen, head, rows, columns)
    addresses = tl.broadcast_to(addresses, gradient.shape)
    if SHARED:
        tl.atomic_add(addresses, gradient, mask=inside, sem="relaxed")
    else:
        tl.store(addresses, gradient, mask=inside)


@jit
def _load_lse_log2(addresses: tl.tensor, present: tl.tensor) -> tl.tensor:
    row_lse = tl.load(addresses, mask=present, other=NEG_INF)
    return tl.where(row_lse == NEG_INF, -NEG_INF, row_lse * LOG2_E)


@jit
def _nan_if_unusable(row_lse: tl.tensor, sink: tl.tensor | None) -> tl.tensor:
    """A row whose weights are lost gets NaN for its gradients, and never wrong numbers."""
    is_lost = (tl.abs(row_lse) > MAX_USABLE_LSE) & (row_lse < -NEG_INF)
    if sink is not None:
        # Where the sink has all the weight, the keys have none to lose.
        is_lost &= tl.abs(sink * LOG2_E - row_lse) > tl.abs(row_lse) * LSE_ROUNDING
    return tl.where(is_lost, float("nan"), row_lse)


@jit(do_not_specialize=["params", "queries", "keys", "scheduler", "lse"])
def flash_bwd_lse_kernel(
    q: Tokens,
    k: Tokens,
    lse: tl.tensor,
    stats: SoftmaxStats,
    params: Params,
    bias_and_mask: BiasAndMask,
    queries: Sequences,
    keys: Sequences,
    scheduler: TileScheduler,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Only a tile with an imprecise row reads any key."""
    batch, head, slot = scheduled_tile(scheduler, tl.program_id(0), LAST_IS_LONGEST=True)
    sequence, tile_start = locate(queries, batch, slot, BLOCK_M)
    q_seq, kv_seq, kv_head = span_of(queries, sequence), span_of(keys, sequence), head // params.group
    seqlen = seqlen_info(params, sequence, q_seq, kv_seq)
    block = block_info(queries, q_seq, kv_seq, tile_start, BLOCK_M, seqlen.shift, params.left, params.right)
    rows = tile_start + tl.arange(0, BLOCK_M)[:, None]
    given = _load_lse_log2(row_addresses(lse, params, queries, batch, head, q_seq.start + rows), rows < q_seq.length)
    is_imprecise = (tl.abs(given) > MAX_PRECISE_LSE) & (given < -NEG_INF)

    shift, rest = tl.zeros_like(given), given
    if tl.max(is_imprecise.to(tl.int32)) > 0:
        q_tile = load_tokens(q, batch, head, q_seq.start + rows, rows < q_seq.length)
        this_head = head_info(params, seqlen, head, kv_head)
        _, row_max, row_sum = softmax.init(BLOCK_M, 1)
        for first in range(block.start // BLOCK_N * BLOCK_N, block.stop, BLOCK_N):
            tokens = tl.multiple_of(first, BLOCK_N) + tl.arange(0, BLOCK_N)
            k_tile = load_tokens(k, batch, kv_head, kv_seq.start + tokens[:, None], tokens[:, None] < kv_seq.length)
            qk, columns = dot(q_tile, k_tile.T), tokens[None, :]
            scores, factor, _slope = compute_scores(params, bias_and_mask, seqlen, this_head, rows, columns, qk)
            scores = apply_mask(params, seqlen, rows, columns, scores)
            row_max, row_sum, _p, _scale = online_softmax(row_max, row_sum, scores, factor)
        _, row_max, row_sum = softmax.finalize(row_max, row_sum, load_or(params.sinks, head, None))
        # A caller may give the log-sum-exp of more keys than these, as ring attention does. That one stands.
        is_own = tl.abs(row_max + tl.log2(row_sum) - given) <= tl.abs(given) * LSE_ROUNDING
        shift = tl.where(is_imprecise & is_own, row_max, 0.0)
        rest = tl.where(is_imprecise & is_own, tl.log2(row_sum), given)
    recorded = _stats_offset(stats, params, batch, head) + slot * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tl.store(stats.shifts + recorded, shift)
    tl.store(stats.lse_log2 + recorded, rest)


@jit(do_not_specialize=["params", "queries", "keys", "scheduler", "lse", "dlse", "dsink_parts"])
def flash_bwd_dq_kernel(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    out: Tokens,
    dout: Tokens,
    lse: tl.tensor,
    dlse: tl.tensor | None,
    dq: Tokens,
    dbias: Scores | None,
    dsink_parts: tl.tensor | None,
    stats: SoftmaxStats,
    params: Params,
    bias_and_mask: BiasAndMask,
    queries: Sequences,
    keys: Sequences,
    scheduler: TileScheduler,
    SHARED_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch, head, slot = scheduled_tile(scheduler, tl.program_id(0), LAST_IS_LONGEST=True)
    sequence, tile_start = locate(queries, batch, slot, BLOCK_M)
    q_seq, kv_seq, kv_head = span_of(queries, sequence), span_of(keys, sequence), head // params.group
    seqlen = seqlen_info(params, sequence, q_seq, kv_seq)
    block = block_info(queries, q_seq, kv_seq, tile_start, BLOCK_M, seqlen.shift, params.left, params.right)
    rows = tile_start + tl.arange(0, BLOCK_M)[:, None]
    q_tokens = (batch, head, q_seq.start + rows, rows < q_seq.length)
    q_tile, dout_tile = load_tokens(q, *q_tokens), load_tokens(dout, *q_tokens)

    delta = tl.sum(dout_tile.to(tl.float32) * load_tokens(out, *q_tokens).to(tl.float32), 1, keep_dims=True)
    by_row = row_addresses(0, params, queries, batch, head, q_seq.start + rows)
    if dlse is not None:
        delta -= tl.load(dlse + by_row, mask=rows < q_seq.length, other=0.0)
    recorded = _stats_offset(stats, params, batch, head) + slot * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    if stats.shifts is None:
        row_lse = _load_lse_log2(lse + by_row, rows < q_seq.length)
        row_lse = _nan_if_unusable(row_lse, load_or(params.sinks, head, None))
        tl.store(stats.lse_log2 + recorded, row_lse)
    else:
        shift, row_lse = tl.load(stats.shifts + recorded), tl.load(stats.lse_log2 + recorded)
    tl.store(stats.deltas + recorded, delta)
    if dsink_parts is not None:
        sink = load_or(params.sinks, head, None) * LOG2_E
        if stats.shifts is not None:
            sink -= shift
        # No weight is above 1, however a large sink was rounded.
        part = tl.sum(tl.exp2(tl.minimum(sink - row_lse, 0.0)) * delta)
        tl.store(dsink_parts + (batch * params.heads + head) * scheduler.slots + slot, -part)

    this_head, seed = head_info(params, seqlen, head, kv_head), seed_of(params)
    acc = tl.zeros((BLOCK_M, q.width), tl.float32)
    for first in range(block.start // BLOCK_N * BLOCK_N, block.stop, BLOCK_N):
        tokens = tl.multiple_of(first, BLOCK_N) + tl.arange(0, BLOCK_N)
        kv_tokens = (batch, kv_head, kv_seq.start + tokens[:, None], tokens[:, None] < kv_seq.length)
        k_tile, columns = load_tokens(k, *kv_tokens), tokens[None, :]
        qk = dot(q_tile, k_tile.T)
        dp = dot(dout_tile, load_tokens(v, *kv_tokens).T)
        scores, factor, softcap_slope = compute_scores(params, bias_and_mask, seqlen, this_head, rows, columns, qk)
        if needs_mask(block, first, BLOCK_N):
            scores = apply_mask(params, seqlen, rows, columns, scores)
        if stats.shifts is not None:
            scores -= shift
        p = tl.exp2(scores * factor - row_lse)
        if seed is not None:
            keep = dropout_keep_mask(params, seed, seqlen, head, rows, columns)
            dp = tl.where(keep, dp * params.dropout_scale, 0.0)
        ds = p * (dp - delta)
        if dbias is not None:
            _record_bias_gradient(dbias, seqlen, head, rows, columns, ds, SHARED_BIAS)
        if softcap_slope is not None:
            ds *= softcap_slope
        acc = dot(ds.to(k_tile.dtype), k_tile, acc)

    acc = without_padding(queries, q_seq, rows, acc * params.scale, 0.0)
    store_tokens(dq, batch, head, q_seq.start + rows, rows < q_seq.room, acc)


@jit(do_not_specialize=["params", "queries", "keys", "scheduler", "heads_each"])
def flash_bwd_dkdv_kernel(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    dout: Tokens,
    dk: Tokens,
    dv: Tokens,
    stats: SoftmaxStats,
    params: Params,
    bias_and_mask: BiasAndMask,
    queries: Sequences,
    keys: Sequences,
    scheduler: TileScheduler,
    heads_each: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program sums over `heads_each` query heads of one group. `dk` and `dv` have a head for each such part."""
    batch, part, slot = scheduled_tile(scheduler, tl.program_id(0), LAST_IS_LONGEST=False)
    sequence, tile_start = locate(keys, batch, slot, BLOCK_N)
    kv_seq, q_seq, kv_head = span_of(keys, sequence), span_of(queries, sequence), part * heads_each // params.group
    seqlen = seqlen_info(params, sequence, q_seq, kv_seq)
    block = block_info(keys, kv_seq, q_seq, tile_start, BLOCK_N, -seqlen.shift, params.right, params.left)
    columns = tile_start + tl.arange(0, BLOCK_N)[:, None]
    kv_tokens = (batch, kv_head, kv_seq.start + columns, columns < kv_seq.length)
    k_tile, v_tile = load_tokens(k, *kv_tokens), load_tokens(v, *kv_tokens)
    origin = first_slot(queries, sequence, stats.tile) * stats.tile

    dk_acc, dv_acc = tl.zeros((BLOCK_N, k.width), tl.float32), tl.zeros((BLOCK_N, v.width), tl.float32)
    start, seed = block.start // BLOCK_M * BLOCK_M, seed_of(params)
    head, first = part * heads_each, start
    # One loop goes through the tiles of all the heads, so that its pipeline never drains.
    for _ in range(heads_each * tl.cdiv(tl.maximum(block.stop - start, 0), BLOCK_M)):
        tokens = tl.multiple_of(first, BLOCK_M) + tl.arange(0, BLOCK_M)
        q_tokens = (batch, head, q_seq.start + tokens[:, None], tokens[:, None] < q_seq.length)
        q_tile, dout_tile = load_tokens(q, *q_tokens), load_tokens(dout, *q_tokens)
        rows = tokens[None, :]
        recorded = _stats_offset(stats, params, batch, head) + origin + tokens
        qk = dot(k_tile, q_tile.T)
        dp = dot(v_tile, dout_tile.T)
        scores, factor, softcap_slope = compute_scores(
            params, bias_and_mask, seqlen, head_info(params, seqlen, head, kv_head), rows, columns, qk
        )
        if needs_mask(block, first, BLOCK_M):
            scores = apply_mask(params, seqlen, rows, columns, scores)
        if stats.shifts is not None:
            scores -= tl.load(stats.shifts + recorded)[None, :]
        p = tl.exp2(scores * factor - tl.load(stats.lse_log2 + recorded)[None, :])
        p_dropped = p
        if seed is not None:
            keep = dropout_keep_mask(params, seed, seqlen, head, rows, columns)
            p_dropped, dp = tl.where(keep, p, 0.0), tl.where(keep, dp * params.dropout_scale, 0.0)
        ds = p * (dp - tl.load(stats.deltas + recorded)[None, :])
        if softcap_slope is not None:
            ds *= softcap_slope
        dv_acc = dot(p_dropped.to(q_tile.dtype), dout_tile, dv_acc)
        dk_acc = dot(ds.to(q_tile.dtype), q_tile, dk_acc)
        more = first + BLOCK_M < block.stop
        head, first = tl.where(more, head, head + 1), tl.where(more, first + BLOCK_M, start)

    results = (batch, part, kv_seq.start + columns, columns < kv_seq.room)
    store_tokens(dk, *results, without_padding(keys, kv_seq, columns, dk_acc * params.scale, 0.0))
    store_tokens(dv, *results, without_padding(keys, kv_seq, columns, dv_acc * params.dropout_scale, 0.0))
