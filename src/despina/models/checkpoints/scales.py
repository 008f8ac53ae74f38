"""Scales that no quantiser writes, and so mean a damaged or misread checkpoint."""

from __future__ import annotations

import dataclasses

import torch

from despina.ops import QuantizedTensor

_E8M0_NAN = 0xFF


def why_impossible(weight: QuantizedTensor) -> str | None:
    for field, noun in (("scale", "scale"), ("block_scales", "block scale")):
        if (stored := getattr(weight, field)) is not None and (fault := _fault_of(weight, field, stored)):
            return f"a {noun} that is {fault}"
    return None


def _fault_of(weight: QuantizedTensor, field: str, stored: torch.Tensor) -> str | None:
    if stored.dtype == torch.uint8:
        return "NaN" if (stored == _E8M0_NAN).any() else None
    scales = stored.float()
    if not scales.isfinite().all():
        return "NaN" if scales.isnan().any() else "infinite"
    # AutoRound gives an INT4 group's scale a sign, so that the largest value gets the code -8.
    if weight.format != "int4" and (scales < 0).any():
        return "negative"
    zeros = scales == 0
    # A scale in 8 or 16 bits may round to zero in a block of tiny weights, but not in every block.
    may_underflow = field == "block_scales" and weight.format in ("nvfp4", "int4")
    if zeros.all() if may_underflow else zeros.any():
        # Some writers give a block of zeros the scale zero, which is right.
        erased = dataclasses.replace(weight, **{field: zeros.float().to(stored.dtype)})
        if erased.dequantize(torch.float32).any():
            return "zero where the codes are not"
    return None
