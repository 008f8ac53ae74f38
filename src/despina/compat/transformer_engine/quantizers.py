"""TransformerEngine's quantisers, which turn a tensor into a `QuantizedWeight`."""

from __future__ import annotations

import enum
from typing import Any

import torch

from despina import ops
from despina.nn.arguments import refuse
from despina.nn.quantized_weight import Encoding, QuantizedWeight, dense
from despina.ops.checks import check_choice


class DType(enum.IntEnum):
    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


TE_DType = {
    torch.uint8: DType.kByte,
    torch.int32: DType.kInt32,
    torch.float32: DType.kFloat32,
    torch.float16: DType.kFloat16,
    torch.bfloat16: DType.kBFloat16,
    torch.float8_e4m3fn: DType.kFloat8E4M3,
    torch.float8_e5m2: DType.kFloat8E5M2,
}
_ELEMENTS = {DType.kFloat8E4M3: "e4m3", DType.kFloat8E5M2: "e5m2"}


class Quantizer:
    """Only the rowwise copy is made. A matmul that needs the other makes it from that one."""

    def __init__(self, fp8_dtype: DType, format: str, rowwise: bool, **options: Any) -> None:
        refuse(type(self).__name__, rowwise=not rowwise)
        check_choice("fp8_dtype", fp8_dtype, _ELEMENTS)
        self.dtype, self.encoding = fp8_dtype, Encoding(format, {"element": _ELEMENTS[fp8_dtype], **options})

    def _encode(self, tensor: torch.Tensor) -> ops.QuantizedTensor:
        return self.encoding.encode(tensor)

    def quantize(self, tensor: torch.Tensor) -> QuantizedWeight:
        return _StraightThrough.apply(dense(tensor), self)

    __call__ = quantize


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, quantizer: Quantizer) -> QuantizedWeight:
        return QuantizedWeight.holding(quantizer._encode(tensor), quantizer.encoding)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return gradient, None


class Float8Quantizer(Quantizer):
    """Multiplies by the given `scale`, and raises `amax` to the tensor's."""

    def __init__(
        self,
        scale: torch.Tensor,
        amax: torch.Tensor,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(fp8_dtype, "fp8", rowwise, power_of_two=False)
        self.scale, self.amax = scale, amax

    def _encode(self, tensor: torch.Tensor) -> ops.QuantizedTensor:
        scales = {"scale": 1 / self.scale, "amax": self.amax.view(())}
        return ops.quantize(tensor, "fp8", layout="plain", **scales, **self.encoding.options)


class Float8CurrentScalingQuantizer(Quantizer):
    def __init__(
        self,
        fp8_dtype: DType,
        device: Any = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        refuse(type(self).__name__, with_amax_reduction=with_amax_reduction, amax_epsilon=amax_epsilon or None)
        super().__init__(fp8_dtype, "fp8", rowwise, power_of_two=force_pow_2_scales)


class Float8BlockQuantizer(Quantizer):
    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        refuse(type(self).__name__, amax_epsilon=amax_epsilon or None)
        check_choice("block_scaling_dim", block_scaling_dim, (1, 2))
        block = (128 if block_scaling_dim == 2 else 1, 128)
        super().__init__(fp8_dtype, "fp8_block", rowwise, block=block, power_of_two=force_pow_2_scales)


class MXFP8Quantizer(Quantizer):
    def __init__(
        self, fp8_dtype: DType, *, rowwise: bool = True, columnwise: bool = True, with_2d_quantization: bool = False
    ) -> None:
        super().__init__(fp8_dtype, "mxfp8", rowwise, block=(32 if with_2d_quantization else 1, 32))
