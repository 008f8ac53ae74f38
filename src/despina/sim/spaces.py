"""Loads, stores and atomics in any state space, generic addresses included."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from despina.sim.block import Block
from despina.sim.errors import BadAddress
from despina.sim.global_memory import ROW, check_alignment
from despina.sim.pending_stores import PendingStores
from despina.sim.scalars import Array

_WINDOW_SHIFT = 56
WINDOWS = {"shared": 0x10 << _WINDOW_SHIFT, "local": 0x20 << _WINDOW_SHIFT}
"""Where these spaces appear among generic addresses: far above any address of the host."""


def in_window(addresses: Array, space: str) -> Array:
    if space in WINDOWS:
        return addresses >> _WINDOW_SHIFT == WINDOWS[space] >> _WINDOW_SHIFT
    return ~np.logical_or.reduce([in_window(addresses, other) for other in WINDOWS])


def split_generic(addresses: Array) -> Iterator[tuple[str, Array, Array]]:
    """Each space that generic addresses fall in, which of them do, and their addresses there."""
    for space in ("global", *WINDOWS):
        chosen = in_window(addresses, space)
        if chosen.any():
            yield space, chosen, addresses[chosen] - WINDOWS.get(space, 0)


def load(block: Block, space: str, addresses: Array, threads: Array, size: int) -> Array:
    if space == "global":
        if PendingStores in block.units:
            block.unit(PendingStores).check(addresses, threads, size)
        return block.memory.load(block.site, addresses, threads, size)
    if space == "shared":
        return block.shared.load(addresses, threads, size)
    if space == "param":
        return block.memory.load(block.site, addresses + block.resources.parameters.ctypes.data, threads, size)
    if space == "local":
        return block.local.view(ROW[size])[threads, _local_indices(block, addresses, threads, size)]
    rows = np.empty(len(addresses), ROW[size])
    for part, chosen, inner in split_generic(addresses):
        rows[chosen] = load(block, part, inner, threads[chosen], size)
    return rows


def store(block: Block, space: str, addresses: Array, threads: Array, rows: Array) -> None:
    if space == "global":
        if PendingStores in block.units:
            block.unit(PendingStores).check(addresses, threads, rows.itemsize)
        block.memory.store(block.site, addresses, threads, rows)
    elif space == "shared":
        block.shared.store(addresses, threads, rows)
    elif space == "local":
        block.local.view(rows.dtype)[threads, _local_indices(block, addresses, threads, rows.itemsize)] = rows
    elif space == "generic":
        for part, chosen, inner in split_generic(addresses):
            store(block, part, inner, threads[chosen], rows[chosen])
    else:
        raise block.site.error(BadAddress, "A kernel's parameters are read-only.", "store elsewhere", threads[0])


def update(
    block: Block, space: str, addresses: Array, threads: Array, size: int, change: Callable[[Array], Array]
) -> None:
    """Replace the rows at `addresses`, in the shared or global space, by `change` of them."""
    if space == "shared":
        block.shared.update(addresses, threads, size, change)
    elif space == "global":
        before = load(block, space, addresses, threads, size)
        after = change(before)
        if after.tobytes() != before.tobytes():
            block.memory.store(block.site, addresses, threads, after)
    else:
        problem = f"Bad address: an atomic cannot reach {space} memory."
        raise block.site.error(BadAddress, problem, "use a global or shared address", threads[0])


def _local_indices(block: Block, addresses: Array, threads: Array, size: int) -> Array:
    check_alignment(block.site, "local", addresses, threads, size)
    limit = block.resources.local_bytes
    for culprit in ((addresses < 0) | (addresses > limit - size)).nonzero()[0]:
        problem = f"Bad address: {size} bytes at local byte {addresses[culprit]}, and a thread has {limit} bytes."
        raise block.site.error(BadAddress, problem, "correct the index", threads[culprit])
    return addresses // size
