"""Rotary position embeddings, as angles in [positions, 1, 1, dim]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from despina import ops
from despina.nn.arguments import refuse
from despina.nn.layer import default_device
from despina.ops import OperandError
from despina.ops.checks import check_choice
from despina.ops.rowwise import custom_ops


class RotaryPositionEmbedding(torch.nn.Module):
    """Gives the angles. They are computed in FP32, whatever the model's dtype."""

    inv_freq: torch.Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.rotary_base, self.interleaved = int(dim * min(rotary_percent, 1.0)), rotary_base, interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.register_buffer("inv_freq", self._frequencies(default_device()))

    def _frequencies(self, device: torch.device) -> torch.Tensor:
        return self.rotary_base ** -(torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """The frequencies follow the model to a device, and never to a dtype, which would round them."""
        frequencies, device = self.inv_freq, convert(self.inv_freq).device
        self.inv_freq = self._frequencies(device) if frequencies.is_meta else frequencies.to(device)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """A model that was saved in 16 bits may hold the usual frequencies, rounded. They are computed again."""
        stored = state_dict.get(f"{prefix}inv_freq")
        if stored is not None and stored.element_size() == 2 and not stored.is_meta:
            exact = self._frequencies(stored.device)
            if stored.equal(exact.to(stored.dtype)):
                state_dict[f"{prefix}inv_freq"] = exact
        super()._load_from_state_dict(state_dict, prefix, *others)

    def forward(self, max_seq_len: int, offset: int = 0) -> torch.Tensor:
        # FSDP's mixed precision rounds the buffer in place, which would turn late positions by the wrong angle.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._frequencies(self.inv_freq.device)
        positions = torch.arange(offset, offset + max_seq_len, dtype=torch.float32, device=frequencies.device)
        trained, factor = self.pretrained_max_position_embeddings, self.seq_len_interpolation_factor
        if trained is not None and factor is not None:
            positions = positions / max(factor, max_seq_len / trained)
        angles = positions[:, None] * frequencies
        return torch.stack((angles, angles), -1 if self.interleaved else -2).view(max_seq_len, 1, 1, -1)


def apply_rotary_pos_emb(
    t: torch.Tensor,
    freqs: torch.Tensor,
    tensor_format: str = "sbhd",
    start_positions: torch.Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> torch.Tensor:
    """Turns each head of `t` by `freqs`. A sequence starts at its `start_positions`, or at 0. It is always `fused`."""
    refuse("apply_rotary_pos_emb", cp_size=cp_size != 1, cp_rank=cp_rank != 0)
    check_choice("tensor_format", tensor_format, ("sbhd", "bshd", "thd"))
    positions = None
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise OperandError('the "thd" format needs `cu_seqlens`, to know where each sequence starts')
        tokens = torch.arange(len(t), device=t.device, dtype=cu_seqlens.dtype)
        sequences = torch.bucketize(tokens, cu_seqlens[1:-1].contiguous(), right=True)
        positions = tokens - cu_seqlens[sequences]
        if start_positions is not None:
            positions = positions + start_positions[sequences]
        # Tokens after the last sequence are padding, and may be more than there are angles.
        positions = positions.masked_fill(tokens >= cu_seqlens[-1], 0)
    elif start_positions is not None:
        positions = start_positions[:, None] + torch.arange(t.shape[tensor_format.index("s")], device=t.device)
    return rotated(t, freqs, tensor_format, positions, interleaved)


def apply_fused_qkv_rotary_pos_emb(
    qkv: torch.Tensor,
    q_freqs: torch.Tensor,
    k_freqs: torch.Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: torch.Tensor | None = None,
    interleaved: bool = False,
    **keywords: Any,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Splits each group's queries, key and value off the last axis, and turns the first two."""
    options = tensor_format, start_positions, interleaved
    q, k, v = qkv.split(list(qkv_split_arg_list), -1)
    q = q.reshape(*q.shape[:-2], -1, k.shape[-1])
    q = apply_rotary_pos_emb(q, q_freqs, *options, **keywords)
    return q, apply_rotary_pos_emb(k, k_freqs, *options, **keywords), v


def rotated(
    t: torch.Tensor,
    freqs: torch.Tensor,
    tensor_format: str,
    positions: torch.Tensor | None,
    interleaved: bool,
    backward: bool = False,
) -> torch.Tensor:
    """With `backward`, `t` is the gradient of a rotation that has been checked, and the result is its input's."""
    angles, width = freqs.float(), freqs.shape[-1]
    tables = angles.cos(), angles.sin()
    if backward:
        return custom_ops.rope(t, None, *tables, positions, interleaved, width, tensor_format, True)[0]
    return ops.rope(
        t, None, *tables, positions=positions, interleaved=interleaved, rotary_dim=width, layout=tensor_format
    )
