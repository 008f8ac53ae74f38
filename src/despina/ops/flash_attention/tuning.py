"""The tiles of attention's kernels for each kind of target, and how many programs split a sequence's keys.

The constants are rules of thumb, and no script fits them. Those for wgmma and `mma.sync` were chosen by timing a few
candidates on an H100 or an H200. Those for tcgen05 follow from what fits, and have not been timed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from despina.core.targets import Target
from despina.ops.device import DeviceInfo
from despina.ops.flash_attention.kernels.tensors import padded_size
from despina.ops.flash_attention.problem import FP8, Problem
from despina.runtime.helpers import cdiv, next_power_of_2

MAX_SPLITS = 256
# Up to this many rows for a key head, reading the keys takes longer than multiplying by them.
FEW_ROWS = 64
# A split must save more time than the launch that merges it takes.
_MIN_KEYS_TO_SPLIT = 256
# A split beyond those that fill the card takes at least so many keys, and even an idle one takes some time.
LONG_RUN = 2048
_MAX_WAVES = 4
_MIN_TILES_PER_PERSISTENT_PROGRAM = 7
_FEW_KEYS = 2048
_PROGRAMS_ON_AN_SM = 2
# With fewer keys, clearing and rounding the sums of dQ costs what the two dots that they save would.
_MIN_KEYS_TO_FUSE = 1024


class Tiles(NamedTuple):
    """Without `stages`, the compiler takes the deepest pipeline that fits."""

    queries: int
    keys: int
    warps: int
    stages: int | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {
            "BLOCK_M": self.queries,
            "BLOCK_N": self.keys,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "exact_stages": True,
            "exact_warps": True,
        }


class _KernelTiles(NamedTuple):
    forward: Tiles
    dq: Tiles
    dkdv: Tiles


# By the width of a head. The dK/dV kernel's tile of queries must divide that of the dQ kernel.
_WGMMA = {
    64: _KernelTiles(Tiles(64, 128, 4, 3), Tiles(64, 64, 4), Tiles(64, 64, 4)),
    128: _KernelTiles(Tiles(128, 128, 8, 2), Tiles(64, 64, 4, 2), Tiles(64, 128, 8)),
    256: _KernelTiles(Tiles(128, 64, 8, 2), Tiles(128, 32, 8), Tiles(64, 64, 8)),
}
_FP8_FORWARD = {64: Tiles(64, 128, 4, 3), 128: Tiles(128, 128, 8, 3)}
# Narrower heads gain nothing by it, and wider ones have no registers for it.
_FUSED_BACKWARD = {128: Tiles(64, 128, 8, 2)}
_TCGEN05 = {
    64: _KernelTiles(Tiles(128, 128, 4), Tiles(128, 64, 4), Tiles(64, 128, 8)),
    128: _KernelTiles(Tiles(128, 64, 8), Tiles(128, 64, 8), Tiles(32, 128, 8)),
    256: _KernelTiles(Tiles(128, 32, 8), Tiles(128, 32, 8), Tiles(32, 32, 8)),
}
_MMA = {
    64: _KernelTiles(Tiles(128, 64, 4), Tiles(128, 64, 8), Tiles(32, 64, 4)),
    128: _KernelTiles(Tiles(128, 64, 8), Tiles(64, 32, 4), Tiles(32, 64, 8)),
    256: _KernelTiles(Tiles(64, 32, 4), Tiles(32, 32, 8), Tiles(32, 32, 8)),
}
# FP32 takes the multiply-add units, which read both operands from shared memory.
_FP32 = {
    64: _KernelTiles(Tiles(64, 64, 8), Tiles(64, 32, 8), Tiles(32, 64, 8)),
    128: _KernelTiles(Tiles(64, 32, 8), Tiles(32, 32, 8), Tiles(32, 32, 8)),
    256: _KernelTiles(Tiles(32, 16, 8), Tiles(16, 16, 8), Tiles(16, 16, 8)),
}


def _width(problem: Problem) -> int:
    return max(64, padded_size(problem.q), padded_size(problem.v))


def _sees_few_keys(problem: Problem) -> bool:
    """Whether the start and the end of a tile of queries are a large part of its time."""
    return _keys_in_reach(problem) <= _FEW_KEYS


def _keys_in_reach(problem: Problem) -> int:
    if problem.left is None or problem.right is None:
        return problem.key_capacity
    return min(problem.key_capacity, problem.left + problem.right + 1)


def _halved(tiles: Tiles, axis: str) -> Tiles:
    return tiles._replace(**{axis: max(32, getattr(tiles, axis) // 2)}, stages=None)


def _table_for(target: Target) -> dict[int, _KernelTiles]:
    if target.has("large_shared") and target.has("wgmma"):
        return _WGMMA
    if target.has("large_shared") and target.has("tcgen05"):
        return _TCGEN05
    return _MMA


def has_fp8_weights(problem: Problem, target: Target) -> bool:
    """Whether the forward pass rounds its weights to FP8. Wide heads have no room for the second accumulator."""
    return problem.v.dtype in FP8 and _table_for(target) is _WGMMA and _width(problem) in _FP8_FORWARD


def tiles_for(problem: Problem, target: Target) -> _KernelTiles:
    if problem.q.element_size() == 4:
        return _FP32[_width(problem)]
    table = _table_for(target)
    forward, by_query, by_key = table[_width(problem)]
    if fp8_weights := has_fp8_weights(problem, target):
        forward = _FP8_FORWARD[_width(problem)]
    elif forward.stages and _sees_few_keys(problem):
        # This leaves room to send one tile's output off while the next one's keys arrive.
        forward = forward._replace(stages=2)
    # A bias or a mask that varies by query takes a pipeline's buffers. These, a soft cap and dropout all take
    # registers, and only Hopper's tiles for heads of 128 have enough left for one of them.
    pipelined = sum(term is not None and term.shape[2] > 1 for term in (problem.bias, problem.mask))
    extras = pipelined + (problem.softcap is not None) + (problem.seed is not None)
    spare = 1 if table is _WGMMA and _width(problem) == 128 and not fp8_weights else 0
    return _KernelTiles(
        _halved(forward, "keys") if pipelined or extras > spare else forward,
        _halved(by_query, "keys") if extras else by_query,
        _halved(by_key, "queries") if extras > spare else by_key,
    )


def fused_backward_tiles(problem: Problem, target: Target) -> Tiles | None:
    """The tiles of a backward pass in one loop that sums dQ by atomics, or None where two loops are to run."""
    if _keys_in_reach(problem) < _MIN_KEYS_TO_FUSE or torch.are_deterministic_algorithms_enabled():
        return None
    # Beside three accumulators there are no registers for anything else.
    is_plain = all(x is None for x in (problem.bias, problem.mask, problem.slopes, problem.softcap, problem.seed))
    suits = _table_for(target) is _WGMMA and problem.q.element_size() == 2 and padded_size(problem.q) == _width(problem)
    return _FUSED_BACKWARD.get(_width(problem)) if is_plain and suits else None


def rows_per_kv_head(problem: Problem) -> int:
    """Of an average sequence."""
    tokens = problem.q.shape[1] if problem.query_offsets is None else problem.q.shape[1] // problem.sequences
    return tokens * problem.group


def decode_tiles(problem: Problem, target: Target) -> Tiles:
    width, rows = _width(problem), rows_per_kv_head(problem)
    if problem.q.element_size() == 4:
        return Tiles(16, 4096 // width, 4)
    return Tiles(min(FEW_ROWS, max(16, next_power_of_2(rows))), 64 if width <= 128 else 32, 4)


def kv_splits(problem: Problem, gpu: DeviceInfo, tiles: Tiles, programs: int) -> tuple[int, int]:
    """How many splits every sequence uses, and how many a long one may.

    The first fills the card once. The second keeps a long sequence from running on alone after the rest of its batch.
    The lengths are on the device, so both go by how many keys there can be.
    """
    if problem.splits is not None:
        given = min(problem.splits, MAX_SPLITS, cdiv(max(1, problem.key_capacity), tiles.keys))
        return given, given
    keys, resident = _keys_in_reach(problem), gpu.sms * _PROGRAMS_ON_AN_SM
    min_splits = 1
    if keys >= _MIN_KEYS_TO_SPLIT:
        min_splits = max(1, min(resident // programs, keys // tiles.keys, MAX_SPLITS))
    fill_card_alone = cdiv(gpu.sms * problem.sequences, programs)
    max_splits = min(keys // LONG_RUN, fill_card_alone, cdiv(_MAX_WAVES * resident, programs), MAX_SPLITS)
    return min_splits, max(min_splits, max_splits)


def persistent_programs(problem: Problem, gpu: DeviceInfo, tiles: Tiles, count: int) -> int:
    """How many persistent programs should share `count` tiles of the forward pass, or 0 for one program to each.

    A persistent program's producer fetches its next tile during the end of the last. The compiler arranges that itself
    where all tiles are equal, and it would balance badly where the lengths are on the device.
    """
    known = all(x is None for x in (problem.query_offsets, problem.query_lengths, problem.key_lengths))
    unequal = problem.left is not None or problem.right is not None
    resident = gpu.sms * (8 // tiles.warps)
    # The loop over tiles keeps its state in registers, and with heads above 128 the accumulator leaves none.
    fits = tiles.stages is not None and _width(problem) <= 128
    pays = _sees_few_keys(problem) and count >= _MIN_TILES_PER_PERSISTENT_PROGRAM * resident
    return resident if known and unequal and fits and pays else 0


def gqa_splits(problem: Problem, gpu: DeviceInfo, programs: int) -> int:
    """How many programs share the query heads of a key head in the backward pass, where there would be too few."""
    divisors = [parts for parts in range(1, problem.group + 1) if problem.group % parts == 0]
    # A causal mask makes the first tile of keys twice the average, and it must not outlast the others.
    enough = gpu.sms * (1 if problem.right is None else 1.9)
    return next((parts for parts in divisors if programs * parts >= enough), problem.group)
