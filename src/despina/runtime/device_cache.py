"""`kernel.device_caches`: the compiled variants, and the steps of a launch that other projects take one at a time.

vLLM works out which variants its warm-up covers, and Helion compiles in a process that it can kill. Both do this:

    kernels, key_cache, target, backend, binder = kernel.device_caches[device]
    bound, specialization, options = binder(*args, **kwargs)
    compiled = kernels.get(compute_cache_key(key_cache, specialization, options))
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from despina.core import settings
from despina.runtime.arguments.arrays import CPU
from despina.runtime.arguments.binding import specialize
from despina.runtime.arguments.placement import default_device, default_target
from despina.runtime.arguments.signature import ASTSource, GPUTarget, specialization_entry
from despina.runtime.backend_api import CUDABackend

if TYPE_CHECKING:
    from despina.runtime.compiled import CompiledKernel
    from despina.runtime.jit import JITFunction

# The state of all that a kernel reads, and what it is specialised on.
Key = tuple[Hashable, Hashable]


class KeyCache(dict[Hashable, Key]):
    """Triton remembers keys here. Ours follow what the kernel reads, so this only tells whose keys are wanted."""

    def __init__(self, kernel: JITFunction[Any]) -> None:
        self.kernel = kernel


class DeviceCache:
    """A sequence of Triton's five items. The target is found only when asked for, since that may start CUDA."""

    def __init__(self, kernel: JITFunction[Any]) -> None:
        self._kernel = kernel
        self.kernels: dict[Key, CompiledKernel] = {}

    def bind(self, /, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
        """The value of each parameter, what the compiler may assume of each, and the remaining keywords."""
        kernel = self._kernel
        values, options = kernel._bind(*args, **kwargs)
        entries = [
            specialization_entry(specialize(param, value), param.is_constexpr)
            for param, value in zip(kernel.params, values)
        ]
        return dict(zip(kernel.arg_names, values)), entries, options

    def __iter__(self) -> Iterator[Any]:
        target = GPUTarget.describing(default_target())
        return iter((self.kernels, KeyCache(self._kernel), target, CUDABackend(target), self.bind))

    def __getitem__(self, index: int | slice) -> Any:
        return self.kernels if index == 0 else tuple(self)[index]

    def __len__(self) -> int:
        return 5


class DeviceCaches(dict[Any, DeviceCache]):
    """By a GPU's index or `CPU`. A `torch.device` finds the same entry, and so does any index where no GPU is used."""

    def __init__(self, kernel: JITFunction[Any]) -> None:
        self._kernel = kernel

    def __missing__(self, device: Any) -> DeviceCache:
        index = device_index(device)
        if index not in self:
            return self.setdefault(index, self._kernel.create_binder())
        return self[index]


def device_index(device: Any) -> int:
    if device == CPU or getattr(device, "type", None) == "cpu":
        return CPU
    index, default = getattr(device, "index", device), default_device(settings.current())
    return default if index is None or default == CPU else int(index)


def compute_cache_key(key_cache: KeyCache, specialization: Sequence[Any], options: Mapping[str, Any]) -> Key:
    """The key under which a launch with this specialisation and these keywords finds its compiled kernel."""
    kernel = key_cache.kernel
    source = ASTSource.of_specialization(kernel, specialization)
    parsed = kernel._options(source.constants_by_parameter(), options, settings.current())
    return kernel._key(source.arguments(), parsed, default_target())
