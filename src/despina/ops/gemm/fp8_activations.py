"""What `activation_format="fp8"` makes of a product."""

from __future__ import annotations

import torch

from despina.ops.checks import OperandError, check_choice
from despina.ops.gemm.request import Request
from despina.ops.quantization import QuantizedTensor, quantize
from despina.ops.quantization.formats import FOUR_BIT

_FP8_FORMATS = ("fp8", "fp8_block")
_WEIGHT_FORMATS = (*_FP8_FORMATS, *FOUR_BIT)


def in_fp8(request: Request, names: tuple[str, str], format: str | None, scale: torch.Tensor | float | None) -> Request:
    """The product with its activations in FP8. `names` are those that the caller knows the operands by."""
    a, b, (a_name, b_name) = request.a, request.b, names
    if format is None:
        raise OperandError('`activation_scale` is given without an `activation_format`; add "fp8", or leave it out')
    check_choice("activation_format", format, ("fp8",))
    if not isinstance(b, QuantizedTensor) or b.format not in _WEIGHT_FORMATS:
        raise OperandError(
            f"`{b_name}` is {b.format if isinstance(b, QuantizedTensor) else 'dense'}, and FP8 activations need a "
            f"weight in one of {_WEIGHT_FORMATS}; quantise it so, or leave `activation_format` out"
        )
    if not b.transposed or request.ragged_k is not None:
        raise OperandError(
            f"with FP8 activations, `{b_name}` must have been quantised as [N, K] and be summed over all of K; "
            "leave `activation_format` out"
        )
    if isinstance(a, QuantizedTensor):
        if a.format not in _FP8_FORMATS or a.transposed or scale is not None:
            raise OperandError(
                f"`{a_name}` is already {a!r}; with `activation_format`, give it dense, or in one of {_FP8_FORMATS} "
                "along K and with no `activation_scale`"
            )
    elif scale is not None:
        if isinstance(scale, torch.Tensor) and scale.numel() != 1:
            raise OperandError(f"`activation_scale` has shape {list(scale.shape)}, and must hold one number")
        a = quantize(a, "fp8", scale=scale, layout="plain")
    elif b.format == "fp8_block":
        a = quantize(a, "fp8_block", block=(1, 128), layout="plain")
    else:
        a = quantize(a, "fp8", per="row", layout="plain")
    return request._replace(a=a, rounds_b=b.format in FOUR_BIT)
