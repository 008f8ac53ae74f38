"""Races between the global accesses of one block, found by happens-before.

An access is only appended to a log. The log is examined just before the clocks change, that is, at a barrier or the
end of a wait, and when the block ends; and only for the stretches of memory that the block has written since its last
barrier. Sorted by address and then by time, each access need only follow the write before it and precede the write
after it, since the rest follows by transitivity.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from despina.sim.errors import RaceError
from despina.sim.global_memory import ROW, GlobalMemory
from despina.sim.ordering import Ordering
from despina.sim.scalars import WARP, Array
from despina.sim.site import Site, name_thread

_MAX_LOGGED = 1 << 13
"""Instructions, for each stretch. Forgetting older ones can hide a race, but not invent one."""
_WIDEST_GRANULE = 8


class Access(IntEnum):
    READ = 0
    WRITE = 1
    COPY = 2
    """The start of an asynchronous read. Whether a write came too soon after it is checked at its wait."""


@dataclass(eq=False)
class _Record:
    """One instruction's accesses. A `strong` one is atomic, volatile or has a memory order."""

    addresses: Array
    threads: Array
    rows: Array
    access: Access
    strong: bool
    time: int
    pc: int

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return int(self.addresses.min()), int(self.addresses.max()) + self.rows.itemsize


class _Granules(NamedTuple):
    """A row for each granule of each thread's access, sorted by address and then by time."""

    addresses: Array
    threads: Array
    values: Array
    records: Array

    def select(self, chosen: Array) -> _Granules:
        return _Granules(*(column[chosen] for column in self))


class GlobalRaces:
    def __init__(self, memory: GlobalMemory, ordering: Ordering, site: Site) -> None:
        self._memory, self._ordering, self._site = memory, ordering, site
        self._logs: dict[int, deque[_Record]] = defaultdict(lambda: deque(maxlen=_MAX_LOGGED))
        self._written: set[int] = set()
        self._unchecked: set[int] = set()
        self._checked_until = 0
        self._floor = 0
        self._released = 0
        ordering.before_clocks_change = self.check

    def note(
        self, addresses: Array, threads: Array, rows: Array, access: Access, strong: bool = False, pc: int | None = None
    ) -> None:
        """`pc` is the statement to blame, where that is not the present one."""
        if not len(addresses):
            return
        if self._floor < self._ordering.floor:
            self._floor = self._ordering.floor
            self._logs.clear()
            self._written.clear()
        time, pc = self._ordering.tick(), self._site.pc if pc is None else pc
        for stretch, chosen in self._memory.stretches_of(addresses):
            if access == Access.WRITE:
                self._written.add(stretch)
            if stretch in self._written:
                self._unchecked.add(stretch)
            elif access == Access.COPY:
                continue
            record = _Record(addresses[chosen], threads[chosen], rows[chosen], access, strong, time, pc)
            self._logs[stretch].append(record)

    def release(self) -> None:
        self._released = self._ordering.now

    def acquire(self) -> None:
        """Flags in memory are not followed: any acquire is taken to see all that came before the latest release."""
        self.check()
        for log in self._logs.values():
            while log and log[0].time <= self._released:
                log.popleft()

    def check(self) -> None:
        while self._unchecked:
            if records := self._in_reach(self._logs[self._unchecked.pop()]):
                self._check_records(records)
        self._checked_until = self._ordering.now

    def _in_reach(self, log: deque[_Record]) -> list[_Record]:
        """The records that are new, or whose range of addresses meets that of the new ones."""
        new = [record for record in log if record.time > self._checked_until]
        if len(new) == len(log):
            return new
        low, high = min(record.bounds[0] for record in new), max(record.bounds[1] for record in new)
        old = (record for record in log if record.time <= self._checked_until and record.access != Access.COPY)
        return [record for record in old if record.bounds[0] < high and low < record.bounds[1]] + new

    def _check_records(self, records: list[_Record]) -> None:
        if all(record.strong for record in records) or _all_apart(records):
            return
        granules = _shared_granules(records)
        if granules is None:
            return
        accesses, strong, times = (
            np.array([getattr(record, name) for record in records])[granules.records]
            for name in ("access", "strong", "time")
        )
        first, second = _neighbours(granules.addresses, accesses)
        threads, writes = granules.threads, accesses == Access.WRITE
        suspect = (times[second] > self._checked_until) & ~(strong[first] & strong[second])
        # A write of what was just read or written changes nothing.
        suspect &= ~(writes[second] & (granules.values[first] == granules.values[second]))
        # A warp's lanes make a load together, so it is over for all of them before any goes on to a store.
        suspect &= writes[first] | (threads[first] // WARP != threads[second] // WARP)
        first, second = first[suspect], second[suspect]
        unordered = ~self._ordering.precedes(threads[first], times[first], threads[second])
        for earlier, later in zip(first[unordered].tolist(), second[unordered].tolist()):
            if writes[later] or not self._follows_equal_write(granules, writes, times, later):
                raise self._race(records, granules, earlier, later)

    def _follows_equal_write(self, granules: _Granules, writes: Array, times: Array, read: int) -> bool:
        """Where several threads stored one value, a reader may follow any of them."""
        before = np.arange(np.searchsorted(granules.addresses, granules.addresses[read]), read)
        equal = before[writes[before] & (granules.values[before] == granules.values[read])]
        reader = np.full(len(equal), granules.threads[read])
        return bool(self._ordering.precedes(granules.threads[equal], times[equal], reader).any())

    def _race(self, records: list[_Record], granules: _Granules, earlier: int, later: int) -> Exception:
        parties = []
        for index in (later, earlier):
            record = records[granules.records[index]]
            verb = "written" if record.access == Access.WRITE else "read"
            parties.append(self._site.party(f"{verb} by {name_thread(int(granules.threads[index]))}", record.pc))
        place = self._memory.describe(int(granules.addresses[later]))
        problem = f"Race: two threads access {place} in global memory, one writes it, and nothing orders them."
        remedy = "put a barrier between them (bar.sync; bar.warp.sync within a warp), or give each its own address"
        return self._site.report(RaceError, problem, remedy, parties)


def _all_apart(records: list[_Record]) -> bool:
    """A quick test for the usual case, in which nothing is touched twice."""
    starts = np.sort(np.concatenate([record.addresses for record in records]))
    return bool((starts[1:] - starts[:-1] >= max(record.rows.itemsize for record in records)).all())


def _shared_granules(records: list[_Record]) -> _Granules | None:
    """The accesses to the granules that more than one thread touches."""
    size = min(_WIDEST_GRANULE, *(record.rows.itemsize for record in records))
    addresses, threads = [], []
    for record in records:
        width = record.rows.itemsize // size
        addresses.append((record.addresses[:, None] + np.arange(0, width * size, size)).ravel())
        threads.append(record.threads.repeat(width))
    all_addresses, all_threads = np.concatenate(addresses), np.concatenate(threads)
    order = np.argsort(all_addresses, kind="stable")
    places, owners = all_addresses[order], all_threads[order]
    changes_hands = (places[1:] == places[:-1]) & (owners[1:] != owners[:-1])
    if not changes_hands.any():
        return None
    values = np.concatenate([np.ascontiguousarray(record.rows).view(ROW[size]) for record in records])
    numbers = np.arange(len(records)).repeat([len(part) for part in addresses])
    shared = order[np.isin(places, places[1:][changes_hands])]
    return _Granules(all_addresses, all_threads, values, numbers).select(shared)


def _neighbours(addresses: Array, accesses: Array) -> tuple[Array, Array]:
    """Pairs of rows at one address: each access with the write before it, and each read with the write after it."""
    rows, writes = np.arange(len(addresses)), (accesses == Access.WRITE).nonzero()[0]
    following = np.searchsorted(writes, rows)
    has_previous = following > 0
    has_next = (following < len(writes)) & (accesses == Access.READ)
    first = np.concatenate([writes[following[has_previous] - 1], rows[has_next]])
    second = np.concatenate([rows[has_previous], writes[following[has_next]]])
    same_address = addresses[first] == addresses[second]
    return first[same_address], second[same_address]
