"""`LayerNorm` and `RMSNorm`, alone and in front of a matmul."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from despina import ops
from despina.nn import parallel
from despina.nn.arguments import check_count, refuse
from despina.nn.chain import Norm
from despina.nn.layer import Device, Layer, in_compute_dtype
from despina.ops import OperandError
from despina.ops.checks import check_choice, check_tensor

NORMALIZATIONS = ("LayerNorm", "RMSNorm")


def declare_norm(layer: Layer, prefix: str, shape: tuple[int, ...], normalization: str, zero_centered: bool) -> None:
    check_choice("normalization", normalization, NORMALIZATIONS)
    layer._declare(f"{prefix}weight", shape, torch.nn.init.zeros_ if zero_centered else torch.nn.init.ones_)
    if normalization == "LayerNorm":
        layer._declare(f"{prefix}bias", shape, torch.nn.init.zeros_)
    else:
        layer.register_parameter(f"{prefix}bias", None)


class _Norm(Layer):
    _normalization: str

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: Any = 0,
    ) -> None:
        refuse(self._normalization, sm_margin=sm_margin or None)
        given = hidden_size if normalized_shape is None else normalized_shape
        if given is None or None not in (normalized_shape, hidden_size):
            raise OperandError("give either `normalized_shape` or its earlier name, `hidden_size`")
        if None not in (dtype, params_dtype):
            raise OperandError("give either `dtype` or its earlier name, `params_dtype`")
        super().__init__((0, 0), dtype or params_dtype, device)
        self.normalized_shape = tuple(given) if isinstance(given, Iterable) else (given,)
        for length in self.normalized_shape or (0,):
            check_count("normalized_shape", length)
        self.eps, self.zero_centered_gamma, self.sequence_parallel = eps, zero_centered_gamma, bool(sequence_parallel)
        declare_norm(self, "", self.normalized_shape, self._normalization, zero_centered_gamma)

    def forward(self, inp: torch.Tensor) -> torch.Tensor:
        check_tensor("inp", inp)
        axes = len(self.normalized_shape)
        if tuple(inp.shape[-axes:]) != self.normalized_shape:
            wanted = ", ".join(str(length) for length in self.normalized_shape)
            raise OperandError(
                f"`inp` has shape {list(inp.shape)}, and this {self._normalization} takes [..., {wanted}]"
            )
        x = in_compute_dtype(inp).reshape(*inp.shape[:-axes], math.prod(self.normalized_shape))
        weight, bias = self._whole(self.weight), None if self.bias is None else self._whole(self.bias)
        return Norm(weight, bias, self.eps, self.zero_centered_gamma)(x).view(inp.shape)

    def _whole(self, parameter: torch.Tensor) -> torch.Tensor:
        """A norm of heads has a group. Each rank applies it to other heads, so its gradient is a sum over the ranks."""
        return parallel.enter_columns(parameter.flatten(), self._group(), sequence_parallel=False)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """Over the last axes. With `zero_centered_gamma`, the gain is `1 + weight`."""

    _normalization = "LayerNorm"


class RMSNorm(_Norm):
    """Over the last axes. With `zero_centered_gamma`, the gain is `1 + weight`."""

    _normalization = "RMSNorm"


class L2Normalization(torch.nn.Module):
    """RMSNorm with no gain."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, inp: torch.Tensor) -> torch.Tensor:
        return ops.rms_norm(inp, None, self.eps)
