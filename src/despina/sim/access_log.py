"""The shared accesses that a later write could still race with, other than the last write of each granule."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from despina.sim.scalars import Array

_MAX_UNMERGED = 1 << 20
_MIN_TO_COMPACT = 1 << 14


class Kind(IntEnum):
    READ = 0
    STORE = 1
    ATOMIC = 2
    CP_ASYNC = 3
    BULK = 4
    MBARRIER_INIT = 5


class Entries(NamedTuple):
    granules: Array
    agents: Array
    times: Array
    pcs: Array
    kinds: Array

    def select(self, chosen: Array) -> Entries:
        return Entries(*(column[chosen] for column in self))


_EMPTY = Entries(*(np.zeros(0, np.int64) for _ in Entries._fields))


class AccessLog:
    """Appending is cheap, because most accesses are cleared by a block barrier before anything looks at them."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._merged = _EMPTY
        self._fresh: list[tuple[Array, Array, int, int, int]] = []
        self._unmerged = 0
        self._compact_above = _MIN_TO_COMPACT

    def append(self, granules: Array, agents: Array, time: int, pc: int, kind: Kind) -> None:
        """`granules` has one row for each of `agents`."""
        self._fresh.append((granules, agents, time, pc, kind))
        self._unmerged += granules.size
        if self._unmerged > _MAX_UNMERGED:
            self.entries()

    def entries(self) -> Entries:
        if self._fresh:
            granules, agents, times, pcs, kinds = zip(*self._fresh)
            sizes = [rows.size for rows in granules]
            fresh = (
                [rows.ravel() for rows in granules],
                [who.repeat(rows.shape[1]) for rows, who in zip(granules, agents)],
                *([np.repeat(column, sizes)] for column in (times, pcs, kinds)),
            )
            self._merged = Entries(*(np.concatenate([old, *new]) for old, new in zip(self._merged, fresh)))
            self._fresh, self._unmerged = [], 0
            if len(self._merged.granules) > self._compact_above:
                self._compact()
        return self._merged

    def keep(self, chosen: Array) -> None:
        self._merged = self.entries().select(chosen)

    def _compact(self) -> None:
        """Of an agent's accesses of one kind to one granule, whatever follows the last follows them all."""
        entries = self._merged
        keys = (entries.granules << 24) | (entries.agents << 4) | entries.kinds
        _, from_end = np.unique(keys[::-1], return_index=True)
        self.keep(np.sort(len(keys) - 1 - from_end))
        self._compact_above = max(2 * len(from_end), _MIN_TO_COMPACT)
