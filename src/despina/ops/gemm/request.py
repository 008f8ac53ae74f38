"""One call of `matmul`: its arguments, and the shape of its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from despina.ops.checks import OperandError
from despina.ops.quantization.formats import Scheme
from despina.ops.quantization.tensor import QuantizedTensor
from despina.ops.rowwise.activation import Activation

Matrix: TypeAlias = torch.Tensor | QuantizedTensor
Constraints = tuple[tuple[str, int], ...]


class Request(NamedTuple):
    """The fields are the arguments of `matmul`, with its defaults filled in."""

    a: Matrix
    b: Matrix
    out_dtype: torch.dtype
    bias: torch.Tensor | None = None
    ragged_m: torch.Tensor | None = None
    ragged_k: torch.Tensor | None = None
    gather: torch.Tensor | None = None
    scatter: torch.Tensor | None = None
    gammas: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    out_rows: int | None = None
    activation: Activation | None = None
    epilogue: Any = None
    epilogue_args: Sequence[torch.Tensor] = ()
    fast_accumulation: bool = False
    constraints: Constraints = ()
    # The 4-bit `b` is rounded to FP8, which `a` already is.
    rounds_b: bool = False
    # Set only where the kernel itself quantises the result.
    out_scheme: Scheme | None = None

    @property
    def rows(self) -> int:
        """Of one matrix of the product, before any scatter."""
        if self.gather is not None:
            return self.gather.shape[0]
        return self.a.shape[-2] if self.a.ndim > 1 else 1

    @property
    def has_indices(self) -> bool:
        return not (self.ragged_m is None and self.ragged_k is None and self.gather is None and self.scatter is None)

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading axes of the result."""
        if self.ragged_k is not None:
            return (self.ragged_k.shape[0] - 1,)
        if self.ragged_m is not None:
            return ()
        return tuple(self.a.shape[:-2]) if self.b.ndim == 2 else _broadcast(self.a.shape[:-2], self.b.shape[:-2])

    @property
    def out_shape(self) -> tuple[int, ...]:
        gated = self.activation is not None and self.activation.is_gated
        rows = (self.rows if self.out_rows is None else self.out_rows,) if self.a.ndim > 1 else ()
        return *self.batch, *rows, self.b.shape[-1] // 2 if gated else self.b.shape[-1]

    @property
    def vectors(self) -> dict[str, torch.Tensor | None]:
        """The optional tensors."""
        return {
            "bias": self.bias,
            "ragged_m": self.ragged_m,
            "ragged_k": self.ragged_k,
            "gather": self.gather,
            "scatter": self.scatter,
            "gammas": self.gammas,
            "residual": self.residual,
        }


def _broadcast(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    length = max(len(left), len(right))
    pairs = list(zip(*[(1,) * (length - len(shape)) + tuple(shape) for shape in (left, right)]))
    if any([one != other and one != 1 and other != 1 for one, other in pairs]):
        raise OperandError(f"the leading axes of `a` and `b` are {list(left)} and {list(right)}, and do not broadcast")
    return tuple([other if one == 1 else one for one, other in pairs])
