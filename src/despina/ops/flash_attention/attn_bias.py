"""xFormers' descriptions of a mask, under their own names. Each stands for some arguments of `attention`."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from despina.ops.checks import OperandError
from despina.ops.flash_attention.checks import Window, reach

_Bias = TypeVar("_Bias", bound="AttentionBias")
_Blocks = TypeVar("_Blocks", bound="BlockDiagonalMask")
Device: TypeAlias = torch.device | str | None


class AttentionBias:
    """Masks nothing. Its subclasses set these attributes."""

    causal = False
    align = "top_left"
    window: Window | None = None
    bias: torch.Tensor | None = None

    def keywords(self, device: torch.device) -> dict[str, Any]:
        """What `attention` takes in its place."""
        return {"causal": self.causal, "align": self.align, "window": self.window, "bias": self.bias}

    def to(self: _Bias, device: Device) -> _Bias:
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, (torch.Tensor, SequenceLengths)):
                setattr(moved, name, value.to(device))
        return moved

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> torch.Tensor:
        """The additive bias itself, of 0 and -inf, with a `shape` of [..., queries, keys]."""
        left, right = reach(self.causal, self.window)
        dense = torch.full(tuple(shape[-2:]), -math.inf, dtype=dtype, device=device)
        for queries, keys in self._blocks(*shape[-2:]):
            block = dense[slice(*queries), slice(*keys)]
            shift = block.shape[1] - block.shape[0] if self.align == "bottom_right" else 0
            seen = torch.ones_like(block, dtype=torch.bool)
            seen = seen if right is None else seen.tril(shift + right)
            block.masked_fill_(seen if left is None else seen.triu(shift - left), 0)
        return dense.expand(*shape) if self.bias is None else dense.expand(*shape) + self.bias.to(dense)

    def _blocks(self, queries: int, keys: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        yield (0, queries), (0, keys)


def _last_keys(count: int) -> Window:
    if count <= 0:
        raise OperandError(f"a local attention window holds {count} keys, and must hold at least the query's own")
    return count - 1, 0


class LowerTriangularMask(AttentionBias):
    causal = True

    def __init__(self, device: Device = None) -> None:
        """It holds no tensor, so it serves any `device`."""

    def add_bias(self, bias: torch.Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias if self.bias is None else self.bias + bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: torch.Tensor) -> None:
        self.bias = bias


class LowerTriangularFromBottomRightMask(AttentionBias):
    causal, align = True, "bottom_right"

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    def __init__(self, _window_size: int) -> None:
        self.window = _last_keys(_window_size)


class LocalAttentionFromBottomRightMask(AttentionBias):
    align = "bottom_right"

    def __init__(self, window_left: int, window_right: int) -> None:
        if min(window_left, window_right) < 0:
            raise OperandError(f"the window is ({window_left}, {window_right}), and neither side may be negative")
        self.window = window_left, window_right


class SequenceLengths(NamedTuple):
    """Where packed sequences start and how many of their tokens count, on the device and on the host."""

    seqstart: torch.Tensor
    seqlen: torch.Tensor
    seqstart_py: list[int]
    seqlen_py: list[int]

    @classmethod
    def from_seqlens(cls, lengths: Sequence[int], device: Device, padding: int | None = None) -> SequenceLengths:
        lengths = [int(length) for length in lengths]
        if any(length < 0 or (padding is not None and length > padding) for length in lengths):
            limit = "" if padding is None else f" or exceed the padding of {padding}"
            raise OperandError(f"the sequence lengths are {lengths}, and none may be negative{limit}")
        starts = [0, *itertools.accumulate(length if padding is None else padding for length in lengths)]
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        seqstart, seqlen = (torch.tensor(numbers, dtype=torch.int32, device=device) for numbers in (starts, lengths))
        return cls(seqstart, seqlen, starts, lengths)

    @property
    def max_seqlen(self) -> int:
        return max(self.seqlen_py, default=0)

    def to(self, device: Device) -> SequenceLengths:
        return self._replace(seqstart=self.seqstart.to(device), seqlen=self.seqlen.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py))

    def split(self, packed: torch.Tensor, batch_sizes: Sequence[int] | None = None) -> list[torch.Tensor]:
        """Undoes the packing of tensors that each held so many sequences of one length."""
        sizes = [1] * len(self.seqlen_py) if batch_sizes is None else batch_sizes
        edges = [self.seqstart_py[at] for at in (0, *itertools.accumulate(sizes))]
        if packed.shape[:2] != (1, edges[-1]):
            raise OperandError(f"the tensor has shape {list(packed.shape)}, and must begin with [1, {edges[-1]}]")
        return [packed[0, start:stop].unflatten(0, (size, -1)) for size, start, stop in zip(sizes, edges, edges[1:])]


class PackedMask(AttentionBias):
    """Sequences lie end to end in a batch of one, and each attends to itself."""

    def __init__(self, q_seqinfo: SequenceLengths, k_seqinfo: SequenceLengths) -> None:
        queries, keys = len(q_seqinfo.seqlen_py), len(k_seqinfo.seqlen_py)
        if queries != keys:
            raise OperandError(f"there are {queries} query lengths and {keys} key lengths; give both for each sequence")
        self.q_seqinfo, self.k_seqinfo = q_seqinfo, k_seqinfo

    def keywords(self, device: torch.device) -> dict[str, Any]:
        offsets = {"query_offsets": self.q_seqinfo.seqstart, "key_offsets": self.k_seqinfo.seqstart}
        return {**super().keywords(device), **{name: tensor.to(device) for name, tensor in offsets.items()}}

    def check_tokens(self, queries: int, keys: int) -> None:
        described = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (queries, keys) != described:
            raise OperandError(
                f"`attn_bias` describes {described[0]} queries and {described[1]} keys, "
                f"but there are {queries} and {keys}"
            )

    def _blocks(self, queries: int, keys: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        self.check_tokens(queries, keys)
        return zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals())


class BlockDiagonalMask(PackedMask):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls: type[_Blocks], q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device = None
    ) -> _Blocks:
        queries = SequenceLengths.from_seqlens(q_seqlen, device)
        return cls(queries, queries if kv_seqlen is None else SequenceLengths.from_seqlens(kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls: type[_Blocks], tensors: Sequence[torch.Tensor]) -> tuple[_Blocks, torch.Tensor]:
        """Packs tensors of [sequences, tokens, ...]."""
        mask = cls.from_seqlens(_lengths(tensors), device=tensors[0].device)
        mask._batch_sizes = [tensor.shape[0] for tensor in tensors]
        return mask, _packed(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[_Blocks],
        tensors_q: Sequence[torch.Tensor],
        tensors_k: Sequence[torch.Tensor],
        tensors_v: Sequence[torch.Tensor] | None = None,
    ) -> tuple[_Blocks, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        mask = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k), device=tensors_q[0].device)
        mask._batch_sizes = [tensor.shape[0] for tensor in tensors_q]
        return mask, _packed(tensors_q), _packed(tensors_k), None if tensors_v is None else _packed(tensors_v)

    def split_queries(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def split_kv(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return self._as(BlockDiagonalCausalMask, self.window)

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return self._as(BlockDiagonalCausalFromBottomRightMask, self.window)

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return self._as(BlockDiagonalCausalLocalAttentionMask, _last_keys(window_size))

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, _last_keys(window_size))

    def _as(self, kind: type[_Blocks], window: Window | None) -> _Blocks:
        mask = kind(self.q_seqinfo, self.k_seqinfo)
        mask.window, mask._batch_sizes = window, self._batch_sizes
        return mask


def _lengths(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors for _ in range(tensor.shape[0])]


def _packed(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]


class BlockDiagonalCausalMask(BlockDiagonalMask):
    causal = True


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    causal, align = True, "bottom_right"


class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """Made by `BlockDiagonalMask.make_local_attention`."""


class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """Made by `BlockDiagonalMask.make_local_attention_from_bottomright`."""


class BlockDiagonalPaddedKeysMask(PackedMask):
    """Each sequence has room for `kv_padding` keys. `k_seqinfo.seqlen` may be advanced in place between calls."""

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], *, device: Device = None
    ) -> BlockDiagonalPaddedKeysMask:
        keys = SequenceLengths.from_seqlens(kv_seqlen, device, kv_padding)
        return cls(SequenceLengths.from_seqlens(q_seqlen, device), keys)

    def keywords(self, device: torch.device) -> dict[str, Any]:
        return {**super().keywords(device), "key_lengths": self.k_seqinfo.seqlen.to(device)}


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    causal, align = True, "bottom_right"
