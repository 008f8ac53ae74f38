"""On the CPU every access is checked. This kernel forgets its mask. Run it with `python examples/out_of_bounds.py`."""

import numpy as np

import despina
import despina.language as tl


@despina.jit
def double(x, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, 2 * tl.load(x + offsets))


try:
    double[(despina.cdiv(100, 64),)](np.ones(100, np.float32), BLOCK=64)
except despina.DespinaError as error:
    print(error)
else:
    raise SystemExit("the missing mask went unnoticed")
