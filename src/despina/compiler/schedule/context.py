"""What every pass is given."""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis.guards import Guard
from despina.compiler.notes import Notes
from despina.compiler.tracing import Trace
from despina.compiler.transforms.short_loops import trip_count
from despina.core.options import CompileOptions
from despina.core.targets import WARP_SIZE, Target
from despina.core.tensor_map import TensorMap
from despina.ir import Op
from despina.ir.mma import MmaKind, fastest_mma
from despina.layout.bits import Shape
from despina.layout.registers import Layout


class Choices(NamedTuple):
    """The settings that fitting may change. Only `warps` can change a result, by the order of a sum."""

    # The depth of a software pipeline; a loop's own `num_stages` counts up to `stage_ceiling`.
    stages: int = 1
    stage_ceiling: int = 1
    warp_specialize: bool = False
    persistent: bool = False
    # Whether to spend time on saving shared memory.
    minimize_smem: bool = False
    # Whether dots without block scales may use wgmma or tcgen05.
    asynchronous_mma: bool = True
    # The depth of a pipeline for which fewer stages were asked than pay.
    stage_floor: int = 1
    register_prefetch: bool = True
    # How many warps share a program's tiles, where that is more than the caller's `num_warps`.
    warps: int = 0

    def stages_of(self, loop: Op) -> int:
        stages = max(min(loop.attrs.get("num_stages", self.stages), self.stage_ceiling), self.stage_floor)
        return min(stages, trip_count(loop) or stages)


class Declined(Exception):
    """One of the `Choices` turns out not to work because of `op`, so fitting is to try again without it."""

    def __init__(self, reason: str, op: Op, choice: str = "warp_specialize") -> None:
        self.reason, self.op, self.choice = reason, op, choice


class Context(NamedTuple):
    """`guard`, `notes`, `tensor_maps` and `trace` collect what passes find."""

    target: Target
    options: CompileOptions
    choices: Choices
    guard: Guard
    notes: Notes
    tensor_maps: list[TensorMap]
    trace: Trace

    @staticmethod
    def before_fitting(target: Target, options: CompileOptions, trace: Trace) -> Context:
        return Context(target, options, Choices(), Guard(options.guarded), Notes(), [], trace)

    def choosing(self, choices: Choices) -> Context:
        """The context of one attempt, whose findings are its own."""
        guard = Guard(self.options.guarded)
        guard.require(frozenset(self.guard.conditions))
        return Context(self.target, self.options, choices, guard, Notes(), [], self.trace.attempt())

    @property
    def warps(self) -> int:
        """Those that compute, to which a producer's may be added."""
        return self.choices.warps or self.options.num_warps

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    @property
    def mma(self) -> MmaKind:
        return fastest_mma(self.target)

    def accumulator(self, shape: Shape) -> Layout:
        """The layout of an asynchronous dot's result."""
        return self.mma.accumulator(shape, self.warps)


def describe(op: Op, what: str) -> str:
    """An owner's name for the ledger."""
    return f"{what} (line {op.location.line})" if op.location else what
