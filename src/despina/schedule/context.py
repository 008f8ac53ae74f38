"""What every scheduling step is given."""

from __future__ import annotations

from typing import NamedTuple

from despina.core.targets import Target
from despina.ir import Op
from despina.passes.host import Guard
from despina.passes.notes import Notes
from despina.passes.short_loops import trip_count


class Choices(NamedTuple):
    """The settings that fitting may change. None of them can change a result."""

    # The deepest ring; a loop's own `num_stages` counts up to `stage_ceiling`.
    stages: int
    stage_ceiling: int
    roles: bool
    persistent: bool
    # The shared memory that one change of layout should stay within.
    scratch_budget: int

    def stages_of(self, loop: Op) -> int:
        stages = min(loop.attrs.get("num_stages", self.stages), self.stage_ceiling)
        return min(stages, trip_count(loop) or stages)


class Context(NamedTuple):
    target: Target
    warps: int
    choices: Choices
    guard: Guard
    notes: Notes


def describe(op: Op, what: str) -> str:
    """An owner's name for the ledger."""
    return f"{what} (line {op.location.line})" if op.location else what
