"""The global memory that bulk stores in flight still own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from despina.sim.block import Block, Unit
from despina.sim.errors import MissingWait
from despina.sim.scalars import Array
from despina.sim.site import name_thread


@dataclass(eq=False)
class Claim:
    """Pieces of `size` bytes at sorted addresses, from `low` up to `high`."""

    starts: Array
    size: int
    low: int
    high: int
    thread: int
    pc: int


class PendingStores(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.claims: list[Claim] = []

    def claim(self, addresses: Array, size: int, thread: int) -> Claim:
        starts = np.sort(addresses)
        self.claims.append(Claim(starts, size, int(starts[0]), int(starts[-1]) + size, thread, self.block.site.pc))
        return self.claims[-1]

    def check(self, addresses: Array, threads: Array, size: int) -> None:
        if not self.claims or not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max()) + size
        for claim in self.claims:
            if claim.low < high and low < claim.high:
                before = np.searchsorted(claim.starts, addresses + size) - 1
                for culprit in ((before >= 0) & (claim.starts[before] + claim.size > addresses)).nonzero()[0]:
                    site = self.block.site
                    raise site.error(
                        MissingWait,
                        f"Missing wait: global address {addresses[culprit]:#x} is used while a bulk store owns it.",
                        "commit the store and wait for it first: cp.async.bulk.wait_group, without .read",
                        threads[culprit],
                        site.party(f"being written for {name_thread(claim.thread)}", claim.pc),
                    )
