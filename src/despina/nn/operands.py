"""A matrix on its way into a matmul, and the copies of it that the three matmuls of a training step read."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from despina import ops

Operand: TypeAlias = torch.Tensor | ops.QuantizedTensor


class Source(NamedTuple):
    """`matrix`, or its `activation`, or with the `gradient` of that activation, the gradient of `matrix`.

    A quantiser may compute these values in passing, and never store them. They count as `is_measured` if whatever
    made them has left their amax where the quantiser looks for it.
    """

    matrix: torch.Tensor
    activation: ops.Activation | None = None
    gradient: torch.Tensor | None = None
    is_measured: bool = False

    @property
    def section(self) -> int:
        """The columns of `matrix`, or those of its gate."""
        return self.matrix.shape[1] // (2 if self.activation is not None and self.activation.is_gated else 1)

    def values(self) -> torch.Tensor:
        if self.activation is None:
            return self.matrix
        if self.gradient is None:
            return ops.activate(self.matrix, self.activation)
        return ops.activate_backward(self.gradient, self.matrix, self.activation)[0]


class Quantized(NamedTuple):
    """The matrix and its transpose, each quantised along its own last axis, and the sum of the matrix's rows."""

    rowwise: Any
    columnwise: Any
    column_sums: torch.Tensor | None = None


class Quantizer(Protocol):
    def __call__(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None = None) -> Quantized:
        """What is not asked for is None. The column sums are found in FP32, and given in the dtype `sums`."""

    def columnwise_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        """The columnwise copy, of a matrix whose rowwise copy had that `scale`."""


def column_sums(matrix: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor | None:
    return None if dtype is None else matrix.sum(0, dtype=torch.float32).to(dtype)


class Unquantized(NamedTuple):
    """No quantisation."""

    dtype: torch.dtype

    def __call__(self, source: Source, rowwise: bool, columnwise: bool, sums: torch.dtype | None = None) -> Quantized:
        matrix = source.values().to(self.dtype)
        return Quantized(matrix if rowwise else None, matrix.mT if columnwise else None, column_sums(matrix, sums))

    def columnwise_of(self, matrix: torch.Tensor, scale: torch.Tensor | None) -> Operand:
        return matrix.to(self.dtype).mT
