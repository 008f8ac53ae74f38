"""`cp.async`: a thread's own copies from global to shared memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from despina.sim import spaces
from despina.sim.access_log import Kind
from despina.sim.block import Block, Unit
from despina.sim.copy_groups import CopyGroups, Issue
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.errors import InvalidPtx, MissingWait, UndefinedBehavior
from despina.sim.global_memory import ROW, check_alignment
from despina.sim.global_races import Access
from despina.sim.instructions.control import without_operands
from despina.sim.instructions.mbarrier import Deferred, Mbarrier, each_mbarrier
from despina.sim.instructions.memory import PREFETCH_SIZES, policy_operands
from despina.sim.operands import Operands
from despina.sim.scalars import U32, Array, Mask
from despina.sim.signals import Step
from despina.sim.site import name_thread


class Source:
    """Global memory that a copy in flight has read. The copy could read it at any time, so it must not change."""

    def __init__(self, block: Block, addresses: Array, threads: Array, size: int) -> None:
        self._block, self._addresses, self._threads, self._pc = block, addresses, threads, block.site.pc
        self._changes = block.memory.changes
        self.rows = spaces.read_global(block, addresses, threads, size)
        block.global_races.note(addresses, threads, self.rows, Access.COPY)

    def check_unchanged(self, flags: Array | None = None) -> None:
        """Check the part that the flagged threads asked for, or all of it."""
        block, site = self._block, self._block.site
        if block.memory.changes == self._changes:
            return
        changed = block.memory.load(site, self._addresses, self._threads, self.rows.itemsize) != self.rows
        for culprit in (changed if flags is None else changed & flags[self._threads]).nonzero()[0]:
            raise site.report(
                MissingWait,
                f"Missing wait: global address {self._addresses[culprit]:#x} was written while a copy was reading it.",
                "wait for the copy before storing to its source, or issue it after the store",
                [
                    site.party(f"issued by {name_thread(self._threads[culprit])}", self._pc),
                    site.party("awaited", site.pc),
                ],
            )


@dataclass(eq=False)
class _Copy:
    granules: Array
    sources: list[Source]


class _Copies(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.groups: CopyGroups[_Copy] = CopyGroups(block.size)
        self._signalling: list[tuple[Mbarrier, Array]] = []
        """Asynchronous arrivals that have not landed, with the threads whose copies they stand for."""

    def wait(self, flags: Array, allowed: int) -> None:
        for issue, chosen in self.groups.due(flags, allowed):
            self._land(issue, chosen, issue.threads[chosen])
        self.groups.drop_completed()
        # An arrival vouches for its thread's copies even if the thread has waited for them itself.
        for mbarrier, threads in self._signalling:
            if flags[threads].any():
                mbarrier.release(self.block.ordering.release(threads[flags[threads]]))

    def signal(self, mbarrier: Mbarrier, threads: Array) -> None:
        """Arrive on `mbarrier` once the copies that `threads` have issued so far are complete."""
        flags = np.zeros(self.block.size, bool)
        flags[threads] = True
        earlier, entry = list(self.groups.issues), (mbarrier, threads)
        self._signalling.append(entry)

        def land() -> None:
            self._signalling = [each for each in self._signalling if each is not entry]
            for issue in earlier:
                chosen = issue.in_flight & flags[issue.threads]
                if chosen.any():
                    self._land(issue, chosen, np.full(np.count_nonzero(chosen), mbarrier.agent))
            self.groups.drop_completed()
            # The issuing threads could have learnt as much from a wait_group, and their later arrivals cover it.
            ordering = self.block.ordering
            clock = ordering.blank_clock()
            ordering.note_completion(clock, mbarrier.agent)
            ordering.acquire(threads, clock)

        mbarrier.deferred.append(Deferred(len(threads), 0, land, int(threads[0]), self.block.site.pc))

    def _land(self, issue: Issue[_Copy], chosen: Array, agents: Array) -> None:
        flags = np.zeros(self.block.size, bool)
        flags[issue.threads[chosen]] = True
        for source in issue.copy.sources:
            source.check_unchanged(flags)
        self.block.shared.finish_write(issue.copy.granules[chosen], agents)
        issue.in_flight = issue.in_flight & ~chosen


def _fetch(block: Block, addresses: Array, threads: Array, lengths: Array, size: int) -> tuple[Array, list[Source]]:
    """The first `lengths` bytes at each address, and then zeros. The bytes left out need not exist."""
    whole = lengths == size
    sources = [Source(block, addresses[whole], threads[whole], size)]
    if len(sources[0].rows) == len(addresses):
        return sources[0].rows, sources
    for culprit in (lengths > size).nonzero()[0]:
        problem = f"The source size {lengths[culprit]} is more than the {size} bytes of the copy."
        raise block.site.error(UndefinedBehavior, problem, f"clamp it to {size}", threads[culprit])
    rows = np.zeros(len(addresses), ROW[size])
    rows[whole] = sources[0].rows
    row, byte = (np.arange(size) < (lengths * ~whole)[:, None]).nonzero()
    if len(row):
        check_alignment(block.site, "global", addresses[row], threads[row], size)
        sources.append(Source(block, addresses[row] + byte, threads[row], 1))
        rows.view(np.uint8).reshape(-1, size)[row, byte] = sources[1].rows
    return rows, sources


@decodes("cp.async.ca", "cp.async.cg")
def _copy(opcode: Opcode) -> Builder:
    sizes = (16,) if opcode.name.endswith("cg") else (4, 8, 16)
    opcode.require("shared", "shared::cta")
    opcode.require("global")
    opcode.ignore(*PREFETCH_SIZES)
    extra = policy_operands(opcode)

    def build(operands: Operands) -> Step:
        texts = operands.between(3 + extra, 4 + extra)
        size, limit = operands.integer(texts[2]), texts[-1 - extra]
        if size not in sizes:
            raise InvalidPtx(f"The size of this copy must be {' or '.join(map(str, sizes))} bytes, not {size}.")
        target, origin = operands.address(texts[0], "shared", size), operands.address(texts[1], "global")
        ignored = operands.condition(limit) if operands.is_predicate(limit) else None
        length = operands.source(texts[2] if ignored else limit, U32)

        def step(block: Block, mask: Mask) -> None:
            threads = block.active(mask)
            lengths = block.values[length] * ~ignored(block) if ignored else block.values[length]
            rows, sources = _fetch(block, origin.evaluate(block, mask), threads, lengths[threads], size)
            granules = block.shared.begin_write(target.evaluate(block, mask), threads, rows, Kind.CP_ASYNC)
            block.unit(_Copies).groups.add(_Copy(granules, sources), threads)

        return step

    return build


@decodes("cp.async.commit_group")
def _commit(opcode: Opcode) -> Builder:
    return without_operands(lambda block, mask: block.unit(_Copies).groups.commit(block.flags(mask)))


@decodes("cp.async.wait_group")
def _wait_group(opcode: Opcode) -> Builder:
    def build(operands: Operands) -> Step:
        allowed = operands.integer(operands.exactly(1)[0])
        return lambda block, mask: block.unit(_Copies).wait(block.flags(mask), allowed)

    return build


@decodes("cp.async.wait_all")
def _wait_all(opcode: Opcode) -> Builder:
    def step(block: Block, mask: Mask) -> None:
        block.unit(_Copies).groups.commit(block.flags(mask))
        block.unit(_Copies).wait(block.flags(mask), 0)

    return without_operands(step)


@decodes("cp.async.mbarrier.arrive")
def _arrive_when_done(opcode: Opcode) -> Builder:
    space, counted = opcode.space("shared"), opcode.take("noinc")
    opcode.require("b64")

    def build(operands: Operands) -> Step:
        address = operands.address(operands.exactly(1)[0], space, 8)

        def step(block: Block, mask: Mask) -> None:
            for mbarrier, threads in each_mbarrier(block, address, mask):
                if not counted:
                    mbarrier.pending += len(threads)
                mbarrier.check_room(len(threads), threads[0])
                block.unit(_Copies).signal(mbarrier, threads)

        return step

    return build
