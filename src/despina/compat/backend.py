"""The compiler's half of a Triton back end, as far as other projects look at it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from despina.core import settings
from despina.runtime import cache
from despina.runtime.ahead import resolve_target
from despina.runtime.arguments.signature import GPUTarget
from despina.runtime.errors import AssemblerError
from despina.runtime.gpu import assembler


class Language(enum.Enum):
    TRITON = 0
    GLUON = 1


@dataclasses.dataclass(frozen=True)
class CUDAOptions:
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    warp_size: int = 32
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    enable_reflect_ftz: bool = True
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    debug: bool = False
    sanitize_overflow: bool = False
    extern_libs: Any = ()
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4b15", "fp8e4nv", "fp8e5")
    default_dot_input_precision: str = "tf32"
    allowed_dot_input_precisions: tuple[str, ...] = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
    backend_name: str = "cuda"
    arch: str | None = None


class BaseBackend:
    def __init__(self, target: GPUTarget) -> None:
        self.target = target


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
        return dataclasses.replace(CUDAOptions(arch=f"sm{self.target.arch}"), **given)


def make_backend(target: GPUTarget) -> CUDABackend:
    """This refuses the targets of other vendors."""
    resolve_target(target)
    return CUDABackend(target)


class Tool(NamedTuple):
    path: str
    version: str


def get_ptxas(arch: int | None = None) -> Tool:
    for program in assembler.candidates(settings.current()):
        if release := assembler.release_of(program):
            return Tool(program, "{}.{}".format(*release))
    raise AssemblerError("there is no ptxas here, and Despina brings none; put the CUDA toolkit's on the PATH")


def ptx_get_version(cuda_version: str) -> int:
    """The PTX version of a CUDA release, such as 87 for "12.8"."""
    major, minor = map(int, cuda_version.split(".")[:2])
    # CUDA 12.6 brought no new PTX.
    return 10 * (major - 4) + minor - (major == 12 and minor >= 6)
