"""Tensor descriptors: boxes of a strided array whose bounds and alignment are stated once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from despina.core import dtypes
from despina.ir import constant_of
from despina.ir.table import pointee
from despina.language import atomics, memory
from despina.language.context import primitive, require
from despina.language.conversions import constant, convert
from despina.language.shapes import stretched
from despina.language.values import Record, Shape, block_type, describe, effect, operation, static_shape, tensor
from despina.language.windows import box, index_scalars

ALIGNMENT = 16


def _reducer(kind: str) -> Callable[..., None]:
    def reduce(self: tensor_descriptor, offsets: Any, value: Any) -> None:
        """Combine `value` into the box at `offsets`, atomically for each element."""
        pointers, mask = self._box(self._starts(offsets), self.block_shape)
        data = self._data(value, self.block_shape)
        if kind in ("min", "max") and self.dtype in (dtypes.float16, dtypes.bfloat16):
            atomics.update_by_exchange(kind, pointers, data, memory.as_mask(mask, self.block_shape))
        else:
            getattr(atomics, f"atomic_{kind}")(pointers, data, mask, sem="relaxed")

    reduce.__name__ = f"atomic_{kind}"
    return primitive(reduce)


class tensor_descriptor(Record):
    """`shape` holds int32 scalars and `strides` int64 ones. Reads outside `shape` are filled, and writes dropped."""

    runtime_fields = ("base", "shape", "outer_strides")

    def __init__(
        self,
        base: tensor,
        shape: tuple[tensor, ...],
        outer_strides: tuple[tensor, ...],
        block_shape: Shape,
        nan_fill: bool,
    ) -> None:
        self.dtype = pointee(base.dtype)
        self.base, self.shape, self.outer_strides = memory.addressable(base)[0], shape, outer_strides
        self.block_shape, self.nan_fill = block_shape, nan_fill

    @property
    def strides(self) -> tuple[tensor, ...]:
        return (*self.outer_strides, constant(1, dtypes.int64))

    @property
    def block_type(self) -> block_type:
        return block_type(self.dtype, self.block_shape)

    @property
    def type(self) -> tensor_descriptor:
        """A descriptor answers the questions that kernels put to its type."""
        return self

    def __repr__(self) -> str:
        return f"descriptor of {self.block_type}"

    def _starts(self, offsets: Any) -> tuple[Any, ...]:
        return index_scalars(offsets, len(self.block_shape), "the offsets into a descriptor")

    def _window(self, offsets: Any) -> list[tensor]:
        starts = [_coordinate(start, "an offset") for start in self._starts(offsets)]
        return [self.base, *self.shape, *self.strides, *starts]

    def _box(self, starts: tuple[Any, ...], shape: Shape) -> tuple[tensor, tensor | None]:
        *outer, inner = starts
        if isinstance(inner, tensor):
            inner = _aligned(inner, ALIGNMENT // self.dtype.bytes)
        return box(self.base, self.shape, (*self.outer_strides, 1), (*outer, inner), shape, range(len(shape)))

    def _data(self, value: Any, shape: Shape) -> tensor:
        data = memory.stored_as(value, self.dtype)
        require(
            data.shape in ((), shape),
            f"this descriptor stores tiles of shape {list(shape)}, and was given {data}",
            "reshape the value, or change `block_shape`",
        )
        return stretched(data, shape)

    def _rows(self, x_offsets: Any, y_offset: Any) -> tuple[tensor, tensor | None]:
        require(
            len(self.block_shape) == 2 and self.block_shape[0] == 1,
            f"gather and scatter need a descriptor whose block is one row, and this is a {self}",
            "use `block_shape=[1, columns]`",
        )
        require(
            isinstance(x_offsets, tensor) and len(x_offsets.shape) == 1 and x_offsets.dtype.integral,
            f"the rows to gather or scatter must be a vector of integers, and are {describe(x_offsets)}",
        )
        starts = x_offsets[:, None], *index_scalars(y_offset, 1, "the column offset")
        return self._box(starts, static_shape((x_offsets.shape[0], self.block_shape[1])))

    @primitive
    def load(self, offsets: Any) -> tensor:
        """The box whose first element is at `offsets`."""
        fill = self.nan_fill or None
        tile = operation("descriptor_load", *self._window(offsets), shape=self.block_shape, nan_fill=fill)
        return convert(tile, self.dtype)

    @primitive
    def store(self, offsets: Any, value: Any) -> None:
        effect("descriptor_store", *self._window(offsets), self._data(value, self.block_shape), shape=self.block_shape)

    @primitive
    def gather(self, x_offsets: Any, y_offset: Any) -> tensor:
        """The rows at `x_offsets`, each from the column `y_offset` on."""
        pointers, mask = self._rows(x_offsets, y_offset)
        return convert(memory.load(pointers, mask, float("nan") if self.nan_fill else 0), self.dtype)

    @primitive
    def scatter(self, value: Any, x_offsets: Any, y_offset: Any) -> None:
        pointers, mask = self._rows(x_offsets, y_offset)
        memory.store(pointers, self._data(value, pointers.shape), mask)

    atomic_add, atomic_min, atomic_max = _reducer("add"), _reducer("min"), _reducer("max")
    atomic_and, atomic_or, atomic_xor = _reducer("and"), _reducer("or"), _reducer("xor")


def _coordinate(value: Any, role: str) -> tensor:
    """The cast is marked, so that an index into a large tensor can keep its 64 bits."""
    require(
        isinstance(value, tensor) or dtypes.int32.wrap(value) == value,
        f"{role} of a descriptor must fit in int32, and one is the constant {value}",
        "pass it as an argument, or describe the tensor with one more axis",
    )
    return convert(value, dtypes.int32, implicit=True)


def _aligned(value: tensor, multiple: int) -> tensor:
    if constant_of(value.handle) is not None:
        return value
    return operation("hint", value, kind="multiple_of", values=(multiple,))


@primitive
def make_tensor_descriptor(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    """Describe an array. Its last stride is 1; its base and its other strides are multiples of 16 bytes."""
    base = memory.as_pointers(base, "make_tensor_descriptor")
    require(not base.shape, f"the base of a descriptor is one pointer, and this is {base}")
    dtype, block_shape = pointee(base.dtype), static_shape(block_shape)
    rank, per_line = len(block_shape), ALIGNMENT // dtype.bytes
    require(1 <= rank <= 5, f"a descriptor has from 1 to 5 axes, and this one has {rank}")
    require(
        block_shape[-1] >= per_line,
        f"a descriptor's block needs at least 16 bytes in the last dimension, and has {block_shape[-1] * dtype.bytes}",
        f"make the last extent at least {per_line}",
    )
    *outer, last = index_scalars(strides, rank, "`strides`")
    last = constant_of(last.handle) if isinstance(last, tensor) else last
    require(
        last in (1, None),
        f"the last stride of a descriptor must be 1, and is {last}",
        "describe the transposed array, and transpose the tiles",
    )
    require(last == 1, "the last stride of a descriptor must be 1, and is not a constant", "write 1 in its place")
    extents = tuple(_coordinate(extent, "an extent") for extent in index_scalars(shape, rank, "`shape`"))
    steps = tuple(_aligned(convert(stride, dtypes.int64, implicit=True), per_line) for stride in outer)
    nan_fill = memory.fill_value(padding_option, dtype) != 0
    return tensor_descriptor(_aligned(base, ALIGNMENT), extents, steps, block_shape, nan_fill)


@primitive
def load_tensor_descriptor(desc: tensor_descriptor, offsets: Any) -> tensor:
    return desc.load(offsets)


@primitive
def store_tensor_descriptor(desc: tensor_descriptor, offsets: Any, value: Any) -> None:
    desc.store(offsets, value)
