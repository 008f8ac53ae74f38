"""Which back end runs a launch."""

from __future__ import annotations

import functools

from despina.core.targets import Target
from despina.runtime.arguments.arrays import CPU
from despina.runtime.backends.base import Backend
from despina.runtime.backends.gpu import GpuBackend
from despina.runtime.backends.native import NativeBackend
from despina.runtime.backends.simulator import SimulatorBackend

_native = NativeBackend()
_simulator: Backend = SimulatorBackend()
_gpu = functools.cache(GpuBackend)


def backend_for(device: int, target: Target | None) -> Backend:
    """`device` is a GPU's index or `CPU`. A kernel with a `target` is PTX, which a CPU can only simulate."""
    if target is None:
        return _native
    return _simulator if device == CPU else _gpu(device)


def run_ptx_on_cpu_with(backend: Backend) -> None:
    """Put another back end in the simulator's place, as `despina explain` does."""
    global _simulator
    _simulator = backend
