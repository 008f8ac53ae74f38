"""TransformerEngine's mask types, windows and biases, as options of `ops.attention`. In a mask, True hides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from despina.ops import OperandError
from despina.ops.checks import INDICES, check_choice, check_shape, check_tensor

MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
Mask: TypeAlias = torch.Tensor | Sequence[torch.Tensor] | None
Window = tuple[int, int] | None
# Of the queries, and of the keys.
CuSeqlens: TypeAlias = tuple[torch.Tensor | None, torch.Tensor | None]


def mask_type_named(name: str) -> str:
    name = name.replace(",", "_").replace("causal_padding", "padding_causal") if isinstance(name, str) else name
    check_choice("attn_mask_type", name, MASK_TYPES)
    return name


def given_or(given: bool | None, default: bool | None) -> bool | None:
    """A call's `bottom_right_diagonal`, or else the layer's."""
    return default if given is None else given


def window_options(mask_type: str, window: Window, bottom_right_diagonal: bool | None) -> dict[str, Any]:
    """-1 is a side with no limit. A causal type says where the diagonal lies; otherwise it ends at the bottom right."""
    left, right = window or (-1, -1)
    is_causal = "causal" in mask_type
    at_bottom = "bottom_right" in mask_type if is_causal else bottom_right_diagonal is not False
    # (-1, 0) is the default window of the causal types, which a call that changes the type may still carry.
    if is_causal or (left, right) == (-1, 0):
        right = -1
    limits = None
    if (left, right) != (-1, -1):
        limits = None if left == -1 else left, None if right == -1 else right
    return {"causal": is_causal, "window": limits, "align": "bottom_right" if at_bottom else "top_left"}


def bias_options(kind: str, bias: torch.Tensor | None, slopes: torch.Tensor | None, scale: float) -> dict[str, Any]:
    check_choice("core_attention_bias_type", kind, ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi"))
    if (bias is not None) != kind.endswith("scale_bias"):
        raise OperandError(
            '`core_attention_bias` goes with the types "pre_scale_bias" and "post_scale_bias", and no other'
        )
    if slopes is not None and kind != "alibi":
        raise OperandError('`alibi_slopes` needs `core_attention_bias_type="alibi"`')
    if bias is not None and kind == "pre_scale_bias":
        bias = bias * scale
    return {"bias": bias, "alibi_slopes": slopes}


def alibi_slopes(heads: int, device: torch.device) -> torch.Tensor:
    """A geometric series for a power of two of heads. The others take every second slope of the next such series."""
    whole = 1 << int(math.log2(heads))
    places = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(-8 / whole * torch.where(places < whole, places + 1, places - whole + 0.5))


def arbitrary_options(mask: Mask) -> dict[str, Any]:
    if mask is None:
        raise OperandError('the mask type "arbitrary" needs an `attention_mask`')
    check_tensor("attention_mask", mask, (torch.bool,))
    return {"mask": torch.logical_not(mask)}


def packed_options(mask_type: str, cu_seqlens: CuSeqlens, cu_seqlens_padded: CuSeqlens) -> dict[str, Any]:
    """For "thd". `cu_seqlens` gives the lengths, and `cu_seqlens_padded` the starts if there are gaps."""
    if mask_type == "arbitrary":
        raise OperandError('the "thd" format cannot take the mask type "arbitrary"; pad the batch and use "bshd"')
    options = {}
    for side, unpadded, padded in zip(("query", "key"), cu_seqlens, cu_seqlens_padded):
        if unpadded is None:
            raise OperandError('the "thd" format needs both `cu_seqlens_q` and `cu_seqlens_kv`')
        options[f"{side}_offsets"] = unpadded if padded is None else padded
        if padded is not None:
            options[f"{side}_lengths"] = unpadded.diff()
    return options


class Padding(NamedTuple):
    """Which queries and keys are padding, as [batch, tokens]. It may lie anywhere in a sequence."""

    queries: torch.Tensor
    keys: torch.Tensor


def length_options(cu_seqlens_q: torch.Tensor, cu_seqlens_kv: torch.Tensor, batch: int) -> dict[str, Any]:
    return {"query_lengths": _lengths(cu_seqlens_q, batch), "key_lengths": _lengths(cu_seqlens_kv, batch)}


def _lengths(cu_seqlens: torch.Tensor, batch: int) -> torch.Tensor:
    check_tensor("cu_seqlens", cu_seqlens, INDICES)
    check_shape("cu_seqlens", cu_seqlens.shape, (batch + 1,), "[batch + 1]")
    return cu_seqlens.diff()


def padding_of(mask: Mask, cu_seqlens: CuSeqlens, batch: int, tokens: tuple[int, int]) -> Padding:
    """A side's `cu_seqlens` takes precedence over its mask."""
    if mask is None:
        raise OperandError("a padding mask type needs an `attention_mask`, or both `cu_seqlens_q` and `cu_seqlens_kv`")
    is_pair = isinstance(mask, (tuple, list))
    if is_pair and len(mask) != 2:
        raise OperandError(f"`attention_mask` has {len(mask)} parts, and must be one mask or a pair (queries, keys)")
    side_masks: Sequence[torch.Tensor] = mask if is_pair else (mask, mask)
    sides = []
    for side_mask, cumulative, length in zip(side_masks, cu_seqlens, tokens):
        if cumulative is not None:
            sides.append(torch.arange(length, device=cumulative.device) >= _lengths(cumulative, batch)[:, None])
            continue
        check_tensor("attention_mask", side_mask, (torch.bool,))
        expected = (batch, *[1] * (side_mask.ndim - 2), length)
        check_shape("attention_mask", side_mask.shape, expected, "[batch, 1, 1, tokens], or a pair (queries, keys)")
        sides.append(side_mask.reshape(batch, length))
    return Padding(*sides)


def without_padding(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any], padding: Padding
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, dict[str, Any], torch.Tensor]:
    """Moves each sequence's tokens in front of its padding, so that lengths describe them.

    The last result gives each query's new place. A diagonal that ends at the last real query and the last real key
    needs this: for keys `. . a b c` and queries `b c .`, where a dot is padding, it becomes `a b c . .` and `b c .`.
    """
    query_order, key_order = (side.to(torch.uint8).argsort(dim=1, stable=True) for side in padding)
    lengths = [(~side).sum(1, dtype=torch.int32) for side in padding]
    options = options | {"query_lengths": lengths[0], "key_lengths": lengths[1]}
    if (bias := options["bias"]) is not None:
        bias = bias.reshape(*[1] * (4 - bias.ndim), *bias.shape)
        if bias.shape[2] > 1:
            bias = bias.take_along_dim(query_order[:, None, :, None], 2)
        if bias.shape[3] > 1:
            bias = bias.take_along_dim(key_order[:, None, None, :], 3)
        options["bias"] = bias
    q, k, v = reordered(q, query_order), reordered(k, key_order), reordered(v, key_order)
    return q, k, v, options, query_order.argsort(dim=1)


def reordered(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """The tokens of [batch, tokens, heads, dim] in each sequence's `order`."""
    return x.gather(1, order[:, :, None, None].expand_as(x))
