"""The CUDA driver, through cuda-bindings: devices, contexts, and the caller's current device and stream."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from despina.core.errors import TargetError
from despina.core.targets import TARGETS, Target, target_of_card
from despina.runtime.errors import DriverError, warn


@functools.cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise TargetError(f"running on a GPU needs the cuda-bindings package ({error}); install it with pip") from None
    return driver


def driver_error(action: str, status: Any) -> DriverError:
    status = bindings().CUresult(status)
    _, text = bindings().cuGetErrorString(status)
    return DriverError(f"{action} failed with {status.name}: {(text or b'no description').decode()}", status.name)


def call(name: str, *arguments: Any) -> Any:
    """Call the driver, and give its one result, or a list of several."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise driver_error(name, status)
    return results[0] if len(results) == 1 else results


@functools.cache
def driver_version() -> int:
    """Such as 13000 for CUDA 13.0, or 0 with no driver. This does not initialise CUDA, so a fork may follow."""
    try:
        return int(call("cuDriverGetVersion"))
    except (TargetError, RuntimeError):
        return 0


@functools.cache
def _probe() -> tuple[int, str]:
    try:
        call("cuInit", 0)
        return int(call("cuDeviceGetCount")), ""
    except (TargetError, RuntimeError) as error:
        return 0, str(error)


def device_count() -> int:
    return _probe()[0]


class Device:
    """One GPU. Get it from `get_device`."""

    def __init__(self, index: int) -> None:
        count, reason = _probe()
        if not 0 <= index < count:
            raise TargetError(
                f"there is no GPU {index}: {reason or f'the driver sees {count}'}\n"
                "  Fix: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or pass CPU tensors to run on the interpreter"
            )
        self.index = index
        self.handle = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, self.handle).split(b"\0")[0].decode().strip()

    def attribute(self, name: str) -> int:
        attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self.handle))

    @functools.cached_property
    def capability(self) -> tuple[int, int]:
        return self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")

    @functools.cached_property
    def target(self) -> Target:
        target = target_of_card(self.name, *self.capability, self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        if target.name not in TARGETS:
            warn(
                f"{self.name} is an {target.name} GPU, which this release of Despina does not know. It gets portable "
                f"{target.arch} PTX, which uses none of that card's own instructions; a later release may be faster"
            )
        return target

    def target_for(self, wanted: Target | None) -> Target:
        """The card's own target, or `wanted` within the card's limits."""
        own = self.target
        if wanted is None:
            return own
        # Code for an "a" architecture runs on that one generation, and any other code on all later ones too.
        if wanted.sm > own.sm or (wanted.sm < own.sm and wanted.arch.endswith("a")):
            raise TargetError(
                f"{self.name} is an {own.name} GPU, and cannot run code for {wanted.name}\n"
                f"  Fix: pass CPU tensors to run that code in the simulator, or choose the target sm_80 or {own.name}"
            )
        return wanted._replace(shared_limit=min(wanted.shared_limit, own.shared_limit))

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which is the one that PyTorch and every user of the CUDA runtime share."""
        return call("cuDevicePrimaryCtxRetain", self.handle)

    def adopt_thread(self) -> bool:
        """Give a thread that has no context this card's, as the CUDA runtime does. True if it had none."""
        if int(call("cuCtxGetCurrent")):
            return False
        call("cuCtxSetCurrent", self.context)
        return True

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the card current, and allow loading and allocating while some stream is being captured."""
        self.adopt_thread()
        elsewhere = int(call("cuCtxGetDevice")) != self.index
        if elsewhere:
            call("cuCtxPushCurrent", self.context)
        relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", previous)
            if elsewhere:
                call("cuCtxPopCurrent")


_device = functools.cache(Device)


def get_device(index: int | None = None) -> Device:
    """By default, the current one."""
    return _device(current_device() if index is None else index)


def torch_on_gpu() -> Any:
    """PyTorch if this process uses it with CUDA, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def torch_readers(torch: Any) -> tuple[Callable[[], int], Callable[[int], int]]:
    """The quickest functions that give PyTorch's current device, and a device's current stream."""
    return (
        getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
        getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream),
    )


def current_device() -> int:
    if torch := torch_on_gpu():
        return int(torch.cuda.current_device())
    if device_count() <= 1:
        return 0
    status, device = bindings().cuCtxGetDevice()
    return 0 if status else int(device)


def current_stream(device: int) -> int:
    torch = torch_on_gpu()
    return torch_readers(torch)[1](device) if torch else 0


def is_capturing() -> bool:
    """Whether the current stream is being captured into a CUDA graph."""
    gpu = get_device()
    with gpu.active():
        return bool(int(call("cuStreamIsCapturing", current_stream(gpu.index))))


def order_streams(earlier: int, later: int) -> None:
    """Have `later` wait for the work that is now in `earlier`."""
    event = call("cuEventCreate", int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        call("cuEventRecord", event, earlier)
        call("cuStreamWaitEvent", later, event, 0)
    finally:
        call("cuEventDestroy", event)


def device_of_address(address: int) -> int | None:
    """The GPU that owns an address, or None for memory that the driver does not know."""
    if not device_count():
        return None
    ordinal = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, device = bindings().cuPointerGetAttribute(ordinal, address)
    return None if status else int(device)
