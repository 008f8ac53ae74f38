"""Tensor descriptors that are made on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from despina.runtime.arguments.arrays import as_array, element_type, geometry
from despina.runtime.errors import ArgumentError

_LARGEST_RANK = 5
_ALIGNMENT = 16
# PyTorch traces with tensors of these classes, which have no address.
_TRACING_TENSORS = ("FakeTensor", "FunctionalTensor")


class DescriptorError(ArgumentError, AssertionError):
    """A tensor descriptor breaks a rule of the tensor memory accelerator."""


@dataclass
class TensorDescriptor:
    """An array that a kernel reads and writes in blocks. Strides count elements; `padding` is "zero" or "nan"."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    def __post_init__(self) -> None:
        problem = self._problem()
        if problem:
            raise DescriptorError(
                f"{problem}; this descriptor has shape {list(self.shape)}, strides {list(self.strides)} "
                f"and block shape {list(self.block_shape)}"
            )

    def _problem(self) -> str:
        rank = len(self.shape)
        if not 1 <= rank <= _LARGEST_RANK or len(self.strides) != rank or len(self.block_shape) != rank:
            return f"a descriptor's shape, strides and block shape need one rank, from 1 to {_LARGEST_RANK}"
        if type(self.base).__name__ in _TRACING_TENSORS:
            address, dtype = 0, element_type(self.base.dtype)
        elif array := as_array(self.base):
            address, dtype = array.address, array.dtype
        else:
            return f"a descriptor's base must be an array, not {type(self.base).__name__}"
        if address % _ALIGNMENT:
            return f"base must be 16-byte aligned, and is at {address:#x}: copy the tensor, or slice it elsewhere"
        if self.strides[-1] != 1:
            return "the last dimension must be contiguous: call `.contiguous()`, or describe the transposed tensor"
        if any(stride * dtype.bytes % _ALIGNMENT for stride in self.strides[:-1]):
            return f"strides must be 16-byte aligned: pad rows to a multiple of {_ALIGNMENT // dtype.bytes} elements"
        if any(extent <= 0 for extent in self.shape):
            return "every extent must be positive: skip the launch for an empty tensor"
        if any(extent <= 0 or extent & (extent - 1) for extent in self.block_shape):
            return "every extent of the block must be a power of 2"
        if self.padding != "zero" and (self.padding != "nan" or dtype.kind != "float"):
            return f'padding must be "zero", or "nan" for floating point tensors, not {self.padding!r} for {dtype}'
        if self.round_f32_to_tf32:
            return "round_f32_to_tf32 is not supported: leave it out, and `tl.dot` truncates its operands to TF32"
        return ""

    @staticmethod
    def from_tensor(
        tensor: Any, block_shape: Sequence[int], padding: str = "zero", round_f32_to_tf32: bool = False
    ) -> TensorDescriptor:
        layout = geometry(tensor)
        if layout is None:
            raise DescriptorError(f"{type(tensor).__name__} tells no shape; give one to TensorDescriptor(...) yourself")
        return TensorDescriptor(tensor, *layout, block_shape, padding, round_f32_to_tf32)
