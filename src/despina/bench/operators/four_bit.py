"""A large 4-bit weight against BF16 activations, beside cuBLAS on the same weight in FP8."""

from __future__ import annotations

import functools

import torch

from despina import ops
from despina.bench.operators import triton_peer
from despina.bench.operators.case import Case, device_for, turns_for
from despina.bench.operators.llama import cublas_fp8

_SHAPE = 28672, 8192


def _case(format: str, tokens: int, small: bool) -> Case:
    shape, device = (32, 64) if small else _SHAPE, device_for(small)
    x, dense = (torch.randn(size, dtype=torch.bfloat16, device=device) for size in ((tokens, shape[1]), shape))
    turns = turns_for(dense.numel() // 2, small)
    weights = [ops.quantize(dense, format) for _ in range(turns)]
    case = Case(lambda turn: ops.linear(x, weights[turn]), lambda: x @ weights[0].dequantize().T, 4e-3, turns=turns)
    # FP8 is only a measure of speed here, and rounds both operands again.
    copies = [ops.quantize(weights[0].dequantize(), "fp8") for _ in range(turns)]
    case.peers |= cublas_fp8(ops.quantize(x, "fp8"), copies, "cuBLAS FP8")
    if format == "mxfp4" and triton_peer.is_at_hand(small):
        theirs = [triton_peer.Weight(weight, tokens) for weight in weights]
        case.peers[triton_peer.NAME] = lambda turn: theirs[turn].times(x).reshape(tokens, -1)
    return case


CASES = {
    f"{format} {_SHAPE[0]}x{_SHAPE[1]}, {tokens} token{'s' * (tokens > 1)}": functools.partial(_case, format, tokens)
    for format in ("mxfp4", "nvfp4", "int4")
    for tokens in (1, 16, 64, 4096)
}
