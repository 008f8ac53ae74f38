"""A block's shared memory, with the shadow state that finds races, missing waits and uninitialised reads.

Shadow state is kept per granule: the narrowest shared access in the program, so it is exact. Each granule has its last
write; other accesses go to a log. An access whose granules were last touched before the latest block barrier is right
with no further look.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from despina.sim.access_log import AccessLog, Entries, Kind
from despina.sim.errors import BadAddress, MissingFence, MissingWait, RaceError, UndefinedBehavior, UninitializedRead
from despina.sim.global_memory import ROW, check_alignment
from despina.sim.ordering import Ordering
from despina.sim.scalars import Array, align_up
from despina.sim.site import Site

SHARED_BASE = 1024
"""The first shared address. Hardware reserves a kilobyte too, so code that assumes zero is wrong there."""

_NEVER = np.iinfo(np.int32).max
_IN_FLIGHT = _NEVER - 1
_ORDER_THEM = "put a barrier between them (bar.sync; bar.warp.sync within a warp), or wait on an mbarrier"
_WAIT_FOR = {
    Kind.CP_ASYNC: "commit the copy and wait for its group (cp.async.wait_group), or wait on its mbarrier, first",
    Kind.BULK: "wait on the copy's mbarrier first",
}


@dataclass(eq=False)
class Lease:
    """Granules that an asynchronous operation is still reading."""

    granules: Array
    agent: int
    pc: int
    remedy: str


class SharedMemory:
    def __init__(self, size: int, granule: int, ordering: Ordering, site: Site) -> None:
        self.size = size
        self.extent = 0
        """One past the highest byte touched."""
        self.data = np.full(align_up(size, 32), 0xFF, np.uint8)
        self._rows = {width: self.data.view(dtype) for width, dtype in ROW.items()}
        self._granule, self._ordering, self._site = granule, ordering, site
        count = len(self.data) // granule
        self._written = np.full(count, _NEVER, np.int32)
        self._touched = np.zeros(count, np.int32)
        self._writer = np.zeros(count, np.int32)
        self._write_pc = np.zeros(count, np.int32)
        self._write_kind = np.zeros(count, np.int8)
        self._lease_count = np.zeros(count, np.int16)
        self._leases: list[Lease] = []
        self._log = AccessLog()

    def synchronize_block(self) -> None:
        self._ordering.synchronize_block()
        self._log.clear()

    def load(self, addresses: Array, threads: Array, size: int, agents: Array | None = None) -> Array:
        indices, granules = self._locate(addresses, threads, size)
        if self._written.take(granules).max() > self._ordering.floor:
            self._check_read(granules, threads)
        self._note(granules, threads if agents is None else agents, self._site.pc, Kind.READ)
        return self._rows[size].take(indices)

    def store(self, addresses: Array, threads: Array, rows: Array, kind: Kind = Kind.STORE) -> None:
        granules, repeats = self._write(addresses, threads, rows, kind)
        if repeats is not None:
            threads = threads.repeat(granules.shape[1])
            granules = granules.reshape(-1, 1)
            self._note(granules[repeats], threads[repeats], self._site.pc, kind)
            granules, threads = granules[~repeats], threads[~repeats]
        self._write_pc[granules], self._write_kind[granules] = self._site.pc, kind
        self.finish_write(granules, threads)

    def update(self, addresses: Array, threads: Array, size: int, change: Callable[[Array], Array]) -> None:
        """An atomic: it conflicts with ordinary accesses as a write does, and not with other atomics."""
        indices, granules = self._locate(addresses, threads, size)
        flat, who = granules.ravel(), threads.repeat(granules.shape[1])
        plain = self._write_kind[flat] != Kind.ATOMIC
        self._check_read(flat[plain, None], who[plain])
        self._check_leases(flat, who)
        self._check_log(flat, who, ignore=Kind.ATOMIC)
        self._rows[size][indices] = change(self._rows[size].take(indices))
        self._note(granules, threads, self._site.pc, Kind.ATOMIC)
        self._written[flat], self._writer[flat] = self._ordering.now, who
        self._write_pc[flat], self._write_kind[flat] = self._site.pc, Kind.ATOMIC

    def begin_write(self, addresses: Array, threads: Array, rows: Array, kind: Kind) -> Array:
        """Start an asynchronous write. Any access to the granules returned is an error until `finish_write`."""
        granules, _ = self._write(addresses, threads, rows, kind)
        self._written[granules] = self._touched[granules] = _IN_FLIGHT
        self._writer[granules] = threads[:, None]
        self._write_pc[granules], self._write_kind[granules] = self._site.pc, kind
        return granules

    def finish_write(self, granules: Array, agents: Array) -> None:
        self._written[granules] = self._touched[granules] = self._ordering.tick()
        self._writer[granules] = agents[:, None]
        others = self._writer.take(granules) != agents[:, None]
        if np.count_nonzero(others):
            # Several threads wrote one value. A reader may follow any of them, and a writer must follow all.
            who, repeated = agents[others.nonzero()[0]], granules[others]
            self._log.append(repeated[:, None], who, self._ordering.now, self._write_pc[repeated[0]], Kind.STORE)

    def begin_read(
        self, addresses: Array, threads: Array, agent: int, remedy: str, needs_fence: tuple[Kind, ...], size: int = 16
    ) -> tuple[Array, Lease]:
        """Start a read of rows of `size` bytes through the asynchronous proxy, on behalf of all of `threads`."""
        indices, granules = self._locate(addresses, threads[:1].repeat(len(addresses)), size)
        flat = granules.ravel()
        times, writers, kinds = self._written.take(flat), self._writer.take(flat), self._write_kind.take(flat)
        seen, fenced = self._ordering.known_to_all(threads)
        unseen = times > seen.take(writers)
        if unseen.any():
            self._check_read(np.tile(flat[unseen][:64], (len(threads), 1)), threads)
        unfenced = times > fenced.take(writers)
        unfenced &= np.logical_or.reduce([kinds == int(kind) for kind in needs_fence])
        if unfenced.any():
            granule = flat[unfenced.argmax()]
            raise self._site.error(
                MissingFence,
                f"Missing proxy fence: {self._place(granule)} is read asynchronously after an ordinary write.",
                "execute fence.proxy.async after the write, ahead of the barrier that hands the data over",
                threads[0],
                self._last_write(granule),
            )
        lease = Lease(flat, agent, self._site.pc, remedy)
        self._lease_count[flat] += 1
        self._leases.append(lease)
        return self._rows[size].take(indices), lease

    def finish_read(self, lease: Lease) -> None:
        self._lease_count[lease.granules] -= 1
        self._leases.remove(lease)
        self._note(lease.granules[None, :], np.array([lease.agent]), lease.pc, Kind.READ)

    def use_mbarrier(self, address: int, threads: Array) -> None:
        """An mbarrier operation must follow the initialisation, and precede any reuse of the memory, as a read must."""
        _, granules = self._locate(np.full(len(threads), address, np.int64), threads, 8)
        if (self._write_kind[granules[0]] != Kind.MBARRIER_INIT).any():
            written = self._written[granules[0, 0]] != _NEVER
            raise self._site.error(
                UndefinedBehavior if written else UninitializedRead,
                f"There is no mbarrier at {self._place(granules[0, 0])}.",
                "initialise it with mbarrier.init, and keep other data out of its eight bytes",
                threads[0],
                *([self._last_write(granules[0, 0])] if written else []),
            )
        if self._written[granules[0, 0]] > self._ordering.floor:
            self._check_read(granules, threads)
        self._note(granules, threads, self._site.pc, Kind.READ)

    def _locate(self, addresses: Array, threads: Array, size: int) -> tuple[Array, Array]:
        """The index of each access among rows of its size, and its granules."""
        check_alignment(self._site, "shared", addresses, threads, size)
        offsets = addresses - SHARED_BASE
        end = int(offsets.view(np.uint64).max()) + size
        if end > self.size:
            culprit = int(((offsets < 0) | (offsets > self.size - size)).argmax())
            raise self._site.error(
                BadAddress,
                f"Bad address: {size} bytes at shared byte {offsets[culprit]}, and the block has {self.size} bytes.",
                "correct the address, or launch with more shared memory",
                threads[culprit],
            )
        self.extent = max(self.extent, end)
        indices = offsets >> (size.bit_length() - 1)
        width = size // self._granule
        return indices, indices[:, None] if width == 1 else (indices * width)[:, None] + np.arange(width)

    def _note(self, granules: Array, agents: Array, pc: int, kind: Kind) -> None:
        time = self._touched[granules] = self._ordering.tick()
        self._log.append(granules, agents, time, pc, kind)

    def _write(self, addresses: Array, threads: Array, rows: Array, kind: Kind) -> tuple[Array, Array | None]:
        """Check and change the data. Also returns which granules only repeat another thread's store, if any do."""
        indices, granules = self._locate(addresses, threads, rows.itemsize)
        memory, repeats = self._rows[rows.itemsize], None
        if self._leases:
            self._check_leases(granules.ravel(), threads.repeat(granules.shape[1]))
        if self._touched.take(granules).max() > self._ordering.floor:
            piece = ROW[self._granule]
            same = (memory.take(indices).view(piece) == rows.view(piece)) & (kind == Kind.STORE)
            repeats = self._check_write(granules.ravel(), threads.repeat(granules.shape[1]), same)
        memory[indices] = rows
        stored = memory.take(indices)
        if stored.tobytes() != rows.tobytes():
            loser = int((stored != rows).argmax())
            winner = int(((indices == indices[loser]) & (stored == rows)).argmax())
            raise self._site.error(
                RaceError,
                f"Race: two threads store different values to {self._place(granules[loser, 0])}.",
                "let one thread store it, or give each its own address",
                threads[loser],
                self._site.party(f"and {self._ordering.name(int(threads[winner]))}", self._site.pc),
            )
        return granules, repeats

    def _check_read(self, granules: Array, threads: Array) -> None:
        flat, who = granules.ravel(), threads.repeat(granules.shape[1])
        times = self._written[flat]
        if (times == _NEVER).any():
            culprit = int(times.argmax())
            raise self._site.error(
                UninitializedRead,
                f"Uninitialised read: nothing has written {self._place(flat[culprit])} yet.",
                "write it first, with a barrier between if another thread does; or correct the address",
                who[culprit],
            )
        self._check_landed(flat, who, times, "read")
        for culprit in (~self._ordering.precedes(self._writer[flat], times, who)).nonzero()[0].tolist():
            if not self._follows_equal_store(flat[culprit], who[culprit]):
                raise self._race("read", flat[culprit], who[culprit], self._last_write(flat[culprit]))
        atomic = self._write_kind[flat] == Kind.ATOMIC
        if atomic.any():
            self._check_log(flat[atomic], who[atomic], ignore=Kind.READ, verb="read")

    def _follows_equal_store(self, granule: int, thread: int) -> bool:
        entries = self._log.entries()
        stores = entries.select((entries.granules == granule) & (entries.kinds == Kind.STORE))
        return bool(self._ordering.precedes(stores.agents, stores.times, np.full(len(stores.times), thread)).any())

    def _check_write(self, granules: Array, threads: Array, same: Array) -> Array | None:
        times = self._written[granules]
        self._check_landed(granules, threads, times, "written")
        times[times == _NEVER] = 0
        unordered = ~self._ordering.precedes(self._writer[granules], times, threads)
        repeats = None
        if unordered.any():
            repeats = unordered & same & (self._write_kind[granules] == Kind.STORE)
            for culprit in (unordered & ~repeats).nonzero()[0]:
                raise self._race("written", granules[culprit], threads[culprit], self._last_write(granules[culprit]))
            granules, threads = granules[~repeats], threads[~repeats]
        # Whatever follows this write follows the accesses that it follows, so they can be forgotten.
        overwritten = self._check_log(granules, threads)
        if overwritten.any():
            self._log.keep(~overwritten)
        return repeats

    def _check_log(self, granules: Array, threads: Array, ignore: Kind | None = None, verb: str = "written") -> Array:
        """Object unless the logged accesses of `granules` precede this one. Returns which entries those are."""
        entries = self._log.entries()
        accessor = np.full(len(self._written), -1, np.int16)
        accessor[granules] = threads
        who = accessor.take(entries.granules)
        hits = who >= 0 if ignore is None else (who >= 0) & (entries.kinds != ignore)
        if hits.any():
            earlier, who = entries.select(hits), who[hits]
            for culprit in (~self._ordering.precedes(earlier.agents, earlier.times, who)).nonzero()[0]:
                raise self._race(verb, earlier.granules[culprit], who[culprit], self._logged(earlier, int(culprit)))
        return hits

    def _check_landed(self, granules: Array, threads: Array, times: Array, verb: str) -> None:
        for culprit in (times == _IN_FLIGHT).nonzero()[0]:
            granule = granules[culprit]
            raise self._site.error(
                MissingWait,
                f"Missing wait: {self._place(granule)} is {verb} while a copy into it is in flight.",
                _WAIT_FOR[Kind(self._write_kind[granule])],
                threads[culprit],
                self._last_write(granule),
            )

    def _check_leases(self, granules: Array, threads: Array) -> None:
        for culprit in self._lease_count.take(granules).nonzero()[0]:
            lease = next(lease for lease in self._leases if granules[culprit] in lease.granules)
            raise self._site.error(
                MissingWait,
                f"Missing wait: {self._place(granules[culprit])} is written while an asynchronous operation reads it.",
                lease.remedy,
                threads[culprit],
                self._site.party(f"still being read for {self._ordering.name(lease.agent)}", lease.pc),
            )

    def _race(self, verb: str, granule: int, thread: int, other: str) -> Exception:
        problem = f"Race: {self._place(granule)} is {verb}, and nothing orders that after an earlier access."
        return self._site.error(RaceError, problem, _ORDER_THEM, thread, other)

    def _place(self, granule: int) -> str:
        return f"shared byte {int(granule) * self._granule}"

    def _last_write(self, granule: int) -> str:
        writer = self._ordering.name(int(self._writer[granule]))
        return self._site.party(f"written by {writer}", int(self._write_pc[granule]))

    def _logged(self, entries: Entries, index: int) -> str:
        verb = "read" if entries.kinds[index] == Kind.READ else "written"
        return self._site.party(f"{verb} by {self._ordering.name(int(entries.agents[index]))}", int(entries.pcs[index]))
