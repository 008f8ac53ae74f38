"""The router: each token's top-k experts, and the softmax that weighs them."""

import despina
import despina.language as tl

_LOWEST = tl.constexpr(-(2**31))


@despina.jit
def _logits(
    logits: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    EXPERTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    each = tl.arange(0, EXPERTS)[None, :]
    inside = (rows < tokens) & (each < experts)
    return tl.load(logits + rows * row_stride + each * stride, inside, -float("inf")).to(tl.float32), each, inside


@despina.jit
def topk_softmax_kernel(
    logits: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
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
def topk_softmax_backward_kernel(
    logits: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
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
