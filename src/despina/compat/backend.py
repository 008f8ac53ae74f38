"""What other projects ask of Triton's back end for NVIDIA, beside the classes of `runtime/backend_api.py`."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from despina.core import settings
from despina.runtime.ahead import resolve_target
from despina.runtime.arguments.signature import GPUTarget
from despina.runtime.backend_api import CUDABackend
from despina.runtime.errors import AssemblerError
from despina.runtime.gpu import assembler


class Language(enum.Enum):
    TRITON = 0
    GLUON = 1


def make_backend(target: GPUTarget) -> CUDABackend:
    """This refuses the targets of other vendors."""
    resolve_target(target)
    return CUDABackend(target)


def min_dot_size(target: GPUTarget) -> Callable[[Any, Any], tuple[int, int, int]]:
    """Gives the least M, N and K that fill a tensor-core instruction, whose K has 256 bits. Smaller dots run too."""

    def of_operands(lhs_type: Any, rhs_type: Any) -> tuple[int, int, int]:
        return 1, 1, 256 // max(lhs_type.scalar.primitive_bitwidth, rhs_type.scalar.primitive_bitwidth)

    return of_operands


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
