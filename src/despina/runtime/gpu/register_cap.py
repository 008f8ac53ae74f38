"""Caps a kernel's registers where ptxas took a few too many for one more block to fit on an SM.

ptxas orders instructions for one warp's latency, and spends registers on that freely. But a kernel of 512 threads with
66 registers runs one block at a time, where with 64 it would run two, and one's loads would overlap the other's stores.
"""

from __future__ import annotations

import re

from despina.compiler.lowered import LoweredKernel
from despina.core.occupancy import occupancy
from despina.core.targets import Target

_GRANULE = 8
# ptxas seldom finds a way to do with less than this share of what it chose.
_LEAST_SHARE = 0.66
# With fewer registers it overlaps less within a warp. On an H200 that outweighed a fifth more blocks, but not a third.
_LEAST_GAIN = 1.3
# The cap takes the place of any hint of how many blocks to plan for.
_THREADS = re.compile(r"^(\.(?:reqntid|maxntid) \d+)(?:\n\.minnctapersm \d+)?$", re.MULTILINE)


def capped(lowered: LoweredKernel, target: Target, registers: int) -> LoweredKernel | None:
    """The kernel with the highest cap that fits more blocks, if there is one and the kernel has none yet."""
    if "\n.maxnreg " in lowered.ptx:
        return None

    def blocks(each: int) -> int:
        threads = lowered.threads * lowered.packing
        return occupancy(target, threads, lowered.shared_bytes, lowered.tensor_columns, each).blocks

    caps = range((registers - 1) // _GRANULE * _GRANULE, int(registers * _LEAST_SHARE), -_GRANULE)
    cap = next((cap for cap in caps if blocks(cap) > blocks(registers)), None)
    if cap is None or blocks(cap) < blocks(registers) * _LEAST_GAIN:
        return None
    return lowered._replace(ptx=_THREADS.sub(rf"\1\n.maxnreg {cap}", lowered.ptx, count=1))
