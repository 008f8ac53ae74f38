"""Where an operator runs: as kernels on a GPU or in the simulator, or as plain PyTorch on the CPU."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import torch

import despina.language as tl
from despina.core import settings
from despina.core.targets import Target
from despina.ops.checks import OperandError
from despina.runtime.arguments.arrays import CPU
from despina.runtime.arguments.placement import place_on
from despina.testing import get_dram_gbps

# The SMs and GB/s of a common card of each generation. A plan for a target that is not at hand assumes these.
_TYPICAL = {
    80: (108, 2039),
    86: (82, 936),
    87: (16, 205),
    89: (128, 1008),
    90: (132, 3350),
    100: (148, 8000),
    103: (148, 8000),
    110: (20, 273),
    120: (170, 1792),
    121: (48, 273),
}
KERNEL_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


class Machine(NamedTuple):
    """What kernels are compiled for, how many SMs run them, and the peak GB/s of their memory."""

    target: Target
    sms: int
    bandwidth: float = _TYPICAL[90][1]

    @classmethod
    def typical(cls, target: Target) -> Machine:
        return cls(target, *_TYPICAL.get(target.sm, _TYPICAL[120]))


def machine_of(device: torch.device) -> Machine | None:
    """None means the plain PyTorch path, which CPU tensors take unless a target is set."""
    if device.type not in ("cpu", "cuda"):
        raise OperandError(f"Despina's operators run on CUDA and CPU tensors, not on {device}")
    if device.type == "cpu":
        return _machine(CPU, settings.generation)
    return _machine(torch.cuda.current_device() if device.index is None else device.index, settings.generation)


@functools.lru_cache(maxsize=64)
def _machine(index: int, generation: int) -> Machine | None:
    target = place_on(index, settings.current()).target
    if target is None:
        return None
    if index == CPU:
        return Machine.typical(target)
    # The driver of a card that shares the host's memory may not know its speed.
    bandwidth = get_dram_gbps(index) or Machine.typical(target).bandwidth
    return Machine(target, torch.cuda.get_device_properties(index).multi_processor_count, bandwidth)


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """Unlike `machine_of`, this can be asked while `torch.compile` traces."""
    return device.type in ("cpu", "cuda") and machine_of(device) is not None


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Kernels run on the current device, so an operator launches its own inside this."""
    if device.type == "cuda" and device.index not in (None, torch.cuda.current_device()):
        return torch.cuda.device(device)
    return contextlib.nullcontext()


def runs_directly(*tensors: torch.Tensor | None) -> bool:
    """Whether nothing traces or differentiates a call, which can then save the dispatcher's time."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return False
    differentiates = torch.is_grad_enabled()
    return all(
        type(tensor) in _ORDINARY and not tensor.is_meta and not (differentiates and tensor.requires_grad)
        for tensor in tensors
        if tensor is not None
    )
