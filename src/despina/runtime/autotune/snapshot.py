"""Saving what a kernel writes, so that the autotuner's trial runs leave no trace."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from despina.runtime.arguments.arrays import CPU, Array, Span, allocation_span, view_span
from despina.runtime.gpu import cuda
from despina.runtime.gpu.device_memory import scratch
from despina.runtime.jit import Prepared


class CannotSave(Exception):
    """Its text says why, and how the user can mend that."""


class Written(NamedTuple):
    """Memory that is `updated` may also be read, be it through one argument or through two. The rest is `overwritten`.

    That too must be put back: a candidate with a larger grid may write where the chosen one does not.
    """

    updated: dict[Span, Array]
    overwritten: dict[Span, Array]


def written_by(launches: Iterable[Prepared], exempt: Collection[str], trust_caller: bool) -> Written:
    """The memory that any of these launches may write.

    The caller restores the arguments named in `exempt`. With `trust_caller`, it also answers for pointers that cannot
    be traced to an argument.
    """
    written_spans = Written({}, {})
    for compiled, binding, _ in launches:
        read, written = compiled.accesses()
        slots = [slot for slot, dtype in enumerate(compiled.slot_types) if dtype is not None]
        arrays = {index: binding.arrays[slot] for index, slot in enumerate(slots) if slot in binding.arrays}
        reads_anywhere = not read <= arrays.keys()
        if read and not written <= arrays.keys() and not trust_caller:
            raise CannotSave(
                "it writes through a pointer that comes from memory or from an integer, so trial runs could not be "
                "undone; pass `restore_value` (an empty list if repeating the kernel is harmless)"
            )
        sources = [_extent(*arrays[index]) for index in arrays if index in read]
        for name, array in (arrays[index] for index in arrays if index in written):
            span = _extent(name, array)
            if name not in exempt and span.nbytes:
                is_read = reads_anywhere or any(map(span.overlaps, sources))
                (written_spans.updated if is_read else written_spans.overwritten)[span] = array
    return written_spans


def _extent(name: str, array: Array) -> Span:
    span = view_span(array) or allocation_span(array)
    if span is None:
        raise CannotSave(f"the size of `{name}` is unknown; give its class an `nbytes` attribute")
    return span


class Snapshot:
    """Copies of some spans of memory, each on its own device."""

    def __init__(self, spans: dict[Span, Array]) -> None:
        self._copies: list[tuple[Span, int, Any]] = []
        for span, array in spans.items():
            copy = _host_scratch(span.nbytes) if array.device == CPU else scratch(span.nbytes)
            if copy is None:
                raise CannotSave(
                    f"there is no room to save the {sum(span.nbytes for span in spans)} bytes that it writes; "
                    "free some memory, or tune on a smaller input with the same key"
                )
            self._copies.append((span, CPU if array.device is None else array.device, copy))
        self._move(saving=True)

    def restore(self) -> None:
        self._move(saving=False)

    def _move(self, saving: bool) -> None:
        for span, device, copy in self._copies:
            saved = ctypes.addressof(copy) if device == CPU else copy.data_ptr()
            destination, source = (saved, span.address) if saving else (span.address, saved)
            if device == CPU:
                ctypes.memmove(destination, source, span.nbytes)
            else:
                cuda.get_device(device).adopt_thread()
                cuda.call("cuMemcpyDtoDAsync", destination, source, span.nbytes, cuda.current_stream(device))


def _host_scratch(nbytes: int) -> Any:
    try:
        return ctypes.create_string_buffer(nbytes)
    except MemoryError:
        return None
