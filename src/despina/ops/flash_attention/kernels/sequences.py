"""Which tile of which sequence a program takes, and where that sequence's tokens are.

Packed sequences need no bound on their lengths. Sequence i gets the *slots* from `start // TILE + i + 1` on, which
never run into the next one's, and a program finds its sequence by bisection. The tokens before the first sequence and
after the last count as sequences -1 and n, which are all padding, so every output is written.

Offsets and lengths are clamped as they are read, so wrong ones cannot reach outside a tensor.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

import despina.language as tl
from despina.ops.flash_attention.kernels.tensors import Vector
from despina.runtime.jit import jit


class Side(NamedTuple):
    """The queries or the keys. `tokens` is the length of a row of the batch."""

    tokens: Any
    sequences: Any
    offsets: Any
    lengths: Any

    @classmethod
    def of(cls, tokens: int, sequences: int, offsets: torch.Tensor | None, lengths: torch.Tensor | None) -> Side:
        return cls(tokens, sequences, Vector.of(offsets), Vector.of(lengths))

    def slots(self, tile: int) -> int:
        """In one row of the batch."""
        return -(-self.tokens // tile) if self.offsets is None else self.tokens // tile + self.sequences + 2


class Span(NamedTuple):
    """A sequence has `room` tokens from `start` in a row of the batch, and the first `length` of them count."""

    batch: Any
    start: Any
    length: Any
    room: Any


class Order(NamedTuple):
    """The order of the tiles: `section` heads at a time, which share the L2 cache, and within those the longest first.

    Where programs walk over the tiles at a fixed step, every other section is reversed. With sections as long as the
    step, a program that had a long tile then gets a short one.
    """

    slots: Any
    heads: Any
    heads_in_all: Any
    section: Any
    walks: tl.constexpr

    @property
    def tiles(self) -> int:
        return self.heads_in_all * self.slots


@jit
def tile_at(order: Any, index: Any, LAST_IS_LONGEST: tl.constexpr) -> Any:
    """Its row of the batch, its head and its slot."""
    section, within = index // (order.section * order.slots), index % (order.section * order.slots)
    count = tl.minimum(order.section, order.heads_in_all - section * order.section)
    slot, unit = within // count, section * order.section + within % count
    backwards = (order.walks and section % 2 == 1) != LAST_IS_LONGEST
    return unit // order.heads, unit % order.heads, tl.where(backwards, order.slots - 1 - slot, slot)


@jit
def _edge(side: Any, number: Any, UNIT: tl.constexpr) -> Any:
    """Where a packed sequence starts."""
    listed = (number >= 0) & (number <= side.sequences)
    offset = tl.load(side.offsets.pointer + number * side.offsets.stride, mask=listed, other=0)
    offset = tl.minimum(tl.maximum(offset, 0), side.tokens // UNIT).to(tl.int32) * UNIT
    return tl.where(number > side.sequences, side.tokens, offset)


@jit
def first_slot(side: Any, sequence: Any, TILE: tl.constexpr) -> Any:
    if side.offsets is None:
        return 0
    return _edge(side, sequence, 1) // TILE + sequence + 1


@jit
def locate(side: Any, batch: Any, slot: Any, TILE: tl.constexpr) -> Any:
    """The sequence that has a slot, and the position in it of the slot's first token."""
    if side.offsets is None:
        return batch, slot * TILE
    low, high, found = -1, side.sequences, 0
    while low < high:
        middle = (low + high + 1) >> 1
        start = first_slot(side, middle, TILE)
        reached = start <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
        found = tl.where(reached, start, found)
    return low, (slot - found) * TILE


@jit
def span_of(side: Any, sequence: Any, UNIT: tl.constexpr = 1) -> Any:
    """An offset counts `UNIT` tokens."""
    if side.offsets is None:
        batch, start, room = sequence, 0, side.tokens
    else:
        batch, start = 0, _edge(side, sequence, UNIT)
        room = tl.maximum(_edge(side, sequence + 1, UNIT) - start, 0)
    listed, length = (sequence >= 0) & (sequence < side.sequences), room
    if side.lengths is not None:
        given = tl.load(side.lengths.pointer + sequence * side.lengths.stride, mask=listed, other=0)
        length = tl.minimum(tl.maximum(given, 0), room).to(tl.int32)
    elif side.offsets is not None:
        length = tl.where(listed, room, 0)
    return Span(batch, start, length, room)


@jit
def is_padded(side: Any) -> tl.constexpr:
    return side.offsets is not None or side.lengths is not None


@jit
def without_padding(side: Any, span: Any, positions: Any, tile: Any, other: tl.constexpr) -> Any:
    if is_padded(side):
        tile = tl.where(positions < span.length, tile, other)
    return tile
