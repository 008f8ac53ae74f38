"""Tensors as kernels take them, and tiles of their tokens. In a kernel, a field that holds a tensor is a pointer."""

from __future__ import annotations

from typing import NamedTuple

import torch

import despina.language as tl
from despina.runtime.helpers import next_power_of_2
from despina.runtime.jit import jit

# One matrix instruction consumes this much of a row.
_MIN_ROW_BYTES = 32


def padded_size(tensor: torch.Tensor) -> int:
    """The width of a tile that holds a head."""
    return max(16, _MIN_ROW_BYTES // tensor.element_size(), next_power_of_2(tensor.shape[3]))


class Tokens(NamedTuple):
    """[batch, tokens, heads, size], by its strides. All but the last are multiples of `multiple`."""

    pointer: torch.Tensor
    batch: int
    token: int
    head: int
    dim: int
    size: tl.constexpr
    width: tl.constexpr
    multiple: tl.constexpr

    @classmethod
    def of(cls, tensor: torch.Tensor, like: torch.Tensor | None = None) -> Tokens:
        """Its tiles are as wide as those of `like`."""
        # The stride of a lone element means nothing. It must not spoil the alignment, nor be one that TMA refuses.
        batch, token, head = (16 if size == 1 else stride for size, stride in zip(tensor.shape[:3], tensor.stride()))
        # A launch tells the compiler only of multiples of 16, and heads of 40 or 72 are aligned well enough.
        common = batch | token | head | 8
        constants = tensor.shape[3], padded_size(tensor if like is None else like), common & -common
        return cls(tensor, batch, token, head, tensor.stride(3), *map(tl.constexpr, constants))


@jit
def _stride(x: Tokens, stride: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.cast(stride, tl.int64), x.multiple)


@jit
def token_addresses(
    x: Tokens, batch: tl.tensor, head: tl.tensor, token: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses and the mask of some tokens. `inside` is a column, and each index is a column or a scalar."""
    dims = tl.arange(0, x.width)[None, :]
    rows = x.pointer + batch * _stride(x, x.batch) + head * _stride(x, x.head) + token * _stride(x, x.token)
    if x.size < x.width:
        inside = inside & (dims < x.size)
    return rows + dims * tl.cast(x.dim, tl.int64), inside


@jit
def load_tokens(x: Tokens, batch: tl.tensor, head: tl.tensor, token: tl.tensor, inside: tl.tensor) -> tl.tensor:
    addresses, mask = token_addresses(x, batch, head, token, inside)
    return tl.load(addresses, mask=mask, other=0.0)


@jit
def store_tokens(
    x: Tokens, batch: tl.tensor, head: tl.tensor, token: tl.tensor, inside: tl.tensor, tile: tl.tensor
) -> None:
    addresses, mask = token_addresses(x, batch, head, token, inside)
    tl.store(addresses, tile.to(x.pointer.dtype.element_ty), mask=mask)


class Scores(NamedTuple):
    """What broadcasts to [batch, heads, queries, keys], by its strides. None is the stride of a broadcast axis."""

    pointer: torch.Tensor
    batch: int
    head: int
    query: int | None
    key: int | None
    keys: int

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> Scores | None:
        if tensor is None:
            return None
        batch, head, query, key = (0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride()))
        return cls(tensor, batch, head, query or None, key or None, tensor.shape[3])


class Vector(NamedTuple):
    pointer: torch.Tensor
    stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> Vector | None:
        return None if tensor is None else cls(tensor, tensor.stride(0))


@jit
def load_or(vector: Vector | None, index: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    """An element as FP32, or `absent` where there is no vector."""
    if vector is None:
        return absent
    return tl.load(vector.pointer + index * vector.stride).to(tl.float32)


@jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor | None = None) -> tl.tensor:
    """FP32 operands keep all their bits."""
    return tl.dot(a, b, acc, input_precision="ieee")
