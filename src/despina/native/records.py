"""What Python and the generated code share: arrays of 64-bit words, and the ways in which a program can end."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple


class Launch(enum.IntEnum):
    """The words that all threads share. The arguments follow them, and then the address of each table of regions."""

    # Threads contend for this word, so it has a cache line to itself.
    NEXT_PROGRAM = 0
    # No program from this one on is started.
    LIMIT = 8
    STOP = 9
    # How many programs a thread takes at a time.
    BATCH = 10
    GRID = 11
    ARGUMENTS = 14


class Table(enum.IntEnum):
    """The regions that a pointer may reach, as at least one pair of a first address and an end."""

    COUNT = 0
    # Whether the launch can write to none of them.
    UNWRITTEN = 1
    PAIRS = 2


class Frame(enum.IntEnum):
    """The words at the start of a running program's scratch memory. Its tiles follow them."""

    PROGRAM = 0
    PROGRAM_ID = 1
    # Where the program faulted or paused, counted from 1. It goes on from there if it is run again.
    SITE = 4
    # Whether the loop that paused will repeat itself exactly until memory changes.
    STUCK = 5
    # It grows whenever a program that can pause may have changed memory.
    WRITES = 6
    # How much work is left before the next look for a signal.
    FUEL = 7
    PYTHON_THREAD = 8
    TILES = 16


class Status(enum.IntEnum):
    DONE = 0
    FAULTED = 1
    PAUSED = 2
    STOPPED = 3


class Evidence(NamedTuple):
    """Where in the frame an operand of a faulting operation lies, and which of its axes changes fastest."""

    operand: int
    offset: int
    axis: int


class Site(NamedTuple):
    """A place where a program may fault or pause. `op` counts the operations of the prepared function."""

    op: int
    evidence: tuple[Evidence, ...]


class Layout(NamedTuple):
    """What a launch must know of the code. `origins` has the parameters whose regions each table lists.

    `written` has the numbers of the tables that are written through.
    """

    frame_bytes: int
    origins: tuple[tuple[int, ...] | None, ...]
    written: tuple[int, ...]
    sites: tuple[Site, ...]
    can_pause: bool

    @staticmethod
    def from_json(fields: list[Any]) -> Layout:
        frame_bytes, origins, written, sites, can_pause = fields
        return Layout(
            frame_bytes,
            tuple(None if parameters is None else tuple(parameters) for parameters in origins),
            tuple(written),
            tuple(Site(op, tuple(map(Evidence._make, evidence))) for op, evidence in sites),
            can_pause,
        )
