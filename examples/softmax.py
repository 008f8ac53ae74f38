"""A first kernel, on NumPy arrays. Run it with `python examples/softmax.py`.

To compile it for a GPU and run that code in the simulator: `despina run --target sm_90 examples/softmax.py`.
"""

import numpy as np

import despina
import despina.language as tl


@despina.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(x + offsets, mask=columns < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + offsets, weights / tl.sum(weights), mask=columns < width)


x = np.random.default_rng(0).standard_normal((8, 300), np.float32)
out = np.empty_like(x)
height, width = x.shape
compiled = softmax[(height,)](x, out, width, BLOCK=despina.next_power_of_2(width))

np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=1e-5)
print(f"{compiled} matches NumPy")
