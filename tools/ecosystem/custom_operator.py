"""A PyTorch operator made of a Triton kernel, which uses a global and a function that it imports by name."""

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh

SCALE: tl.constexpr = tl.constexpr(2.0)


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], key=["count"])
@triton.jit
def scaled_tanh_kernel(x, out, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, SCALE * tanh(tl.load(x + offsets, mask=offsets < count)), mask=offsets < count)


@torch.library.triton_op("ecosystem::scaled_tanh", mutates_args=())
def scaled_tanh(x: torch.Tensor) -> torch.Tensor:
    out, count = torch.empty_like(x), x.numel()
    torch.library.wrap_triton(scaled_tanh_kernel)[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count)
    return out


scaled_tanh.register_autograd(
    lambda ctx, gradient: gradient * (2 - ctx.saved_tensors[0] ** 2 / 2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)
