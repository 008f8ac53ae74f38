"""`triton.runtime.driver.active`, through which other projects ask about the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from despina.core import settings
from despina.core.targets import TARGETS
from despina.runtime import timing
from despina.runtime.ahead import resolve_target
from despina.runtime.arguments.signature import GPUTarget
from despina.runtime.backend_api import CUDABackend
from despina.runtime.gpu import cuda

# property: (the driver's attribute, what is reported with no GPU)
_PROPERTIES = {
    "max_shared_mem": ("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 0),
    "max_num_regs": ("MAX_REGISTERS_PER_BLOCK", 65536),
    "multiprocessor_count": ("MULTIPROCESSOR_COUNT", 4),
    "warpSize": ("WARP_SIZE", 32),
    "sm_clock_rate": ("CLOCK_RATE", 0),
    "mem_clock_rate": ("MEMORY_CLOCK_RATE", 0),
    "mem_bus_width": ("GLOBAL_MEMORY_BUS_WIDTH", 0),
}


class CudaUtils:
    def get_device_properties(self, device: int | None) -> dict[str, int]:
        if not cuda.device_count():
            shared_limit = (settings.current().target or TARGETS["sm_90"]).shared_limit
            return {name: stand_in for name, (_, stand_in) in _PROPERTIES.items()} | {"max_shared_mem": shared_limit}
        card = cuda.get_device(device)
        return {name: card.attribute(attribute) for name, (attribute, _) in _PROPERTIES.items()}

    def set_printf_fifo_size(self, size: int) -> None:
        if cuda.device_count():
            with cuda.get_device().active():
                cuda.call("cuCtxSetLimit", cuda.bindings().CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE, size)


class DriverBase:
    """The base that Triton's drivers share."""


class CudaDriver(DriverBase):
    """With no GPU it describes the CPU, so that programs which ask it for their device run there."""

    def __init__(self) -> None:
        self.utils = CudaUtils()

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_device(self) -> int:
        return cuda.current_device()

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return cuda.current_stream(cuda.current_device() if device is None else device)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        if not cuda.device_count():
            return divmod(int(self.get_current_target().arch), 10)
        return (cuda.get_device(device)).capability

    def get_current_target(self) -> GPUTarget:
        if cuda.device_count() and settings.current().target is None:
            major, minor = cuda.get_device().capability
            return GPUTarget("cuda", 10 * major + minor, 32)
        return GPUTarget.describing(resolve_target(None))

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda if torch.cuda.is_available() else torch.cpu

    def get_benchmarker(self) -> Callable[..., Any]:
        return timing.do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        import torch

        return torch.empty(timing.FLUSH_BYTES // 4, dtype=torch.int32, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()


class CpuDriver(CudaDriver):
    """Inductor and vLLM look for a `cpu` back end. It is not active, since vLLM demands that only one is."""

    @staticmethod
    def is_active() -> bool:
        return False


class DriverConfig:
    def __init__(self) -> None:
        self.default = self.active = CudaDriver()

    def set_active(self, driver: Any) -> None:
        self.active = driver

    def reset_active(self) -> None:
        self.active = self.default


class Backend(NamedTuple):
    compiler: type
    driver: type


driver = DriverConfig()
backends = {"nvidia": Backend(CUDABackend, CudaDriver), "cpu": Backend(CUDABackend, CpuDriver)}


def max_shared_mem(device: int) -> int:
    return driver.active.utils.get_device_properties(device)["max_shared_mem"]
