"""Which threads a collective instruction needs."""

from __future__ import annotations

import numpy as np

from despina.sim.block import Block
from despina.sim.errors import UndefinedBehavior
from despina.sim.scalars import WARP, WARPGROUP, Array, Mask
from despina.sim.signals import Convergence


def ballot(flags: Array) -> Array:
    """For each thread, the flags of its warp as 32 bits."""
    return np.packbits(flags, bitorder="little").view(np.uint32).repeat(WARP)


def whole_warps(block: Block, present: Array) -> Array:
    return (present | ~block.live).reshape(-1, WARP).all(axis=1).repeat(WARP)


def whole_warpgroups(block: Block, present: Array) -> Array:
    accounted = np.logical_and.reduceat(present | ~block.live, np.arange(0, block.size, WARPGROUP))
    return accounted.repeat(WARPGROUP)[: block.size]


def members_of(slot: int) -> Convergence:
    """The lanes that a `membermask` operand names."""
    return lambda block, present: block.values[slot] & ~ballot(present | ~block.live) == 0


def require(block: Block, mask: Mask, convergence: Convergence) -> None:
    """The scheduler has gathered the partners, so one that is still missing was turned away by the guard."""
    if mask is not None:
        _object_to(block, mask & ~convergence(block, mask))


def require_every_lane(block: Block, mask: Mask, width: int = WARP) -> None:
    """Matrix instructions need the registers of every thread, so none may have exited either."""
    if mask is not None or block.size % width:
        flags = block.flags(mask)
        counts = np.add.reduceat(flags, np.arange(0, block.size, width), dtype=np.int32)
        _object_to(block, flags & (counts != width).repeat(width)[: block.size])


def _object_to(block: Block, alone: Array) -> None:
    if alone.any():
        raise block.site.error(
            UndefinedBehavior,
            "A collective instruction is executed without some of the threads that must take part.",
            "make its guard, and the branches that lead to it, agree across the warp (for wgmma, the warpgroup)",
            int(alone.argmax()),
        )
