"""The special registers that keep one value for the life of a thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from despina.sim.scalars import WARP, Array

MULTIPROCESSORS = 132


class Position(NamedTuple):
    threads: Array
    shape: tuple[int, int, int]
    block: tuple[int, int, int]
    grid: tuple[int, int, int]
    number: int
    dynamic_shared_bytes: int


Reader = Callable[[Position], Array | int]


def _axis(name: str, axis: int) -> dict[str, Reader]:
    return {
        f"%ntid.{name}": lambda at: at.shape[axis],
        f"%ctaid.{name}": lambda at: at.block[axis],
        f"%nctaid.{name}": lambda at: at.grid[axis],
        # Without a cluster launch, every block is a cluster of one.
        f"%clusterid.{name}": lambda at: at.block[axis],
        f"%nclusterid.{name}": lambda at: at.grid[axis],
        f"%cluster_ctaid.{name}": lambda at: 0,
        f"%cluster_nctaid.{name}": lambda at: 1,
    }


SPECIAL_REGISTERS: dict[str, Reader] = {
    **_axis("x", 0),
    **_axis("y", 1),
    **_axis("z", 2),
    "%tid.x": lambda at: at.threads,
    "%tid.y": lambda at: 0,
    "%tid.z": lambda at: 0,
    "%laneid": lambda at: at.threads % WARP,
    "%warpid": lambda at: at.threads // WARP,
    "%nwarpid": lambda at: 64,
    "%smid": lambda at: at.number % MULTIPROCESSORS,
    "%nsmid": lambda at: MULTIPROCESSORS,
    "%cluster_ctarank": lambda at: 0,
    "%cluster_nctarank": lambda at: 1,
    "%dynamic_smem_size": lambda at: at.dynamic_shared_bytes,
    "%lanemask_eq": lambda at: 1 << at.threads % WARP,
    "%lanemask_lt": lambda at: (1 << at.threads % WARP) - 1,
    "%lanemask_le": lambda at: (2 << at.threads % WARP) - 1,
    "%lanemask_ge": lambda at: -(1 << at.threads % WARP),
    "%lanemask_gt": lambda at: -(2 << at.threads % WARP),
}
