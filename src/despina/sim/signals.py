"""What a decoded instruction is, and what it may ask of the scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from despina.sim.block import Block
from despina.sim.scalars import Array, Mask


class Jump(NamedTuple):
    threads: Mask
    target: int


class Switch(NamedTuple):
    """Jumps of different threads to different places."""

    jumps: list[Jump]


class Exit(NamedTuple):
    threads: Mask


class Wait(NamedTuple):
    """Suspend `threads`. Each resumes once `ready` flags it: after the instruction, or at it again if `retry`."""

    threads: Array
    ready: Callable[[], Array]
    reason: Callable[[Array], str]
    """Says what some of the threads are waiting for."""
    retry: bool = False
    give_up: Callable[[Array], None] | None = None
    """For a wait that may time out: gives these threads the result that says so."""


Signal = Jump | Switch | Exit | Wait
Step = Callable[[Block, Mask], Signal | None]
Convergence = Callable[[Block, Array], Array]
"""Given the threads at an instruction, flags those whose partners in it are all there too, or have exited."""
