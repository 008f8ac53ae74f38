"""Global memory is the host's own, reached only inside the regions that the launch was given."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from despina.sim.errors import BadAddress
from despina.sim.scalars import Array, align_up, poison
from despina.sim.site import Site

ROW = {size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, 32)}
"""What one thread moves in one access, as a single array element."""
_LONGEST_STRING = 1 << 16


@dataclass(frozen=True)
class Region:
    """A range of host memory that the kernel may touch."""

    name: str
    address: int
    nbytes: int


def aligned_buffer(size: int, alignment: int = 256) -> Array:
    buffer = np.zeros(size + alignment, np.uint8)
    skip = -buffer.ctypes.data % alignment
    return buffer[skip : skip + size]


def check_alignment(site: Site, space: str, addresses: Array, threads: Array, size: int) -> None:
    if int(np.bitwise_or.reduce(addresses)) & (size - 1):
        culprit = int((addresses & (size - 1)).nonzero()[0][0])
        if any(abs(int(addresses[culprit]) - poison(bits)) < 1 << 16 for bits in (32, 64)):
            problem = f"Bad address: this {space} address looks like the contents of a register that was never written."
            raise site.error(BadAddress, problem, "set the register on every path to here", threads[culprit])
        raise site.error(
            BadAddress,
            f"Misaligned address: {space} address {int(addresses[culprit]):#x} is not a multiple of {size}.",
            "align the address, or use a narrower access",
            threads[culprit],
        )


class GlobalMemory:
    def __init__(self, regions: Iterable[Region]) -> None:
        self.changes = 0
        """Counts writes, so that a spin loop can be told from work."""
        self._regions = sorted((region for region in regions if region.nbytes > 0), key=lambda region: region.address)
        self._starts: list[int] = []
        self._ends: list[int] = []
        for region in self._regions:
            if self._ends and region.address <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], region.address + region.nbytes)
            else:
                self._starts.append(region.address)
                self._ends.append(region.address + region.nbytes)
        self._views: dict[tuple[int, int], tuple[int, Array]] = {}
        self._last_located: tuple[Array | None, int] = None, 0
        """The latest addresses that all lay in one stretch, and that stretch."""

    def load(self, site: Site, addresses: Array, threads: Array, size: int) -> Array:
        rows = np.empty(len(addresses), ROW[size])
        for chosen, view, indices in self._locate(site, addresses, threads, size):
            rows[chosen] = view.take(indices)
        return rows

    def store(self, site: Site, addresses: Array, threads: Array, rows: Array) -> None:
        self.changes += 1
        for chosen, view, indices in self._locate(site, addresses, threads, rows.itemsize):
            view[indices] = rows[chosen]

    def contains(self, address: int, nbytes: int = 1) -> bool:
        stretch = bisect_right(self._starts, address) - 1
        return stretch >= 0 and address + nbytes <= self._ends[stretch]

    def stretches_of(self, addresses: Array) -> list[tuple[int, slice | Array]]:
        """The number of each run of adjoining regions that valid addresses fall in, and which of them do."""
        if addresses is self._last_located[0]:
            return [(self._last_located[1], slice(None))]
        stretches = np.searchsorted(self._starts, addresses, side="right") - 1
        return [(stretch, stretches == stretch) for stretch in np.unique(stretches).tolist()]

    def describe(self, address: int) -> str:
        region = next(each for each in self._regions if 0 <= address - each.address < each.nbytes)
        return f"byte {address - region.address} of `{region.name}`"

    def string(self, site: Site, address: int, threads: Array) -> str:
        """The text at `address`, up to a zero byte or the end of its region."""
        _, view, (start,) = next(self._locate(site, np.array([address], np.int64), threads, 1))
        return view[start : start + _LONGEST_STRING].tobytes().partition(b"\0")[0].decode(errors="replace")

    def _locate(
        self, site: Site, addresses: Array, threads: Array, size: int
    ) -> Iterator[tuple[slice | Array, Array, Array]]:
        """For each stretch of memory touched: which accesses fall in it, its rows, and their indices."""
        if not len(addresses):
            return
        check_alignment(site, "global", addresses, threads, size)
        shift = size.bit_length() - 1
        stretch = bisect_right(self._starts, int(addresses.min())) - 1
        if stretch >= 0 and int(addresses.max()) + size <= self._ends[stretch]:
            self._last_located = addresses, stretch
            base, view = self._view(stretch, size)
            yield slice(None), view, (addresses - base) >> shift
            return
        stretches = np.searchsorted(self._starts, addresses, side="right") - 1
        outside = (stretches < 0) | (addresses > np.array([*self._ends, 0])[stretches] - size)
        if outside.any():
            culprit = int(outside.argmax())
            raise self._outside(site, int(addresses[culprit]), threads[culprit], size)
        for stretch in np.unique(stretches).tolist():
            base, view = self._view(stretch, size)
            chosen = stretches == stretch
            yield chosen, view, (addresses[chosen] - base) >> shift

    def _view(self, stretch: int, size: int) -> tuple[int, Array]:
        if (stretch, size) not in self._views:
            base = align_up(self._starts[stretch], size)
            length = (self._ends[stretch] - base) // size * size
            memory = (ctypes.c_uint8 * length).from_address(base)
            self._views[stretch, size] = base, np.frombuffer(memoryview(memory), ROW[size])
        return self._views[stretch, size]

    def _outside(self, site: Site, address: int, thread: int, size: int) -> Exception:
        problem = f"Bad address: {size} bytes at global address {address % 2**64:#x} are not inside any argument."
        if self._regions:
            nearest = min(self._regions, key=lambda r: max(r.address - address, address - r.address - r.nbytes + 1))
            if abs(address - nearest.address) < 2**36:
                problem += f" That is byte {address - nearest.address} of `{nearest.name}`, which has {nearest.nbytes}."
        return site.error(BadAddress, problem, "mask the access, or correct its offsets", thread)
