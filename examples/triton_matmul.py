"""An ordinary, autotuned Triton program. Run it with `despina run examples/triton_matmul.py`.

It needs PyTorch, and uses the GPU if there is one.
"""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"BM": 64, "BN": 64}, num_warps=4),
        triton.Config({"BM": 128, "BN": 128}, num_warps=4),
        triton.Config({"BM": 128, "BN": 256}, num_warps=8),
    ],
    key=["m", "n", "k"],
)
@triton.jit
def linear_relu(x, weight, out, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)
        inputs = tl.load(x + rows * k + depth[None, :], mask=(rows < m) & (depth[None, :] < k), other=0.0)
        weights = tl.load(weight + columns * k + depth[:, None], mask=(columns < n) & (depth[:, None] < k), other=0.0)
        total = tl.dot(inputs, weights, total)
    tl.store(out + rows * n + columns, tl.maximum(total, 0.0), mask=(rows < m) & (columns < n))


device = "cuda" if torch.cuda.is_available() else "cpu"
m, n, k = (2000, 2048, 1024) if device == "cuda" else (100, 96, 160)
x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
weight = torch.randn(n, k, device=device, dtype=torch.bfloat16)
out = x.new_empty(m, n)

linear_relu[lambda meta: (triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"]))](x, weight, out, m, n, k, BK=64)

torch.testing.assert_close(out.float(), (x.float() @ weight.float().T).relu(), rtol=0.01, atol=0.01)
print(f"matches PyTorch on {device}, with {linear_relu.best_config}")
