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

KERNEL_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class DeviceInfo(NamedTuple):
    """What kernels are compiled for, how many SMs run them, and the peak GB/s of their memory."""

    target: Target
    sms: int
    bandwidth: float

    @classmethod
    def typical(cls, target: Target) -> DeviceInfo:
        """For a target whose card is not at hand."""
        return cls(target, target.typical.sms, target.typical.gb_per_s)


def device_info(device: torch.device) -> DeviceInfo | None:
    """None means the plain PyTorch path, which CPU tensors take unless a target is set."""
    if device.type not in ("cpu", "cuda"):
        raise OperandError(f"Despina's operators run on CUDA and CPU tensors, not on {device}")
    if device.type == "cpu":
        return _device_info(CPU, settings.generation)
    return _device_info(torch.cuda.current_device() if device.index is None else device.index, settings.generation)


@functools.lru_cache(maxsize=64)
def _device_info(index: int, generation: int) -> DeviceInfo | None:
    target = place_on(index, settings.current()).target
    if target is None:
        return None
    if index == CPU:
        return DeviceInfo.typical(target)
    # The driver of a card that shares the host's memory may not know its speed.
    bandwidth = get_dram_gbps(index) or target.typical.gb_per_s
    return DeviceInfo(target, torch.cuda.get_device_properties(index).multi_processor_count, bandwidth)


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """Unlike `device_info`, this can be asked while `torch.compile` traces."""
    return device.type in ("cpu", "cuda") and device_info(device) is not None


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Kernels run on the current device, so an operator launches its own inside this."""
    if device.type == "cuda" and device.index not in (None, torch.cuda.current_device()):
        return torch.cuda.device(device)
    return contextlib.nullcontext()
