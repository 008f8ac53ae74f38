"""`triton.tools.mxfp`: the 4-bit elements and 8-bit scales of the microscaling formats, as PyTorch tensors of codes."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS, _E8M0_NAN = 127, 255


class _Codes:
    """`data` has one uint8 code for each element. Give floats to encode, or a `size` and then call `random`."""

    def __init__(self, data: Any = None, size: Any = None, device: Any = None) -> None:
        if data is None and size is None:
            raise ValueError(f"{type(self).__name__} needs either data or a size")
        self.device = device if data is None else data.device
        if data is None:
            self.size = size if isinstance(size, tuple) else (size,)
        else:
            self.size, self.data = tuple(data.shape), self._from_float(data)

    def _from_float(self, values: Any) -> Any:
        raise NotImplementedError

    def _values(self) -> list[float]:
        """The value of each code."""
        raise NotImplementedError

    def _draw(self, low: int, high: int) -> Any:
        return torch.randint(low, high, self.size, dtype=torch.uint8, device=self.device)

    def to(self, dtype: Any) -> Any:
        return torch.tensor(self._values(), dtype=dtype, device=self.data.device)[self.data.long()]


class MXFP4Tensor(_Codes):
    """E2M1. Encoding rounds to nearest even, and takes infinity and NaN to the largest magnitude."""

    def random(self) -> MXFP4Tensor:
        sign, exponent, mantissa = self._draw(0, 2), self._draw(0, 4), self._draw(0, 2)
        self.data = sign * 8 + exponent * 2 + mantissa
        return self

    def _values(self) -> list[float]:
        return [sign * magnitude for sign in (1, -1) for magnitude in _E2M1_MAGNITUDES]

    def _from_float(self, values: Any) -> Any:
        magnitudes = values.abs().nan_to_num(nan=math.inf)
        codes = torch.signbit(values).to(torch.uint8) * 8
        for code, (below, above) in enumerate(itertools.pairwise(_E2M1_MAGNITUDES)):
            middle = (below + above) / 2
            codes += magnitudes >= middle if code % 2 else magnitudes > middle
        return codes

    def to_packed_tensor(self, dim: int) -> Any:
        """Two neighbours along `dim` in each byte, the first in the low half."""
        rank = self.data.dim()
        assert -rank <= dim < rank, f"a tensor of rank {rank} cannot be packed along the dimension {dim}"
        codes = self.data.movedim(dim, -1)
        codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
        return (codes[..., 0::2] + codes[..., 1::2] * 16).movedim(-1, dim).contiguous()

    def unpack_packed_tensor(self, packed_tensor: Any, dim: int, original_shape: Any) -> Any:
        packed = packed_tensor.to(torch.uint8).movedim(dim, -1)
        codes = torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2)
        return codes[..., : original_shape[dim]].movedim(-1, dim).contiguous()


class MXScaleTensor(_Codes):
    """E8M0. Encoding rounds down to a power of two, and gives NaN for whatever is not positive and finite."""

    def random(self, low: float | None = None, high: float | None = None) -> MXScaleTensor:
        def code(bound: float) -> int:
            return min(max(int(math.log2(bound)) + _E8M0_BIAS, 0), _E8M0_NAN - 1)

        self.data = self._draw(0 if low is None else code(low), _E8M0_NAN if high is None else code(high) + 1)
        return self

    def _values(self) -> list[float]:
        return [2.0 ** (code - _E8M0_BIAS) for code in range(_E8M0_NAN)] + [math.nan]

    def _from_float(self, values: Any) -> Any:
        codes = (torch.frexp(values).exponent - 1 + _E8M0_BIAS).clamp(0, _E8M0_NAN - 1)
        return torch.where(values.isfinite() & (values > 0), codes, _E8M0_NAN).to(torch.uint8)
