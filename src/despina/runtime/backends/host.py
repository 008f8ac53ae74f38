"""The arguments of a launch as the back ends on the CPU need them: in host memory, with the bounds of each array."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.runtime.arguments.arrays import CPU, Span, allocation_span, is_read_only
from despina.runtime.arguments.binding import Binding
from despina.runtime.arguments.parameters import checked_number
from despina.runtime.backends.live_tensors import live_tensor_regions
from despina.runtime.errors import ArgumentError
from despina.runtime.gpu import cuda

if TYPE_CHECKING:
    from despina.runtime.accesses import Accesses

# A copy of GPU memory keeps its address modulo this, and so every alignment that a kernel was specialised on.
_KEPT_ALIGNMENT = 1024


class HostLaunch(NamedTuple):
    """A number for each parameter, and the name, address and size of each range of memory that may be touched.

    `sources` has the array behind each parameter that is a pointer.
    """

    parameters: list[Any]
    regions: list[tuple[str, int, int]]
    sources: list[Any]


@contextmanager
def on_host(
    binding: Binding, slot_types: Sequence[DType | None], accesses: Callable[[], Accesses]
) -> Iterator[HostLaunch]:
    """Arrays on a GPU are copied to the host, and back afterwards."""
    indices = [index for index, dtype in enumerate(slot_types) if dtype is not None]
    slots, regions = list(binding.slots), []
    spans = {index: _span(binding, index) for index in binding.arrays}
    for index, (name, array) in binding.arrays.items():
        if is_read_only(array) and indices.index(index) in accesses().written:
            raise ArgumentError(f"the kernel writes to `{name}`, which is a read-only array; pass a copy of it")
    on_gpu = [index for index, (_, array) in binding.arrays.items() if array.device != CPU and spans[index].nbytes]
    with _copies([spans[index] for index in on_gpu]) as shift_of:
        for index, (name, _) in binding.arrays.items():
            shift = shift_of(spans[index]) if index in on_gpu else 0
            slots[index] += shift
            regions.append((name, spans[index].address + shift, spans[index].nbytes))
        types = [dtype for dtype in slot_types if dtype is not None]
        if any(map(_may_hold_address, types)) and None in accesses().read | accesses().written:
            regions += live_tensor_regions()
        parameters, sources = [checked_number(slots[at], dtype) for at, dtype in zip(indices, types)], binding.sources
        yield HostLaunch(parameters, regions, [sources[index] for index in indices])


def _span(binding: Binding, index: int) -> Span:
    name, array = binding.arrays[index]
    span = allocation_span(array)
    if span is None:
        raise ArgumentError(
            f"`{name}` does not tell its size, and every access on the CPU is checked\n"
            f"  Fix: give {type(array.source).__name__} an `nbytes` or a `shape` attribute"
        )
    return span


def _may_hold_address(dtype: DType) -> bool:
    return getattr(dtype, "element_ty", dtype) in (dtypes.int64, dtypes.uint64)


@contextmanager
def _copies(spans: Sequence[Span]) -> Iterator[Callable[[Span], int]]:
    """Gives a function from a span of GPU memory to the distance of its copy. Spans that overlap share one copy."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and merged[-1].overlaps(span):
            start, nbytes = merged.pop()
            span = Span(start, max(nbytes, span.address + span.nbytes - start))
        merged.append(span)
    rooms = [ctypes.create_string_buffer(span.nbytes + _KEPT_ALIGNMENT) for span in merged]
    starts = map(ctypes.addressof, rooms)
    copies = {span: start + (span.address - start) % _KEPT_ALIGNMENT for span, start in zip(merged, starts)}
    _transfer([(copy, *span) for span, copy in copies.items()])
    yield lambda inner: next(copy - span.address for span, copy in copies.items() if span.overlaps(inner))
    _transfer([(span.address, copy, span.nbytes) for span, copy in copies.items()])


def _transfer(moves: Sequence[tuple[int, int, int]]) -> None:
    if moves:
        with cuda.get_device().active():
            cuda.call("cuCtxSynchronize")
            for destination, source, nbytes in moves:
                cuda.call("cuMemcpy", destination, source, nbytes)
            cuda.call("cuCtxSynchronize")
