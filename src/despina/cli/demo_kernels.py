"""The kernels of `despina demo`, written as any Triton kernel is."""

from typing import Any

import despina
import despina.language as tl


@despina.jit
def matmul(a: Any, b: Any, c: Any, m: int, n: int, k: int, BM: tl.constexpr, BN: tl.constexpr) -> None:
    """`c = a @ b`, all contiguous."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, 64):
        depth = start + tl.arange(0, 64)
        left = tl.load(a + rows * k + depth[None, :], mask=(rows < m) & (depth[None, :] < k), other=0.0)
        right = tl.load(b + depth[:, None] * n + columns, mask=(depth[:, None] < k) & (columns < n), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, mask=(rows < m) & (columns < n))


@despina.jit
def attention(q: Any, k: Any, v: Any, out: Any, length: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """`softmax(q @ k.T / sqrt(WIDTH)) @ v` for each head of contiguous [heads, length, WIDTH]. BLOCK divides length."""
    head = tl.program_id(1) * length * WIDTH
    block = tl.arange(0, BLOCK)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    own = head + tl.program_id(0) * BLOCK * WIDTH + block
    queries = tl.load(q + own)
    scale: tl.constexpr = 1.44269504 / WIDTH**0.5
    peak = tl.full((BLOCK,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, length, BLOCK):
        scores = tl.dot(queries, tl.trans(tl.load(k + head + start * WIDTH + block)))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        values = tl.load(v + head + start * WIDTH + block)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak = new_peak
    tl.store(out + own, total / mass[:, None])
