"""What `explain.json` explains: a kernel that compiles, and one that does not."""

import numpy as np

import despina
import despina.language as tl


@despina.jit
def product(a, b, c, depth, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    tl.static_assert(DEPTH <= 128)
    rows, inner = tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, DEPTH):
        left = tl.load(a + rows[:, None] * depth + (start + inner)[None, :])
        right = tl.load(b + rows[None, :] * depth + (start + inner)[:, None])
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * BLOCK + rows[None, :], total)


a, c = np.ones((128, 4096), np.float16), np.empty((128, 128), np.float32)
product[(1,)](a, a.copy(), c, 4096, BLOCK=64, DEPTH=64, num_stages=3)
product[(1,)](a, a.copy(), c, 4096, BLOCK=128, DEPTH=1024, num_warps=8)
