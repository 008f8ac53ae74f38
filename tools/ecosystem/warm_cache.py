"""One compiled function, checked, under either compiler. It prints how many kernels Triton's launch hook saw.

It loads everything first, and touches no cache until it has read a line or the end of its input.
"""

import sys

import torch
import torch._inductor.compile_fx
import triton
from checking import assert_near, noise
from torch._inductor.codecache import torch_key


def function(x):
    return (x.sin() * 2).softmax(-1)


launches = []
triton.knobs.runtime.launch_enter_hook.add(launches.append)
x = noise(64, 1000)
compiled = torch.compile(function)
torch_key()
sys.stdin.readline()
assert_near("result", compiled(x), function(x), 1e-5)
print(len(launches))
