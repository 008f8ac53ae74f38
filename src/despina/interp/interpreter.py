"""Runs the programs of a launch: one after another, except that a program which waits lets the others run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from despina.core.errors import InternalError
from despina.core.options import CompileOptions
from despina.interp.errors import DeadlockError
from despina.interp.formats import scalar
from despina.interp.frame import Coordinates, Frame, Pause
from despina.interp.memory import Memory, Region
from despina.interp.steps import Translator, run
from despina.ir import Function

_PROGRAMS_NAMED = 4


class Interpreter:
    """A function prepared for running. A launch keeps all its state to itself, so threads may share one of these."""

    def __init__(self, function: Function, options: CompileOptions) -> None:
        self.function = function
        self._steps = Translator(function, options).block(function.body)

    def launch(self, grid: Coordinates, arguments: Sequence[int | float | bool], regions: Sequence[Region]) -> None:
        """`arguments` has a number for each parameter, a pointer being a host address inside one of `regions`."""
        parameters = self.function.body.args
        if len(arguments) != len(parameters):
            raise InternalError(f"{self.function.name} has {len(parameters)} parameters, and got {len(arguments)}")
        memory = Memory(regions, self.function.params, arguments)
        values = {parameter: scalar(number, parameter.dtype) for parameter, number in zip(parameters, arguments)}
        waiting = {}
        with np.errstate(all="ignore"):
            for z, y, x in itertools.product(*map(range, reversed(grid))):
                program = run(self._steps, Frame((x, y, z), grid, memory, dict(values)))
                if next(program, None) is not None:
                    waiting[x, y, z] = program
            take_turns(waiting, memory)


def take_turns(waiting: dict[Coordinates, Iterator[Pause]], memory: Memory) -> None:
    previous: dict[Coordinates, Pause] = {}
    while waiting:
        version = memory.version
        pauses = {program_id: pause for program_id, program in waiting.items() if (pause := next(program, None))}
        if pauses == previous and memory.version == version and all(pause.stuck for pause in pauses.values()):
            break
        waiting, previous = {program_id: waiting[program_id] for program_id in pauses}, pauses
    if previous:
        named = ", ".join(map(str, itertools.islice(previous, _PROGRAMS_NAMED)))
        more = f" and {len(previous) - _PROGRAMS_NAMED} more" if len(previous) > _PROGRAMS_NAMED else ""
        raise DeadlockError(
            f"deadlock: every unfinished program repeats a loop that nothing is left to end: {named}{more}",
            "check that some program writes the flag or releases the lock, and that it was reset before the launch",
            next(iter(previous.values())).loop.location,
        )
