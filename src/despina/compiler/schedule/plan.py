"""The scheduling pipeline."""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis.axis_info import Facts
from despina.compiler.schedule.context import Context
from despina.compiler.schedule.layouts.assignment import Layouts
from despina.compiler.schedule.layouts.conversions import insert_conversions
from despina.compiler.schedule.layouts.interior_accesses import widen_interior_accesses
from despina.compiler.schedule.memory.allocation import allocate, footprint
from despina.compiler.schedule.memory.barriers import insert_barriers
from despina.compiler.schedule.memory.registers import (
    RegisterSplit,
    peak_tile_registers,
    resident_blocks,
    split_registers,
)
from despina.compiler.schedule.memory.scratch import attach_scratch
from despina.compiler.schedule.mma.overlap import overlap_dots
from despina.compiler.schedule.mma.ping_pong import add_ping_pong
from despina.compiler.schedule.mma.rotation import rotate_loops
from despina.compiler.schedule.mma.shared_operands import bind_shared_operands
from despina.compiler.schedule.mma.sink_scalars import sink_scalars
from despina.compiler.schedule.mma.tensor_memory import attach_tensor_memory
from despina.compiler.schedule.pipelining.multistage import prefetch_loads
from despina.compiler.schedule.pipelining.warp_specialization import hold_slots_briefly, warp_specialize
from despina.compiler.transforms.dead_code import remove_dead_code
from despina.compiler.transforms.descriptors import expand_descriptors
from despina.compiler.transforms.licm import hoist_invariants
from despina.core.targets import RESERVED_SHARED, Target
from despina.core.tensor_map import TensorMap
from despina.ir import Block, Function, Op
from despina.ir.rewrite import copy_function, users_of
from despina.ir.scheduled import Buffer
from despina.layout.fragments import WARPGROUP_WARPS
from despina.layout.tensor_memory import MIN_COLUMNS, TENSOR_COLUMNS


class Producer(NamedTuple):
    layouts: Layouts
    registers: RegisterSplit
    persistent: bool


class Schedule(NamedTuple):
    function: Function
    layouts: Layouts
    buffers: list[Buffer]
    maps: list[TensorMap]
    # The shared memory through which tcgen05 reports, in a kernel that uses it.
    tensor_control: Buffer | None
    producer: Producer | None = None

    @property
    def shared_bytes(self) -> int:
        return footprint(self.buffers, "shared")

    @property
    def tensor_columns(self) -> int:
        """How many are allocated."""
        used = footprint(self.buffers, "tensor")
        return used and max(MIN_COLUMNS, 1 << (used - 1).bit_length())

    def blocks_by_memory(self, target: Target) -> int:
        by_shared = (target.shared_limit + RESERVED_SHARED) // (self.shared_bytes + RESERVED_SHARED)
        return min(by_shared, TENSOR_COLUMNS // self.tensor_columns) if self.tensor_columns else by_shared

    def resident_warps(self, target: Target) -> int:
        """About how many of the caller's warps an SM holds at once."""
        if self.producer:
            return self.producer.registers.blocks * self.layouts.warps
        needed = peak_tile_registers(self.function.body, self.layouts)
        return resident_blocks(needed, self.layouts.warps, self.blocks_by_memory(target)) * self.layouts.warps


def schedule(source: Function, context: Context) -> Schedule:
    """Leaves `source` as it is, so that fitting can try again with other choices."""
    function, maps = warp_specialize(source, context) or (copy_function(source), [])
    function = expand_descriptors(function)
    hoist_invariants(function.body)
    function = prefetch_loads(function, context)
    function = widen_interior_accesses(function, context)
    bind_shared_operands(function, context)
    remove_dead_code(function.body)
    hold_slots_briefly(function.body)
    function = rotate_loops(function, context.notes)
    sink_scalars(function.body)
    function = overlap_dots(function)

    roles = next((op for op in function.body.ops if op.name == "warp_specialize"), None)
    body, facts = roles.regions[1] if roles else function.body, Facts(function, context.guard)
    layouts = _place(body, facts, context)
    control = attach_tensor_memory(body) if context.target.has("tcgen05") else None
    buffers = allocate(function.body, [control] if control else [], context.choices.minimize_smem)
    insert_barriers(function, body, layouts, context.guard.may_separate)
    planned = Schedule(function, layouts, buffers, maps, control)
    return _with_producer(source, planned, roles, facts, context) if roles else planned


def _place(body: Block, facts: Facts, context: Context) -> Layouts:
    layouts = Layouts(body, facts, context)
    insert_conversions(body, layouts, early=context.choices.minimize_smem)
    attach_scratch(body, layouts, set(users_of(body)), context)
    return layouts


def _with_producer(source: Function, planned: Schedule, roles: Op, facts: Facts, context: Context) -> Schedule:
    producer, consumer = roles.regions
    layouts = _place(producer, facts, context._replace(warps=WARPGROUP_WARPS))
    if sharing := next((op for op in producer.walk() if "scratch" in op.attrs), None):
        context.notes.add("declined", "no producer warp is used: its threads would have to exchange indices", sharing)
        return schedule(source, context._replace(choices=context.choices._replace(warp_specialize=False)))
    roles.attrs = roles.attrs | {"ping_pong": context.warps == 2 * WARPGROUP_WARPS and add_ping_pong(consumer)}
    split = split_registers(roles, planned.layouts, planned.blocks_by_memory(context.target))
    persistent = any(op.name == "persistent_loop" for op in consumer.ops)
    return planned._replace(producer=Producer(layouts, split, persistent))
