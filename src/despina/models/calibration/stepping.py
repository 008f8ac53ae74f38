"""Two changes to transformers' `generate`, which make many sequences at once cheaper to sample."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer

from despina.models import attention

_FOLDED = "despina_folded"


@contextlib.contextmanager
def heads_folded(model: Any) -> Iterator[None]:
    """PyTorch's attention on the CPU is four times slower for one 16-bit query than for several.

    So in a step of sampling, the query heads that share their keys go in as several queries of one head.
    """
    if model.device.type != "cpu" or model.config._attn_implementation != "sdpa" or attention.why_not(model):
        yield
        return
    stock = transformers.AttentionInterface()["sdpa"]

    def attend(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **options: Any) -> Any:
        if mask is not None or q.shape[2] > 1 or options.get("position_bias") is not None:
            return stock(module, q, k, v, mask, **options)
        folded = q.reshape(*k.shape[:2], -1, q.shape[-1])
        out = torch.nn.functional.scaled_dot_product_attention(folded, k, v, scale=options.get("scaling"))
        return out.reshape(len(q), 1, q.shape[1], -1), None

    transformers.AttentionInterface.register(_FOLDED, attend)
    transformers.AttentionMaskInterface.register(_FOLDED, transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_FOLDED)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")


@contextlib.contextmanager
def cache_allocated_once(model: Any, length: int) -> Iterator[None]:
    """transformers copies its cache to a slightly larger one at each step, which leaves the heap full of holes."""

    def replace_layers(_: Any, __: Any, named: dict[str, Any]) -> None:
        layers = getattr(named.get("past_key_values"), "layers", [])
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer and not layer.get_seq_length():
                layers[index] = _Allocated(length)

    with model.register_forward_pre_hook(replace_layers, with_kwargs=True):
        yield


class _Allocated(DynamicLayer):
    """Its keys and values are the filled part of tensors with room for `length` tokens."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self._room: list[torch.Tensor] = []

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        new, start = (key_states, value_states), self.get_seq_length()
        if not self._room:
            self.lazy_initialization(*new)
            self._room = [each.new_empty(*each.shape[:-2], self._length, each.shape[-1]) for each in new]
        end = start + key_states.shape[-2]
        for room, states in zip(self._room, new):
            room[..., start:end, :] = states
        self.keys, self.values = (room[..., :end, :] for room in self._room)
        return self.keys, self.values
