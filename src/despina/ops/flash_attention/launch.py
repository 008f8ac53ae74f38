"""Launches attention's kernels. Each function here has a twin in `reference.py`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import despina.language as tl
from despina.ops.device import DeviceInfo
from despina.ops.flash_attention import tuning
from despina.ops.flash_attention.kernels.append import append_kv_kernel
from despina.ops.flash_attention.kernels.backward import flash_bwd_dkdv_kernel, flash_bwd_dq_kernel
from despina.ops.flash_attention.kernels.backward_stats import (
    RowInputs,
    SoftmaxStats,
    flash_bwd_lse_kernel,
    flash_bwd_postprocess_kernel,
    flash_bwd_preprocess_kernel,
)
from despina.ops.flash_attention.kernels.decode import DecodeGrid, PageTable, combine_kernel, flash_decode_kernel
from despina.ops.flash_attention.kernels.forward import flash_fwd_kernel
from despina.ops.flash_attention.kernels.fp8_values import ValueTiles, transpose_values_kernel
from despina.ops.flash_attention.kernels.scores import BiasAndMask, Params
from despina.ops.flash_attention.kernels.tensors import Scores, Tokens, Vector, padded_size
from despina.ops.flash_attention.kernels.tile_scheduler import TileScheduler
from despina.ops.flash_attention.kernels.varlen import Sequences, check_sequences_kernel
from despina.ops.flash_attention.problem import FP8, Gradients, Problem
from despina.runtime.helpers import cdiv, next_power_of_2

# What the programs in flight may read between them, for it to stay in any card's L2 cache.
_SECTION_BYTES = 8 << 20
_TILE_ELEMENTS = 4096
_ALIGNMENT = 16


def _sequences(problem: Problem) -> tuple[Sequences, Sequences]:
    return (
        Sequences.of(problem.q.shape[1], problem.sequences, problem.query_offsets, problem.query_lengths),
        Sequences.of(problem.key_capacity, problem.sequences, problem.key_offsets, problem.key_lengths),
    )


def _check_sequences(queries: Sequences, keys: Sequences) -> None:
    if any(given is not None for given in (queries.cu_seqlens, queries.seqused, keys.cu_seqlens, keys.seqused)):
        check_sequences_kernel[(1,)](queries, keys)


def _streamable(tensor: torch.Tensor) -> torch.Tensor:
    """Every tile is read many times, so a copy pays where the rows could not be fetched asynchronously."""
    each = _ALIGNMENT // tensor.element_size()
    strides = (stride for size, stride in zip(tensor.shape[:3], tensor.stride()) if size > 1)
    aligned = tensor.stride(3) == 1 and tensor.data_ptr() % _ALIGNMENT == 0 and not any(s % each for s in strides)
    return tensor if aligned or tensor.shape[3] % each else tensor.clone(memory_format=torch.contiguous_format)


def _scheduler(problem: Problem, slots: int, heads: int, streamed_tokens: int, sharing: int) -> TileScheduler:
    """For one program to each tile. `sharing` neighbouring heads stream the same tokens."""
    heads_in_all, section = problem.q.shape[0] * heads, 1
    if problem.right is not None or problem.left is not None:
        streamed = streamed_tokens * (problem.q.shape[3] + problem.v.shape[3]) * problem.v.element_size()
        section = min(heads_in_all, sharing * max(1, _SECTION_BYTES // max(1, streamed)))
    return TileScheduler(slots, heads, heads_in_all, section, tl.constexpr(False))


def forward(problem: Problem, out: torch.Tensor, lse: torch.Tensor, gpu: DeviceInfo) -> None:
    has_few_rows = tuning.rows_per_kv_head(problem) <= tuning.FEW_ROWS and problem.seed is None
    is_fp8_cache = problem.q.dtype not in FP8 and not problem.q.dtype == problem.k.dtype == problem.v.dtype
    if has_few_rows or is_fp8_cache or problem.table is not None or problem.splits is not None:
        _decode(problem, out, lse, gpu)
        return
    plan, (queries, keys) = tuning.tiles_for(problem, gpu.target).forward, _sequences(problem)
    _check_sequences(queries, keys)
    # Tensor cores take FP8 values only transposed, so they are copied either way.
    v, v_tiles = problem.v, None
    if tuning.has_fp8_weights(problem, gpu.target):
        v_tiles = _transposed_values(v, keys, plan.keys)
    elif v.dtype in FP8:
        v = v.half()
    scheduler = _scheduler(problem, queries.slots(plan.queries), problem.q.shape[2], keys.tokens, problem.group)
    programs = scheduler.tiles
    if resident := tuning.persistent_programs(problem, gpu, plan, scheduler.tiles):
        programs, section = resident, max(1, round(resident / scheduler.slots))
        scheduler = scheduler._replace(section=section, persistent=tl.constexpr(True))
    flash_fwd_kernel[(programs,)](
        *(Tokens.of(_streamable(tensor)) for tensor in (problem.q, problem.k, v)),
        v_tiles,
        Tokens.of(out, like=v),
        lse,
        Params.of(problem),
        BiasAndMask.of(problem),
        queries,
        keys,
        scheduler,
        **plan.keywords,
    )


def _transposed_values(v: torch.Tensor, keys: Sequences, tile: int) -> ValueTiles:
    (batch, _, heads, _), slots = v.shape, keys.slots(tile)
    tiles = ValueTiles(v.new_empty((batch, heads, slots, padded_size(v), tile)), heads, slots)
    transpose_values_kernel[(batch * heads * slots,)](Tokens.of(v), tiles, keys, BLOCK_N=tile, num_warps=8)
    return tiles


def _pages(table: torch.Tensor | None, cache: torch.Tensor) -> PageTable:
    """All sequences share the one row of a table that is a vector."""
    row_stride = table.stride(0) if table is not None and table.ndim == 2 else 0
    entry_stride = 0 if table is None else table.stride(-1)
    return PageTable(table, row_stride, entry_stride, cache.shape[0], tl.constexpr(max(1, cache.shape[1])))


def _decode(problem: Problem, out: torch.Tensor, lse: torch.Tensor, gpu: DeviceInfo) -> None:
    plan, (queries, keys) = tuning.decode_tiles(problem, gpu.target), _sequences(problem)
    (batch, tokens, heads, size), group = out.shape, problem.group
    tokens_in_a_tile = max(1, plan.queries // group)
    head_tiles = problem.k.shape[2] * cdiv(group, plan.queries)
    slots = queries.slots(tokens_in_a_tile)
    busy_slots = slots if queries.cu_seqlens is None else max(problem.sequences, tokens // tokens_in_a_tile)
    min_splits, splits = tuning.kv_splits(problem, gpu, plan, batch * busy_slots * head_tiles)
    parts, part_max, part_sums = out, lse, None
    if splits > 1:
        parts, part_max, part_sums = (lse.new_empty((splits * batch, *x.shape[1:])) for x in (out, lse, lse))
    flash_decode_kernel[(batch * slots * splits * head_tiles,)](
        Tokens.of(problem.q, like=problem.k),
        Tokens.of(problem.k),
        Tokens.of(problem.v),
        Tokens.of(parts, like=problem.v),
        part_max,
        part_sums,
        Params.of(problem),
        BiasAndMask.of(problem),
        queries,
        keys,
        None if problem.table is None else _pages(problem.table, problem.k),
        DecodeGrid(head_tiles, slots, batch, splits, min_splits, tl.constexpr(tuning.LONG_RUN)),
        GROUP=group,
        **plan.keywords,
    )
    if splits > 1:
        padded_splits = max(4, next_power_of_2(splits))
        dims = min(padded_size(out), _TILE_ELEMENTS // padded_splits)
        combine_kernel[(lse.numel(), max(1, cdiv(size, dims)))](
            parts, part_max, part_sums, out, lse, splits, tokens, heads, SIZE=size, SPLITS=padded_splits, DIMS=dims
        )


def backward(
    problem: Problem,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    gradients: Gradients,
    gpu: DeviceInfo,
) -> None:
    fused = tuning.fused_backward_tiles(problem, gpu.target)
    by_query, by_key = (fused, fused) if fused else tuning.tiles_for(problem, gpu.target)[1:]
    (batch, _, heads, _), (queries, keys) = problem.q.shape, _sequences(problem)
    _check_sequences(queries, keys)
    q, k, v, dout = (Tokens.of(_streamable(x)) for x in (problem.q, problem.k, problem.v, out_gradient))
    params, slots = Params.of(problem), queries.slots(by_query.queries)
    rows, grid = slots * by_query.queries, (batch * heads * slots,)
    lse_log2, deltas = (lse.new_empty((batch, heads, rows)) for _ in range(2))
    shifts = None if problem.bias is None else torch.empty_like(deltas)
    stats = SoftmaxStats(lse_log2, deltas, shifts, rows, tl.constexpr(by_query.queries))
    dlse = None if lse_gradient is None else lse_gradient.contiguous()
    dsink_parts = None if problem.sinks is None else lse.new_empty((batch, heads, slots))
    given = RowInputs(Tokens.of(out), lse.contiguous(), dlse, dsink_parts)
    if fused:
        sums = lse.new_empty((batch, heads, rows, padded_size(problem.q)))
        flash_bwd_preprocess_kernel[grid](dout, given, sums, stats, params, queries, WIDTH=q.width)
        _by_keys(problem, (q, k, v, dout), stats, sums, gradients, by_key, gpu)
        flash_bwd_postprocess_kernel[grid](sums, Tokens.of(gradients.q), stats, params, queries)
    else:
        _by_queries(problem, (q, k, v, dout), stats, given, gradients, by_query)
        _by_keys(problem, (q, k, v, dout), stats, None, gradients, by_key, gpu)
    if dsink_parts is not None:
        gradients.sinks.copy_(dsink_parts.sum((0, 2)))


def _by_queries(
    problem: Problem,
    operands: Sequence[Tokens],
    stats: SoftmaxStats,
    given: RowInputs,
    gradients: Gradients,
    plan: tuning.Tiles,
) -> None:
    """The statistics, and the gradients of `q` and of the bias. `operands` are `q`, `k`, `v` and the gradient given."""
    queries, keys = _sequences(problem)
    scheduler = _scheduler(problem, queries.slots(plan.queries), problem.q.shape[2], keys.tokens, problem.group)
    shared = stats, Params.of(problem), BiasAndMask.of(problem), queries, keys, scheduler
    if stats.shifts is not None:
        flash_bwd_lse_kernel[(scheduler.tiles,)](*operands[:2], given.lse, *shared, **plan.keywords)
    # Packed sequences share the tiles of a bias that straddle their ends.
    shared_bias = gradients.bias.shape != (*given.lse.shape, keys.tokens) or queries.cu_seqlens is not None
    dbias = None
    if gradients.bias.numel():
        summed_apart = shared_bias and gradients.bias.dtype != torch.float32
        dbias = torch.empty_like(gradients.bias, dtype=torch.float32) if summed_apart else gradients.bias
        dbias.zero_()
    flash_bwd_dq_kernel[(scheduler.tiles,)](
        *operands,
        given,
        Tokens.of(gradients.q),
        Scores.of(dbias),
        *shared,
        SHARED_BIAS=shared_bias and dbias is not None,
        **plan.keywords,
    )
    if dbias is not None:
        gradients.bias.copy_(dbias)


def _by_keys(
    problem: Problem,
    operands: Sequence[Tokens],
    stats: SoftmaxStats,
    dq_sums: torch.Tensor | None,
    gradients: Gradients,
    plan: tuning.Tiles,
    gpu: DeviceInfo,
) -> None:
    """The gradients of `k` and `v`. It adds that of `q` to any `dq_sums`."""
    (batch, _, heads, _), (queries, keys) = problem.q.shape, _sequences(problem)
    slots = keys.slots(plan.keys)
    parts = tuning.gqa_splits(problem, gpu, batch * problem.k.shape[2] * slots)
    sums: Sequence[torch.Tensor] = gradients[1:3]
    if parts > 1:
        sums = [x.new_empty((*x.shape[:2], x.shape[2] * parts, x.shape[3]), dtype=torch.float32) for x in sums]
    heads_each = problem.group // parts
    flash_bwd_dkdv_kernel[(batch * heads // heads_each * slots,)](
        *operands,
        *(Tokens.of(total, like=gradient) for total, gradient in zip(sums, gradients[1:3])),
        dq_sums,
        stats,
        Params.of(problem),
        BiasAndMask.of(problem),
        queries,
        keys,
        _scheduler(problem, slots, heads // heads_each, queries.tokens, 1),
        heads_each,
        **plan.keywords,
    )
    if parts > 1:
        for gradient, total in zip(gradients[1:3], sums):
            gradient.copy_(total.unflatten(2, (-1, parts)).sum(3))


def append(
    parts: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]],
    table: torch.Tensor | None,
    lengths: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> None:
    (k, k_cache, k_scale), (v, v_cache, v_scale) = parts
    sequences, tokens, heads, _ = k.shape
    together = min(next_power_of_2(heads), max(1, _TILE_ELEMENTS // 4 // max(padded_size(k), padded_size(v))))
    append_kv_kernel[(sequences * tokens, cdiv(heads, together))](
        Tokens.of(k),
        Tokens.of(v),
        Tokens.of(k_cache, like=k),
        Tokens.of(v_cache, like=v),
        Vector.of(k_scale),
        Vector.of(v_scale),
        _pages(table, k_cache),
        Vector.of(lengths),
        None if slots is None else Vector.of(slots.flatten()),
        tokens,
        heads,
        k_cache.shape[1] * (1 if table is None else table.shape[1]),
        HEADS=together,
    )
