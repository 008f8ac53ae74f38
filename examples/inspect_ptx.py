"""Compile a kernel for two GPUs with neither at hand, and see what the compiler chose.

Run it with `python examples/inspect_ptx.py`.
"""

import re

import despina
import despina.language as tl


@despina.jit
def tile_product(a, b, c, k, SIDE: tl.constexpr):
    rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, k, SIDE):
        total = tl.dot(tl.load(a + rows * k + start + columns), tl.load(b + (start + rows) * SIDE + columns), total)
    tl.store(c + rows * SIDE + columns, total)


signature = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "k": "i32"}
aligned = {name: [["tt.divisibility", 16]] for name in signature}
source = despina.ASTSource(tile_product, signature, constexprs={"SIDE": 64}, attrs=aligned)

for target in ("sm_80", "sm_90"):
    compiled = despina.compile(source, target=target)
    print(compiled.explain(), end="")
    print("  multiplies with", re.search(r"(mma\.sync|wgmma\.mma_async)\S+", compiled.asm["ptx"])[0])
