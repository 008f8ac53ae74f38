"""Routing, dispatch and combination. An *assignment* is one of a token's `top_k` choices, numbered row by row."""

from typing import Any

import despina
import despina.language as tl
from despina.ops.gemm.kernels.tiles import list_row_tiles

_LOWEST = tl.constexpr(-(2**31))


@despina.jit
def _logits(
    logits: Any, row_stride: Any, stride: Any, rows: Any, tokens: Any, experts: Any, EXPERTS: tl.constexpr
) -> Any:
    each = tl.arange(0, EXPERTS)[None, :]
    inside = (rows < tokens) & (each < experts)
    return tl.load(logits + rows * row_stride + each * stride, inside, -float("inf")).to(tl.float32), each, inside


@despina.jit
def choose(
    logits: Any,
    indices: Any,
    weights: Any,
    tokens: Any,
    experts: Any,
    row_stride: Any,
    stride: Any,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    values, each, _ = _logits(logits, row_stride, stride, rows, tokens, experts, EXPERTS)
    # As integers in the same order, with NaN above all, even -inf stands above what is taken or absent.
    bits = tl.where(values == 0.0, 0, values.to(tl.int32, bitcast=True))
    keys = tl.where(values != values, 2**31 - 1, tl.where(bits < 0, bits ^ (2**31 - 1), bits))
    keys = tl.where(each < experts, keys, _LOWEST)
    slots = tl.arange(0, SLOTS)[None, :]
    chosen, chosen_keys = tl.zeros((ROWS, SLOTS), tl.int32), tl.zeros((ROWS, SLOTS), tl.int32)
    for slot in range(TOP_K):
        best = tl.max(keys, 1, keep_dims=True)
        expert = tl.min(tl.where(keys == best, each, EXPERTS), 1, keep_dims=True)
        keys = tl.where(each == expert, _LOWEST, keys)
        chosen, chosen_keys = tl.where(slots == slot, expert, chosen), tl.where(slots == slot, best, chosen_keys)
    scores = tl.where(chosen_keys < 0, chosen_keys ^ (2**31 - 1), chosen_keys).to(tl.float32, bitcast=True)
    top = tl.sum(tl.where(slots == 0, scores, 0.0), 1, keep_dims=True)
    shares = tl.where(slots < TOP_K, tl.exp(scores - top), 0.0)
    total = tl.sum(shares if RENORMALIZE else tl.exp(values - top), 1, keep_dims=True)
    inside = (rows < tokens) & (slots < TOP_K)
    tl.store(indices + rows * TOP_K + slots, chosen, inside)
    tl.store(weights + rows * TOP_K + slots, shares / total, inside)


@despina.jit
def choose_backward(
    logits: Any,
    indices: Any,
    weights: Any,
    gradient: Any,
    out: Any,
    tokens: Any,
    experts: Any,
    row_stride: Any,
    stride: Any,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    values, each, inside = _logits(logits, row_stride, stride, rows, tokens, experts, EXPERTS)
    shares, weighted = tl.zeros_like(values), tl.zeros_like(values)
    for slot in range(TOP_K):
        at, real = rows * TOP_K + slot, rows < tokens
        is_chosen, weight = each == tl.load(indices + at, real, 0), tl.load(weights + at, real, 0.0)
        shares = tl.where(is_chosen, weight, shares)
        weighted = tl.where(is_chosen, weight * tl.load(gradient + at, real, 0.0), weighted)
    if not RENORMALIZE:
        shares = tl.exp(values - tl.max(values, 1, keep_dims=True))
        shares /= tl.sum(shares, 1, keep_dims=True)
    result = weighted - shares * tl.sum(weighted, 1, keep_dims=True)
    tl.store(out + rows * experts + each, result.to(out.dtype.element_ty), inside)


@despina.jit
def _experts_of(indices: Any, assignments: Any, count: Any, experts: Any) -> Any:
    """-1 for an assignment that names no expert."""
    found = tl.load(indices + assignments, assignments < count, -1)
    return tl.where((found >= 0) & (found < experts), found, -1).to(tl.int32)


@despina.jit
def sort(
    indices: Any,
    tokens: Any,
    positions: Any,
    order: Any,
    offsets: Any,
    table: Any,
    count: Any,
    experts: Any,
    block_m: Any,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A stable counting sort with a program for each expert. Each counts for itself, so none waits for another.

    It writes each sorted row's token, and then either `order` and `offsets`, or `positions` and the table of tiles.
    """
    expert, each = tl.program_id(0), tl.arange(0, EXPERTS)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, count, CHUNK):
        found = _experts_of(indices, first + tl.arange(0, CHUNK), count, experts)
        counts += tl.histogram(found, EXPERTS, found >= 0)
    start, end = tl.sum(tl.where(each < expert, counts, 0)), tl.sum(tl.where(each <= expert, counts, 0))
    if table is None:
        tl.store(offsets + expert + 1, end)
    else:
        list_row_tiles(table, expert, start, end, counts, block_m)
    for first in range(0, count if end > start else 0, CHUNK):
        assignments = first + tl.arange(0, CHUNK)
        is_own = _experts_of(indices, assignments, count, experts) == expert
        rows = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(tokens + rows, assignments // TOP_K, is_own)
        if table is None:
            tl.store(order + rows, assignments, is_own)
        else:
            tl.store(positions + assignments, rows, is_own)
        start += tl.sum(is_own.to(tl.int32))


@despina.jit
def combine(
    results: Any,
    indices: Any,
    positions: Any,
    weights: Any,
    residual: Any,
    out: Any,
    width: Any,
    experts: Any,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token's weighted sum, in the order of its choices."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        at = token * TOP_K + slot
        expert, row, weight = tl.load(indices + at), tl.load(positions + at), tl.load(weights + at).to(tl.float32)
        is_real = (expert >= 0) & (expert < experts)
        values = tl.load(results + row.to(tl.int64) * width + columns, is_real & (columns < width), 0.0)
        total += tl.where(is_real, weight, 0.0) * values.to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), columns < width)
