"""helion_kernels.py NAME: Helion tunes this kernel over a few random configurations, and its result is checked."""

import math
import sys

import helion
import helion.language as hl
import torch
import triton
from helion.autotuner import RandomSearch

CANDIDATES = 6


def tuned(function):
    def search(kernel, arguments, **_):
        return RandomSearch(kernel, arguments, count=CANDIDATES)

    return helion.kernel(function, static_shapes=True, autotuner_fn=search, autotune_random_seed=0)


@tuned
def matmul(a, b):
    rows, inner = a.size()
    out = torch.empty([rows, b.size(1)], dtype=a.dtype, device=a.device)
    for m, n in hl.tile(out.size()):
        total = hl.zeros([m, n], dtype=torch.float32)
        for k in hl.tile(inner):
            total = torch.addmm(total, a[m, k], b[k, n])
        out[m, n] = total
    return out


@tuned
def attention(q, k, v):
    size = hl.specialize(q.size(2))
    scale = 1 / math.sqrt(size)
    out = torch.empty_like(q)
    for head, rows in hl.tile([q.size(0), q.size(1)]):
        largest = hl.full([head, rows], float("-inf"), dtype=torch.float32)
        weight = hl.zeros([head, rows], dtype=torch.float32)
        total = hl.zeros([head, rows, size], dtype=torch.float32)
        queries = q[head, rows, :]
        for keys in hl.tile(k.size(1)):
            scores = torch.bmm(queries, k[head, keys, :].transpose(1, 2)) * scale
            raised = torch.maximum(largest, torch.amax(scores, -1))
            weights, decay = torch.exp(scores - raised[:, :, None]), torch.exp(largest - raised)
            weight = weight * decay + torch.sum(weights, -1)
            total = torch.baddbmm(total * decay[:, :, None], weights.to(v.dtype), v[head, keys, :])
            largest = raised
        out[head, rows, :] = (total / weight[:, :, None]).to(out.dtype)
    return out


KERNELS = {
    "matmul": (matmul, torch.matmul, [(512, 384), (384, 256)]),
    "attention": (attention, torch.nn.functional.scaled_dot_product_attention, [(4, 256, 64)] * 3),
}

if __name__ == "__main__":
    assert triton.__despina__
    kernel, reference, shapes = KERNELS[sys.argv[1]]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    got, wanted = kernel(*inputs).double(), reference(*(each.double() for each in inputs))
    error = (got - wanted).norm() / wanted.norm()
    print(f"relative error {error:.1e}")
    assert error < 2e-3
