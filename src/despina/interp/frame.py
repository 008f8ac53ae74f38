"""The state of one running program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from despina.interp.formats import Array
from despina.interp.memory import Memory
from despina.ir import Op, Value

Coordinates = tuple[int, int, int]


class Pause(NamedTuple):
    """A program lets others run. It is `stuck` if `loop` will repeat itself exactly until memory changes."""

    loop: Op
    stuck: bool


class Frame:
    __slots__ = ("grid", "memory", "program_id", "values")

    def __init__(self, program_id: Coordinates, grid: Coordinates, memory: Memory, values: dict[Value, Array]) -> None:
        self.program_id, self.grid, self.memory, self.values = program_id, grid, memory, values

    def read(self, values: Sequence[Value]) -> list[Array]:
        return [self.values[value] for value in values]

    def copy(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """All at once, since a loop may swap its carried values."""
        self.values.update(zip(targets, self.read(sources)))


# Runs one operation. A step for control flow returns an iterator of its pauses, which the caller must exhaust.
Step = Callable[[Frame], Iterator[Pause] | None]
