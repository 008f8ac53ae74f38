"""What a kernel may ask about the GPU that it is compiled for."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from despina.core.targets import Target
from despina.language.context import current, is_compiling
from despina.language.source import constexpr_function


class TargetInfo(NamedTuple):
    backend: str
    arch: int
    warp_size: int = 32


def _no_target() -> Target | None:
    return None


# Only the runtime knows where a kernel would run now, so it replaces this.
target_of_next_launch: Callable[[], Target | None] = _no_target


@constexpr_function
def current_target() -> TargetInfo | None:
    """The target of the kernel that is being compiled, or in host code of the next launch. The interpreter has none."""
    target = current().target if is_compiling() else target_of_next_launch()
    return None if target is None else TargetInfo("cuda", target.sm)


@constexpr_function
def is_cuda() -> bool:
    return current_target() is not None


@constexpr_function
def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    target = current_target()
    return target is not None and target.arch >= major * 10 + minor


@constexpr_function
def is_hip() -> bool:
    """Despina compiles only for NVIDIA GPUs."""
    return False


is_hip_cdna3 = is_hip_cdna4 = is_hip_gfx1250 = is_hip
