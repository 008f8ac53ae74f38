"""The pointers and the mask of a box in a strided array, in the form that address analysis recognises."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from despina.core import dtypes
from despina.core.errors import CompilationError
from despina.language.arithmetic import wider_integer
from despina.language.context import require
from despina.language.conversions import as_tensor, convert
from despina.language.shapes import item, positions, stretched
from despina.language.values import Shape, as_tuple, describe, known, tensor


def index_scalars(values: Any, rank: int, role: str) -> tuple[Any, ...]:
    """One integer for each axis: a Python integer, or a signed scalar of 32 or 64 bits."""
    entries = known(as_tuple(values))
    require(len(entries) == rank, f"{role} needs {rank} entries, one for each axis, and has {len(entries)}")
    return tuple(_index_scalar(entry, role) for entry in entries)


def _index_scalar(value: Any, role: str) -> Any:
    if isinstance(value, int):
        return int(value)
    if not isinstance(value, tensor) or not value.dtype.is_int() or value.numel != 1:
        raise CompilationError(f"each entry of {role} must be an integer scalar, and one is {describe(value)}")
    width = wider_integer(value.dtype, dtypes.int32).bits
    return convert(item(value), dtypes.integer_type(width, signed=True), implicit=True)


def box(
    base: tensor,
    extents: Sequence[Any],
    strides: Sequence[Any],
    starts: Sequence[Any],
    shape: Shape,
    checked: Collection[int],
) -> tuple[tensor, tensor | None]:
    """The mask covers the `checked` axes. A start that is a tile lists the positions along its axis."""
    pointers, mask = base, None
    for axis, (extent, stride, start) in enumerate(zip(extents, strides, starts)):
        listed = isinstance(start, tensor) and start.shape
        position = start if listed else start + positions(shape[axis], axis, len(shape))
        contiguous = isinstance(stride, int) and stride == 1
        pointers = pointers + (position if contiguous else convert(position, dtypes.int64, implicit=True) * stride)
        if axis in checked:
            inside = position < as_tensor(extent)
            if not isinstance(start, int) or start < 0:
                inside = inside & (position >= 0)
            mask = inside if mask is None else mask & inside
    return stretched(pointers, shape), mask
