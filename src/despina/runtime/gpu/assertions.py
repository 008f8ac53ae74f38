"""Failed device assertions. One writes to host memory and traps, which ends the CUDA context but leaves the record."""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
from collections.abc import Sequence

from despina.runtime.gpu import cuda

Record = ctypes.c_uint32 * 4
_PAGE_BYTES = 4096

_lock = threading.Lock()
_free_addresses: list[int] = []
_watched: list[tuple[str, Sequence[str], int]] = []


def describe_failure(kernel: str, messages: Sequence[str], record: Sequence[int]) -> str:
    """Empty if no assertion has failed."""
    number, *program_id = record
    return f"assertion failed in `{kernel}`, program {tuple(program_id)}: {messages[number - 1]}" if number else ""


def assertion_error(message: str) -> Exception:
    from despina.interp import DeviceAssertionError

    return DeviceAssertionError(message)


def watch(gpu: cuda.Device, kernel: str, messages: Sequence[str]) -> int:
    """The address of a zeroed record for this kernel, which is the same on the host and on every GPU."""
    driver = cuda.bindings()
    with _lock:
        if not _free_addresses:
            with gpu.active():
                flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
                page = int(cuda.call("cuMemHostAlloc", _PAGE_BYTES, flags))
            ctypes.memset(page, 0, _PAGE_BYTES)
            _free_addresses.extend(range(page, page + _PAGE_BYTES, ctypes.sizeof(Record)))
        address = _free_addresses.pop()
        _watched.append((kernel, messages, address))
    return address


def take_failures() -> list[str]:
    """The assertions that have failed since this was last called."""
    failures = []
    with _lock:
        for kernel, messages, address in _watched:
            record = Record.from_address(address)
            if failure := describe_failure(kernel, messages, list(record)):
                failures.append(failure)
                record[0] = 0
    return failures


def raise_failures() -> None:
    if failures := take_failures():
        raise assertion_error("\n".join(failures)) from None


@atexit.register
def _report_failures() -> None:
    """The trap usually surfaces in the framework's next call, as an error that does not say why."""
    for failure in take_failures():
        print(f"despina: {failure}", file=sys.stderr)
