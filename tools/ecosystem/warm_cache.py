"""One compiled function, checked, under either compiler. It prints how many kernels Triton's launch hook saw."""

import torch
import triton
from checking import assert_near, noise


def function(x):
    return (x.sin() * 2).softmax(-1)


launches = []
triton.knobs.runtime.launch_enter_hook.add(launches.append)
x = noise(64, 1000)
assert_near("result", torch.compile(function)(x), function(x), 1e-5)
print(len(launches))
