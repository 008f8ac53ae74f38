"""Attention in plain PyTorch, for CPU tensors. It takes some queries at a time, so its memory is linear in tokens.

Like the kernels, it sums in FP32, keeps scores in units of log 2, and rounds weights to the inputs' precision.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from despina.ops.checks import OperandError, check_indices, check_offsets
from despina.ops.flash_attention import dropout
from despina.ops.flash_attention.problem import (
    FP8,
    LOG2_E,
    LSE_ROUNDING,
    MAX_PRECISE_LSE,
    MIN_SCORE,
    Gradients,
    Problem,
)

_SCORES_IN_A_BLOCK = 1 << 21
_MIN_ROWS = 16


class _Sequences(NamedTuple):
    """Sequences of equal lengths: their numbers, their rows of the batch, and where their tokens are along it."""

    numbers: slice
    batch: slice
    queries: range
    keys: range

    @property
    def rows(self) -> tuple[slice, slice, slice]:
        """Their part of [batch, heads, queries]."""
        return self.batch, slice(None), _as_slice(self.queries, 0)


class _Block(NamedTuple):
    """Some queries of those sequences and the keys that they may see, counted from the start of a sequence."""

    of: _Sequences
    rows: range
    columns: range
    shift: int

    @property
    def queries(self) -> tuple[slice, slice]:
        return self.of.batch, _as_slice(self.rows, self.of.queries.start)

    @property
    def keys(self) -> tuple[slice, slice]:
        return self.of.batch, _as_slice(self.columns, self.of.keys.start)

    def by_row(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its part of [batch, heads, queries], as a column."""
        return tensor[self.of.batch, :, self.queries[1], None]

    def by_score(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its part of what broadcasts to [batch, heads, queries, keys]."""
        parts = self.of.batch, slice(None), self.queries[1], self.keys[1]
        return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, parts))]


def _as_slice(positions: range, origin: int) -> slice:
    return slice(origin + positions.start, origin + positions.stop)


def _spans(
    name: str, offsets: torch.Tensor | None, lengths: torch.Tensor | None, count: int, total: int, unit: int = 1
) -> list[range]:
    """Where each sequence's tokens are. An offset counts `unit` tokens."""
    if offsets is None:
        spans = [range(total)] * count
    else:
        check_offsets(name, offsets, total // unit)
        edges = [edge * unit for edge in offsets.tolist()]
        spans = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    if lengths is None:
        return spans
    for number, (span, length) in enumerate(zip(spans, lengths.tolist())):
        if not 0 <= length <= len(span):
            raise OperandError(f"sequence {number} has a {name} length of {length}, and room for 0 to {len(span)}")
        spans[number] = span[:length]
    return spans


def _sequences(problem: Problem) -> list[_Sequences]:
    count, unit = problem.sequences, 1 if problem.table is None else problem.k.shape[1]
    queries = _spans("query", problem.query_offsets, problem.query_lengths, count, problem.q.shape[1])
    keys = _spans("key", problem.key_offsets, problem.key_lengths, count, problem.key_capacity, max(1, unit))
    packed = problem.query_offsets is not None
    if not packed and problem.table is None and len(set(zip(queries, keys))) == 1:
        return [_Sequences(slice(0, count), slice(0, count), queries[0], keys[0])]
    return [
        _Sequences(slice(at, at + 1), slice(0, 1) if packed else slice(at, at + 1), queries[at], keys[at])
        for at in range(count)
    ]


def _blocks(problem: Problem) -> Iterator[_Block]:
    for of in _sequences(problem):
        queries, keys = len(of.queries), len(of.keys)
        shift = keys - queries if problem.bottom_right else 0
        scores_in_a_row = (of.numbers.stop - of.numbers.start) * problem.q.shape[2] * keys
        step = max(_MIN_ROWS, _SCORES_IN_A_BLOCK // max(1, scores_in_a_row))
        for first_row in range(0, queries, step):
            rows = range(first_row, min(first_row + step, queries))
            first = 0 if problem.left is None else max(0, first_row + shift - problem.left)
            stop = keys if problem.right is None else min(keys, rows.stop + shift + problem.right)
            if first < stop:
                yield _Block(of, rows, range(first, stop), shift)


def _by_head(tokens: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    """[batch, tokens, heads, dim] as FP32 [batch, heads, tokens, dim]."""
    heads = tokens.transpose(1, 2).float()
    return heads if scale is None else heads * scale.float()[:, None, None]


def _pages_of(problem: Problem, block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
    """The page of each of a block's keys, and its place there."""
    assert problem.table is not None
    pages, size = problem.k.shape[:2]
    positions = torch.arange(block.keys[1].start, block.keys[1].stop)[None]
    table = problem.table if problem.table.dim() == 1 else problem.table[block.of.numbers.start]
    used = table[positions // size].long()
    if (wrong := used[(used < 0) | (used >= pages)]).numel():
        raise OperandError(
            f"`block_table` gives sequence {block.of.numbers.start} page {int(wrong[0])}, and the cache has {pages}"
        )
    return used, positions % size


def check_values(problem: Problem) -> None:
    """Raises what `forward` would of the offsets, the lengths and the pages, and computes nothing."""
    for block in _blocks(problem):
        if problem.table is not None:
            _pages_of(problem, block)


def _select(tensor: torch.Tensor, at: tuple[slice | torch.Tensor, ...]) -> torch.Tensor:
    """PyTorch 2.7 cannot gather FP8 on the CPU, so this gathers its bytes."""
    is_gather = isinstance(at[0], torch.Tensor)
    return tensor.view(torch.uint8)[at].view(tensor.dtype) if is_gather and tensor.itemsize == 1 else tensor[at]


def _keys_and_values(problem: Problem, block: _Block) -> list[torch.Tensor]:
    at = block.keys if problem.table is None else _pages_of(problem, block)
    return [_by_head(_select(problem.k, at), problem.k_scale), _by_head(_select(problem.v, at), problem.v_scale)]


def _grouped(rows: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """The rows of all the query heads that share a key head, as one matrix."""
    batch, heads, count, width = rows.shape
    return rows.reshape(batch, kv_heads, heads // kv_heads * count, width)


def _product(rows: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    return (_grouped(rows, shared.shape[1]) @ shared).view(*rows.shape[:3], shared.shape[3])


def _positions(block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = (torch.arange(span.start, span.stop) for span in (block.rows, block.columns))
    return rows[:, None], columns


def _scores(
    problem: Problem, block: _Block, q: torch.Tensor, k: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """In units of log 2, with the hyperbolic tangents of a soft cap."""
    scores, tangents = _product(q, k.mT), None
    if problem.softcap is None:
        scores *= problem.softmax_scale * LOG2_E
    else:
        tangents = scores.mul_(problem.softmax_scale / problem.softcap).tanh_()
        scores = tangents * (problem.softcap * LOG2_E)
    rows, columns = _positions(block)
    ahead = columns - (rows + block.shift)
    if problem.slopes is not None:
        scores -= problem.slopes[block.of.numbers, :, None, None].float() * LOG2_E * ahead.abs()
    if problem.bias is not None:
        scores += block.by_score(problem.bias).float() * LOG2_E
    if problem.mask is not None:
        scores.masked_fill_(~block.by_score(problem.mask), -math.inf)
    if problem.left is not None and len(block.rows) > 1:
        scores.masked_fill_(ahead < -problem.left, -math.inf)
    if problem.right is not None and len(block.rows) > 1:
        scores.masked_fill_(ahead > problem.right, -math.inf)
    return scores, tangents


def _dropout_factors(problem: Problem, block: _Block) -> torch.Tensor | None:
    if problem.seed is None:
        return None
    heads, numbers = problem.q.shape[2], block.of.numbers
    streams = torch.arange(numbers.start * heads, numbers.stop * heads).view(-1, heads, 1, 1)
    return dropout.kept(problem.seed, streams, *_positions(block), problem.dropout) / (1 - problem.dropout)


def _rounded(weights: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return weights.to(torch.float16 if like.dtype in FP8 else like.dtype).float()


@torch.autocast("cpu", enabled=False)
def forward(problem: Problem, out: torch.Tensor, lse: torch.Tensor) -> None:
    out.zero_()
    lse.fill_(-math.inf)
    sinks = None if problem.sinks is None else problem.sinks.float()[:, None, None]
    if sinks is not None:
        for of in _sequences(problem):
            lse[of.rows] = sinks[..., 0]
    for block in _blocks(problem):
        k, v = _keys_and_values(problem, block)
        scores, _ = _scores(problem, block, _by_head(problem.q[block.queries], problem.q_scale), k)
        row_max = scores.amax(-1, keepdim=True).clamp_(min=MIN_SCORE)
        weights = scores.sub_(row_max).exp2_()
        row_sum = weights.sum(-1, keepdim=True)
        if (factors := _dropout_factors(problem, block)) is not None:
            weights *= factors
        norm = torch.where(row_sum == 0, 0.0, 1 / row_sum)
        if sinks is not None:
            new_max = torch.maximum(row_max, sinks * LOG2_E)
            row_scale = (row_max - new_max).exp2()
            row_max, row_sum = new_max, row_sum * row_scale + (sinks * LOG2_E - new_max).exp2()
            norm = torch.where(row_sum == 0, 0.0, row_scale / row_sum)
        out[block.queries] = (_product(_rounded(weights, problem.v), v) * norm).transpose(1, 2)
        block.by_row(lse).copy_((row_max + row_sum.log2()) / LOG2_E)


def _weights_again(scores: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """The forward pass's weights. A row whose log-sum-exp is too large to give them is normalised anew."""
    given = lse * LOG2_E
    is_imprecise = (given.abs() > MAX_PRECISE_LSE) & given.isfinite()
    if is_imprecise.any():
        logits = scores
        if sinks is not None:
            logits = torch.cat([scores, (sinks.float()[:, None, None] * LOG2_E).expand_as(given)], -1)
        row_max = logits.amax(-1, keepdim=True)
        rest = (logits - row_max).exp2_().sum(-1, keepdim=True).log2_()
        # A caller may give the log-sum-exp of more keys than these, as ring attention does. That one stands.
        is_replaced = is_imprecise & ((row_max + rest - given).abs() <= given.abs() * LSE_ROUNDING)
        scores -= torch.where(is_replaced, row_max, 0.0)
        given = torch.where(is_replaced, rest, given)
    return scores.sub_(given).exp2_()


@torch.autocast("cpu", enabled=False)
def backward(
    problem: Problem,
    out_gradient: torch.Tensor,
    lse_gradient: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    gradients: Gradients,
) -> None:
    sums = Gradients(*(torch.zeros(gradient.shape, dtype=torch.float32) for gradient in gradients))
    kv_heads = problem.k.shape[2]
    # What the softmax takes off the gradient of each weight in a row.
    delta = (out_gradient.float() * out.float()).sum(-1).transpose(1, 2)
    delta = delta if lse_gradient is None else delta - lse_gradient
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    for block in _blocks(problem):
        q, dout = _by_head(problem.q[block.queries]), _by_head(out_gradient[block.queries])
        k, v = _keys_and_values(problem, block)
        scores, tangents = _scores(problem, block, q, k)
        weights = used = _weights_again(scores, block.by_row(lse), problem.sinks)
        ds = _product(dout, v.mT)
        if (factors := _dropout_factors(problem, block)) is not None:
            used, ds = weights * factors, ds * factors
        ds = ds.sub_(block.by_row(delta)).mul_(weights)
        if sums.bias.numel():
            part = block.by_score(sums.bias)
            part += ds.sum_to_size(part.shape)
        ds = _rounded(ds if tangents is None else ds * (1 - tangents * tangents), problem.q)
        sums.q[block.queries] = _product(ds, k).transpose(1, 2)
        for total, left, right in ((sums.k, ds, q), (sums.v, _rounded(used, problem.v), dout)):
            total[block.keys] += (_grouped(left, kv_heads).mT @ _grouped(right, kv_heads)).transpose(1, 2)
    sums.q.mul_(problem.softmax_scale)
    sums.k.mul_(problem.softmax_scale)
    if problem.sinks is not None:
        for of in _sequences(problem):
            weights = (problem.sinks.float()[:, None] - lse[of.rows]).clamp_(max=0).exp_()
            sums.sinks.sub_((weights * delta[of.rows]).sum((0, 2)))
    for gradient, total in zip(gradients, sums):
        gradient.copy_(total)


def slots_of(
    new: torch.Tensor,
    cache: torch.Tensor,
    table: torch.Tensor | None,
    lengths: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> torch.Tensor:
    """Where each new token goes, or a negative number for padding. A token that has no place is an error."""
    (sequences, tokens), (pages, size) = new.shape[:2], cache.shape[:2]
    if slots is not None:
        check_indices("slots", slots, pages * size, "slots in the cache")
        return slots
    assert lengths is not None
    table = torch.arange(sequences)[:, None] if table is None else table.long()
    slots = torch.full((sequences, tokens), -1)
    for sequence, (row, length) in enumerate(zip(table, lengths.tolist())):
        if len(row) and row.max() < 0:
            continue
        if not 0 <= length <= len(row) * size - tokens:
            raise OperandError(
                f"sequence {sequence} has {length} tokens and room for {len(row) * size}, so {tokens} more do not fit; "
                "give it more pages in `block_table`, or a longer cache"
            )
        positions = length + torch.arange(tokens)
        used = row[positions // size]
        if (wrong := used[(used < 0) | (used >= pages)]).numel():
            raise OperandError(
                f"`block_table` gives the new tokens of sequence {sequence} page {int(wrong[0])}, and the cache has "
                f"{pages}; allocate the page before appending"
            )
        slots[sequence] = used * size + positions % size
    return slots


def append(parts: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]], slots: torch.Tensor) -> None:
    """Each part is some new tokens, their cache, and its scale."""
    size, inside = parts[0][1].shape[1], slots >= 0
    slots = slots[inside].long()
    for new, cache, scale in parts:
        new = new[inside]
        if cache.dtype in FP8:
            largest = torch.finfo(cache.dtype).max
            new = (new.float() if scale is None else new.float() / scale.float()[:, None]).clamp(-largest, largest)
        cache[slots // size, slots % size] = new.to(cache.dtype)
