"""The rows: other projects' kernels, called as their users call them. Without a GPU the sizes are tiny.

A row is a function that makes its inputs, calls the kernels inside `with measured():` and returns their results.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
import triton

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools" / "ecosystem"))
import libraries
import tutorials
from checking import DEVICE, noise, sized, stand_in

Measured = Callable[[], AbstractContextManager[None]]
Results = list[torch.Tensor]
HALF, BRAIN = torch.float16, torch.bfloat16
load_tutorial = functools.cache(tutorials.execute)


def one_direction(function: Callable[..., object], inputs: Results, measured: Measured, backward: bool) -> Results:
    leaves = [tensor.requires_grad_() for tensor in inputs]
    # Some of these functions overwrite their inputs, which autograd does not allow of a leaf.
    copies = [leaf.clone() for leaf in leaves]
    with torch.enable_grad() if backward else measured():
        results = function(*copies)
    outputs = list(results) if isinstance(results, tuple) else [results]
    if not backward:
        return outputs
    gradients = [torch.randn_like(output) for output in outputs]
    with measured():
        return list(torch.autograd.grad(outputs, leaves, gradients))


def softmax(tutorial: ModuleType, measured: Measured) -> Results:
    x = noise(*sized((16384, 4000), (4, 100)))
    with measured():
        return [tutorial.softmax(x)]


def matmul(tutorial: ModuleType, measured: Measured, fp8: bool = False) -> Results:
    size = sized(4096, 128)
    a, b = (noise(size, size, dtype=torch.float8_e5m2 if fp8 else HALF) for _ in range(2))
    with measured():
        return [tutorial.matmul(a, b.T if fp8 else b)]


def layer_norm(tutorial: ModuleType, measured: Measured, backward: bool = False) -> Results:
    count, width = sized((8192, 8192), (4, 128))
    inputs = [noise(count, width, dtype=HALF), noise(width, dtype=HALF), noise(width, dtype=HALF)]
    return one_direction(
        lambda x, gain, bias: tutorial.layer_norm(x, (width,), gain, bias, 1e-5), inputs, measured, backward
    )


def attention(tutorial: ModuleType, measured: Measured, width: int, causal: bool, backward: bool = False) -> Results:
    """The tutorial's backward kernel is causal whatever it is asked for, so it has no other row."""
    inputs = [noise(*sized((4, 32, 4096), (1, 1, 128)), width, dtype=HALF) for _ in range(3)]
    return one_direction(
        lambda q, k, v: tutorial.attention(q, k, v, causal, width**-0.5, False), inputs, measured, backward
    )


@functools.cache
def grouped_tuner(tutorial: ModuleType, vouched: bool) -> object:
    """The tutorial keys its choice on the identity of temporary tensors, and so would tune again at every call."""
    tuner = triton.autotune(tutorial.tma_configs, key=["group_size"], restore_value=[] if vouched else None)
    return tuner(tutorial.grouped_matmul_tma_kernel.fn)


def grouped_matmul(
    tutorial: ModuleType, measured: Measured, descriptors: bool = False, vouched: bool = False
) -> Results:
    """Despina does not tune a kernel that writes through loaded pointers, unless `vouched` for by `restore_value`."""
    size, heights = sized((2048, [4096, 2048, 1024, 1024]), (128, [128, 128]))
    left = [noise(height, size, dtype=HALF) for height in heights]
    right = [noise(size, size, dtype=HALF) for _ in heights]
    tutorial.grouped_matmul_tma_kernel = grouped_tuner(tutorial, vouched)
    with measured():
        return (tutorial.group_gemm_tma_fn if descriptors else tutorial.group_gemm_fn)(left, right)


def persistent_matmul(tutorial: ModuleType, measured: Measured, variant: str) -> Results:
    size, depth = sized((8192, 2048), (256, 128))
    a, b = noise(size, depth, dtype=HALF), noise(size, depth, dtype=HALF)
    arguments = (a, b.T) if variant in ("matmul", "matmul_persistent") else (a, b, False)
    with measured():
        return [getattr(tutorial, variant)(*arguments)]


def liger_rms_norm(measured: Measured, backward: bool = False) -> Results:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    shape = sized((4, 4096, 4096), (1, 4, 128))
    inputs = [noise(*shape, dtype=BRAIN), noise(shape[-1], dtype=BRAIN)]
    return one_direction(lambda x, gain: LigerRMSNormFunction.apply(x, gain, 1e-6), inputs, measured, backward)


def liger_layer_norm(measured: Measured, backward: bool = False) -> Results:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    shape = sized((4, 4096, 4096), (1, 4, 128))
    inputs = [noise(*shape, dtype=BRAIN), noise(shape[-1], dtype=BRAIN), noise(shape[-1], dtype=BRAIN)]
    return one_direction(lambda *tensors: LigerLayerNormFunction.apply(*tensors, 1e-6), inputs, measured, backward)


def liger_rope(measured: Measured, backward: bool = False) -> Results:
    from liger_kernel.ops.rope import LigerRopeFunction

    batch, length = sized((4, 4096), (1, 4))
    angles = libraries.rotary_angles(torch.arange(length, device=DEVICE), 128)[None]
    cos, sin = angles.cos().to(BRAIN), angles.sin().to(BRAIN)
    inputs = [noise(batch, length, heads, 128, dtype=BRAIN).transpose(1, 2) for heads in (32, 8)]
    return one_direction(lambda q, k: LigerRopeFunction.apply(q, k, cos, sin), inputs, measured, backward)


def liger_swiglu(measured: Measured, backward: bool = False) -> Results:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    inputs = [noise(*sized((2, 4096, 14336), (1, 4, 448)), dtype=BRAIN) for _ in range(2)]
    return one_direction(LigerSiLUMulFunction.apply, inputs, measured, backward)


def liger_cross_entropy(measured: Measured) -> Results:
    """Forward and backward together, because Liger's forward kernel also computes the gradient."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    count, vocabulary = sized((2048, 128256), (8, 1008))
    labels = libraries.random_labels(count, vocabulary)
    logits = noise(count, vocabulary, dtype=BRAIN).requires_grad_()
    copy = logits.clone()
    with measured():
        loss = LigerCrossEntropyFunction.apply(copy, labels, None)[0]
        return [loss, *torch.autograd.grad(loss / 2, logits)]


def skip_fla_models() -> None:
    """fla imports these at once, and with them all of Transformers."""
    for name in ("fla.layers", "fla.models"):
        stand_in(name, __all__=[])


def fla_shape() -> tuple[int, int, int, int]:
    return sized((4, 4096, 16, 128), (1, 64, 1, 64))


def fla_gla(measured: Measured, backward: bool = False) -> Results:
    from fla.ops.gla import chunk_gla

    inputs = [noise(*fla_shape(), dtype=BRAIN) for _ in range(3)] + [F.logsigmoid(noise(*fla_shape())) / 16]
    return one_direction(lambda *tensors: chunk_gla(*tensors)[0], inputs, measured, backward)


def delta_rule_inputs() -> Results:
    q, k, v = (F.normalize(noise(*fla_shape()), dim=-1).to(BRAIN) for _ in range(3))
    return [q, k, v, noise(*fla_shape()[:3]).sigmoid().to(BRAIN)]


def fla_gated_delta_rule(measured: Measured) -> Results:
    """Forward only: on Hopper fla refuses the backward pass under Triton 3.6, which miscompiles one of its kernels."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, beta = delta_rule_inputs()
    inputs = [q, k, v, F.logsigmoid(noise(*beta.shape)) / 16, beta]
    return one_direction(lambda *tensors: chunk_gated_delta_rule(*tensors)[0], inputs, measured, backward=False)


def fla_delta_rule(measured: Measured, backward: bool = False) -> Results:
    from fla.ops.delta_rule import chunk_delta_rule

    return one_direction(lambda *tensors: chunk_delta_rule(*tensors)[0], delta_rule_inputs(), measured, backward)
