"""Which tilings are worth considering, and their order by the cost model.

Estimates of a tiling's registers and shared memory prune those that would spill or have under three stages, and bound
the blocks on an SM. They are rules of thumb. The planner leaves the last word on what fits to the compiler's allocator.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from despina.core.occupancy import occupancy
from despina.core.targets import WARP_SIZE, Target
from despina.ops.gemm.choices import tilings
from despina.ops.gemm.cost_model import (
    COSTS,
    Costs,
    accumulator_shape,
    cycles,
    expected_tiles,
    is_decoded,
    operand_bytes,
    splits_decoded_tiles,
    stage_bytes,
)
from despina.ops.gemm.plans import Choice, Problem

_SPLITS = (1, 2, 3, 4, 6, 8, 16)
_MAX_STAGES = 12
_STREAMED_BYTES = 112 << 10
_MIN_USEFUL_STAGES = 3
# Beside its tiles, a consumer thread needs about so many registers. The producer is one more warpgroup.
_CONSUMER_OVERHEAD = 56
_PRODUCER_THREADS = 128
_PRODUCER_REGISTERS = 24
_GATHERING_PRODUCER_REGISTERS = 56
# More consumer warps than this on an SM hide no more latency.
_MAX_WARPS_PER_SM = 12


def ranked(problem: Problem, fixed: Mapping[str, int], costs: Costs = COSTS) -> list[tuple[float, Choice]]:
    """Cycles and choices, the fastest first."""
    every = list(tilings(problem, fixed))
    sensible = [choice for choice in every if _is_sensible(problem, choice)] or every
    return sorted(
        (cycles(problem, each, costs), each) for choice in sensible for each in _spread(problem, choice, fixed)
    )


def _decoded_registers(problem: Problem, choice: Choice) -> float:
    sides = (problem.a, choice.block_m), (problem.b, choice.block_n)
    rows = sum(rows for storage, rows in sides if is_decoded(storage, problem))
    copies = 2 if splits_decoded_tiles(problem) else 1
    return copies * rows * choice.block_k * operand_bytes(problem) / (4 * 32 * choice.warps)


def _registers(problem: Problem, choice: Choice) -> float:
    """A thread's accumulators, scales and decoded operands."""
    left, right = accumulator_shape(choice)
    # A promoted step has a sum of its own.
    accumulators = choice.parts + 1 if problem.mma.method == "promoted" else choice.parts
    sums = left * right * accumulators
    # A thread holds a quarter of the columns, and each may have its own scale.
    on_right = problem.a if choice.swapped else problem.b
    scales = choice.parts * right / 4 if on_right.format == "fp8_block" and on_right.block[0] == 1 else 0
    return sums / (32 * choice.warps) + scales + _decoded_registers(problem, choice)


def _min_rows(target: Target) -> int:
    """Of one matrix instruction."""
    if target.has("tcgen05"):
        return 128
    return 64 if target.has("wgmma") else 16


def _is_sensible(problem: Problem, choice: Choice) -> bool:
    target, (left, right) = problem.gpu.target, accumulator_shape(choice)
    min_rows, method = _min_rows(target), problem.mma.method
    decodes_a, decodes_b = is_decoded(problem.a, problem), is_decoded(problem.b, problem)
    # Only wgmma's left operand can come from registers, and warpgroups that share its rows would each decode them.
    decodes_right = decodes_a != decodes_b and choice.swapped != decodes_b
    shares_rows = left < 16 * choice.warps and (decodes_a or decodes_b or right < 256)
    if target.has("wgmma") and (decodes_right or shares_rows):
        return False
    # Where many small groups stream their weights, two blocks that each take long steps wait the least.
    streams = problem.ragged == "m" and decodes_b and choice.block_m <= 32
    if streams and target.has("wgmma") and expected_tiles(problem, choice) > 4 * problem.gpu.sms:
        min_parts = 2 if problem.halves else 1
        return choice.warps == 4 and _decoded_registers(problem, choice) == 64 and choice.parts == min_parts
    # Two parts let a promoted step's sum take half the registers. Three parts of 64 make a `block_n` of 192, whose
    # number of tiles may fill the last wave of SMs where that of 128 or 256 leaves it mostly idle.
    has_use = {1: True, 2: problem.halves or method == "promoted", 3: method == "decoded" and not decodes_b}
    return (
        has_use.get(choice.parts, True)
        and _registers(problem, choice) <= (192 if target.has("wgmma") else 160)
        and _decoded_registers(problem, choice) <= 64
        and left >= min_rows
        and right >= (32 if method == "scaled" else max(8, min_rows // 8))
        and choice.block_m < 2 * max(problem.m, 8 if choice.swapped and min_rows < 128 else min_rows)
        and choice.block_k * operand_bytes(problem) >= (128 if min_rows > 16 else 64)
        and _MIN_USEFUL_STAGES * stage_bytes(problem, choice) <= target.shared_limit
    )


def _max_blocks(problem: Problem, choice: Choice) -> int:
    """On one SM. The producer hands the registers that it does not need to the consumers, so their mean counts."""
    consumers = WARP_SIZE * choice.warps
    of_producer = _GATHERING_PRODUCER_REGISTERS if problem.gathers else _PRODUCER_REGISTERS
    registers = consumers * (_registers(problem, choice) + _CONSUMER_OVERHEAD) + _PRODUCER_THREADS * of_producer
    threads, shared_bytes = consumers + _PRODUCER_THREADS, int(_MIN_USEFUL_STAGES * stage_bytes(problem, choice))
    held = occupancy(problem.gpu.target, threads, shared_bytes, registers=math.ceil(registers / threads)).blocks
    return min(held, _MAX_WARPS_PER_SM // choice.warps)


def _spread(problem: Problem, choice: Choice, fixed: Mapping[str, int]) -> Iterator[Choice]:
    """A tiling with each useful split of K and number of blocks on an SM."""
    sms, tiles = problem.gpu.sms, expected_tiles(problem, choice)
    max_blocks = _max_blocks(problem, choice)
    splits = [
        split
        for split in _SPLITS
        if split == 1 or (tiles * split <= 5 * sms and problem.k >= 2 * split * choice.block_k)
    ]
    for split_k in [fixed["split_k"]] if "split_k" in fixed else splits:
        waves = math.ceil(tiles * split_k / sms)
        useful = range(1, max(1, min(max_blocks, waves)) + 1)
        for blocks in [fixed["blocks_per_sm"]] if "blocks_per_sm" in fixed else useful:
            yield choice._replace(blocks_per_sm=blocks, split_k=split_k)


def max_stages(problem: Problem, choice: Choice) -> int:
    """No more than there are steps. A narrow weight streams fastest with only enough of it in flight."""
    tiles = math.ceil(choice.max_tiles(problem) / (problem.gpu.sms * choice.blocks_per_sm))
    limit = min(_MAX_STAGES, tiles * math.ceil(problem.k / (choice.block_k * choice.split_k)))
    if is_decoded(problem.b, problem) and choice.block_m <= 16:
        return min(limit, max(4, int(_STREAMED_BYTES / (choice.blocks_per_sm * stage_bytes(problem, choice)))))
    return limit
