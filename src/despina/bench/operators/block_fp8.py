"""FP8 in blocks, beside vLLM's CUTLASS kernel and cuBLAS with one scale for each tensor.

Activations and gradients have blocks of 1 by 128, and weights of 128 by 128. So the product that gives a weight's
gradient has 1 by 128 on both sides. CUTLASS has no such kernel, and stands beside it with blocks of 128 by 128.
"""

from __future__ import annotations

import copy
import functools

import torch

from despina import ops
from despina.bench.operators import engine_peers
from despina.bench.operators.case import Case, device_for, turns_for
from despina.bench.operators.llama import cublas_fp8

_PROBLEMS = (
    (128, (7168, 16384), 128),
    (128, (4096, 7168), 1024),
    (128, (4096, 7168), 4096),
    (128, (7168, 16384), 4096),
    (1, (7168, 4096), 4096),
    (1, (4096, 16384), 16384),
)


def _case(block_rows: int, shape: tuple[int, int], rows: int, small: bool) -> Case:
    shape, rows, device = (16, 256) if small else shape, 8 if small else rows, device_for(small)
    x, dense = (torch.randn(size, dtype=torch.bfloat16, device=device) for size in ((rows, shape[1]), shape))
    turns = turns_for(dense.numel(), small)

    def copies(format: str, block: tuple[int, int] | None = None) -> list[ops.QuantizedTensor]:
        weight = ops.quantize(dense, format, block=block)
        return [copy.deepcopy(weight) for _ in range(turns)]

    blocks, weights = ops.quantize(x, "fp8_block", block=(1, 128)), copies("fp8_block", (block_rows, 128))
    peers = engine_peers.for_block_fp8(blocks, copies("fp8_block"))
    peers |= cublas_fp8(ops.quantize(x, "fp8"), copies("fp8"), "cuBLAS FP8")
    return Case(
        lambda turn: ops.linear(blocks, weights[turn]),
        lambda: blocks.dequantize(torch.float32) @ weights[0].dequantize(torch.float32).T,
        4e-3,
        peers,
        turns,
    )


CASES = {
    f"{n}x{k} in {block_rows}x128, {rows} rows": functools.partial(_case, block_rows, (n, k), rows)
    for block_rows, (n, k), rows in _PROBLEMS
}
