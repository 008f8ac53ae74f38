"""Sorts tokens by expert for a `GroupedLinear`, pads the groups, and undoes both.

A `row_id_map` is int32 [tokens, slots]: the sorted row of each of a token's choices, or -1. The slots are the experts
for a mask, and the top-k choices for indices. An expert's tokens keep their order. PyTorch builds these small maps, and
kernels move the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from despina.nn.arguments import check_count, require
from despina.nn.context import ambient
from despina.nn.kernels.permutation import combine_kernel, scatter_kernel
from despina.nn.quantized_weight import dense
from despina.ops import OperandError
from despina.ops.checks import FLOATS, INDICES, check_choice, check_shape, check_tensor, common_device
from despina.ops.device import has_kernels, launching_on
from despina.runtime.helpers import cdiv, next_power_of_2

_MOST_COLUMNS = 2048
_MASKS = (torch.bool, torch.uint8, torch.int8, *INDICES)
_PROBABILITIES = (*FLOATS, torch.float64)


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int | None = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """The rows of each expert in turn, and the `row_id_map`.

    `routing_map` is a mask of [tokens, experts], or with the type "index" the experts' numbers in [tokens, top_k],
    where a negative one is no choice. The result has `num_out_tokens` rows: choices beyond them are dropped, and spare
    rows are zero. If that is not positive, it has a row for each choice, and a mask is read back to count them.
    """
    check_choice("map_type", map_type, ("mask", "index"))
    _check_routing(inp, routing_map, _MASKS if map_type == "mask" else INDICES)
    rows = _rows_of_mask(routing_map) if map_type == "mask" else _rows_of_indices(routing_map)
    count = -1 if num_out_tokens is None else int(num_out_tokens)
    if count <= 0:
        count = int(routing_map.count_nonzero()) if map_type == "mask" else routing_map.numel()
    rows = torch.where(rows < count, rows, -1)
    return _scattered(inp, rows, count), rows


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | None = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask, with each sorted row's element of `probs` between its two results."""
    out, rows = moe_permute(inp, routing_map, num_out_tokens)
    return out, _scattered_probabilities(probs, rows, len(out)), rows


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`moe_permute_with_probs`, with zeros that bring each expert's rows to a multiple of `align_size`.

    The last two results give the padding before each expert, and its padded count. The map includes that padding.
    """
    _check_routing(inp, routing_map, _MASKS)
    check_count("align_size", align_size)
    counts = routing_map.count_nonzero(0)
    if not counts.equal(tokens_per_expert.to(counts)):
        raise OperandError(f"`tokens_per_expert` must be the sums of `routing_map`'s columns, {counts.tolist()}")
    padding = -counts % align_size
    offsets, count = padding.cumsum(0) - padding, int((counts + padding).sum())
    rows = _rows_of_mask(routing_map)
    rows = torch.where(rows >= 0, rows + offsets.int(), -1)
    return _scattered(inp, rows, count), _scattered_probabilities(probs, rows, count), rows, offsets, counts + padding


@torch.compiler.disable
def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Each token's sum of its rows, weighted by `merging_probs`. The map says all that the last arguments would."""
    check_choice("map_type", map_type, ("mask", "index"))
    if probs is not None and merging_probs is not None:
        raise OperandError("give either `merging_probs` or its earlier name, `probs`")
    weights = probs if merging_probs is None else merging_probs
    _check_tokens(inp)
    check_tensor("row_id_map", row_id_map, (torch.int32,))
    check_shape("row_id_map", row_id_map.shape, (None, None), "the map that `moe_permute` returned")
    common_device(inp=inp, row_id_map=row_id_map, merging_probs=weights)
    if restore_shape is not None:
        check_shape("restore_shape", restore_shape, (len(row_id_map), inp.shape[1]), "[tokens, hidden]")
    if weights is not None:
        _check_probabilities("merging_probs", weights, row_id_map)
        weights = weights.float().contiguous()
    require((row_id_map < len(inp)).all(), "`inp` has fewer rows than `moe_permute` gave with this `row_id_map`")
    return _Combine.apply(dense(inp), row_id_map.contiguous(), weights)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts the rows into runs of `split_sizes`, and puts run `sorted_index[i]` in place i."""
    return _scattered(inp, _rows_of_chunks(inp, split_sizes, sorted_index), len(inp))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`probs` has an element for each row, and is sorted with them."""
    rows = _rows_of_chunks(inp, split_sizes, sorted_index)
    return _scattered(inp, rows, len(inp)), _scattered_probabilities(probs.reshape(-1, 1), rows, len(inp))


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """Switch Transformer's load-balancing loss, which is `coeff` for an even load. It is PyTorch's two sums."""
    weighted = (probs.sum(0, dtype=torch.float32) * tokens_per_expert).sum()
    return (weighted * (num_experts * coeff / topk) / total_num_tokens / total_num_tokens).to(probs.dtype)


class _Alignment(torch.nn.Module):
    """Despina's matmuls take any number of rows. These layers serve programs that count on the padding."""

    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        check_count("num_gemms", num_gemms)
        check_count("align_size", 1 if align_size is None else align_size)
        self.num_gemms, self.align_size = num_gemms, align_size

    def _padding(self, inp: Tensor, m_splits: Sequence[int], is_padded: bool) -> list[int]:
        if self.align_size is None:
            recipe = ambient.region.recipe
            self.align_size = 16 if recipe is None else 32 if recipe.mxfp8() else 128 if recipe.nvfp4() else 16
        padding = [-count % self.align_size for count in m_splits]
        if len(m_splits) != self.num_gemms or sum(m_splits) + (sum(padding) if is_padded else 0) != len(inp):
            raise OperandError(
                f"`m_splits` is {list(m_splits)}, and must be the {self.num_gemms} unpadded counts of {len(inp)} rows"
            )
        return padding


class Fp8Padding(_Alignment):
    """Adds rows of zeros to each group, up to a multiple of `align_size`. It returns them and the new counts."""

    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        padding = self._padding(inp, m_splits, is_padded=False)
        if any(padding):
            zeros = inp.new_zeros(max(padding), *inp.shape[1:])
            groups = inp.split(list(m_splits))
            inp = torch.cat([part for group, extra in zip(groups, padding) for part in (group, zeros[:extra])])
        return inp, [count + extra for count, extra in zip(m_splits, padding)]


class Fp8Unpadding(_Alignment):
    """Undoes `Fp8Padding`, given the counts from before it."""

    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        padding = self._padding(inp, m_splits, is_padded=True)
        lengths = [length for pair in zip(m_splits, padding) for length in pair]
        return torch.cat(inp.split(lengths)[::2]) if any(padding) else inp


def _check_tokens(inp: Tensor) -> None:
    check_tensor("inp", inp)
    check_shape("inp", inp.shape, (None, None), "[tokens, hidden]")


def _check_routing(inp: Tensor, routing_map: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    _check_tokens(inp)
    check_tensor("routing_map", routing_map, dtypes)
    check_shape("routing_map", routing_map.shape, (len(inp), None), "[tokens, experts] or [tokens, top_k]")
    common_device(inp=inp, routing_map=routing_map)


def _check_probabilities(name: str, probs: Tensor, rows: Tensor) -> None:
    check_tensor(name, probs, _PROBABILITIES)
    check_shape(name, probs.shape, rows.shape, "shaped like the routing map")


def _rows_of_mask(mask: Tensor) -> Tensor:
    is_chosen = mask != 0
    earlier = is_chosen.T.flatten().cumsum(0, dtype=torch.int32) - 1
    return torch.where(is_chosen, earlier.view(mask.shape[::-1]).T, -1).contiguous()


def _rows_of_indices(indices: Tensor) -> Tensor:
    keys = torch.where(indices >= 0, indices, torch.iinfo(indices.dtype).max).flatten()
    return torch.where(indices >= 0, _inverse(keys.argsort(stable=True)).view(indices.shape), -1).int().contiguous()


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _rows_of_chunks(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    _check_tokens(inp)
    check_tensor("split_sizes", split_sizes, INDICES)
    check_tensor("sorted_index", sorted_index, INDICES)
    check_shape("sorted_index", sorted_index.shape, (split_sizes.numel(),), "[chunks]")
    sizes, order = (given.to(inp.device, torch.int64).flatten() for given in (split_sizes, sorted_index))
    ordered, places = order.sort()
    require(
        (ordered == torch.arange(len(order), device=inp.device)).all() & (sizes >= 0).all() & (sizes.sum() == len(inp)),
        "`split_sizes` must add up to the rows of `inp`, and `sorted_index` must name each chunk once",
    )
    ends, tokens = sizes.cumsum(0), torch.arange(len(inp), device=inp.device)
    shifts = sizes[order].cumsum(0)[places] - ends
    return (tokens + shifts[torch.bucketize(tokens, ends, right=True)]).int()[:, None]


def _scattered_probabilities(probs: Tensor, rows: Tensor, count: int) -> Tensor:
    _check_probabilities("probs", probs, rows)
    # Unused slots go to one more element, which is cut off.
    places = torch.where(rows >= 0, rows, count).flatten().long()
    return probs.new_zeros(count + 1).scatter(0, places, probs.flatten())[:count]


@torch.compiler.disable
def _scattered(inp: Tensor, rows: Tensor, count: int) -> Tensor:
    return _Scatter.apply(dense(inp), rows, count)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(rows)
        return _scatter(x, rows, None, count)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _combine(gradient, ctx.saved_tensors[0], None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        ctx.count = len(x)
        ctx.save_for_backward(rows, weights, x if ctx.needs_input_grad[2] else None)
        return _combine(x, rows, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        rows, weights, x = ctx.saved_tensors
        of_x, of_weights = _scatter(gradient, rows, weights, ctx.count, x)
        return of_x, None, of_weights


def _tiles(rows: Tensor, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    columns = min(_MOST_COLUMNS, max(128, next_power_of_2(width)))
    return (len(rows), cdiv(width, columns)), {"SLOTS": next_power_of_2(rows.shape[1]), "COLUMNS": columns}


def _scatter(
    x: Tensor, rows: Tensor, weights: Tensor | None, count: int, other: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`count` rows, and for each slot the product of its token with its row of `other`."""
    out, width = x.new_zeros(count, x.shape[1]), x.shape[1]
    grid, tile = _tiles(rows, width)
    dots = None if other is None else x.new_zeros(*rows.shape, max(1, grid[1]), dtype=torch.float32)
    if not has_kernels(x.device):
        used = (rows >= 0).nonzero(as_tuple=True)
        values = x[used[0]].float()
        out[rows[used]] = (values if weights is None else values * weights[used][:, None]).to(x.dtype)
        if dots is not None and other is not None:
            dots[..., 0][used] = (values * other[rows[used]]).sum(1)
    elif out.numel() and rows.numel():
        other = None if other is None else other.contiguous()
        with launching_on(x.device):
            scatter_kernel[grid](x.contiguous(), rows, weights, out, other, dots, rows.shape[1], width, **tile)
    return out, None if dots is None else dots.sum(2)


def _combine(x: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    width = x.shape[1]
    if not has_kernels(x.device):
        used = (rows >= 0).nonzero(as_tuple=True)
        values = x[rows[used]].float()
        values = values if weights is None else values * weights[used][:, None]
        return values.new_zeros(len(rows), width).index_add_(0, used[0], values).to(x.dtype)
    if not x.numel() or not rows.numel():
        return x.new_zeros(len(rows), width)
    out, (grid, tile) = x.new_empty(len(rows), width), _tiles(rows, width)
    with launching_on(x.device):
        combine_kernel[grid](x.contiguous(), rows, weights, out, rows.shape[1], width, **tile)
    return out
