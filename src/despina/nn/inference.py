"""`InferenceParams`: the keys and values of earlier tokens, for layers that generate."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from despina import ops
from despina.nn.arguments import check_count, refuse
from despina.nn.layer import Device, default_device
from despina.ops import OperandError
from despina.ops.checks import FLOATS, check_choice


class InferenceParams:
    """A KV cache for each `layer_number`. Call `pre_step` before each forward pass, to say what the batch holds.

    Row i of a cache belongs to sequence i of the step. Lengths are kept on the device and change in place, so a CUDA
    graph of a forward pass serves every step. TransformerEngine's paged cache has pages for all sequences at their full
    length, so it is no smaller than this one, and `is_paged`, `total_num_pages` and `page_size` change nothing.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: None = None,
        *,
        device: Device = None,
    ) -> None:
        refuse("InferenceParams", custom_cache_manager=custom_cache_manager)
        self.max_batch_size, self.max_sequence_length = max_batch_size, max_sequence_length
        self.num_heads_kv, self.head_dim_k, self.head_dim_v = num_heads_kv, head_dim_k, head_dim_v or head_dim_k
        for name in ("max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k", "head_dim_v"):
            check_count(name, getattr(self, name))
        check_choice("dtype", dtype, FLOATS)
        check_choice("qkv_format", qkv_format, ("sbhd", "bshd", "thd"))
        self.dtype, self.is_paged, self.max_ctx_len = dtype, is_paged, max_ctx_len
        self.device = default_device() if device is None else torch.device(device)
        self.cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()
        self._new_tokens: list[int] = []
        # One copy from the host fills all five. The first three have a spare element at the end.
        self._counts = torch.zeros(5, max_batch_size + 1, dtype=torch.int32, device=self.device)
        self._before, self._new, self._total, self.cu_seqlens_q, self.cu_seqlens_kv = self._counts

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    def reset(self) -> None:
        """Forgets every sequence, and keeps the memory."""
        self.pre_step({})

    def allocate_memory(self, layer_number: int) -> None:
        shape = self.max_batch_size, self.max_sequence_length, self.num_heads_kv
        with torch.inference_mode(False):
            keys = torch.zeros(*shape, self.head_dim_k, dtype=self.dtype, device=self.device)
            self.cache[layer_number] = keys, keys.new_zeros(*shape, self.head_dim_v)

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Takes each sequence's count of new tokens, in the batch's order. One that is left out has finished."""
        if len(step_dict) > self.max_batch_size:
            raise OperandError(
                f"the step has {len(step_dict)} sequences, and `max_batch_size` is {self.max_batch_size}"
            )
        new = [int(count) for count in step_dict.values()]
        for count in new:
            check_count("step_dict", count, 0)
        old_rows = {sequence: row for row, sequence in enumerate(self.sequences)}
        moves = {row: old_rows[name] for row, name in enumerate(step_dict) if old_rows.get(name, row) != row}
        if moves:
            targets, sources = torch.tensor([list(moves), list(moves.values())], device=self.device)
            for cache in itertools.chain(*self.cache.values()):
                cache[targets] = cache[sources]
        before = [self.sequences.get(name, 0) for name in step_dict]
        total = [earlier + count for earlier, count in zip(before, new)]
        self.sequences, self._new_tokens = OrderedDict(zip(step_dict, total)), new
        idle = [0] * (self.max_batch_size - len(new))
        lengths = [[*counts, *idle, 0] for counts in (before, new, total)]
        offsets = [[0, *itertools.accumulate(counts + idle)] for counts in (new, total)]
        self._counts.copy_(torch.tensor(lengths + offsets, dtype=torch.int32, device="cpu"))

    def get_seqlens_pre_step(self) -> torch.Tensor:
        """Each row's tokens before this step."""
        return self._before[:-1]

    def positions(self, x: torch.Tensor, layout: str) -> torch.Tensor:
        """Where each token of `x` stands in its sequence, as [batch, tokens] or for "thd" [tokens]. Padding is at 0."""
        rows, places, is_real = self._tokens(x, layout)
        return torch.where(is_real, self._before[rows] + places, 0)

    def _tokens(self, x: torch.Tensor, layout: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each token's row, its place among that row's new tokens, and whether it is not padding."""
        self._check_step(x, layout)
        if layout == "thd":
            tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
            rows = torch.bucketize(tokens, self.cu_seqlens_q[1:], right=True)
            places = tokens - self.cu_seqlens_q[rows]
        else:
            rows = torch.arange(x.shape[layout.index("b")], device=x.device)[:, None]
            places = torch.arange(x.shape[layout.index("s")], device=x.device)
        return rows, places, places < self._new[rows]

    def _check_step(self, x: torch.Tensor, layout: str) -> None:
        new = self._new_tokens
        if not new:
            raise OperandError("call `inference_params.pre_step({sequence: new tokens, ...})` before each forward pass")
        if (longest := max(self.sequences.values())) > self.max_sequence_length:
            raise OperandError(
                f"a sequence has {longest} tokens, and `max_sequence_length` is {self.max_sequence_length}"
            )
        if layout == "thd":
            fits = sum(new) <= len(x)
        else:
            batch, tokens = x.shape[layout.index("b")], x.shape[layout.index("s")]
            fits = len(new) <= batch <= self.max_batch_size and max(new) <= tokens
        if not fits:
            raise OperandError(
                f"`pre_step` announced {new} new tokens of at most {self.max_batch_size} sequences, and the layer was "
                f"given {layout} of shape {list(x.shape)}"
            )

    def attend(
        self, layer_number: int | None, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """Appends `k` and `v`, and attends to all that is cached. All are "bshd" or "thd", with padding at the end."""
        if layer_number is None:
            raise OperandError("`inference_params` keeps a cache for each `layer_number`; give the layer one")
        if layer_number not in self.cache:
            self.allocate_memory(layer_number)
        if q.dtype != self.dtype:
            raise OperandError(f"the layer computes in {q.dtype} and `inference_params` holds {self.dtype}")
        caches, layout = self.cache[layer_number], "thd" if q.ndim == 3 else "bshd"
        rows, places, is_real = self._tokens(q, layout)
        positions, length = self._before[rows] + places, self.max_sequence_length
        # The replay of a graph runs no check on the host. The kernel asserts that a slot exists.
        slots = torch.where(positions < length, rows * length + positions, self.max_batch_size * length)
        ops.append_to_cache(k, v, *caches, slots=torch.where(is_real, slots, -1))

        if layout == "bshd" and (q.shape[1] > 1 or options["bias"] is not None):
            batch = len(q)
            lengths = {"query_lengths": self._new[:batch], "key_lengths": self._total[:batch]}
            out = ops.attention(q, caches[0][:batch], caches[1][:batch], **lengths, **options)
        else:
            refuse('`inference_params` with "thd"', core_attention_bias=options["bias"])
            batch = self.max_batch_size if layout == "thd" else len(q)
            shared = {name: value for name, value in options.items() if name not in ("bias", "align")}
            offsets = self.cu_seqlens_q if layout == "thd" else None
            keys, values = caches[0][:batch], caches[1][:batch]
            out = ops.paged_attention(q, keys, values, None, self._total[:batch], query_offsets=offsets, **shared)
            out = torch.where(is_real[..., None, None], out, 0)
        return _NoGradient.apply(out, q, k, v)


class _NoGradient(torch.autograd.Function):
    """Cached keys have no history, so a backward pass would give some of each gradient and miss the rest."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        raise OperandError("attention with `inference_params` has no gradient; leave them out to train")
