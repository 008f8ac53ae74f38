"""The state of one block: registers, memories, and whatever each family of instructions keeps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

import numpy as np

from despina.sim.global_memory import GlobalMemory
from despina.sim.global_races import GlobalRaces
from despina.sim.ordering import Ordering
from despina.sim.scalars import WARP, Array, Mask, align_up
from despina.sim.shared_memory import SharedMemory
from despina.sim.site import Site


@dataclass
class Resources:
    """What all the blocks of a launch are given."""

    memory: GlobalMemory
    parameters: Array
    threads: int
    shared_bytes: int
    shared_granule: int
    local_bytes: int


class Unit:
    """State that one family of instructions keeps for a block, made on first use by `Block.unit`."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def threads_exited(self) -> None:
        """Called after `block.live` has lost some threads, but not the last."""

    def finish(self) -> None:
        """Called when the last thread has exited."""


UnitType = TypeVar("UnitType", bound=Unit)


class Block:
    def __init__(self, resources: Resources, site: Site, values: list[Array]) -> None:
        self.resources, self.site, self.values = resources, site, values
        self.memory = resources.memory
        self.size = align_up(resources.threads, WARP)
        self.threads = np.arange(self.size, dtype=np.int64)
        self.live = self.threads < resources.threads
        self.units: dict[type[Unit], Unit] = {}
        self.polled = False
        """Whether the block has looked at memory that another may be changing, since its last backward branch."""
        self.synchronizations = 0
        """Counts barriers and mbarrier phases completed, which is progress that no register shows."""

    @cached_property
    def ordering(self) -> Ordering:
        return Ordering(self.size)

    @cached_property
    def shared(self) -> SharedMemory:
        return SharedMemory(self.resources.shared_bytes, self.resources.shared_granule, self.ordering, self.site)

    @cached_property
    def global_races(self) -> GlobalRaces:
        return GlobalRaces(self.memory, self.ordering, self.site)

    @cached_property
    def local(self) -> Array:
        return np.full((self.size, align_up(self.resources.local_bytes, 32)), 0xFF, np.uint8)

    @property
    def shared_extent(self) -> int:
        return self.shared.extent if "shared" in vars(self) else 0

    def unit(self, kind: type[UnitType]) -> UnitType:
        if kind not in self.units:
            self.units[kind] = kind(self)
        return cast(UnitType, self.units[kind])

    def active(self, mask: Mask) -> Array:
        """The numbers of the executing threads."""
        return self.threads if mask is None else mask.nonzero()[0]

    def flags(self, mask: Mask) -> Array:
        """The executing threads as one flag for each thread of the block."""
        return self.live if mask is None else mask

    def read(self, slot: int, mask: Mask) -> Array:
        """A register's values in the executing threads only."""
        return self.values[slot] if mask is None else self.values[slot][mask]

    def write(self, slot: int, value: Array, mask: Mask) -> None:
        """Set a register from a value for every thread of the block."""
        self.values[slot] = value if mask is None else np.where(mask, value, self.values[slot])

    def write_active(self, slot: int, value: Array, mask: Mask) -> None:
        """Set a register from a value for each executing thread."""
        if mask is not None:
            merged = self.values[slot].copy()
            merged[mask] = value
            value = merged
        self.values[slot] = value
