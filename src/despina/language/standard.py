"""Index helpers, and the names that code imports from `triton.language.standard`."""

from __future__ import annotations

from typing import Any

from despina.language.arithmetic import add, maximum, minimum, mul
from despina.language.context import primitive
from despina.language.conversions import as_tensor
from despina.language.math import sigmoid
from despina.language.reductions import argmax, argmin, cumprod, cumsum, max, min, reduce_or, softmax, sum, xor_sum
from despina.language.shapes import interleave, ravel, squeeze, unsqueeze, zeros, zeros_like
from despina.language.sorting import bitonic_merge, flip, sort, topk
from despina.language.source import constexpr_function
from despina.language.values import method, tensor

__all__ = [
    "argmax", "argmin", "bitonic_merge", "cdiv", "cumprod", "cumsum", "flip", "interleave", "max", "min", "ravel",
    "reduce_or", "sigmoid", "softmax", "sort", "squeeze", "sum", "swizzle2d", "topk", "unsqueeze", "xor_sum", "zeros",
    "zeros_like",
]  # fmt: skip

_sum_combine, _prod_combine, _elementwise_max, _elementwise_min = add, mul, maximum, minimum


@constexpr_function
def _log2(i: int) -> int:
    return (int(i) | 1).bit_length() - 1


@constexpr_function
def _is_power_of_two(i: int) -> bool:
    return i > 0 and i & (i - 1) == 0


@method
@primitive
def cdiv(x: Any, div: Any) -> tensor:
    """`x / div`, rounded up."""
    quotient = (x + (div - 1)) // div
    return quotient if isinstance(quotient, tensor) else tensor(as_tensor(quotient).handle, number=quotient)


@primitive
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[tensor, tensor]:
    """Turn a row-major position into one that walks each band of `size_g` rows column by column."""
    position = as_tensor(i * size_j + j)
    band = size_g * size_j
    top, within = position // band * size_g, position % band
    height = minimum(size_i - top, size_g)
    return top + within % height, within // height
