"""Array arguments: PyTorch tensors, NumPy arrays, the CUDA array interface, and objects with `data_ptr()` and `dtype`.

No framework is imported here. An array can only be of one that its caller has imported.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.runtime.errors import ArgumentError
from despina.runtime.gpu import cuda

# The device of host memory, numbered as `torch.Tensor.get_device` numbers it.
CPU = -1
_ANYWHERE = (0, 1 << 64)

_FOREIGN_DTYPES = {
    "bool": dtypes.int1,
    **{f"{kind}{bits}": DType(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": DType(f"fp{bits}") for bits in (16, 32, 64)},
    "bfloat16": dtypes.bfloat16,
    "float8_e4m3fn": dtypes.float8e4nv,
    "float8_e5m2": dtypes.float8e5,
    "float8_e4m3fnuz": dtypes.float8e4b8,
    "float8_e5m2fnuz": dtypes.float8e5b16,
    # The language has no type for E8M0 scales or for pairs of FP4 values. `tl.dot_scaled` takes their bytes.
    "float8_e8m0fnu": dtypes.uint8,
    "float4_e2m1fn_x2": dtypes.uint8,
}
_INTERFACE_KINDS = {"i": "int", "u": "uint", "f": "float"}


class Array(NamedTuple):
    """`device` is a GPU's index, `CPU`, or None for a null pointer. `stream` is the one its producer works on."""

    source: Any
    address: int
    dtype: DType
    device: int | None
    stream: int | None = None


class Span(NamedTuple):
    address: int
    nbytes: int

    def overlaps(self, other: Span) -> bool:
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)


class MockTensor:
    """Stands for an aligned tensor in `warmup`, which compiles and does not run."""

    def __init__(self, dtype: Any, shape: Sequence[int] | None = None) -> None:
        self.dtype, self.shape = dtype, [1] if shape is None else shape

    @staticmethod
    def wrap_dtype(argument: Any) -> Any:
        torch = sys.modules.get("torch")
        return MockTensor(argument) if torch is not None and isinstance(argument, torch.dtype) else argument

    @staticmethod
    def data_ptr() -> int:
        return 0

    def stride(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape)


class TensorWrapper:
    """A PyTorch tensor whose bits a kernel reads as another type. `reinterpret` makes one."""

    def __init__(self, base: Any, dtype: Any) -> None:
        self.base, self.dtype = base, dtype
        self.data, self.device, self.shape = base.data, base.device, base.shape
        self.data_ptr, self.stride, self.element_size = base.data_ptr, base.stride, base.element_size

    def __repr__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base})"

    def to(self, device: Any) -> TensorWrapper:
        return TensorWrapper(self.base.to(device), self.dtype)

    def cpu(self) -> TensorWrapper:
        return self.to("cpu")

    def clone(self) -> TensorWrapper:
        return TensorWrapper(self.base.clone(), self.dtype)

    def new_empty(self, sizes: Sequence[int]) -> TensorWrapper:
        return TensorWrapper(self.base.new_empty(sizes), self.dtype)

    def copy_(self, other: TensorWrapper) -> None:
        self.base.copy_(other.base)


def reinterpret(tensor: Any, dtype: Any) -> Any:
    base = _unwrapped(tensor)
    if not hasattr(base, "data_ptr"):
        raise ArgumentError(f"only a PyTorch tensor can be reinterpreted, not {type(tensor).__name__}; use its `view`")
    return base if base.dtype is dtype else TensorWrapper(base, dtype)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.cache
def element_type(dtype: Any) -> DType:
    """The language's type for a dtype of PyTorch or NumPy, or for the name of one."""
    if isinstance(dtype, DType):
        return dtype
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    if name not in _FOREIGN_DTYPES:
        raise ArgumentError(f"kernels have no element type for {dtype}; pass a view of it as one they have, like uint8")
    return _FOREIGN_DTYPES[name]


def is_torch_type(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _unwrapped(value: Any) -> Any:
    return value.base if isinstance(value, TensorWrapper) else value


def _backing(array: Array) -> Any:
    """What holds the bytes. A wrapper of packed or swizzled data has a logical shape, which its strides do not fit."""
    source = _unwrapped(array.source)
    data = None if is_torch_type(type(source)) or _is_numpy(source) else getattr(source, "data", None)
    return data if data is not None and is_torch_type(type(data)) and data.data_ptr() == array.address else source


def as_array(value: Any) -> Array | None:
    """None if `value` is no kind of array."""
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):
        address = value.data_ptr()
        return Array(value, address, element_type(value.dtype), _device_of(value, address))
    if _is_numpy(value):
        return Array(value, value.__array_interface__["data"][0], element_type(value.dtype), CPU)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    address = interface["data"][0] or 0
    device = cuda.device_of_address(address) if address else None
    if address and device is None:
        raise ArgumentError(f"its CUDA array interface gives the address {address:#x}, which no GPU here owns")
    return Array(value, address, _interface_type(value, interface["typestr"]), device, interface.get("stream"))


def _interface_type(value: Any, typestr: str) -> DType:
    kind, size = typestr[1], int(typestr[2:])
    if kind == "b":
        return dtypes.int1
    if kind in _INTERFACE_KINDS and typestr[0] != ">" and typestr[1:] != "f1":
        return element_type(f"{_INTERFACE_KINDS[kind]}{8 * size}")
    # The interface has no code for bfloat16 or FP8.
    return element_type(getattr(value, "dtype", typestr))


def _device_of(value: Any, address: int) -> int | None:
    device = getattr(value, "device", None)
    kind = getattr(device, "type", None)
    if kind == "cuda":
        return cuda.current_device() if device.index is None else int(device.index)  # type: ignore[union-attr]
    if not address:
        return None
    if kind is None:
        owner = device if isinstance(device, int) else cuda.device_of_address(address)
        return CPU if owner is None else owner
    if kind != "cpu":
        raise ArgumentError(f"it is on {device}, and kernels run on NVIDIA GPUs and CPUs; move it with `.cpu()`")
    return CPU


def geometry(value: Any) -> tuple[Sequence[int], Sequence[int]] | None:
    """The shape, and the strides in elements, where the array tells them."""
    value = _unwrapped(value)
    if hasattr(value, "stride") and hasattr(value, "shape"):
        return value.shape, value.stride()
    interface = getattr(value, "__cuda_array_interface__", None) or getattr(value, "__array_interface__", None)
    if interface is None:
        return (value.shape, contiguous_strides(value.shape)) if hasattr(value, "shape") else None
    shape, strides, size = interface["shape"], interface.get("strides"), int(interface["typestr"][2:])
    return shape, [stride // size for stride in strides] if strides else contiguous_strides(shape)


def view_span(array: Array) -> Span | None:
    """From the array's lowest element to its highest, where it tells them."""
    source = _backing(array)
    layout = geometry(source)
    if layout is None:
        return Span(array.address, source.nbytes) if hasattr(source, "nbytes") else None
    if 0 in layout[0]:
        return Span(array.address, 0)
    size = getattr(source, "itemsize", None) or array.dtype.bytes
    reaches = [(extent - 1) * stride * size for extent, stride in zip(*layout)]
    return Span(array.address + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + size)


def allocation_span(array: Array) -> Span | None:
    """All that a kernel may touch through this array. Kernels often step from a view into the rest of its storage."""
    source = _owner(array)
    if not array.address:
        return Span(0, 0)
    if is_torch_type(type(source)):
        storage = source.untyped_storage()
        return Span(storage.data_ptr(), storage.nbytes())
    if _is_numpy(source):
        return view_span(Array(source, source.__array_interface__["data"][0], array.dtype, CPU))
    span = view_span(array)
    return _driver_allocation(array) if span is None and array.device != CPU else span


def storage_bounds(value: Any) -> tuple[int, int]:
    """The start and the end of the storage behind a pointer argument. One that does not tell may be anywhere."""
    array = as_array(value)
    if array is None or not array.address:
        return _ANYWHERE if array is None and value else (0, 0)
    owner = _owner(array)
    if is_torch_type(type(owner)) or (_is_numpy(owner) and owner.flags.owndata):
        span = allocation_span(array)
    elif array.device != CPU:
        # Neither the CUDA array interface nor `data_ptr()` says what an array is a view of, but the driver knows.
        span = _driver_allocation(array)
    else:
        span = None
    if span is None:
        return _ANYWHERE
    # An allocator that maps virtual memory piece by piece may spread one array over several of the driver's ranges.
    view = view_span(array) or span
    return min(span.address, view.address), max(span.address + span.nbytes, view.address + view.nbytes)


def reachable_bytes(value: Any) -> int:
    """The size of the storage behind a pointer argument. A bare address may reach anything."""
    try:
        return int(value.untyped_storage().nbytes())
    except AttributeError:
        array = as_array(value)
    if array is not None and array.device == CPU and (span := allocation_span(array)):
        return span.nbytes
    start, end = storage_bounds(value)
    return end - start


def _owner(array: Array) -> Any:
    """The tensor or the outermost NumPy array that a NumPy array is a view of. Any other array is its own."""
    owner = link = _backing(array)
    while hasattr(link, "__array_interface__") and (link := getattr(link, "base", None)) is not None:
        if _is_numpy(link) or is_torch_type(type(link)):
            owner = link
    return owner


def _driver_allocation(array: Array) -> Span | None:
    assert array.device is not None
    with cuda.get_device(array.device).active():
        status, start, nbytes = cuda.bindings().cuMemGetAddressRange(array.address)
    return None if status else Span(int(start), int(nbytes))


def is_read_only(array: Array) -> bool:
    return _is_numpy(array.source) and not array.source.flags.writeable
