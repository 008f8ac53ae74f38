"""The paged KV cache, and attention to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from despina import ops
from despina.models import masks
from despina.models.engine.batches import Batch
from despina.models.engine.precision import Precision

# With this many tokens, the queries fill a card without any split of their keys.
_UNSPLIT_TOKENS = 512


class Attention(NamedTuple):
    """One call of attention in a model's forward pass, by the module `name`. `window` counts the query's own key."""

    name: str
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None


def bytes_per_token(calls: Sequence[Attention], dtype: torch.dtype) -> int:
    return sum(call.kv_heads * (call.key_size + call.value_size) for call in calls) * dtype.itemsize


class LayerCache:
    """The keys and values of one call of attention, as [pages, page size, heads, dim]. A page has all layers' parts."""

    def __init__(self, call: Attention, pages: int, page_size: int, precision: Precision, device: torch.device) -> None:
        # Attention reads only what has been written, and a CPU's memory is not taken until then.
        self.keys, self.values = (
            torch.empty(pages, page_size, call.kv_heads, size, dtype=precision.cache_dtype, device=device)
            for size in (call.key_size, call.value_size)
        )
        self.k_scale, self.v_scale = precision.cache_scales(call.name, call.kv_heads)
        self.window = masks.causal_window(call.window)

    def append(self, k: torch.Tensor, v: torch.Tensor, batch: Batch) -> None:
        ops.append_to_cache(k, v, self.keys, self.values, slots=batch.slots, k_scale=self.k_scale, v_scale=self.v_scale)

    def attend(self, q: torch.Tensor, batch: Batch, **options: Any) -> torch.Tensor:
        """From and to [tokens, heads, dim]. `options` are the scale, sinks and soft cap of `ops.paged_attention`."""
        cached = self.keys, self.values, batch.table, batch.lengths
        options |= {"window": self.window, "k_scale": self.k_scale, "v_scale": self.v_scale}
        if not batch.shape.is_packed:
            return ops.paged_attention(q[:, None], *cached, **options)[:, 0]
        splits = 1 if q.shape[0] >= _UNSPLIT_TOKENS else None
        return ops.paged_attention(q, *cached, query_offsets=batch.offsets, splits=splits, **options)
