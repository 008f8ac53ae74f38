"""The compiler's half of a Triton back end, as far as other projects look at it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from despina.core import settings
from despina.runtime import cache
from despina.runtime.arguments.binding import DIVISOR
from despina.runtime.arguments.signature import GPUTarget, parse_attr


@dataclasses.dataclass(frozen=True)
class CUDAOptions:
    """Helion passes a launch only the options that are fields here."""

    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    exact_stages: bool = False
    warp_size: int = 32
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    enable_reflect_ftz: bool = True
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    debug: bool = False
    sanitize_overflow: bool = False
    instrumentation_mode: str = ""
    extern_libs: Any = ()
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4b15", "fp8e4nv", "fp8e5")
    default_dot_input_precision: str = "tf32"
    allowed_dot_input_precisions: tuple[str, ...] = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
    backend_name: str = "cuda"
    arch: str | None = None

    def hash(self) -> str:
        return cache.key_of(repr(self))


class BaseBackend:
    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    parse_attr = staticmethod(parse_attr)

    @staticmethod
    def get_int_specialization(arg: int, align: bool = False) -> str:
        return "D" if align and arg % DIVISOR == 0 else ""

    @staticmethod
    def get_tensor_specialization(arg: Any, align: bool = False) -> str:
        return BaseBackend.get_int_specialization(arg.data_ptr(), align)


class CUDABackend(BaseBackend):
    binary_ext = "cubin"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend in ("cuda", "cpu")

    def hash(self) -> str:
        current = settings.current()
        return cache.key_of(self.target, current.target and current.target.name, current.disable)

    def parse_options(self, options: Mapping[str, Any]) -> CUDAOptions:
        known = {field.name for field in dataclasses.fields(CUDAOptions)}
        given = {name: value for name, value in options.items() if name in known and value is not None}
        defaults = CUDAOptions(arch=f"sm{self.target.arch}", enable_fp_fusion=settings.current().fp_fusion)
        return dataclasses.replace(defaults, **given)
