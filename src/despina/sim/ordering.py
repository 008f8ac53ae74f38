"""Happens-before within a block, by vector clocks.

Every access is stamped with an agent and a time from one counter. A thread's clock holds, for each agent, the time up
to which that agent's accesses happen before the thread's next instruction. An agent is a thread, a warp (`ldmatrix`),
a warpgroup (`wgmma`), the tensor core on behalf of a warp (`tcgen05`) or an mbarrier (the copies that complete on it).
A clock has a second row, for the accesses that a `fence.proxy.async` also lies after.

A barrier of the whole block only raises `floor`, so a kernel with no other synchronisation never builds the clocks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from despina.core.integers import cdiv
from despina.sim.scalars import WARP, WARPGROUP, Array
from despina.sim.site import name_thread

_SEEN, _FENCED = 0, 1
_MBARRIER_AGENTS = 64
"""Beyond this, mbarriers share agents. That can hide a race, but not invent one."""


class Ordering:
    def __init__(self, threads: int) -> None:
        self.now = 0
        self.floor = 0
        """Accesses up to this time happen before everything that is still to come."""
        self.before_clocks_change: Callable[[], None] = lambda: None
        """For a checker that judges accesses in batches."""
        self._threads = threads
        self._first_warpgroup = threads + threads // WARP
        self._first_tensor_core = self._first_warpgroup + cdiv(threads, WARPGROUP)
        self._first_mbarrier = self._first_tensor_core + threads // WARP
        self._agents = self._first_mbarrier + _MBARRIER_AGENTS
        self._fenced_floor = np.zeros(self._agents, np.int32)
        self._fence_since_barrier = False

    @cached_property
    def _clocks(self) -> Array:
        return np.zeros((self._threads, 2, self._agents), np.int32)

    def tick(self) -> int:
        self.now += 1
        return self.now

    def warp_agents(self, threads: Array) -> Array:
        return self._threads + threads // WARP

    def warpgroup_agents(self, threads: Array) -> Array:
        return self._first_warpgroup + threads // WARPGROUP

    def tensor_core_agent(self, thread: int) -> int:
        return self._first_tensor_core + thread // WARP

    def mbarrier_agent(self, number: int) -> int:
        return self._first_mbarrier + number % _MBARRIER_AGENTS

    def name(self, agent: int) -> str:
        if agent < self._threads:
            return name_thread(agent)
        if agent < self._first_warpgroup:
            return f"warp {agent - self._threads}"
        if agent < self._first_tensor_core:
            return f"warpgroup {agent - self._first_warpgroup}"
        if agent < self._first_mbarrier:
            return f"the tensor core, working for warp {agent - self._first_tensor_core}"
        return "a copy that completed on an mbarrier"

    def blank_clock(self) -> Array:
        return np.zeros((2, self._agents), np.int32)

    def release(self, threads: Array) -> Array:
        """The clock that `threads` hand on. One thread speaks for the collective operations that it took part in."""
        clock = self._clocks[threads].max(axis=0)
        for agents in (threads, self.warp_agents(threads), self.warpgroup_agents(threads)):
            clock[_SEEN, agents] = self.now
        return clock

    def acquire(self, threads: Array, clock: Array) -> None:
        self.before_clocks_change()
        first, last = int(threads[0]), int(threads[-1])
        if last - first + 1 == len(threads):
            rows = self._clocks[first : last + 1]
            np.maximum(rows, clock, out=rows)
        else:
            self._clocks[threads] = np.maximum(self._clocks[threads], clock)

    def note_completion(self, clock: Array, agent: int, time: int | None = None) -> None:
        """Add to `clock` the asynchronous work that an agent had completed at `time`, or has so far."""
        clock[_SEEN, agent] = max(clock[_SEEN, agent], self.now if time is None else time)

    def synchronize_block(self) -> None:
        self.before_clocks_change()
        self.floor = self.now
        if self._fence_since_barrier:
            self._fenced_floor = self._clocks[:, _FENCED].max(axis=0)
            self._fence_since_barrier = False

    def synchronize_lanes(self, threads: Array) -> None:
        """Order some lanes of one warp. This says nothing of a wgmma that the other warps may still be running."""
        clock = self._clocks[threads].max(axis=0)
        clock[_SEEN, threads] = clock[_SEEN, self.warp_agents(threads[:1])] = self.now
        self.acquire(threads, clock)

    def fence_proxy(self, threads: Array) -> None:
        self._clocks[threads, _FENCED] = np.maximum(self._clocks[threads, _SEEN], self.floor)
        self._clocks[threads, _FENCED, threads] = self.now
        self._fence_since_barrier = True

    def precedes(self, agents: Array, times: Array, threads: Array) -> Array:
        """Whether each access happens before the present of the thread paired with it."""
        ordered = (times <= self.floor) | (agents == threads) | (agents == self.warp_agents(threads))
        return ordered if ordered.all() else ordered | (self._clocks[threads, _SEEN, agents] >= times)

    def known_to_all(self, threads: Array) -> tuple[Array, Array]:
        """Per agent, the time up to which all of `threads` have seen its accesses, and seen them fenced."""
        clock = self._clocks[threads].min(axis=0)
        if len(threads) == 1:
            clock[_SEEN, threads] = self.now
        return np.maximum(clock[_SEEN], self.floor), np.maximum(clock[_FENCED], self._fenced_floor)
