"""How many cycles a tiling takes: those of the busiest SM, or the time that memory takes if that is longer.

A step of the main loop has parts that the blocks of an SM share (the tensor cores, the threads' arithmetic, the L2
cache), and parts that each block waits for alone (issuing loads, its own dots, a shallow pipeline). Parts that overlap
combine as `(sum of time**sharpness) ** (1 / sharpness)`, a little more than the longest of them.

`benchmarks/planner/fit.py` fits the `Costs` to the timings beside it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from despina.ops.gemm.kernels.gemm import is_rounded, splits_in_registers
from despina.ops.gemm.kernels.params import Storage
from despina.ops.gemm.plans import Choice, Problem


class Costs(NamedTuple):
    """In cycles of one SM, unless a name says otherwise."""

    # For each GB/s of the memory's peak.
    memory_bytes_per_cycle: float = 0.45
    cache_bytes_per_cycle: float = 107.0
    # For 1024 elements.
    decode_fragments: float = 15.9
    decode_plain: float = 41.5
    promote: float = 8.83
    store: float = 90.1
    store_transposed: float = 123.0
    # For one step of a tile.
    issue_loads: float = 176.0
    gather_row: float = 3.6
    wait_for_dot: float = 219.0
    # For one tile, and for the kernel that adds the splits of K.
    tile: float = 142.0
    second_kernel: float = 3330.0
    partial_bytes_per_cycle: float = 13.5
    # The latency of a load, which the stages of the pipeline divide among them.
    load_latency: float = 1890.0
    # A factor for tiles of three parts, whose instructions are narrow.
    three_parts: float = 0.993
    # How fully a longer time hides a shorter one that overlaps it.
    sharpness: float = 3.17


COSTS = Costs()


def accumulator_shape(choice: Choice) -> tuple[int, int]:
    """The rows and columns of one accumulator."""
    part_n = choice.block_n // choice.parts
    return (part_n, choice.block_m) if choice.swapped else (choice.block_m, part_n)


def is_decoded(storage: Storage, problem: Problem) -> bool:
    """Whether an operand passes through registers."""
    mma = problem.mma
    return bool(mma.masks_k or is_rounded(storage, mma) or (storage.format != "dense" and not mma.dtype.is_fp8()))


def splits_decoded_tiles(problem: Problem) -> bool:
    return problem.mma.method == "split" and any(
        splits_in_registers(each, problem.mma) for each in (problem.a, problem.b)
    )


def operand_bytes(problem: Problem) -> int:
    return max(1, problem.mma.dtype.primitive_bitwidth // 8)


def stage_bytes(problem: Problem, choice: Choice) -> float:
    return (choice.block_m * problem.a_bits + choice.block_n * problem.b_bits) * choice.block_k / 8


def _busy_groups(problem: Problem) -> float:
    """How many groups get rows, if each row picks one at random."""
    return max(1.0, problem.groups * (1 - (1 - 1 / max(1, problem.groups)) ** problem.m))


def _row_tiles(problem: Problem, block_m: int) -> float:
    if problem.ragged != "m":
        return math.ceil(problem.m / block_m)
    return max(_busy_groups(problem), problem.m / block_m + _busy_groups(problem) / 2)


def expected_tiles(problem: Problem, choice: Choice) -> float:
    return max(1, problem.matrices * _row_tiles(problem, choice.block_m) * math.ceil(problem.n / choice.block_n))


def _longest(costs: Costs, *times: float) -> float:
    """Of things that overlap, but not perfectly."""
    return float(sum(time**costs.sharpness for time in times) ** (1 / costs.sharpness))


def _tensor_cycles(problem: Problem, choice: Choice) -> float:
    """For one step. An instruction takes 64 rows and 32 bytes of K, and reads shared memory at 128 bytes a cycle."""
    target, (left, right) = problem.gpu.target, accumulator_shape(choice)
    instructions = choice.parts * max(1, left / 64) * choice.block_k * operand_bytes(problem) / 32
    if problem.mma.method == "split":
        instructions *= 3 if splits_decoded_tiles(problem) else 2
    if not target.has("wgmma"):
        return instructions * max(right / (4 if target.has("tcgen05") else 1), 16)
    in_registers = is_decoded(problem.b if choice.swapped else problem.a, problem)
    sharing = max(1, 16 * choice.warps / left)
    return instructions * max(right / 2, 16 if in_registers else 16 * sharing + right / 4)


def _thread_cycles(problem: Problem, choice: Choice, costs: Costs) -> float:
    """What a step costs in arithmetic outside the tensor cores."""
    total = costs.promote * choice.block_m * choice.block_n if problem.mma.method == "promoted" else 0.0
    for storage, rows, is_left in (
        (problem.a, choice.block_m, not choice.swapped),
        (problem.b, choice.block_n, choice.swapped),
    ):
        if is_decoded(storage, problem):
            each = costs.decode_fragments if storage.layout == "fragments" else costs.decode_plain
            total += rows * choice.block_k * each * (1 if is_left and storage.k_major else 3)
    return total / 1024


def cycles(problem: Problem, choice: Choice, costs: Costs = COSTS) -> float:
    sms, tiles = problem.gpu.sms, expected_tiles(problem, choice) * choice.split_k
    own_tiles = math.ceil(tiles / sms)
    together = min(own_tiles, choice.blocks_per_sm)
    k = problem.k / (problem.groups if problem.ragged == "k" else 1)
    steps = math.ceil(k / choice.block_k / choice.split_k)

    tensor, threads = _tensor_cycles(problem, choice), _thread_cycles(problem, choice, costs)
    # A warpgroup that works on its operands or sums waits for its own dot, and only others can fill the gap.
    in_turn = ((tensor + threads) / (choice.warps / 4) + costs.wait_for_dot) if threads else 0
    fetch = costs.issue_loads * (1 + choice.parts) / 2
    if problem.gathers:
        fetch += costs.gather_row * choice.block_m * choice.block_k / 64
    stage = stage_bytes(problem, choice)
    stages = problem.gpu.target.shared_limit / choice.blocks_per_sm / stage
    alone = _longest(costs, in_turn, fetch, costs.load_latency / max(0.5, stages - 1.5))
    shared = _longest(costs, tensor + threads, stage / costs.cache_bytes_per_cycle)
    stored = choice.block_m * choice.block_n / 1024 * (32 if choice.split_k > 1 else problem.out_bits) / 16
    stored *= costs.store_transposed if choice.swapped or choice.parts == 3 else costs.store
    rounds = math.ceil(own_tiles / together)
    busiest = _longest(costs, own_tiles * steps * shared, rounds * steps * alone) + own_tiles * (costs.tile + stored)

    weights = _busy_groups(problem) if problem.ragged == "m" else problem.matrices
    outputs = problem.matrices * problem.m * problem.n
    bits = (problem.matrices * problem.m * problem.a_bits + weights * problem.n * problem.b_bits) * k
    memory = (bits + outputs * problem.out_bits) / 8 / (problem.gpu.bandwidth * costs.memory_bytes_per_cycle)
    total = _longest(costs, busiest, memory)
    if choice.parts == 3:
        total *= costs.three_parts
    if choice.split_k > 1:
        total += costs.second_kernel + 4 * choice.split_k * outputs / sms / costs.partial_bytes_per_cycle
    return total
