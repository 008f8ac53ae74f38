"""Runs one block.

Threads at the same statement form a strand and execute it together, whatever warps they are in. The strand that is
furthest behind runs, so the sides of a branch meet again. Races are found by happens-before and not by the order
chosen here.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from despina.sim.block import Block
from despina.sim.errors import Deadlock, SimulatorError
from despina.sim.program import Program
from despina.sim.scalars import WARP, Array
from despina.sim.signals import Exit, Jump, Signal, Switch, Wait

_POLLING_SLICE = 64
"""Backward branches after which a loop that polls memory gives way, even if it is changing memory too."""
_SLICE = 4096
_TIME_OUTS = 256
"""How often waits may time out, with no barrier or phase completing, before that is called a deadlock."""


@dataclass(eq=False)
class Strand:
    pc: int
    threads: Array
    wait: Wait | None = None
    converging: bool = False
    """It is at a collective instruction, and some of its partners are not."""
    resting: bool = False
    """It has given way until the block's next turn."""


class Scheduler:
    def __init__(self, program: Program, block: Block, counts: list[int]) -> None:
        self.program, self.block, self._counts = program, block, counts
        self._strands = [Strand(0, block.live)]
        self._loops = 0
        self._changes = block.memory.changes
        self._time_outs = (0, 0)
        self._snapshot: tuple[object, list[Array]] | None = None

    def run(self) -> bool:
        """Take one turn. True if the block has finished, and False if it gives way to the others."""
        for strand in self._strands:
            strand.resting = False
        while self._strands:
            self._regroup()
            runnable = [each for each in self._strands if not (each.wait or each.converging or each.resting)]
            if runnable:
                self._advance(min(runnable, key=lambda each: each.pc))
            elif any(each.resting for each in self._strands):
                return False
            elif not self._time_out():
                raise self.deadlock("every thread that has not exited is waiting")
        for unit in list(self.block.units.values()):
            unit.finish()
        self.block.global_races.check()
        return True

    def repeats_itself(self) -> bool:
        """Whether the block is exactly as it was when this was last asked."""
        block, before = self.block, self._snapshot
        places = sorted((each.pc, each.threads.tobytes()) for each in self._strands)
        state = (places, block.shared.data.tobytes(), block.local.tobytes())
        self._snapshot = state, list(block.values)
        if before is None or before[0] != state:
            return False
        return all(old is new or np.array_equal(old, new) for old, new in zip(before[1], block.values))

    def deadlock(self, why: str) -> SimulatorError:
        site, parties = self.block.site, []
        for strand in self._strands[:8]:
            if strand.wait:
                doing = f"waiting for {strand.wait.reason(strand.threads)}"
            else:
                doing = "waiting for the rest of their warp or warpgroup" if strand.converging else "looping"
            parties.append(site.party(f"{_name_threads(strand.threads)}: {doing}", strand.pc))
        remedy = "make each wait's counts, bytes and parity match the arrivals that reach it, and release every lock"
        return site.report(Deadlock, f"Deadlock: {why}.", remedy, parties)

    def _regroup(self) -> None:
        """Wake the threads whose wait is over, and join the strands that are at one statement."""
        for strand in [each for each in self._strands if each.wait]:
            assert strand.wait
            ready = strand.wait.ready() & strand.threads
            if ready.any():
                self._split(strand, ready, Strand(strand.pc + (not strand.wait.retry), ready))
        at: dict[int, Strand] = {}
        for strand in [each for each in self._strands if not (each.wait or each.resting)]:
            first = at.setdefault(strand.pc, strand)
            if first is not strand:
                first.threads, first.converging = first.threads | strand.threads, False
                self._strands.remove(strand)

    def _split(self, strand: Strand, leaving: Array, successor: Strand | None) -> None:
        strand.threads = strand.threads & ~leaving
        if not strand.threads.any():
            self._strands.remove(strand)
        if successor:
            self._strands.append(successor)

    def _advance(self, strand: Strand) -> None:
        """Run a strand until it splits, waits, gives way or catches up with another."""
        block, site, steps, counts = self.block, self.block.site, self.program.steps, self._counts
        pc, threads = strand.pc, strand.threads
        if pc == len(steps):
            self._exit(strand, threads)
            return
        mask = None if threads.all() else threads
        warps = int(np.count_nonzero(threads.reshape(-1, WARP).any(axis=1)))
        convergences = self.program.convergences if len(self._strands) > 1 else {}
        ahead = [each.pc for each in self._strands if each.pc > pc and not (each.wait or each.resting)]
        stop = min(ahead, default=len(steps))
        while pc < stop:
            if pc in convergences:
                absent = threads & ~convergences[pc](block, threads)
                if absent.any():
                    strand.pc = pc
                    self._split(strand, absent, Strand(pc, absent, converging=True))
                    if strand.threads.any():
                        # At once, or the two parts would be joined again.
                        self._advance(strand)
                    return
            site.pc = pc
            counts[pc] += warps
            signal = steps[pc](block, mask)
            if signal is None:
                pc += 1
            elif type(signal) is Jump and signal.threads is mask:
                strand.resting = signal.target <= pc and self._gives_way()
                pc = signal.target
                if strand.resting:
                    break
            else:
                self._divide(strand, pc, signal)
                return
        strand.pc = pc

    def _divide(self, strand: Strand, pc: int, signal: Signal) -> None:
        if isinstance(signal, Switch):
            for jump in signal.jumps:
                self._divide(strand, pc, jump)
            return
        strand.pc = pc + 1
        leaving = strand.threads if signal.threads is None else signal.threads
        if isinstance(signal, Exit):
            self._exit(strand, leaving)
        elif isinstance(signal, Jump):
            resting = signal.target <= pc and self._gives_way()
            self._split(strand, leaving, Strand(signal.target, leaving, resting=resting))
        else:
            self._split(strand, leaving, Strand(pc, leaving, wait=signal))

    def _exit(self, strand: Strand, leaving: Array) -> None:
        self._split(strand, leaving, None)
        self.block.live = self.block.live & ~leaving
        for other in self._strands:
            other.converging = False
        if self._strands:
            for unit in list(self.block.units.values()):
                unit.threads_exited()

    def _gives_way(self) -> bool:
        """At a backward branch: a loop that polls memory and changes none is waiting for someone else."""
        block = self.block
        polled, idle = block.polled, block.memory.changes == self._changes
        block.polled, self._changes = False, block.memory.changes
        self._loops += 1
        return (polled and idle) or self._loops % (_POLLING_SLICE if polled else _SLICE) == 0

    def _time_out(self) -> bool:
        """With nothing else to run, let the waits that may fail do so: the threads may have other work to go on to."""
        progress, count = self._time_outs
        count = count + 1 if progress == self.block.synchronizations else 1
        self._time_outs = self.block.synchronizations, count
        patient = [each for each in self._strands if each.wait and each.wait.give_up]
        if count > _TIME_OUTS or not patient:
            return False
        for strand in patient:
            assert strand.wait and strand.wait.give_up
            strand.wait.give_up(strand.threads)
            strand.pc, strand.wait = strand.pc + 1, None
        return True


def _name_threads(flags: Array) -> str:
    edges = np.diff(flags, prepend=False, append=False).nonzero()[0].reshape(-1, 2).tolist()
    runs = [f"{first}" if first + 1 == end else f"{first}-{end - 1}" for first, end in edges]
    noun = "thread" if np.count_nonzero(flags) == 1 else "threads"
    return f"{noun} {', '.join(runs[:8])}{', ...' if len(runs) > 8 else ''}"
