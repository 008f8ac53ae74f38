"""Masks for transformers' mask interface. The mask alone says which keys a query sees, as it does for eager attention.

Some models also tell the attention function of a window, or that it is causal. Others do not, so neither is heeded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "get_device")),
}


class LazyMask(torch.Tensor):
    """A boolean mask [batch, 1, queries, keys] that is held as the kernel takes it, so that memory stays linear.

    A model that computes with its mask, instead of only handing it on, gets every element, and from then on the kernel
    does too. `padding` is [batch, 1, 1, keys], and `window` counts the query's own key.
    """

    causal: bool
    window: int | None
    padding: torch.Tensor | None
    elements: torch.Tensor | None
    spell_out: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DESCRIPTIONS:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = tree_map_only(LazyMask, LazyMask.whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    def whole(self) -> torch.Tensor:
        if self.elements is None:
            self.elements = self.spell_out()
        return self.elements


def create(*, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0, **given: Any) -> torch.Tensor:
    """transformers allows a "skip" only where nothing has been added to the plain pattern, such as packed sequences."""
    sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
    no_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    spell_out = functools.partial(sdpa_mask, **sizes, **{**given, **no_skip})
    pattern, window = given.get("mask_function", causal_mask_function), given.get("local_size")
    # The kernel puts the last query at the last key, which the spare room of a static cache upsets.
    aligned = isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
    chunked = getattr(given.get("config"), "attention_chunk_size", None) is not None
    plain = pattern is causal_mask_function or (window is not None and not chunked)
    causal = bool(given.get("allow_is_causal_skip", True) and plain and aligned)
    if not causal and pattern is not bidirectional_mask_function:
        return spell_out()

    shape = given["batch_size"], 1, q_length, kv_length
    mask = torch.empty((), dtype=torch.bool, device=given.get("device")).expand(shape).as_subclass(LazyMask)
    padding = prepare_padding_mask(given.get("attention_mask"), kv_length, kv_offset)
    mask.padding = None if padding is None else padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    mask.causal, mask.window, mask.elements, mask.spell_out = causal, window if causal else None, None, spell_out
    return mask


def as_arguments(mask: torch.Tensor, keys: int) -> dict[str, Any]:
    """The arguments of `ops.attention` that say what a mask does."""
    if isinstance(mask, LazyMask) and mask.elements is None and mask.shape[-1] == keys:
        return {"causal": mask.causal, "window": causal_window(mask.window), "mask": mask.padding}
    return {"mask" if mask.dtype == torch.bool else "bias": mask[..., :keys]}


def causal_window(size: int | None) -> tuple[int, int] | None:
    return None if size is None else (size - 1, 0)
