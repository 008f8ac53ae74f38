"""Loads, stores and atomics in any state space, generic addresses included."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from despina.sim.block import Block
from despina.sim.errors import BadAddress
from despina.sim.global_memory import ROW, check_alignment
from despina.sim.global_races import Access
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


def read_global(block: Block, addresses: Array, threads: Array, size: int) -> Array:
    """The caller tells `block.global_races` what kind of access this is."""
    if PendingStores in block.units:
        block.unit(PendingStores).check(addresses, threads, size)
    return block.memory.load(block.site, addresses, threads, size)


def load(block: Block, space: str, addresses: Array, threads: Array, size: int, strong: bool = False) -> Array:
    if space == "global":
        rows = read_global(block, addresses, threads, size)
        block.global_races.note(addresses, threads, rows, Access.READ, strong)
        return rows
    if space == "shared":
        return block.shared.load(addresses, threads, size)
    if space == "param":
        return block.memory.load(block.site, addresses + block.resources.parameters.ctypes.data, threads, size)
    if space == "local":
        return block.local.view(ROW[size])[threads, _local_indices(block, addresses, threads, size)]
    rows = np.empty(len(addresses), ROW[size])
    for part, chosen, inner in split_generic(addresses):
        rows[chosen] = load(block, part, inner, threads[chosen], size, strong)
    return rows


def store(block: Block, space: str, addresses: Array, threads: Array, rows: Array, strong: bool = False) -> None:
    if space == "global":
        if PendingStores in block.units:
            block.unit(PendingStores).check(addresses, threads, rows.itemsize)
        block.memory.store(block.site, addresses, threads, rows)
        block.global_races.note(addresses, threads, rows, Access.WRITE, strong)
    elif space == "shared":
        block.shared.store(addresses, threads, rows)
    elif space == "local":
        block.local.view(rows.dtype)[threads, _local_indices(block, addresses, threads, rows.itemsize)] = rows
    elif space == "generic":
        for part, chosen, inner in split_generic(addresses):
            store(block, part, inner, threads[chosen], rows[chosen], strong)
    else:
        raise block.site.error(BadAddress, "A kernel's parameters are read-only.", "store elsewhere", threads[0])


def update(
    block: Block, space: str, addresses: Array, threads: Array, size: int, change: Callable[[Array], Array]
) -> None:
    """Replace the rows at `addresses`, in the shared or global space, by `change` of them."""
    if space == "shared":
        block.shared.update(addresses, threads, size, change)
    elif space == "global":
        before = read_global(block, addresses, threads, size)
        after = change(before)
        changes = after.tobytes() != before.tobytes()
        if changes:
            block.memory.store(block.site, addresses, threads, after)
        block.global_races.note(addresses, threads, after, Access.WRITE if changes else Access.READ, strong=True)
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
