"""Launches a grid. Blocks run one after another, and share time only when one of them spins."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from despina.sim.block import Block, Resources
from despina.sim.errors import InvalidLaunch
from despina.sim.global_memory import GlobalMemory, Region, aligned_buffer
from despina.sim.program import Program
from despina.sim.scalars import WARP, align_up
from despina.sim.scheduler import Scheduler
from despina.sim.site import Site
from despina.sim.special_registers import MULTIPROCESSORS, SPECIAL_REGISTERS, Position
from despina.sim.tensor_memory import TensorMemory

_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 227 * 1024
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_RESIDENT_BLOCKS = 8 * MULTIPROCESSORS
_IDLE_ROUNDS = 8
"""Rounds with no change to global memory after which blocks are compared with their own past."""
_MAX_IDLE_ROUNDS = 100_000
"""Rounds with no change to global memory after which even loops that count their tries are called a deadlock."""


@dataclass(frozen=True)
class LaunchReport:
    blocks: int
    highest_shared_byte: int
    """The offset of the highest byte of shared memory that any block touched, or -1."""
    instruction_counts: dict[str, int]
    """How often a warp reached each opcode, written in full, whether or not its guard held."""
    highest_tensor_column: int = -1
    """The highest column of tensor memory that any block read or wrote, or -1."""
    tensor_columns_allocated: int = 0
    """The most columns of tensor memory that a block held at once."""

    def count(self, prefix: str) -> int:
        """The count of the opcodes that begin with these whole parts, such as `ld.global`."""
        return sum(count for opcode, count in self.instruction_counts.items() if f"{opcode}.".startswith(f"{prefix}."))


def launch(
    program: Program,
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int,
    params: bytes,
    regions: Sequence[Region],
) -> LaunchReport:
    """Run `program` to its end. `params` is the packed parameter buffer, and `regions` the memory it may touch."""
    _check_launch(program, grid, threads, shared_bytes, params)
    symbols = program.symbols
    parameters = aligned_buffer(len(params))
    parameters[:] = np.frombuffer(params, np.uint8)
    memory = GlobalMemory([*regions, *symbols.regions, Region("the parameters", parameters.ctypes.data, len(params))])
    all_shared_bytes = symbols.static_shared_bytes + shared_bytes
    resources = Resources(memory, parameters, threads, all_shared_bytes, symbols.shared_granule, symbols.local_bytes)
    counts = [0] * len(program.steps)
    blocks = (Scheduler(program, block, counts) for block in _blocks(program, resources, grid, shared_bytes))
    extent, highest_column, columns = 0, -1, 0
    with np.errstate(all="ignore"):
        for block in _run(blocks, memory):
            extent = max(extent, block.shared_extent)
            if TensorMemory in block.units:
                highest_column = max(highest_column, block.unit(TensorMemory).highest_column)
                columns = max(columns, block.unit(TensorMemory).most_allocated)
    totals: Counter[str] = Counter()
    for statement, count in zip(program.kernel.statements, counts):
        totals[statement.opcode] += count
    return LaunchReport(math.prod(grid), extent - 1, dict(+totals), highest_column, columns)


def _check_launch(program: Program, grid: tuple[int, int, int], threads: int, shared_bytes: int, params: bytes) -> None:
    directives, symbols = program.kernel.directives, program.symbols
    most = min(math.prod(directives.get("maxntid", [_MAX_THREADS])), _MAX_THREADS)
    required = directives.get("reqntid", [threads])
    shared_limit = _MAX_SHARED_BYTES - symbols.static_shared_bytes
    if len(grid) != 3 or not all(0 <= size <= limit for size, limit in zip(grid, _LARGEST_GRID)):
        problem = f"the grid {grid} must be three sizes of at most {_LARGEST_GRID}"
    elif not 1 <= threads <= most:
        problem = f"a block may have 1 to {most} threads, not {threads}"
    elif required[0] != threads or math.prod(required) != threads:
        problem = f"its .reqntid is {required}, and the launch has {threads} threads"
    elif math.prod(directives.get("reqnctapercluster", [1])) != 1:
        problem = "the simulator does not model clusters of several blocks"
    elif not 0 <= shared_bytes <= shared_limit:
        problem = f"no GPU gives a block {shared_bytes} bytes of dynamic shared memory (at most {shared_limit})"
    elif not symbols.parameter_bytes <= len(params) <= align_up(symbols.parameter_bytes, 128):
        problem = f"its parameters take {symbols.parameter_bytes} bytes, and the buffer has {len(params)}"
    else:
        return
    raise InvalidLaunch(f"Cannot launch `{program.name}`: {problem}.")


def _blocks(program: Program, resources: Resources, grid: tuple[int, int, int], shared_bytes: int) -> Iterator[Block]:
    threads = np.arange(align_up(resources.threads, WARP), dtype=np.int64)
    initial = program.symbols.initial_values(len(threads))
    for number, (z, y, x) in enumerate(itertools.product(*(range(size) for size in reversed(grid)))):
        position = Position(threads, (resources.threads, 1, 1), (x, y, z), grid, number, shared_bytes)
        values = initial.copy()
        for name, slot in program.symbols.specials.items():
            values[slot] = np.empty(len(threads), np.uint32)
            values[slot][:] = SPECIAL_REGISTERS[name](position)
        yield Block(resources, Site(program.kernel, (x, y, z)), values)


def _run(unstarted: Iterator[Scheduler], memory: GlobalMemory) -> Iterator[Block]:
    """Yield blocks as they finish. Each round starts one more block, and gives every unfinished one a turn."""
    resident: list[Scheduler] = []
    idle_rounds = 0
    while True:
        newcomer = next(unstarted, None) if len(resident) < _RESIDENT_BLOCKS else None
        if newcomer is None and not resident:
            return
        changes, unfinished = memory.changes, []
        for scheduler in [*resident, newcomer] if newcomer else resident:
            if scheduler.run():
                yield scheduler.block
            else:
                unfinished.append(scheduler)
        idle = newcomer is None and len(unfinished) == len(resident) and memory.changes == changes
        idle_rounds, resident = idle_rounds + 1 if idle else 0, unfinished
        if idle_rounds and idle_rounds % _IDLE_ROUNDS == 0:
            repeating = [scheduler.repeats_itself() for scheduler in resident]
            if (all(repeating) and idle_rounds > _IDLE_ROUNDS) or idle_rounds > _MAX_IDLE_ROUNDS:
                raise resident[0].deadlock(f"every running block ({len(resident)}) loops without changing memory")
