"""For each 4-bit format: the scales that a block may take, and the values that its codes stand for.

A matrix is transposed here, as [matrices, in, out], so that one input's weights lie together.
"""

from __future__ import annotations

import abc

import torch

from despina.models.weights import Scheme
from despina.ops import QuantizedTensor
from despina.ops.quantization.formats import MIN_E4M3, MIN_NORMAL

_EXPONENT = 0x7F800000
_MAX_E2M1, _MAX_E4M3, _MAX_E4M3_CODE = 6.0, 448.0, 0x7E


class Grid(abc.ABC):
    """`width` inputs share a scale."""

    width: int

    def __init__(self, scheme: Scheme, weights: torch.Tensor) -> None:
        self.format, self.dtype = scheme.format, weights.dtype

    @abc.abstractmethod
    def candidates(self, amax: torch.Tensor) -> list[torch.Tensor]:
        """FP32 scales that the format holds exactly, for blocks with these largest magnitudes."""

    @abc.abstractmethod
    def nearest(self, quotients: torch.Tensor) -> torch.Tensor:
        """The values of the nearest codes."""

    @abc.abstractmethod
    def codes(self, values: torch.Tensor) -> torch.Tensor:
        """Of what `nearest` gave, one to a byte."""

    @abc.abstractmethod
    def stored(self, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        """A `QuantizedTensor`'s arrays of scales, from the chosen ones as [matrices, out, blocks]."""

    def packed(self, codes: torch.Tensor, scales: torch.Tensor) -> QuantizedTensor:
        data = (codes[:, 0::2] | codes[:, 1::2] << 4).mT
        arrays = self.stored(scales.mT.contiguous())
        return QuantizedTensor.from_arrays(self.format, data, block=(1, self.width), dtype=self.dtype, **arrays)


class _E2M1(Grid):
    def nearest(self, quotients: torch.Tensor) -> torch.Tensor:
        """Adding a number whose last place is the step at this magnitude, and taking it away, rounds to that step."""
        clamped = quotients.clamp(-_MAX_E2M1, _MAX_E2M1)
        binade = (clamped.view(torch.int32) & _EXPONENT).view(torch.float32).clamp_(min=1)
        return clamped.add_(binade, alpha=1.5 * 2**22).sub_(binade, alpha=1.5 * 2**22)

    def codes(self, values: torch.Tensor) -> torch.Tensor:
        """This many times smaller, a value's code is FP16's sign, lowest exponent bits and highest mantissa bit."""
        bits = (values * 2.0**-14).half().view(torch.int16)
        return (bits >> 9 & 7 | bits >> 12 & 8).to(torch.uint8)


class _Nvfp4(_E2M1):
    width = 16
    # Steps of E4M3 from the scale that maps a block's largest value to 6. These map it to between 6.5 and 4.
    _STEPS = (0, -1, 1, 2, 3, 4, 5)

    def __init__(self, scheme: Scheme, weights: torch.Tensor) -> None:
        super().__init__(scheme, weights)
        amax = weights.abs().amax((1, 2), keepdim=True).float()
        self.outer = (amax / (_MAX_E2M1 * _MAX_E4M3)).clamp(min=MIN_NORMAL / MIN_E4M3).masked_fill(amax == 0, 1)

    def candidates(self, amax: torch.Tensor) -> list[torch.Tensor]:
        wanted = (amax / (_MAX_E2M1 * self.outer)).clamp(MIN_E4M3, _MAX_E4M3)
        usual = wanted.to(torch.float8_e4m3fn).view(torch.int8).int()
        values = (
            torch.arange(_MAX_E4M3_CODE + 1, dtype=torch.uint8, device=amax.device).view(torch.float8_e4m3fn).float()
        )
        return [values[(usual + step).clamp_(1, _MAX_E4M3_CODE)] * self.outer for step in self._STEPS]

    def stored(self, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        inner = (scales / self.outer).clamp(max=_MAX_E4M3)
        return {"block_scales": inner.to(torch.float8_e4m3fn), "scale": self.outer}


class _Mxfp4(_E2M1):
    width = 32

    def candidates(self, amax: torch.Tensor) -> list[torch.Tensor]:
        """The powers of two on either side of the scale that would map the largest value to 6."""
        below = ((amax / _MAX_E2M1).view(torch.int32) & _EXPONENT).view(torch.float32).clamp_(min=MIN_NORMAL)
        return [2 * below, below]

    def stored(self, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"block_scales": (scales.view(torch.int32) >> 23).to(torch.uint8)}


class _Int4(Grid):
    # The codes that a block's largest value is mapped to. Beyond 7 or -8 it is clipped, for a finer step.
    _TOPS = (7.5, 7.0, 8.0, 8.5, 9.2, 10.0, 11.0)

    def __init__(self, scheme: Scheme, weights: torch.Tensor) -> None:
        super().__init__(scheme, weights)
        self.width = scheme.group_size

    def candidates(self, amax: torch.Tensor) -> list[torch.Tensor]:
        least = 2.0**-24 if self.dtype == torch.float16 else MIN_NORMAL
        return [(amax / top).clamp_(min=least).to(self.dtype).float() for top in self._TOPS]

    def nearest(self, quotients: torch.Tensor) -> torch.Tensor:
        return quotients.round().clamp_(-8, 7)

    def codes(self, values: torch.Tensor) -> torch.Tensor:
        return (values + 8).to(torch.uint8)

    def stored(self, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"block_scales": scales.to(self.dtype)}


GRIDS: dict[str, type[Grid]] = {"nvfp4": _Nvfp4, "mxfp4": _Mxfp4, "int4": _Int4}
