"""On the CPU, a few tokens are multiplied by a quantised weight where it lies, if kernels are compiled there."""

from __future__ import annotations

import math

import torch

from despina.ops.gemm.kernels.cpu_gemv import gemv_kernel
from despina.ops.quantization.tensor import QuantizedTensor
from despina.runtime.backends.native import compiles_for_host
from despina.runtime.helpers import cdiv

# The kernel decodes the weight once for each token. With more tokens, or a small weight, PyTorch's way is quicker.
_MAX_TOKENS = 4
_MIN_WEIGHT_ELEMENTS = 1 << 17
_ROWS, _STEP = 16, 128
_MAX_GRID_ROWS = 65535
_ELEMENTS = {"mxfp4": "e2m1", "nvfp4": "e2m1", "int4": "int4"}


def applies(a: torch.Tensor, b: QuantizedTensor) -> bool:
    """To `a @ b`, where `a` is FP32."""
    if b.ndim != 2 or not b.transposed or b.layout != "plain" or not 0 < math.prod(a.shape[:-1]) <= _MAX_TOKENS:
        return False
    rows, columns = b.stored_shape
    return rows * columns >= _MIN_WEIGHT_ELEMENTS and rows <= _ROWS * _MAX_GRID_ROWS and compiles_for_host()


def multiply(a: torch.Tensor, b: QuantizedTensor) -> torch.Tensor:
    rows, columns = b.stored_shape
    block, element = (1, _STEP) if b.block_scales is None else b.block, _ELEMENTS.get(b.format, "float")
    arrays = [None if array is None else array.contiguous() for array in (a, b.data, b.block_scales, b.zero_points)]
    out = a.new_empty(*a.shape[:-1], rows)
    # The programs of one strip of the weight run one after another, so the strip stays in the cache.
    grid = out.numel() // rows, cdiv(rows, _ROWS)
    gemv_kernel[grid](*arrays, out, rows, columns, element, *block, math.gcd(block[1], _STEP), _ROWS, _STEP)
    return out if b.scale is None else out.mul_(b.scale.flatten())
