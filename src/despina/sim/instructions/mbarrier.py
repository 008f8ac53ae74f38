"""mbarriers, with their arrival counts, byte counts and parity.

A copy or an asynchronous arrival lands only when a thread waits for the phase that it would complete.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from despina.sim.access_log import Kind
from despina.sim.block import Block, Unit
from despina.sim.decoding import Builder, Opcode, decodes, pure
from despina.sim.errors import MissingWait, UndefinedBehavior
from despina.sim.operands import Address, Operands
from despina.sim.scalars import B64, PRED, U32, WARP, Array, Mask
from despina.sim.shared_memory import SHARED_BASE
from despina.sim.signals import Step, Wait
from despina.sim.site import name_thread
from despina.sim.spaces import WINDOWS

_LARGEST_COUNT = 2**20 - 1


class Deferred(NamedTuple):
    """Something asynchronous that will count `arrivals` and `nbytes` on an mbarrier, once `land` has made it happen."""

    arrivals: int
    nbytes: int
    land: Callable[[], None]
    thread: int
    pc: int


class Mbarrier:
    def __init__(self, block: Block, address: int, count: int, agent: int) -> None:
        self.block, self.address, self.agent = block, address, agent
        self.expected = self.pending = count
        self.phase = self.nbytes = 0
        self.deferred: list[Deferred] = []
        self.clock = block.ordering.blank_clock()
        """What has been released to it so far."""
        self.published = self.clock
        """What had been when its last phase completed."""

    def release(self, clock: Array) -> None:
        self.clock = np.maximum(self.clock, clock)

    def arrive(self, count: int, thread: int) -> None:
        self.check_room(count, thread)
        self.pending -= count
        self._try_to_advance()

    def check_room(self, count: int, thread: int) -> None:
        if not 0 < count <= self.pending - sum(each.arrivals for each in self.deferred):
            raise self.block.site.error(
                UndefinedBehavior,
                f"{count} more arrivals do not fit in this phase of {self.describe()}.",
                "make its count match the arrivals of one phase, and wait for a phase before arriving for the next",
                thread,
            )

    def expect(self, nbytes: int, thread: int) -> None:
        self.nbytes += nbytes
        if abs(self.nbytes) > _LARGEST_COUNT:
            problem = f"The byte count of {self.describe()} is beyond {_LARGEST_COUNT}."
            raise self.block.site.error(UndefinedBehavior, problem, "expect fewer bytes in one phase", thread)
        self._try_to_advance()

    def completing(self) -> list[Deferred]:
        """The least of what is in flight that would complete this phase; nothing if it cannot be completed yet."""
        chosen = [each for each in self.deferred if each.arrivals]
        if sum(each.arrivals for each in chosen) != self.pending:
            return []
        nbytes = self.nbytes
        for copy in self.deferred:
            if copy.nbytes and nbytes:
                chosen.append(copy)
                nbytes -= copy.nbytes
        return [] if nbytes else chosen

    def land(self, chosen: list[Deferred]) -> None:
        for each in chosen:
            self.deferred.remove(each)
            each.land()
            self.pending, self.nbytes = self.pending - each.arrivals, self.nbytes - each.nbytes
        self.clock = self.clock.copy()
        self.block.ordering.note_completion(self.clock, self.agent)
        self._try_to_advance()

    def describe(self) -> str:
        arrivals = self.pending - sum(each.arrivals for each in self.deferred)
        return (
            f"the mbarrier at shared byte {self.address - SHARED_BASE} (phase {self.phase}, {arrivals} of"
            f" {self.expected} arrivals missing, {self.nbytes} bytes expected,"
            f" {sum(each.nbytes for each in self.deferred)} in flight)"
        )

    def require_no_copies(self, event: str) -> None:
        for copy in self.deferred:
            if copy.nbytes:
                site = self.block.site
                parties = [site.party(f"issued by {name_thread(copy.thread)}", copy.pc)]
                problem = f"Missing wait: {event} while a bulk copy is in flight to {self.describe()}."
                raise site.report(MissingWait, problem, "wait on the mbarrier first, for all of the bytes", parties)

    def _try_to_advance(self) -> None:
        if self.pending == 0 and self.nbytes == 0:
            self.phase, self.pending, self.published = self.phase + 1, self.expected, self.clock
            self.block.synchronizations += 1


class Mbarriers(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.at: dict[int, Mbarrier] = {}
        self._agents: dict[int, int] = {}
        self.fenced: dict[int, Array] = {}
        """By warp, what `tcgen05.fence::before_thread_sync` has readied for a relaxed arrival to hand on."""
        self.observed: dict[int, Array] = {}
        """By warp, what relaxed waits have seen, for `tcgen05.fence::after_thread_sync` to take up."""

    def arrive_relaxed(self, mbarrier: Mbarrier, threads: Array) -> None:
        for warp in self.fenced.keys() & (threads // WARP).tolist():
            mbarrier.release(self.fenced[warp])

    def pass_relaxed(self, mbarrier: Mbarrier, threads: Array) -> None:
        for warp in set((threads // WARP).tolist()):
            self.observed[warp] = np.maximum(self.observed.get(warp, 0), mbarrier.published)

    def create(self, address: int, count: int, thread: int) -> None:
        if not 0 < count <= _LARGEST_COUNT:
            problem = f"An mbarrier cannot count {count} arrivals."
            raise self.block.site.error(UndefinedBehavior, problem, f"give it 1 to {_LARGEST_COUNT}", thread)
        if address in self.at:
            self.at[address].require_no_copies("an mbarrier is initialised again")
        agent = self._agents.setdefault(address, self.block.ordering.mbarrier_agent(len(self._agents)))
        self.at[address] = Mbarrier(self.block, address, count, agent)

    def finish(self) -> None:
        for mbarrier in self.at.values():
            mbarrier.require_no_copies("the block exits")


def _shared_addresses(block: Block, address: Address, mask: Mask) -> Array:
    addresses = address.evaluate(block, mask)
    return addresses - WINDOWS["shared"] if address.space == "generic" else addresses


def each_mbarrier(block: Block, address: Address, mask: Mask) -> Iterator[tuple[Mbarrier, Array]]:
    """Each mbarrier that the executing threads name, with the threads that name it."""
    return each_mbarrier_at(block, _shared_addresses(block, address, mask), block.active(mask))


def each_mbarrier_at(block: Block, addresses: Array, threads: Array) -> Iterator[tuple[Mbarrier, Array]]:
    while len(threads):
        same = addresses == addresses[0]
        block.shared.use_mbarrier(int(addresses[0]), threads[same])
        yield block.unit(Mbarriers).at[int(addresses[0])], threads[same]
        addresses, threads = addresses[~same], threads[~same]


def _qualifiers(opcode: Opcode) -> tuple[str, bool]:
    """The state space, and whether the operation orders other memory."""
    opcode.require("b64")
    opcode.ignore("cta", "cluster", "acquire", "release")
    return opcode.space("shared"), not opcode.take("relaxed")


@decodes("mbarrier.init")
def _initialize(opcode: Opcode) -> Builder:
    space, _ = _qualifiers(opcode)

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        address, count = operands.address(first, space, 8), operands.source(second, U32)

        def step(block: Block, mask: Mask) -> None:
            addresses, threads, counts = (
                _shared_addresses(block, address, mask),
                block.active(mask),
                block.read(count, mask),
            )
            block.shared.store(addresses, threads, counts.astype(np.uint64), Kind.MBARRIER_INIT)
            for arguments in zip(addresses.tolist(), counts.tolist(), threads.tolist()):
                block.unit(Mbarriers).create(*arguments)

        return step

    return build


@decodes("mbarrier.inval")
def _invalidate(opcode: Opcode) -> Builder:
    space, _ = _qualifiers(opcode)

    def build(operands: Operands) -> Step:
        address = operands.address(operands.exactly(1)[0], space, 8)

        def step(block: Block, mask: Mask) -> None:
            for mbarrier, threads in each_mbarrier(block, address, mask):
                mbarrier.require_no_copies("an mbarrier is invalidated")
                block.shared.store(np.array([mbarrier.address], np.int64), threads[:1], np.zeros(1, np.uint64))

        return step

    return build


@decodes("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(opcode: Opcode) -> Builder:
    (space, _), sign = _qualifiers(opcode), 1 if "expect" in opcode.name else -1

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        address, nbytes = operands.address(first, space, 8), operands.source(second, U32)

        def step(block: Block, mask: Mask) -> None:
            for mbarrier, threads in each_mbarrier(block, address, mask):
                mbarrier.expect(sign * int(block.values[nbytes][threads].sum()), threads[0])

        return step

    return build


@decodes("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(opcode: Opcode) -> Builder:
    """The state that it returns is the phase in the upper word, and the arrivals that were pending in the lower."""
    (space, orders), drops = _qualifiers(opcode), "drop" in opcode.name
    variant = opcode.take("expect_tx", "noComplete")

    def build(operands: Operands) -> Step:
        texts = operands.exactly(3) if variant else operands.between(2, 3)
        address, amount = operands.address(texts[1], space, 8), operands.source([*texts, "1"][2], U32)
        destination = None if texts[0] == "_" else operands.destination(texts[0], B64)

        def step(block: Block, mask: Mask) -> None:
            states = np.zeros(block.size, np.uint64)
            for mbarrier, threads in each_mbarrier(block, address, mask):
                phase, total = mbarrier.phase, int(block.values[amount][threads].sum())
                states[threads] = phase << 32 | mbarrier.pending
                if variant == "expect_tx":
                    mbarrier.expect(total, threads[0])
                    total = len(threads)
                if orders:
                    mbarrier.release(block.ordering.release(threads))
                else:
                    block.unit(Mbarriers).arrive_relaxed(mbarrier, threads)
                mbarrier.expected -= total * drops
                mbarrier.arrive(total, threads[0])
                if variant == "noComplete" and mbarrier.phase != phase:
                    problem = "An arrival marked .noComplete completes its phase."
                    raise block.site.error(UndefinedBehavior, problem, "drop the qualifier", threads[0])
            if destination is not None:
                block.write(destination, states, mask)

        return step

    return build


@decodes("mbarrier.pending_count")
def _pending_count(opcode: Opcode) -> Builder:
    opcode.require("b64")
    return pure(U32, [B64], lambda state: state.astype(np.uint32))


@decodes("mbarrier.test_wait", "mbarrier.try_wait")
def _wait(opcode: Opcode) -> Builder:
    """Either may take any time to answer. Here it says no only when nothing else in the block can run."""
    (space, orders), by_parity = _qualifiers(opcode), opcode.take("parity")

    def build(operands: Operands) -> Step:
        texts = operands.between(3, 4)
        address, phase = operands.address(texts[1], space, 8), operands.source(texts[2], U32 if by_parity else B64)
        destination = operands.destination(texts[0], PRED)

        def step(block: Block, mask: Mask) -> Wait | None:
            parities = (block.values[phase] if by_parity else block.values[phase] >> 32) & 1
            passed, awaited = np.zeros(block.size, bool), []
            for mbarrier, threads in each_mbarrier(block, address, mask):
                early = parities[threads] == mbarrier.phase & 1
                if early.all() and (chosen := mbarrier.completing()):
                    mbarrier.land(chosen)
                    early = ~early
                if early.any():
                    awaited.append((mbarrier, mbarrier.phase, threads[early]))
                if not orders:
                    block.unit(Mbarriers).pass_relaxed(mbarrier, threads[~early])
                elif not early.all():
                    block.ordering.acquire(threads[~early], mbarrier.published)
                passed[threads[~early]] = True
            block.values[destination] = block.values[destination] | passed
            return _suspend(block, block.flags(mask) & ~passed, awaited, destination) if awaited else None

        return step

    return build


def _suspend(block: Block, flags: Array, awaited: list[tuple[Mbarrier, int, Array]], destination: int) -> Wait:
    def ready() -> Array:
        result = np.zeros(block.size, bool)
        for mbarrier, phase, threads in awaited:
            if mbarrier.phase != phase or mbarrier.completing():
                result[threads] = True
        return result

    def give_up(threads: Array) -> None:
        block.values[destination] = block.values[destination] & ~threads

    def reason(waiting: Array) -> str:
        return " and ".join(mbarrier.describe() for mbarrier, _, threads in awaited if waiting[threads].any())

    return Wait(flags, ready, reason, retry=True, give_up=give_up)
