"""For many tokens, a 4-bit weight is rounded to FP8 once, into a copy, and not again by each tile of tokens."""

from __future__ import annotations

import math

from despina.ops.gemm import kernel_arguments
from despina.ops.gemm.kernels.expand import expand_kernel
from despina.ops.gemm.request import Request
from despina.ops.quantization.formats import scheme_of
from despina.ops.quantization.tensor import QuantizedTensor
from despina.runtime.helpers import cdiv

# Rounding in the main loop slows it by a sixth, or a fifth for E2M1. Writing the copy takes as long as multiplying the
# weight by some 250 tokens.
MIN_TOKENS = {"int4": 1280, "mxfp4": 1024, "nvfp4": 1024}
# The rows and columns of a tile, and how many a program takes.
TILE = 16, 512, 2


def pays(request: Request) -> bool:
    """Constraints are for the product as it was asked for, so they rule it out."""
    if not request.rounds_b or request.b.ndim > 2 or request.constraints or not request.b.shape[0]:
        return False
    assert isinstance(request.b, QuantizedTensor)
    return math.prod(request.out_shape[:-1]) >= MIN_TOKENS[request.b.format]


def with_empty_copy(request: Request) -> Request:
    weight = request.b.mT
    copy = QuantizedTensor.empty(weight.shape, scheme_of("fp8", per="row"), weight.dtype, weight.device)
    return request._replace(b=copy.mT, rounds_b=False)


def with_copy(request: Request) -> Request:
    """The same product, of a weight that is already in FP8."""
    operand, storage = kernel_arguments.operand_args(request.b.mT, (), True)
    expanded = with_empty_copy(request)
    assert isinstance(expanded.b, QuantizedTensor)
    (k, n), (rows, columns, steps) = request.b.shape, TILE
    grid = (cdiv(n, rows) * cdiv(k, columns * steps),)
    expand_kernel[grid](operand, expanded.b.data, expanded.b.scale, n, k, storage, *TILE, exact_warps=True)
    return expanded
