"""FP8 values as the tensor cores take them: each tile transposed, and its keys in the order that P has in registers."""

from __future__ import annotations

from typing import NamedTuple

import torch

import despina.language as tl
from despina.ops.flash_attention.kernels.tensors import Tokens, load_tokens
from despina.ops.flash_attention.kernels.varlen import Sequences, locate, span_of
from despina.runtime.jit import jit


class ValueTiles(NamedTuple):
    """A contiguous [batch, heads, slots, width of a head, keys of a tile]."""

    pointer: torch.Tensor
    heads: int
    slots: int


@jit
def in_operand_order(tile: tl.tensor) -> tl.tensor:
    """Reorders each 16 columns as 0 1 8 9, 2 3 10 11, 4 5 12 13, 6 7 14 15.

    Four threads take turns along a row: two columns at a time in a dot's result, and four in an 8-bit operand. A dot
    sums over the keys in any order that P and V share, and in this one no weight has to leave its thread.
    """
    pairs = tile.reshape(tile.shape[0], tile.shape[1] // 16, 2, 4, 2)
    return pairs.permute(0, 1, 3, 2, 4).reshape(tile.shape)


@jit
def tile_number(tiles: ValueTiles, batch: tl.tensor, head: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return (batch * tiles.heads + head) * tiles.slots + slot


@jit
def tile_addresses(tiles: ValueTiles, number: tl.tensor, WIDTH: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, WIDTH)[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
    return tiles.pointer + tl.cast(number, tl.int64) * (WIDTH * KEYS) + within


@jit(do_not_specialize=["keys"])
def transpose_values_kernel(v: Tokens, tiles: ValueTiles, keys: Sequences, BLOCK_N: tl.constexpr) -> None:
    """Neighbouring programs take neighbouring heads, as those lie in memory. Padding becomes zeros."""
    program, heads = tl.program_id(0), tiles.heads
    batch, slot, head = program // (heads * tiles.slots), program // heads % tiles.slots, program % heads
    sequence, tile_start = locate(keys, batch, slot, BLOCK_N)
    span, tokens = span_of(keys, sequence), tile_start + tl.arange(0, BLOCK_N)[:, None]
    values = load_tokens(v, batch, head, span.start + tokens, tokens < span.length)
    tl.store(tile_addresses(tiles, tile_number(tiles, batch, head, slot), v.width, BLOCK_N), in_operand_order(values.T))
