"""What every scheduling step is given."""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis.guards import Guard
from despina.compiler.notes import Notes
from despina.compiler.transforms.short_loops import trip_count
from despina.core.targets import Target
from despina.ir import Op
from despina.layout.bits import Shape
from despina.layout.fragments import wgmma_accumulator
from despina.layout.registers import Layout
from despina.layout.tensor_memory import tensor_accumulator


class Choices(NamedTuple):
    """The settings that fitting may change. None of them can change a result."""

    # The deepest ring; a loop's own `num_stages` counts up to `stage_ceiling`.
    stages: int
    stage_ceiling: int
    warp_specialize: bool
    persistent: bool
    # Whether to spend time on saving shared memory.
    minimize_smem: bool = False
    # Whether accumulators may live in tensor memory, where there is any.
    tensor_memory: bool = True

    def stages_of(self, loop: Op) -> int:
        stages = min(loop.attrs.get("num_stages", self.stages), self.stage_ceiling)
        return min(stages, trip_count(loop) or stages)


class Context(NamedTuple):
    target: Target
    warps: int
    choices: Choices
    guard: Guard
    notes: Notes

    def accumulator(self, shape: Shape) -> Layout:
        """The layout of an asynchronous dot's result."""
        return (tensor_accumulator if self.target.has("tcgen05") else wgmma_accumulator)(shape, self.warps)


def describe(op: Op, what: str) -> str:
    """An owner's name for the ledger."""
    return f"{what} (line {op.location.line})" if op.location else what
