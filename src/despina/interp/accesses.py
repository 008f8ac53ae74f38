"""Loads, stores and atomics, through pointers and through windows of strided arrays."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from despina.interp.errors import MemoryAccessError
from despina.interp.formats import Array, bits_of, scalar, storage
from despina.interp.frame import Frame
from despina.interp.memory import BadAddress, Window
from despina.ir import Op
from despina.ir.table import pointee

_WINDOW_ALIGNMENT = 16
_UPDATES: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
}


class Access:
    """One memory operation. The method that has the operation's name is its step."""

    def __init__(self, op: Op, origins: tuple[int, ...] | None) -> None:
        self.op, self.origins = op, origins
        self.dtype = pointee(op.operands[0].dtype)
        self.storage = storage(self.dtype)

    def load(self, frame: Frame) -> None:
        frame.values[self.op.result] = self._read(frame, *frame.read(self.op.operands))

    def store(self, frame: Frame) -> None:
        self._write(frame, *frame.read(self.op.operands))

    def atomic(self, frame: Frame) -> None:
        pointers, data, mask = frame.read(self.op.operands)
        self._update(frame, pointers, mask, _UPDATES[self.op.attrs["kind"]], data)

    def cas(self, frame: Frame) -> None:
        def swap(old: Array, expected: Array, new: Array) -> Array:
            return np.where(bits_of(old) == bits_of(expected), new, old)

        pointers, expected, data, mask = frame.read(self.op.operands)
        self._update(frame, pointers, mask, swap, expected, data)

    def descriptor_load(self, frame: Frame) -> None:
        fill = scalar(math.nan if self.op.attrs.get("nan_fill") else 0, self.dtype)
        frame.values[self.op.result] = self._read(frame, *self._box(frame), fill)

    def descriptor_store(self, frame: Frame) -> None:
        pointers, mask = self._box(frame)
        self._write(frame, pointers, frame.values[self.op.operands[-1]], mask)

    def _read(self, frame: Frame, pointers: Array, mask: Array, other: Array) -> Array:
        count = int(np.count_nonzero(mask))
        loaded = np.empty(count, f"u{self.dtype.bytes}")
        for window in self._locate(frame, pointers, mask):
            loaded[window.chosen] = window.elements[window.indices]
        if count == mask.size:
            return loaded.view(self.storage).reshape(mask.shape)
        result = np.full(mask.shape, other)
        result[mask] = loaded.view(self.storage)
        return result

    def _write(self, frame: Frame, pointers: Array, data: Array, mask: Array) -> None:
        stored = bits_of(data)[mask]
        for window in self._locate(frame, pointers, mask):
            window.elements[window.indices] = stored[window.chosen]
            frame.memory.version += 1

    def _update(self, frame: Frame, pointers: Array, mask: Array, update: Callable[..., Array], *data: Array) -> None:
        operands = [np.asarray(values)[mask] for values in data]
        found = np.zeros(len(operands[0]), self.storage)
        for window in self._locate(frame, pointers, mask):
            positions = np.arange(len(found))[window.chosen]
            for turn in _turns(window.indices):
                indices, at = window.indices[turn], positions[turn]
                old = window.elements[indices]
                found[at] = old.view(self.storage)
                new = bits_of(update(found[at], *(values[at] for values in operands)))
                window.elements[indices] = new
                frame.memory.version += bool((new != old).any())
        result = np.zeros(mask.shape, self.storage)
        result[mask] = found
        frame.values[self.op.result] = result

    def _box(self, frame: Frame) -> tuple[Array, Array]:
        """The addresses of a window's elements, and which of them lie inside the array."""
        shape, size = self.op.attrs["shape"], self.dtype.bytes
        rank = len(shape)
        base, *geometry = map(int, frame.read(self.op.operands[: 1 + 3 * rank]))
        extents, strides, starts = geometry[:rank], geometry[rank : 2 * rank], geometry[2 * rank :]
        aligned = {"base address": base, "offset on the last axis": starts[-1] * size}
        aligned |= {f"stride of axis {axis}": stride * size for axis, stride in enumerate(strides[:-1])}
        for what, amount in aligned.items():
            if amount % _WINDOW_ALIGNMENT:
                raise MemoryAccessError(
                    f"a tensor descriptor's {what} must be a multiple of {_WINDOW_ALIGNMENT} bytes, "
                    f"and in program {frame.program_id} it is {amount} bytes",
                    "pad or shift the tensor so that it is, or use `tl.load` and `tl.store` with pointers",
                    self.op.location,
                )
        pointers, inside = np.int64(base), np.True_
        for steps, extent, stride, start in zip(np.indices(shape, np.int64, sparse=True), extents, strides, starts):
            pointers = pointers + (start + steps) * (stride * size)
            inside = inside & (start + steps >= 0) & (start + steps < extent)
        return pointers, inside

    def _locate(self, frame: Frame, pointers: Array, mask: Array) -> list[Window]:
        addresses = np.asarray(pointers)[mask]
        if not len(addresses):
            return []
        try:
            return frame.memory.locate(addresses, self.dtype.bytes, self.origins)
        except BadAddress as bad:
            element = np.argwhere(mask)[bad.position].tolist()
            raise self._fault(frame, int(addresses[bad.position]), element, bad.misaligned) from None

    def _fault(self, frame: Frame, address: int, element: list[int], misaligned: bool) -> MemoryAccessError:
        size, memory = self.dtype.bytes, frame.memory
        # The name, the address of index 0, and the bytes of each argument that the pointer may belong to.
        owners = [(region.name, region.address, region) for region in memory.regions]
        if self.origins is not None:
            owners = [
                (memory.params[origin].name, int(memory.arguments[origin]), region)
                for origin in self.origins
                for region in memory.regions_of(origin)
            ]
        action = self.op.name.removesuffix("_window")
        place = f"in program {frame.program_id}" + (f", at element {element} of the tile" if element else "")
        remedy = "pass a `mask` that is false for this element, or correct the offset"
        if not owners:
            names = " or ".join(f"`{memory.params[origin].name}`" for origin in self.origins or ())
            through = f" through {names}" if names else ""
            message = f"out-of-bounds {action}{through} {place}: the address {address:#x} belongs to no tensor"
            return MemoryAccessError(message, remedy, self.op.location)
        name, start, region = min(
            owners, key=lambda owner: max(owner[2].address - address, address - owner[2].address - owner[2].nbytes + 1)
        )
        if misaligned:
            return MemoryAccessError(
                f"misaligned {action} {place}: the address is {address - start} bytes into `{name}`, "
                f"and {address:#x} is not a multiple of {size}, the size of {self.dtype.name}",
                f"align the pointer to {size} bytes, or access it as a narrower type",
                self.op.location,
            )
        first, stop = -((start - region.address) // size), (region.address + region.nbytes - start) // size
        valid = f"whose valid indices are {first} to {stop - 1}" if stop > first else "which is empty"
        message = f"out-of-bounds {action} {place}: index {(address - start) // size} of `{name}`, {valid}"
        if self.origins is None:
            message += f"\nThe address {address:#x} came from memory or from an integer, and that argument is nearest."
            remedy += "; a tensor that is reached only through its address must be passed as an argument too"
        return MemoryAccessError(message, remedy, self.op.location)


def _turns(indices: Array) -> list[Array]:
    """Groups of positions with no index twice in a group. Positions that share an index keep their order."""
    order = np.argsort(indices, kind="stable")
    ordered = indices[order]
    earlier = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(earlier, kind="stable")], np.cumsum(np.bincount(earlier))[:-1])
