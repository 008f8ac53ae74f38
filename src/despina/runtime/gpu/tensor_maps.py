"""Encoding TMA descriptors with the driver."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from despina.compiler.hidden_parameters import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES
from despina.core.tensor_map import TensorMap, without_large_tensor_bit
from despina.runtime.gpu import cuda

# Values of the driver's enumerations, by bytes: each kind's data types, and the swizzles.
_DATA_TYPES = {"uint": {1: 0, 2: 1, 4: 2, 8: 4}, "float": {2: 6, 4: 7}, "bfloat": {2: 9}}
_SWIZZLES = {0: 0, 16: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _ZERO_FILL = 0, 2, 0
_FIRST_VERSION = 12000

_Wide, _Narrow = ctypes.c_uint64 * 5, ctypes.c_uint32 * 5
_UNIT_STEPS = _Narrow(1, 1, 1, 1, 1)


@functools.cache
def _encoder() -> Any:
    """The driver's own entry point. The wrapper of cuda-bindings needs an object for each number, which is slow."""
    address, _ = cuda.call("cuGetProcAddress", b"cuTensorMapEncodeTiled", _FIRST_VERSION, 0)
    number, pointer = ctypes.c_int, ctypes.c_void_p
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(int(address))


def encode(tensor_map: TensorMap, base: int, dims: Sequence[int], strides: Sequence[int]) -> bytes:
    room = (ctypes.c_uint8 * (TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT))()
    skip = -ctypes.addressof(room) % TENSOR_MAP_ALIGNMENT
    status = _encoder()(
        ctypes.addressof(room) + skip,
        _DATA_TYPES[tensor_map.kind][tensor_map.element_bytes],
        len(dims),
        base,
        _Wide(*dims),
        _Wide(*strides),
        _Narrow(*tensor_map.box),
        _UNIT_STEPS,
        _NO_INTERLEAVE,
        _SWIZZLES[tensor_map.swizzle_bytes],
        _PROMOTE_128_BYTES,
        _ZERO_FILL,
    )
    if status:
        raise cuda.driver_error(f"encoding {tensor_map} at {base:#x} with {list(dims)} and {list(strides)}", status)
    return without_large_tensor_bit(bytes(room)[skip : skip + TENSOR_MAP_BYTES])
