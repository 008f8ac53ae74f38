"""The scheduling pipeline."""

from __future__ import annotations

from typing import NamedTuple

from despina.ir import Function
from despina.ir.rewrite import copy_function, users_of
from despina.ir.scheduled import Buffer
from despina.layout.fragments import WARPGROUP_WARPS
from despina.passes.dead_code import remove_dead_code
from despina.passes.hoist import hoist_invariants
from despina.passes.windows import expand_windows
from despina.schedule.allocation import allocate
from despina.schedule.barriers import insert_barriers
from despina.schedule.context import Context
from despina.schedule.conversions import insert_conversions
from despina.schedule.layouts import Layouts
from despina.schedule.operands import bind_wgmma_operands
from despina.schedule.overlap import overlap_wgmma
from despina.schedule.prefetch import prefetch_loads
from despina.schedule.registers import RegisterSplit, peak_tile_registers, split_registers
from despina.schedule.roles import hold_slots_briefly, specialise
from despina.schedule.scratch import attach_scratch
from despina.schedule.tensor_maps import MapSpec
from despina.schedule.turns import take_turns

SMALL_SCRATCH_BUDGET = 4096


class Schedule(NamedTuple):
    """`registers` is set where the kernel has roles."""

    function: Function
    layouts: Layouts
    buffers: list[Buffer]
    maps: list[MapSpec]
    registers: RegisterSplit | None

    @property
    def shared_bytes(self) -> int:
        return max((buffer.offset + buffer.size for buffer in self.buffers), default=0)


def schedule(function: Function, context: Context) -> Schedule:
    """Leaves `function` as it is, so that fitting can try again with other choices."""
    function, maps = specialise(function, context) or (copy_function(function), [])
    function = expand_windows(function)
    hoist_invariants(function.body)
    function = prefetch_loads(function, context)
    bind_wgmma_operands(function, context)
    remove_dead_code(function.body)
    hold_slots_briefly(function.body)
    function = overlap_wgmma(function)

    layouts = Layouts(function, context)
    tile_registers = peak_tile_registers(function.body, layouts) if maps else 0
    insert_conversions(function.body, layouts)
    attach_scratch(function.body, layouts, set(users_of(function.body)), context)
    buffers = allocate(function.body, thrifty=context.choices.scratch_budget <= SMALL_SCRATCH_BUDGET)
    insert_barriers(function, layouts)

    planned = Schedule(function, layouts, buffers, maps, None)
    if not maps:
        return planned
    (roles,) = function.body.ops
    roles.attrs = roles.attrs | {"turns": context.warps == 2 * WARPGROUP_WARPS and take_turns(roles.regions[1])}
    split = split_registers(tile_registers, context.warps, planned.shared_bytes, context.target.shared_limit)
    return planned._replace(registers=split)
