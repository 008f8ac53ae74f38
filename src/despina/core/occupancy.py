"""How many blocks of a kernel one SM holds, by the rules of the CUDA toolkit's `cuda_occupancy.h`.

The compiler, `despina explain` and the matmul planner all ask here.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.core.targets import RESERVED_SHARED, SM_REGISTERS, TENSOR_COLUMNS, WARP_SIZE, Target

# An SM has four partitions. Each holds whole warps, and gives a warp its registers in units.
_PARTITIONS = 4
_REGISTER_UNIT = 256
_SHARED_UNIT = 128


class Occupancy(NamedTuple):
    """The blocks that each resource has room for."""

    by_resource: dict[str, int]

    @property
    def blocks(self) -> int:
        return min(self.by_resource.values())

    @property
    def limited_by(self) -> list[str]:
        return [resource for resource, blocks in self.by_resource.items() if blocks == self.blocks]


def _round_up(amount: int, unit: int) -> int:
    return amount + -amount % unit


def occupancy(
    target: Target, threads: int, shared_bytes: int = 0, tensor_columns: int = 0, registers: int | None = None
) -> Occupancy:
    """`registers` are each thread's. Without them, the answer is an upper bound."""
    warps = threads // WARP_SIZE
    blocks = {"warp slots": target.multiprocessor.warps // warps, "block slots": target.multiprocessor.blocks}
    if registers:
        partition_warps = SM_REGISTERS // _PARTITIONS // _round_up(registers * WARP_SIZE, _REGISTER_UNIT)
        blocks["registers"] = _PARTITIONS * partition_warps // warps
    if shared_bytes:
        block_bytes = _round_up(shared_bytes + RESERVED_SHARED, _SHARED_UNIT)
        blocks["shared memory"] = (target.shared_limit + RESERVED_SHARED) // block_bytes
    if tensor_columns:
        # Further blocks may be resident, but they only wait in `tcgen05.alloc`.
        blocks["tensor memory"] = TENSOR_COLUMNS // tensor_columns
    return Occupancy(blocks)


def shared_budget(target: Target, blocks: int) -> int:
    """The most shared memory that a block can have, if an SM is to hold so many."""
    each = (target.shared_limit + RESERVED_SHARED) // blocks
    return each - each % _SHARED_UNIT - RESERVED_SHARED
