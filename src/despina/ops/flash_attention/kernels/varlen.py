"""Padded and packed (varlen) sequences: which tile of which sequence a program takes, and where its tokens are.

Packed sequences need no bound on their lengths. Sequence i gets the *slots* from `start // TILE + i + 1` on, which
never run into the next one's, and a program finds its sequence by bisection. The tokens before the first sequence and
after the last count as sequences -1 and n, which are all padding, so every output is written. With tiles of 64 and
`cu_seqlens` [0, 100, 130], sequence 0 has slots 1 and 2, and sequence 1 has slots from 3 on.

`assert_sequences` stops a launch whose offsets or lengths are wrong. Other programs may run before it does, so these
are also clamped as they are read.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import despina.language as tl
from despina.ops.flash_attention.kernels.tensors import Vector
from despina.runtime.helpers import cdiv
from despina.runtime.jit import jit

CHECKED_AT_ONCE = tl.constexpr(128)


class Sequences(NamedTuple):
    """The queries or the keys. `tokens` is the length of a row of the batch.

    As in FlashAttention, `cu_seqlens` are the offsets of packed sequences, and `seqused` the tokens that count in each.
    """

    tokens: int
    batch_size: int
    cu_seqlens: Vector | None
    seqused: Vector | None

    @classmethod
    def of(cls, tokens: int, sequences: int, offsets: torch.Tensor | None, lengths: torch.Tensor | None) -> Sequences:
        return cls(tokens, sequences, Vector.of(offsets), Vector.of(lengths))

    def slots(self, tile: int) -> int:
        """In one row of the batch."""
        if self.cu_seqlens is None:
            return cdiv(self.tokens, tile)
        return self.tokens // tile + self.batch_size + 2


class SeqSpan(NamedTuple):
    """A sequence has `room` tokens from `start` in a row of the batch, and the first `length` of them count."""

    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    room: tl.tensor


@jit
def _start_of(sequences: Sequences, number: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Where a packed sequence starts."""
    listed = (number >= 0) & (number <= sequences.batch_size)
    offset = tl.load(sequences.cu_seqlens.pointer + number * sequences.cu_seqlens.stride, mask=listed, other=0)
    offset = tl.minimum(tl.maximum(offset, 0), sequences.tokens // UNIT).to(tl.int32) * UNIT
    return tl.where(number > sequences.batch_size, sequences.tokens, offset)


@jit
def first_slot(sequences: Sequences, sequence: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if sequences.cu_seqlens is None:
        return 0
    return _start_of(sequences, sequence, 1) // TILE + sequence + 1


@jit
def locate(sequences: Sequences, batch: tl.tensor, slot: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that has a slot, and the position in it of the slot's first token."""
    if sequences.cu_seqlens is None:
        return batch, slot * TILE
    low, high, found = -1, sequences.batch_size, 0
    while low < high:
        middle = (low + high + 1) >> 1
        start = first_slot(sequences, middle, TILE)
        reached = start <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
        found = tl.where(reached, start, found)
    return low, (slot - found) * TILE


@jit
def span_of(sequences: Sequences, sequence: tl.tensor, UNIT: tl.constexpr = 1) -> SeqSpan:
    """An offset counts `UNIT` tokens."""
    if sequences.cu_seqlens is None:
        batch, start, room = sequence, 0, sequences.tokens
    else:
        batch, start = 0, _start_of(sequences, sequence, UNIT)
        room = tl.maximum(_start_of(sequences, sequence + 1, UNIT) - start, 0)
    listed, length = (sequence >= 0) & (sequence < sequences.batch_size), room
    if sequences.seqused is not None:
        given = tl.load(sequences.seqused.pointer + sequence * sequences.seqused.stride, mask=listed, other=0)
        length = tl.minimum(tl.maximum(given, 0), room).to(tl.int32)
    elif sequences.cu_seqlens is not None:
        length = tl.where(listed, room, 0)
    return SeqSpan(batch, start, length, room)


@jit
def assert_length(sequences: Sequences, sequence: tl.tensor, room: tl.tensor, listed: tl.tensor) -> None:
    if sequences.seqused is not None:
        length = tl.load(sequences.seqused.pointer + sequence * sequences.seqused.stride, mask=listed, other=0)
        tl.device_assert((length >= 0) & (length <= room), "a sequence's length is negative, or more than its room")


@jit
def assert_sequences(sequences: Sequences, UNIT: tl.constexpr = 1) -> None:
    """Checks every offset and length. An offset counts `UNIT` tokens."""
    if is_padded(sequences):
        for first in range(0, sequences.batch_size, CHECKED_AT_ONCE):
            sequence = first + tl.arange(0, CHECKED_AT_ONCE)
            listed, room = sequence < sequences.batch_size, sequences.tokens
            if sequences.cu_seqlens is not None:
                at = sequences.cu_seqlens.pointer + sequence * sequences.cu_seqlens.stride
                start, end = tl.load(at, listed, 0), tl.load(at + sequences.cu_seqlens.stride, listed, 0)
                rises = (start >= 0) & (start <= end) & (end <= sequences.tokens // UNIT)
                tl.device_assert(rises, "the offsets of sequences must rise within 0 to the length of their tensor")
                room = (end - start) * UNIT
            assert_length(sequences, sequence, room, listed)


@jit(debug=True, do_not_specialize=["queries", "keys"])
def check_sequences_kernel(queries: Sequences, keys: Sequences) -> None:
    """For the kernels whose warps have roles, which stay free of assertions."""
    assert_sequences(queries)
    assert_sequences(keys)


@jit
def is_padded(sequences: Sequences) -> tl.constexpr:
    return sequences.cu_seqlens is not None or sequences.seqused is not None


@jit
def without_padding(
    sequences: Sequences, span: SeqSpan, positions: tl.tensor, tile: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    if is_padded(sequences):
        tile = tl.where(positions < span.length, tile, other)
    return tile
