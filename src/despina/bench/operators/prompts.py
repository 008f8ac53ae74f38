"""A 4-bit weight against FP8 activations, beside cuBLAS on the same weight in FP8. Both get the activations in FP8."""

from __future__ import annotations

import copy
import functools

import torch

from despina import ops
from despina.bench.operators.case import Case, device_for, turns_for
from despina.bench.operators.llama import cublas_fp8

SHAPES = ((18944, 3584), (5120, 25600), (4096, 4096))
TOKENS = (256, 1024, 4096)
# Rounding to E4M3 moves a weight by about 2.5%.
_TOLERANCE = 0.04


def _case(format: str, shape: tuple[int, int], tokens: int, small: bool) -> Case:
    shape, tokens, device = (16, 128) if small else shape, 8 if small else tokens, device_for(small)
    x, dense = (torch.randn(size, dtype=torch.bfloat16, device=device) for size in ((tokens, shape[1]), shape))
    by_token, weight = ops.quantize(x, "fp8", per="row"), ops.quantize(dense, format)
    turns, in_fp8 = turns_for(weight.nbytes, small), ops.quantize(weight.dequantize(), "fp8")
    weights = [copy.deepcopy(weight) for _ in range(turns)]
    return Case(
        lambda turn: ops.linear(by_token, weights[turn], activation_format="fp8"),
        lambda: by_token.dequantize() @ weight.dequantize().T,
        _TOLERANCE,
        cublas_fp8(ops.quantize(x, "fp8"), [copy.deepcopy(in_fp8) for _ in range(turns)], "cuBLAS FP8"),
        turns,
    )


CASES = {
    f"{format} {n}x{k}, {tokens} tokens": functools.partial(_case, format, (n, k), tokens)
    for format in ("int4", "nvfp4", "mxfp4")
    for n, k in SHAPES
    for tokens in TOKENS
}
