"""Where a launch runs, which follows from where its arrays are."""

from __future__ import annotations

from typing import NamedTuple

from despina.core import settings as process_settings
from despina.core.settings import Settings
from despina.core.targets import Target
from despina.language import target_info
from despina.runtime.arguments.arrays import CPU, Array
from despina.runtime.arguments.binding import Binding
from despina.runtime.errors import ArgumentError
from despina.runtime.gpu import cuda


class Place(NamedTuple):
    """A GPU's index or `CPU`. On the CPU a `target` means the simulator, and none native code or the interpreter."""

    device: int
    target: Target | None


def place_of(binding: Binding, settings: Settings) -> Place:
    device = _device_of(list(binding.arrays.values()), settings)
    return place_on(CPU if settings.interpret else device, settings)


def default_device(settings: Settings) -> int:
    """Where a kernel runs that has no arrays to tell."""
    return cuda.current_device() if not settings.interpret and cuda.device_count() else CPU


def place_on(device: int, settings: Settings) -> Place:
    target = settings.target if device == CPU else cuda.get_device(device).target_for(settings.target)
    return Place(device, target and target.without(settings.disable))


def default_target() -> Target | None:
    """What a kernel with no arrays would be compiled for now."""
    current = process_settings.current()
    return place_on(default_device(current), current).target


target_info.target_of_next_launch = default_target


def _device_of(arrays: list[tuple[str, Array]], settings: Settings) -> int:
    names = {array.device: name for name, array in reversed(arrays) if array.device is not None}
    if not names:
        return default_device(settings)
    device = max(names)
    for name, array in arrays:
        # A GPU reads pinned host memory at the host's own addresses.
        if array.device not in (None, device) and not (array.device == CPU and _is_pinned(array)):
            raise ArgumentError(
                f"the arguments of one launch must be on one device, but `{name}` is on {_spelled(array.device)} "
                f"and `{names[device]}` is on {_spelled(device)}\n"
                f'  Fix: move it with `{name}.to("{_spelled(device)}")`'
            )
    if device != CPU and device != cuda.current_device():
        raise ArgumentError(
            f"kernels run on the current device, which is cuda:{cuda.current_device()}, "
            f"but `{names[device]}` is on cuda:{device}\n"
            f"  Fix: launch inside `with torch.cuda.device({device}):`, or select that device in your framework"
        )
    return device


def _is_pinned(array: Array) -> bool:
    return cuda.device_of_address(array.address) is not None


def _spelled(device: int | None) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"
