"""GPU memory without a framework."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

from despina.runtime.arguments.arrays import contiguous_strides, element_type
from despina.runtime.errors import DriverError
from despina.runtime.gpu import assertions, cuda


def synchronize() -> None:
    """Wait for the current GPU, if there is one, and raise any device assertion that has failed."""
    if not cuda.device_count():
        return
    try:
        with cuda.get_device().active():
            cuda.call("cuCtxSynchronize")
    finally:
        assertions.raise_failures()


class DeviceArray:
    """A contiguous array on the current GPU. Its `dtype` is NumPy's, or the name of one."""

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.nbytes = math.prod(self.shape) * element_type(dtype).bytes
        self._gpu = cuda.get_device()
        self.device = self._gpu.index
        with self._gpu.active():
            self._address = int(cuda.call("cuMemAlloc", max(self.nbytes, 1)))
        weakref.finalize(self, _free, self._gpu, self._address).atexit = False

    @classmethod
    def from_numpy(cls, array: Any) -> DeviceArray:
        source, made = array.copy(order="C"), cls(array.shape, array.dtype)
        made._copy(made._address, source.ctypes.data)
        return made

    def numpy(self) -> Any:
        import numpy

        array = numpy.empty(self.shape, self.dtype)
        self._copy(array.ctypes.data, self._address)
        return array

    def data_ptr(self) -> int:
        return self._address

    def stride(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape)

    def _copy(self, destination: int, source: int) -> None:
        with self._gpu.active():
            synchronize()
            cuda.call("cuMemcpy", destination, source, self.nbytes)
            synchronize()


def _free(gpu: cuda.Device, address: int) -> None:
    # After a trap the context refuses every call, and its memory goes with it.
    with contextlib.suppress(DriverError), gpu.active():
        cuda.call("cuMemFree", address)


def scratch(nbytes: int) -> Any:
    """An object with `data_ptr()`, or None if there is no room. PyTorch may be holding all the free memory."""
    if torch := cuda.torch_on_gpu():
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        except torch.cuda.OutOfMemoryError:
            return None
    try:
        return DeviceArray((nbytes,), "uint8")
    except DriverError as error:
        if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
            raise
        return None
