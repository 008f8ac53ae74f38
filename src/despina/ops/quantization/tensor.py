"""A tensor in a low-precision format."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from despina.ops.checks import FLOATS, OperandError, check_choice, check_shape, check_tensor, common_device
from despina.ops.quantization import custom_ops, layouts
from despina.ops.quantization.formats import (
    FOUR_BIT,
    FP8_DTYPES,
    SCALED,
    Parts,
    Scheme,
    as_scheme,
    scale_shape,
    scheme_of,
)
from despina.runtime.helpers import cdiv

_PARTS = ("data", "block_scales", "scale", "zero_points")
_DTYPES = {str(dtype): dtype for dtype in FLOATS}


# Users' pickles hold this module's name, the class's and those of its fields, so none of these may change.
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """An element's value is (code - zero point) * block scale * scale, without the factors that are None.

    A block is `block[0]` rows by `block[1]` elements of the last axis, and the last one of each axis may be partial.
    For a `shape` of [..., R, C], the "plain" layout holds:

    | format    | data                          | block_scales                         | scale              |
    |-----------|-------------------------------|--------------------------------------|--------------------|
    | fp8       | E4M3 or E5M2 [..., R, C]      | None                                 | FP32               |
    | fp8_block | the same                      | FP32 [..., R / block[0], C / 128]    | None               |
    | mxfp8     | the same                      | E8M0 as uint8 [..., R, C / 32]       | None               |
    | mxfp4     | E2M1 in uint8 [..., R, C / 2] | E8M0 as uint8 [..., R, C / 32]       | None               |
    | nvfp4     | the same                      | E4M3 [..., R, C / 16]                | FP32               |
    | int4      | 0 to 15, uint8 [..., R, C / 2]| a float dtype [..., R, C / block[1]] | None               |

    Divisions round up. The even element is a byte's low nibble, and a nibble of padding is zero. `scale` broadcasts to
    [..., R, 1], so it may be one number, one for each matrix or one for each row. `zero_points` are uint8, shaped like
    `block_scales`; an int4 tensor that has none subtracts 8. For "fp8", `block` is (1, 1) and means nothing.

    With `transposed`, the tensor stands for the stored one with its last two axes exchanged. With `follows_device`,
    its layout was chosen by "auto".
    """

    format: str
    stored_shape: tuple[int, ...]
    dtype: torch.dtype
    data: torch.Tensor
    block_scales: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    block: tuple[int, int] = (1, 1)
    layout: str = "plain"
    transposed: bool = False
    follows_device: bool = False

    @staticmethod
    def from_arrays(
        format: str,
        data: torch.Tensor,
        *,
        block_scales: torch.Tensor | None = None,
        scale: torch.Tensor | None = None,
        zero_points: torch.Tensor | None = None,
        shape: Sequence[int] | None = None,
        block: int | Sequence[int] | None = None,
        dtype: torch.dtype = torch.bfloat16,
        layout: str = "plain",
    ) -> QuantizedTensor:
        """Checks a checkpoint's arrays, which are in the plain layout, and puts them in `layout`.

        `shape` is needed only for an odd number of 4-bit columns. `dtype` is what `dequantize` gives.
        """
        check_choice("dtype", dtype, FLOATS)
        data = _as_bytes(data, "float4_e2m1fn_x2")
        element = "e5m2" if getattr(data, "dtype", None) == torch.float8_e5m2 and format not in FOUR_BIT else "e4m3"
        scheme_of(format, symmetric=zero_points is None)
        check_tensor("data", data, (torch.uint8,) if format in FOUR_BIT else tuple(FP8_DTYPES.values()))
        if not data.ndim or (shape is not None and not len(shape)):
            raise OperandError("`data` and `shape` need at least one axis")
        shape = _shape_of(data, format, 0) if shape is None else tuple(shape)
        scheme = scheme_of(format, element=element, block=block, symmetric=zero_points is None, columns=shape[-1])
        given = data, _as_bytes(block_scales, "float8_e8m0fnu"), scale, zero_points
        for name, array, part in zip(_PARTS, given, scheme.parts(shape, dtype)):
            if array is not None and part is None:
                raise OperandError(f"{format!r} has no `{name}`; leave it out")
            if array is None and part is not None and name != "scale":
                raise OperandError(f"{format!r} needs `{name}`, a {part.dtype} tensor of shape {list(part.shape)}")
            if array is not None and part is not None and name != "scale":
                check_tensor(name, array, FLOATS if part.dtype in FLOATS else (part.dtype,))
                check_shape(name, array.shape, part.shape, f"that of {format!r} {list(shape)} in {scheme.stored_block}")
        if format in SCALED:
            scale = data.new_ones((), dtype=torch.float32) if scale is None else checked_scale(scale, shape)[0]
        block_scales = given[1].float() if format == "fp8_block" else given[1]
        parts = [
            None if part is None else part.detach().contiguous() for part in (data, block_scales, scale, zero_points)
        ]
        common_device(**dict(zip(_PARTS, parts)))
        return QuantizedTensor.from_parts(parts, scheme, shape, dtype).in_layout(layout)

    @staticmethod
    def from_parts(parts: Sequence[Any], scheme: Scheme, shape: Sequence[int], dtype: torch.dtype) -> QuantizedTensor:
        """Wraps an operator's four results unchecked, and drops those that the scheme does not have."""
        data, block_scales, scale, zero_points = parts
        return QuantizedTensor(
            scheme.format,
            tuple(shape),
            dtype,
            data,
            None if scheme.format == "fp8" else block_scales,
            scale if scheme.format in SCALED else None,
            None if scheme.symmetric else zero_points,
            scheme.stored_block,
        )

    @staticmethod
    def empty(shape: Sequence[int], scheme: Scheme | str, dtype: torch.dtype, device: torch.device) -> QuantizedTensor:
        """Arrays in the plain layout, for a kernel to fill."""
        scheme = as_scheme(scheme)
        return QuantizedTensor.from_parts(custom_ops.empty_parts(scheme, shape, dtype, device), scheme, shape, dtype)

    @property
    def shape(self) -> torch.Size:
        stored = self.stored_shape
        return torch.Size((*stored[:-2], stored[-1], stored[-2]) if self.transposed else stored)

    @property
    def ndim(self) -> int:
        return len(self.stored_shape)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def parts(self) -> Parts:
        return self.data, self.block_scales, self.scale, self.zero_points

    @property
    def nbytes(self) -> int:
        return sum([part.numel() * part.element_size() for part in self.parts if part is not None])

    @property
    def mT(self) -> QuantizedTensor:
        if self.ndim < 2:
            raise OperandError(f"only a matrix has a transpose, and this tensor has shape {list(self.shape)}")
        return self._with(self.parts, self.stored_shape, self.layout, not self.transposed, self.follows_device)

    def __repr__(self) -> str:
        kind = f"{self.format}, e5m2" if self.data.dtype == torch.float8_e5m2 else self.format
        order = self.layout + (", transposed" if self.transposed else "")
        return f"QuantizedTensor({kind}, {list(self.shape)}, {self.dtype}, {self.device}, {order})"

    def _with(
        self, parts: Sequence[Any], shape: Sequence[int], layout: str, transposed: bool, follows_device: bool = False
    ) -> QuantizedTensor:
        data, block_scales, scale, zero_points = parts
        order = self.block, layout, transposed, follows_device
        return QuantizedTensor(self.format, tuple(shape), self.dtype, data, block_scales, scale, zero_points, *order)

    def in_layout(self, layout: str) -> QuantizedTensor:
        """The same values in another order. "auto" is the one that this device multiplies fastest as a weight."""
        check_choice("layout", layout, ("auto", *layouts.LAYOUTS))
        described = self.format, self.stored_shape, self.block
        follows_device = layout == "auto"
        if follows_device:
            layout = layouts.preferred_layout(*described, self.device) if self.ndim > 1 else "plain"
        if layout == self.layout and follows_device == self.follows_device:
            return self
        arrays = layouts.Arrays(self.data, self.block_scales, self.zero_points, self.scale)
        if layout != self.layout:
            arrays = layouts.arranged(layouts.restored(arrays, self.layout, *described), layout, *described)
        parts = arrays.data, arrays.block_scales, arrays.scale, arrays.zero_points
        return self._with(parts, self.stored_shape, layout, self.transposed, follows_device)

    @property
    def chosen_layout(self) -> str:
        return "auto" if self.follows_device else self.layout

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> QuantizedTensor:
        """The same values on another device. A layout that was chosen by "auto" is chosen again there."""
        if isinstance(device, torch.dtype):
            raise OperandError(f"`to` takes a device; for values of dtype {device}, call `dequantize({device})`")
        # The host must not rearrange arrays that are still arriving.
        non_blocking = non_blocking and not (self.follows_device and self.device.type != "cpu")
        parts = [None if part is None else part.to(device, non_blocking=non_blocking) for part in self.parts]
        return self._with(parts, self.stored_shape, self.layout, self.transposed).in_layout(self.chosen_layout)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values, computed in FP32 and rounded to `dtype`, which by default is that of the original."""
        dtype = self.dtype if dtype is None else dtype
        check_choice("dtype", dtype, (*FLOATS, torch.float64))
        parts, wide = self.in_layout("plain").parts, dtype == torch.float64
        values = custom_ops.dequantize(
            *parts, self.format, self.block, self.stored_shape[-1], torch.float32 if wide else dtype
        )
        values = values.double() if wide else values
        return values.mT if self.transposed else values

    def __getitem__(self, index: Any) -> QuantizedTensor:
        """Indexes the first axis, with an integer, a slice or a tensor of indices. The last axis is never indexed."""
        if isinstance(index, tuple) or index is None or index is Ellipsis or getattr(index, "ndim", 0) > 1:
            raise OperandError("a quantised tensor takes one integer, slice or vector of indices, for its first axis")
        if self.ndim < (3 if self.transposed else 2):
            raise OperandError("this would index the axis that the blocks run along; dequantise the tensor first")
        plain, height = self.in_layout("plain"), self.block[0] if self.ndim == 2 else 1
        parts: list[Any] = [_indexed(plain.data, index)]
        blocks = index if height == 1 else _block_rows(index, self.stored_shape[0], height)
        for part in plain.spread_parts()[1:]:
            has_rows = part is not None and part.ndim > 0
            parts.append(_indexed(part, blocks) if has_rows else part)
        chosen = self._with(parts, (*parts[0].shape[:-1], self.stored_shape[-1]), "plain", self.transposed)
        return chosen.in_layout(self.chosen_layout) if chosen.ndim > 1 else chosen

    def spread_parts(self) -> Parts:
        """`parts`, where a scale that is not one number has every leading axis in full."""
        scale = self.scale
        if scale is not None:
            scale, per = checked_scale(scale, self.stored_shape)
            scale = scale.expand(scale_shape(self.stored_shape, per))
        return self.data, self.block_scales, scale, self.zero_points

    def flatten(self) -> tuple[list[torch.Tensor | None], str]:
        """The arguments of a custom operator: four tensors or None, and a descriptor.

        A plain tensor's shape follows from its data, so its descriptor serves any number of rows under `torch.compile`.
        """
        if self.layout != "plain":
            extents = "x".join([f"{operator.index(extent)}" for extent in self.stored_shape])
        else:
            extents = "odd" if self.format in FOUR_BIT and self.stored_shape[-1] % 2 == 1 else "even"
        block = f"{operator.index(self.block[0])},{operator.index(self.block[1])}"
        order = f"{self.layout},{'mT' if self.transposed else ''}"
        return list(self.parts), f"{self.format},{self.dtype},{block},{order},{extents}"

    @staticmethod
    def unflatten(parts: Sequence[Any], descriptor: str) -> QuantizedTensor:
        format, dtype, height, width, layout, transposed, extents = descriptor.split(",")
        data, block_scales, scale, zero_points = parts
        if layout == "plain":
            # A pytree's leaves may be anything.
            shape = _shape_of(data, format, int(extents == "odd")) if isinstance(data, torch.Tensor) else ()
        else:
            shape = tuple([int(extent) for extent in extents.split("x")])
        block = int(height), int(width)
        return QuantizedTensor(
            format, shape, _DTYPES[dtype], data, block_scales, scale, zero_points, block, layout, transposed == "mT"
        )


def flatten_operand(operand: torch.Tensor | QuantizedTensor) -> tuple[list[torch.Tensor | None], str]:
    """`QuantizedTensor.flatten`, also for a dense tensor, whose descriptor is empty."""
    return operand.flatten() if isinstance(operand, QuantizedTensor) else ([operand, None, None, None], "")


def unflatten_operand(parts: Sequence[Any], descriptor: str) -> torch.Tensor | QuantizedTensor:
    return QuantizedTensor.unflatten(parts, descriptor) if descriptor else parts[0]


def checked_scale(scale: torch.Tensor, shape: Sequence[int]) -> tuple[torch.Tensor, str]:
    """An FP32 scale that broadcasts to [..., R, 1], and whether it is per "tensor", "matrix" or "row"."""
    check_tensor("scale", scale)
    if scale.numel() == 1:
        return scale.float().reshape(()), "tensor"
    wanted = (*shape[:-1], 1)
    if scale.ndim > len(wanted) or any(
        [got != 1 and got != size for got, size in zip(scale.shape[::-1], wanted[::-1])]
    ):
        raise OperandError(
            f"`scale` has shape {list(scale.shape)}, and must broadcast to [..., rows, 1], here {list(wanted)}"
        )
    return scale.float(), "matrix" if scale.shape[-2] == 1 else "row"


def _indexed(part: torch.Tensor, index: Any) -> torch.Tensor:
    return bytewise(lambda arrays: arrays[0][index].contiguous(), [part])


def bytewise(function: Callable[[list[torch.Tensor]], torch.Tensor], arrays: Sequence[torch.Tensor]) -> torch.Tensor:
    """Applies a function that only moves elements. Not every PyTorch can do so for FP8."""
    if arrays[0].element_size() > 1:
        return function(list(arrays))
    return function([array.view(torch.uint8) for array in arrays]).view(arrays[0].dtype)


def _block_rows(index: Any, rows: int, height: int) -> slice:
    start, stop, step = index.indices(rows) if isinstance(index, slice) else (0, 0, 0)
    if step != 1 or start % height:
        raise OperandError(f"{height} rows share each scale, so take a slice that starts at a multiple of {height}")
    return slice(start // height, cdiv(stop, height) if stop > start else 0)


def _shape_of(data: torch.Tensor, format: str, padding: int) -> tuple[int, ...]:
    return (*data.shape[:-1], 2 * data.shape[-1] - padding) if format in FOUR_BIT else tuple(data.shape)


def _as_bytes(array: Any, dtype_name: str) -> Any:
    """Recent releases of PyTorch have dtypes of their own for packed E2M1 and for E8M0."""
    return array.view(torch.uint8) if str(getattr(array, "dtype", "")) == f"torch.{dtype_name}" else array


def _children(tensor: QuantizedTensor) -> tuple[list[tuple[Any, torch.Tensor]], Any]:
    parts, descriptor = tensor.flatten()
    present = [(name, part) for name, part in zip(_PARTS, parts) if part is not None]
    return [(pytree.GetAttrKey(name), part) for name, part in present], [descriptor, *[name for name, _ in present]]


def _leaves(tensor: QuantizedTensor) -> tuple[list[torch.Tensor], Any]:
    children, context = _children(tensor)
    return [part for _, part in children], context


def _from_leaves(leaves: Any, context: Any) -> QuantizedTensor:
    descriptor, *names = context
    present = dict(zip(names, leaves))
    return QuantizedTensor.unflatten([present.get(name) for name in _PARTS], descriptor)


pytree.register_pytree_node(
    QuantizedTensor,
    _leaves,
    _from_leaves,
    serialized_type_name="despina.ops.QuantizedTensor.v1",
    flatten_with_keys_fn=_children,
)
