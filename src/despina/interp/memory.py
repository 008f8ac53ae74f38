"""The host memory that one launch may touch, with every access checked."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from despina.interp.formats import Array
from despina.ir import Param


class Region(NamedTuple):
    """A range of real host memory, named after the argument that it belongs to. Regions may overlap."""

    name: str
    address: int
    nbytes: int


class BadAddress(Exception):
    """The address at `position` among those given is misaligned, or else outside every permitted region."""

    def __init__(self, position: int, misaligned: bool) -> None:
        self.position, self.misaligned = position, misaligned


class Window(NamedTuple):
    """Some of the addresses of an access: `addresses[chosen]` are those of `elements[indices]`."""

    elements: Array
    indices: Array
    chosen: Array


class Memory:
    """`version` grows whenever memory may have changed, which tells a waiting program from a deadlocked one."""

    def __init__(self, regions: Sequence[Region], params: Sequence[Param], arguments: Sequence[float]) -> None:
        self.regions, self.params, self.arguments = tuple(regions), params, arguments
        self.version = 0
        self._permitted: dict[tuple[int, ...] | None, tuple[Region, ...]] = {None: self.regions}
        self._elements: dict[tuple[Region, int], Array] = {}

    def regions_of(self, parameter: int) -> list[Region]:
        name, address = self.params[parameter].name, self.arguments[parameter]
        touching = [region for region in self.regions if 0 <= address - region.address <= region.nbytes]
        named = [region for region in touching if region.name == name]
        return named or [region for region in touching if address < region.address + region.nbytes] or touching

    def permitted(self, origins: tuple[int, ...] | None) -> tuple[Region, ...]:
        """Where a pointer that derives from these parameters may point. One of unknown origin may point anywhere."""
        if origins is not None and origins not in self._permitted:
            self._permitted[origins] = tuple(region for origin in origins for region in self.regions_of(origin))
        return self._permitted[origins]

    def locate(self, addresses: Array, size: int, origins: tuple[int, ...] | None) -> list[Window]:
        """Find a flat, non-empty array of addresses of `size`-byte elements, which are viewed as unsigned integers."""
        if int(np.bitwise_or.reduce(addresses)) % size:
            raise BadAddress(int(np.argmax(addresses % size != 0)), misaligned=True)
        regions = self.permitted(origins)
        lowest, highest = int(addresses.min()), int(addresses.max())
        for region in regions:
            if region.address <= lowest and highest + size <= region.address + region.nbytes:
                return [self._window(region, addresses, size, slice(None))]
        windows, missing = [], np.ones(len(addresses), bool)
        for region in regions:
            inside = missing & (addresses >= region.address) & (addresses <= region.address + region.nbytes - size)
            if inside.any():
                windows.append(self._window(region, addresses[inside], size, inside))
                missing &= ~inside
        if missing.any():
            raise BadAddress(int(np.argmax(missing)), misaligned=False)
        return windows

    def _window(self, region: Region, addresses: Array, size: int, chosen: Array) -> Window:
        first = region.address + -region.address % size
        if (region, size) not in self._elements:
            count = (region.address + region.nbytes - first) // size
            interface = {"version": 3, "data": (first, False), "shape": (count,), "typestr": np.dtype(f"u{size}").str}
            self._elements[region, size] = np.asarray(SimpleNamespace(__array_interface__=interface))
        return Window(self._elements[region, size], (addresses - first) >> (size.bit_length() - 1), chosen)
