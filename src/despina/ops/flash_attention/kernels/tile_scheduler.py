"""The tile scheduler: the order in which programs take the tiles of all heads."""

from __future__ import annotations

from typing import NamedTuple

import despina.language as tl
from despina.runtime.jit import jit


class TileScheduler(NamedTuple):
    """Takes `section` heads at a time, which share the L2 cache, and within those the longest first.

    Where persistent programs take tiles at a fixed step, every other section is reversed. With sections as long as
    the step, a program that had a long tile then gets a short one.
    """

    slots: int
    heads: int
    heads_in_all: int
    section: int
    persistent: tl.constexpr

    @property
    def tiles(self) -> int:
        return self.heads_in_all * self.slots


@jit
def scheduled_tile(
    scheduler: TileScheduler, index: tl.tensor, LAST_IS_LONGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its row of the batch, its head and its slot."""
    section, within = index // (scheduler.section * scheduler.slots), index % (scheduler.section * scheduler.slots)
    count = tl.minimum(scheduler.section, scheduler.heads_in_all - section * scheduler.section)
    slot, unit = within // count, section * scheduler.section + within % count
    backwards = (scheduler.persistent and section % 2 == 1) != LAST_IS_LONGEST
    return unit // scheduler.heads, unit % scheduler.heads, tl.where(backwards, scheduler.slots - 1 - slot, slot)
