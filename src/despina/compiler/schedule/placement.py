"""The schedule that the emitter is given, and the passes that fill it in, each for every role that it concerns."""

from __future__ import annotations

from functools import cached_property

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.dependence import Dependences
from despina.compiler.schedule.context import Context, Declined
from despina.compiler.schedule.layouts.assignment import Layouts
from despina.compiler.schedule.layouts.conversions import insert_conversions
from despina.compiler.schedule.memory.allocation import allocate, footprint
from despina.compiler.schedule.memory.barriers import insert_barriers
from despina.compiler.schedule.memory.registers import (
    RegisterSplit,
    estimate_registers,
    peak_tile_registers,
    register_limit,
    split_registers,
    squeezed_registers,
)
from despina.compiler.schedule.memory.scratch import attach_scratch
from despina.compiler.schedule.mma.ping_pong import add_ping_pong
from despina.compiler.schedule.mma.tensor_memory import attach_tensor_memory
from despina.compiler.schedule.pipelining.register_prefetch import check_prefetched_layouts
from despina.core.occupancy import occupancy
from despina.ir import DOTS, Block, Function, Value
from despina.ir.buffers import Buffer
from despina.layout.fragments import WARPGROUP_WARPS
from despina.layout.registers import Layout
from despina.layout.tensor_memory import MIN_COLUMNS

# With tiles this small, registers seldom decide how many blocks an SM holds.
_LIGHT_TILE_REGISTERS = 48


class Role:
    """The code that some warps run: the whole kernel, or the producer's or the consumers' part."""

    layouts: Layouts

    def __init__(self, body: Block, warps: int) -> None:
        self.body, self.warps = body, warps


class Schedule:
    """A kernel without a producer has only `consumers`."""

    def __init__(self, function: Function, context: Context) -> None:
        self.function, self.target, self.maps = function, context.target, context.tensor_maps
        self.split = next((op for op in function.body.ops if op.name == "warp_specialize"), None)
        self.producer = Role(self.split.regions[0], WARPGROUP_WARPS) if self.split else None
        self.consumers = Role(self.split.regions[1] if self.split else function.body, context.warps)
        self.roles = [self.consumers, self.producer] if self.producer else [self.consumers]
        self.persistent = any(op.name == "persistent_loop" for op in self.consumers.body.ops)
        # The most programs that a launch may put in one block.
        self.packing = 1
        # Whether ptxas may be told how many blocks to plan for.
        self.takes_hint = not (context.options.exact_warps or context.options.maxnreg)
        self.has_more_warps = context.warps > context.options.num_warps
        self.buffers: list[Buffer] = []
        # The shared memory through which tcgen05 reports, in a kernel that uses it.
        self.tensor_control: Buffer | None = None
        # How the roles share an SM's registers, where there is a producer.
        self.registers: RegisterSplit | None = None

    def layout_of(self, value: Value) -> Layout | None:
        return next((role.layouts.of[value] for role in self.roles if value in role.layouts.of), None)

    @property
    def shared_bytes(self) -> int:
        return footprint(self.buffers, "shared")

    @property
    def tensor_columns(self) -> int:
        """How many are allocated, which is a power of two (PTX ISA 9.7.16.7)."""
        used = footprint(self.buffers, "tensor")
        return used and max(MIN_COLUMNS, 1 << (used - 1).bit_length())

    @cached_property
    def tile_registers(self) -> int:
        """The most registers that tiles take at once in a thread that computes."""
        return peak_tile_registers(self.consumers.body, self.consumers.layouts)

    @cached_property
    def blocks_per_sm(self) -> int:
        """Without a producer this rests on an estimate of the registers, which ptxas decides."""
        if self.registers:
            return self.registers.blocks
        return self._occupancy(estimate_registers(self.tile_registers))

    @property
    def occupancy_hint(self) -> int | None:
        """The blocks that ptxas should plan for, where that is likely to beat its own choice.

        It cannot see dynamic shared memory. Left alone, it takes a few registers too many for the last block that would
        fit, or it delays loads to save registers for blocks that can never be resident.
        """
        if self.registers or self.packing > 1 or not self.takes_hint:
            return None
        blocks = self._occupancy(squeezed_registers(self.function.body, self.consumers.layouts, self.tile_registers))
        return max(1, blocks) if self._is_heavy or blocks == self._occupancy(None) else None

    @property
    def _is_heavy(self) -> bool:
        """Without a dot, ptxas mostly needs fewer registers than the estimate, and a hint would let it take more."""
        if any(op.name in DOTS for op in self.function.body.walk()):
            return self.tile_registers > _LIGHT_TILE_REGISTERS
        return self.has_more_warps or self.tile_registers >= register_limit(self.consumers.layouts.threads, None)

    def _occupancy(self, registers: int | None) -> int:
        threads = self.consumers.layouts.threads
        return occupancy(self.target, threads, self.shared_bytes, self.tensor_columns, registers).blocks

    @property
    def limited_by_memory(self) -> bool:
        return self.registers is not None and self.registers.limited_by_memory


def assign_layouts(schedule: Schedule, context: Context) -> None:
    axis_info = AxisInfoAnalysis(schedule.function, context.guard.allowed)
    for role in schedule.roles:
        role.layouts = Layouts(role.body, role.warps, axis_info, context)


def convert_layouts(schedule: Schedule, context: Context) -> None:
    for role in schedule.roles:
        insert_conversions(role.body, role.layouts, early=context.choices.minimize_smem)


def plan_scratch(schedule: Schedule, context: Context) -> None:
    for role in schedule.roles:
        attach_scratch(role.body, role.layouts, context)
        check_prefetched_layouts(role.body, role.layouts)
    for op in schedule.producer.body.walk() if schedule.producer else ():
        if "scratch" in op.attrs:
            raise Declined("its threads would have to exchange indices", op)


def plan_tensor_memory(schedule: Schedule, context: Context) -> None:
    if context.mma.accumulates_in_tensor_memory:
        schedule.tensor_control = attach_tensor_memory(schedule.consumers.body)


def allocate_memory(schedule: Schedule, context: Context) -> None:
    throughout = [schedule.tensor_control] if schedule.tensor_control else []
    schedule.buffers = allocate(schedule.function.body, throughout, context.choices.minimize_smem)


def place_barriers(schedule: Schedule, context: Context) -> None:
    consumers = schedule.consumers
    dependences = Dependences(schedule.function, consumers.layouts.axis_info, context.options.overlaps)
    context.guard.separate(insert_barriers(consumers.body, consumers.layouts, dependences))


def plan_ping_pong(schedule: Schedule, context: Context) -> None:
    if schedule.split and context.warps == 2 * WARPGROUP_WARPS:
        found = add_ping_pong(schedule.consumers.body, context.notes)
        schedule.split.attrs = schedule.split.attrs | {"ping_pong": found}


def plan_registers(schedule: Schedule, context: Context) -> None:
    if schedule.split:
        memory = schedule.shared_bytes, schedule.tensor_columns
        schedule.registers = split_registers(schedule.split, schedule.consumers.layouts, context.target, *memory)
