"""Block and warp barriers, and fences."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from despina.sim.block import Block, Unit
from despina.sim.convergence import require, whole_warps
from despina.sim.decoding import SCOPES, Builder, Opcode, decodes, no_effect
from despina.sim.errors import UndefinedBehavior
from despina.sim.instructions.control import without_operands
from despina.sim.instructions.warp import participants
from despina.sim.operands import Operands
from despina.sim.scalars import U32, WARP, Array, Mask
from despina.sim.signals import Step, Wait

_REDUCTIONS: dict[str, Callable[[Array], object]] = {"popc": np.count_nonzero, "and": np.all, "or": np.any}


@dataclass
class _Vote:
    """What `bar.red` brings to a barrier, and where its result goes."""

    reduction: str
    flags: Array
    destination: int


@dataclass
class _Arrival:
    threads: Array
    clock: Array | None
    """Only for threads that go on without waiting. The clocks of the others cannot change until the barrier opens."""
    vote: _Vote | None


@dataclass
class _Barrier:
    count: int | None
    """None is every thread that has not exited."""
    arrived: Array
    arrivals: list[_Arrival]


class _Barriers(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.open: dict[int, _Barrier] = {}
        self.held = np.zeros(block.size, bool)

    def arrive(self, number: int, count: int | None, threads: Array, waits: bool, vote: _Vote | None) -> None:
        block = self.block
        barrier = self.open.setdefault(number, _Barrier(count, np.zeros(block.size, bool), []))
        first, problem = int(threads.argmax()), ""
        if number > 15 or (count is not None and (count % WARP or not 0 < count <= block.size)):
            problem = f"Barrier {number} for {count or block.size} threads does not exist in a block of {block.size}."
        elif (count or block.size) != (barrier.count or block.size):
            problem = (
                f"Barrier {number} is given two thread counts at once: {barrier.count or 'all'}, {count or 'all'}."
            )
        elif (barrier.arrived & threads).any():
            problem = f"A warp arrives at barrier {number} again before that has completed."
        if problem:
            remedy = "use barriers 0 to 15, each with one count of whole warps, and one arrival of each warp a round"
            raise block.site.error(UndefinedBehavior, problem, remedy, first)
        barrier.arrived |= threads
        barrier.arrivals.append(
            _Arrival(threads, None if waits else block.ordering.release(threads.nonzero()[0]), vote)
        )
        if waits:
            self.held |= threads
        self._try_to_complete(number)

    def threads_exited(self) -> None:
        for number in list(self.open):
            self._try_to_complete(number)

    def describe(self, threads: Array) -> str:
        return " and ".join(
            f"barrier {number} ({np.count_nonzero(barrier.arrived)} of {barrier.count or 'all'} threads have arrived)"
            for number, barrier in self.open.items()
            if (barrier.arrived & threads & self.held).any()
        )

    def room(self, number: int, count: int) -> int:
        """How many more warps the barrier takes in this round."""
        taken = self._warps_in(self.open[number]) if number in self.open else 0
        return max(1, count // WARP - taken)

    def _warps_in(self, barrier: _Barrier) -> int:
        return int(
            np.count_nonzero((barrier.arrived & whole_warps(self.block, barrier.arrived)).reshape(-1, WARP).any(1))
        )

    def _try_to_complete(self, number: int) -> None:
        block, barrier = self.block, self.open[number]
        everyone = not (block.live & ~barrier.arrived).any()
        if not (everyone if barrier.count in (None, block.size) else self._warps_in(barrier) * WARP == barrier.count):
            return
        del self.open[number]
        block.synchronizations += 1
        clocks = [arrival.clock for arrival in barrier.arrivals if arrival.clock is not None]
        waiting = [arrival.threads for arrival in barrier.arrivals if arrival.clock is None]
        if everyone and not clocks:
            block.shared.synchronize_block()
        elif waiting:
            threads = np.logical_or.reduce(waiting).nonzero()[0]
            block.ordering.acquire(threads, np.maximum.reduce([*clocks, block.ordering.release(threads)]))
        for flags in waiting:
            self.held &= ~flags
        votes = [(arrival.threads, arrival.vote) for arrival in barrier.arrivals if arrival.vote]
        for flags, vote in votes:
            result = _REDUCTIONS[vote.reduction](np.concatenate([other.flags[who] for who, other in votes]))
            block.write(vote.destination, np.full(block.size, result, block.values[vote.destination].dtype), flags)


@decodes("bar", "barrier")
def _barrier(opcode: Opcode) -> Builder:
    opcode.ignore("cta")
    aligned, action = bool(opcode.take("aligned")) or opcode.name == "bar", opcode.require("sync", "arrive", "red")
    reduction = opcode.require(*_REDUCTIONS) if action == "red" else ""
    result = opcode.scalar("u32" if reduction == "popc" else "pred") if reduction else None

    def build(operands: Operands) -> Step:
        texts = operands.between(3, 4) if result else operands.between(2 if action == "arrive" else 1, 2)
        number, *count = (operands.source(text, U32) for text in (texts[1:-1] if result else texts))
        voting = (operands.condition(texts[-1]), operands.destination(texts[0], result)) if result else None
        operands.convergence = whole_warps if aligned else None
        plain = action == "sync" and not count and operands.symbols.constants.get(number, 16) < 16

        def step(block: Block, mask: Mask) -> Wait | None:
            if plain and mask is None and _Barriers not in block.units:
                block.synchronizations += 1
                block.shared.synchronize_block()
                return None
            if aligned:
                require(block, mask, whole_warps)
            barriers, remaining = block.unit(_Barriers), block.flags(mask)
            vote = _Vote(reduction, voting[0](block), voting[1]) if voting else None
            while remaining.any():
                first = remaining.argmax()
                which, size = int(block.values[number][first]), int(block.values[count[0]][first]) if count else None
                threads = remaining & (block.values[number] == which)
                if size is not None:
                    warps = threads.reshape(-1, WARP).any(axis=1)
                    threads = threads & (np.cumsum(warps) <= barriers.room(which, size)).repeat(WARP)
                barriers.arrive(which, size, threads, action != "arrive", vote)
                remaining = remaining & ~threads
            held = barriers.held & block.flags(mask)
            return Wait(held, lambda: ~barriers.held, barriers.describe) if held.any() else None

        return step

    return build


@decodes("bar.warp.sync")
def _warp_barrier(opcode: Opcode) -> Builder:
    def build(operands: Operands) -> Step:
        members_in = participants(operands, operands.exactly(1)[0])

        def step(block: Block, mask: Mask) -> None:
            threads = block.active(mask)
            groups = (threads // WARP) << 32 | members_in(block, mask)[threads]
            for group in np.unique(groups):
                block.ordering.synchronize_lanes(threads[groups == group])

        return step

    return build


@decodes("fence", "membar")
def _fence(opcode: Opcode) -> Builder:
    """Memory here is sequentially consistent, so a fence only tells the checks for races what is ordered."""
    if opcode.take("proxy"):
        proxy = opcode.require("async", "alias", "tensormap::generic")
        if proxy == "async" and opcode.space("shared", "global") != "global":
            return without_operands(lambda block, mask: block.ordering.fence_proxy(block.active(mask)))
        opcode.ignore("sc", "acq_rel", "acquire", "release", *SCOPES)
        return lambda operands: no_effect
    opcode.require("gl", *SCOPES)
    opcode.ignore("sc", "acq_rel", "acquire", "release")
    if opcode.take("mbarrier_init"):
        return lambda operands: no_effect
    return without_operands(_order_global_memory)


def _order_global_memory(block: Block, mask: Mask) -> None:
    block.global_races.acquire()
    block.global_races.release()
