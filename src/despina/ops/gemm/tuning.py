"""Ranks tilings by a model of their time: the busiest SM's cycles, or the time that memory takes if that is longer.

The model knows what is fast, and nothing of what fits. Its constants were fitted to timings on an H100.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from despina.core.targets import Target
from despina.ops.gemm.choices import tilings
from despina.ops.gemm.kernels.params import Storage
from despina.ops.gemm.plans import Choice, Problem


class Costs(NamedTuple):
    """In cycles of one SM, unless a name says otherwise."""

    # For each GB/s of the memory's peak.
    memory_bytes_per_cycle: float = 0.524
    cache_bytes_per_cycle: float = 110.0
    # For 1024 elements.
    decode_fragments: float = 12.5
    decode_plain: float = 50.0
    promote: float = 9.0
    store: float = 93.0
    store_transposed: float = 178.0
    # For one step of a tile.
    issue_loads: float = 172.0
    gather_row: float = 3.7
    wait_for_dot: float = 256.0
    # For one tile, one kernel, and a second one that adds splits.
    tile: float = 133.0
    second_kernel: float = 3600.0
    partial_bytes_per_cycle: float = 8.9
    shallow_ring: float = 2030.0
    # A factor for tiles whose narrow instructions spend more power.
    three_parts: float = 1.03
    # How fully a longer time hides a shorter one that overlaps it.
    sharpness: float = 3.0


_COSTS = Costs()
_SPLITS = (1, 2, 3, 4, 6, 8, 16)
_MAX_STAGES = 12
_STREAMED_BYTES = 112 << 10
_GROUP_THREADS = 128
_SM_REGISTERS = 1 << 16


def ranked(problem: Problem, fixed: Mapping[str, int], costs: Costs = _COSTS) -> list[tuple[float, Choice]]:
    """Cycles and choices, the fastest first."""
    every = list(tilings(problem, fixed))
    sensible = [choice for choice in every if _is_sensible(problem, choice)] or every
    return sorted(
        (cycles(problem, each, costs), each) for choice in sensible for each in _spread(problem, choice, fixed)
    )


def _left_and_right(choice: Choice) -> tuple[int, int]:
    """The rows and columns of one accumulator."""
    part_n = choice.block_n // choice.parts
    return (part_n, choice.block_m) if choice.swapped else (choice.block_m, part_n)


def _is_decoded(storage: Storage, problem: Problem) -> bool:
    """Whether an operand passes through registers."""
    if problem.mma.masks_k or problem.mma.method == "split":
        return True
    return storage.format != "dense" and not problem.mma.dtype.is_fp8()


def _operand_bytes(problem: Problem) -> int:
    return max(1, problem.mma.dtype.primitive_bitwidth // 8)


def _decoded_registers(problem: Problem, choice: Choice) -> float:
    sides = (problem.a, choice.block_m), (problem.b, choice.block_n)
    rows = sum(rows for storage, rows in sides if _is_decoded(storage, problem))
    copies = 2 if problem.mma.method == "split" else 1
    return copies * rows * choice.block_k * _operand_bytes(problem) / (4 * 32 * choice.warps)


def _registers(problem: Problem, choice: Choice) -> float:
    """A thread's accumulators, scales and decoded operands."""
    left, right = _left_and_right(choice)
    sums = left * right * (choice.parts + (problem.mma.method == "promoted"))
    # A thread holds a quarter of the columns, and each may have its own scale.
    on_right = problem.a if choice.swapped else problem.b
    scales = choice.parts * right / 4 if on_right.format == "fp8_block" and on_right.block[0] == 1 else 0
    return sums / (32 * choice.warps) + scales + _decoded_registers(problem, choice)


def _stage_bytes(problem: Problem, choice: Choice) -> float:
    return (choice.block_m * problem.a_bits + choice.block_n * problem.b_bits) * choice.block_k / 8


def _min_rows(target: Target) -> int:
    return 128 if target.has("tcgen05") else 64 if target.has("wgmma") else 16


def _is_sensible(problem: Problem, choice: Choice) -> bool:
    target, (left, right) = problem.gpu.target, _left_and_right(choice)
    min_rows, method = _min_rows(target), problem.mma.method
    decodes_a, decodes_b = _is_decoded(problem.a, problem), _is_decoded(problem.b, problem)
    # Only wgmma's left operand can come from registers, and warpgroups that share its rows would each decode them.
    decodes_right = decodes_a != decodes_b and choice.swapped != decodes_b
    shares_rows = left < 16 * choice.warps and (decodes_a or decodes_b or right < 256)
    if target.has("wgmma") and (decodes_right or shares_rows):
        return False
    # Where many small groups stream their weights, two blocks that each take long steps wait the least.
    streams = problem.ragged == "m" and decodes_b and choice.block_m <= 32
    if streams and target.has("wgmma") and _tiles(problem, choice) > 4 * problem.gpu.sms:
        return choice.warps == 4 and _decoded_registers(problem, choice) == 64 and choice.parts == 1 + problem.halves
    # Two parts let a step's sum take half the registers. Three give tiles that divide among the SMs differently.
    has_use = {1: True, 2: problem.halves or method == "promoted", 3: method == "decoded" and not decodes_b}
    return (
        has_use.get(choice.parts, True)
        and _registers(problem, choice) <= (192 if target.has("wgmma") else 160)
        and _decoded_registers(problem, choice) <= 64
        and left >= min_rows
        and right >= (32 if method == "scaled" else max(8, min_rows // 8))
        and choice.block_m < 2 * max(problem.m, 8 if choice.swapped and min_rows < 128 else min_rows)
        and choice.block_k * _operand_bytes(problem) >= (128 if min_rows > 16 else 64)
        and 3 * _stage_bytes(problem, choice) <= target.shared_limit
    )


def _spread(problem: Problem, choice: Choice, fixed: Mapping[str, int]) -> Iterator[Choice]:
    """A tiling with each useful split of K and number of blocks on an SM."""
    sms, tiles = problem.gpu.sms, _tiles(problem, choice)
    threads = 32 * choice.warps
    by_registers = _SM_REGISTERS // (
        threads * (_registers(problem, choice) + 56) + _GROUP_THREADS * (24 + 32 * problem.gathers)
    )
    most = min(12 // choice.warps, by_registers, problem.gpu.target.shared_limit // (3 * _stage_bytes(problem, choice)))
    splits = [
        split
        for split in _SPLITS
        if split == 1 or (tiles * split <= 5 * sms and problem.k >= 2 * split * choice.block_k)
    ]
    for split_k in [fixed["split_k"]] if "split_k" in fixed else splits:
        useful = range(1, 1 + max(1, int(min(most, math.ceil(tiles * split_k / sms)))))
        for blocks in [fixed["blocks_per_sm"]] if "blocks_per_sm" in fixed else useful:
            yield choice._replace(blocks_per_sm=blocks, split_k=split_k)


def max_stages(problem: Problem, choice: Choice) -> int:
    """No more than there are steps. A narrow weight streams fastest with only enough of it in flight."""
    tiles = math.ceil(choice.max_tiles(problem) / (problem.gpu.sms * choice.blocks_per_sm))
    most = min(_MAX_STAGES, tiles * math.ceil(problem.k / (choice.block_k * choice.split_k)))
    if _is_decoded(problem.b, problem) and choice.block_m <= 16:
        return min(most, max(4, int(_STREAMED_BYTES / (choice.blocks_per_sm * _stage_bytes(problem, choice)))))
    return most


def _busy_groups(problem: Problem) -> float:
    """How many groups get rows, if each row picks one at random."""
    return max(1.0, problem.groups * (1 - (1 - 1 / max(1, problem.groups)) ** problem.m))


def _row_tiles(problem: Problem, block_m: int) -> float:
    if problem.ragged != "m":
        return math.ceil(problem.m / block_m)
    return max(_busy_groups(problem), problem.m / block_m + _busy_groups(problem) / 2)


def _tiles(problem: Problem, choice: Choice) -> float:
    return max(1, problem.matrices * _row_tiles(problem, choice.block_m) * math.ceil(problem.n / choice.block_n))


def _longest(costs: Costs, *times: float) -> float:
    """Of things that overlap, but not perfectly."""
    return float(sum(time**costs.sharpness for time in times) ** (1 / costs.sharpness))


def _tensor_cycles(problem: Problem, choice: Choice) -> float:
    """For one step. An instruction takes 64 rows and 32 bytes of K, and reads shared memory at 128 bytes a cycle."""
    target, (left, right) = problem.gpu.target, _left_and_right(choice)
    instructions = choice.parts * max(1, left / 64) * choice.block_k * _operand_bytes(problem) / 32
    if not target.has("wgmma"):
        return instructions * max(right / (4 if target.has("tcgen05") else 1), 16)
    in_registers = _is_decoded(problem.b if choice.swapped else problem.a, problem)
    sharing = max(1, 16 * choice.warps / left)
    return instructions * max(right / 2, 16 if in_registers else 16 * sharing + right / 4)


def _thread_cycles(problem: Problem, choice: Choice, costs: Costs) -> float:
    """What a step costs in arithmetic outside the tensor cores."""
    total = costs.promote * choice.block_m * choice.block_n * (problem.mma.method == "promoted")
    for storage, rows, is_left in (
        (problem.a, choice.block_m, not choice.swapped),
        (problem.b, choice.block_n, choice.swapped),
    ):
        if _is_decoded(storage, problem):
            each = costs.decode_fragments if storage.layout == "fragments" else costs.decode_plain
            total += rows * choice.block_k * each * (1 if is_left and storage.k_major else 3)
    return total / 1024


def cycles(problem: Problem, choice: Choice, costs: Costs = _COSTS) -> float:
    sms, tiles = problem.gpu.sms, _tiles(problem, choice) * choice.split_k
    own_tiles = math.ceil(tiles / sms)
    together = min(own_tiles, choice.blocks_per_sm)
    depth = problem.k / (problem.groups if problem.ragged == "k" else 1)
    steps = math.ceil(depth / choice.block_k / choice.split_k)

    tensor, threads = _tensor_cycles(problem, choice), _thread_cycles(problem, choice, costs)
    # A warpgroup that works on its operands or sums waits for its own dot, and only others can fill the gap.
    in_turn = ((tensor + threads) / (choice.warps / 4) + costs.wait_for_dot) if threads else 0
    fetch = (
        costs.issue_loads * (1 + choice.parts) / 2
        + costs.gather_row * choice.block_m * problem.gathers * choice.block_k / 64
    )
    stage = _stage_bytes(problem, choice)
    stages = problem.gpu.target.shared_limit / choice.blocks_per_sm / stage
    alone = _longest(costs, in_turn, fetch, costs.shallow_ring / max(0.5, stages - 1.5))
    shared = _longest(costs, tensor + threads, stage / costs.cache_bytes_per_cycle)
    stored = choice.block_m * choice.block_n / 1024 * (32 if choice.split_k > 1 else problem.out_bits) / 16
    stored *= costs.store_transposed if choice.swapped or choice.parts == 3 else costs.store
    rounds = math.ceil(own_tiles / together)
    busiest = _longest(costs, own_tiles * steps * shared, rounds * steps * alone) + own_tiles * (costs.tile + stored)

    weights = _busy_groups(problem) if problem.ragged == "m" else problem.matrices
    outputs = problem.matrices * problem.m * problem.n
    bits = (problem.matrices * problem.m * problem.a_bits + weights * problem.n * problem.b_bits) * depth
    memory = (bits + outputs * problem.out_bits) / 8 / (problem.gpu.bandwidth * costs.memory_bytes_per_cycle)
    total = _longest(costs, busiest, memory)
    if choice.parts == 3:
        total *= costs.three_parts
    if choice.split_k > 1:
        total += costs.second_kernel + 4 * choice.split_k * outputs / sms / costs.partial_bytes_per_cycle
    return total
