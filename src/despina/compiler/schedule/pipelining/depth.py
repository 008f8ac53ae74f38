"""How many stages a kernel's main loops could use, whatever its `num_stages` says.

That number is tuned for a compiler with other costs. It is often 1 or 2 for want of room, or because a deeper pipeline
took registers there. No number of stages can change a result, so fitting takes more where they cost no occupancy.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.schedule.mma.dots import factors_of, feeding_loads, is_decoded
from despina.ir import Function

# What one block should have under way. With two or more blocks on an SM, that covers a microsecond of memory's latency.
_BYTES_IN_FLIGHT = 48 * 1024
_USEFUL_STAGES = 4
_MIN_PACKED_STAGES, _MAX_PACKED_STAGES = 3, 6


class StageCost(NamedTuple):
    """The shared memory of one stage of the greediest loop, and whether any loop decodes an operand."""

    bytes: int
    decodes: bool

    def useful_stages(self, current: int, free_bytes: int) -> int:
        """`free_bytes` of shared memory are to be had for nothing, beside `current` stages."""
        stages = min(current + free_bytes // self.bytes, _USEFUL_STAGES)
        if self.decodes:
            # Packed tiles are a few times smaller than decoded ones, so it takes more of them to cover the latency.
            stages = max(stages, min(max(_BYTES_IN_FLIGHT // self.bytes, _MIN_PACKED_STAGES), _MAX_PACKED_STAGES))
        return stages


def stage_cost(function: Function) -> StageCost | None:
    """None if no load feeds a dot in a loop."""
    loops = [feeding_loads(op.regions[0]) for op in function.body.walk() if op.name == "for"]
    sizes = [sum(load.result.type.size * load.result.dtype.bytes for load in loads) for loads in loops]
    factors = {factor for loads in loops for dot in loads.values() for factor in factors_of(dot)}
    return StageCost(max(sizes), any(map(is_decoded, factors))) if any(sizes) else None
