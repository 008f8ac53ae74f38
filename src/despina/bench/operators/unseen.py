"""Weights and token counts that the planner was not fitted on: BF16 beside cuBLAS, and INT4 beside engines' kernels."""

from __future__ import annotations

import copy
import functools

import torch

from despina import ops
from despina.bench.operators import engine_peers
from despina.bench.operators.case import Case, Contender, device_for, turns_for

# From Qwen2.5-7B (two), Qwen3-32B, DeepSeek-V3 and Gemma-2-2B.
SHAPES = ((18944, 3584), (3584, 18944), (5120, 25600), (2112, 7168), (4096, 2304))
TOKENS = (1, 24, 100, 200, 400, 3000)


def _case(format: str, shape: tuple[int, int], tokens: int, small: bool) -> Case:
    shape, device = (16, 128) if small else shape, device_for(small)
    x, dense = (torch.randn(size, dtype=torch.bfloat16, device=device) for size in ((tokens, shape[1]), shape))
    if format == "bf16":
        copies = [dense.clone() for _ in range(turns_for(dense.nbytes, small))]
        peers: dict[str, Contender] = {"cuBLAS": lambda turn: x @ copies[turn].T}
        return Case(lambda turn: ops.linear(x, copies[turn]), lambda: x @ dense.T, 4e-3, peers, len(copies))
    weight = ops.quantize(dense, format)
    turns = turns_for(weight.nbytes, small)
    weights, peers = [copy.deepcopy(weight) for _ in range(turns)], engine_peers.for_int4(x, weight, turns)
    return Case(lambda turn: ops.linear(x, weights[turn]), lambda: x @ weight.dequantize().T, 4e-3, peers, turns)


CASES = {
    f"{format} {n}x{k}, {tokens} token{'s' * (tokens > 1)}": functools.partial(_case, format, (n, k), tokens)
    for format in ("int4", "bf16")
    for n, k in SHAPES
    for tokens in TOKENS
}
