"""The hardware table: what each GPU generation has and can do. Passes ask `has(...)` and never compare SM numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from despina.core.errors import TargetError

KIB = 1024
WARP_SIZE = 32
MAX_BLOCK_THREADS = 1024
# The 32-bit registers of an SM, in every generation.
SM_REGISTERS = 64 * KIB
# So many warps, with the 255 registers that a thread can name, have all of those.
FULL_REGISTER_WARPS = 8
# The columns of an SM's tensor memory, where it has any (PTX ISA 9.7.16.1).
TENSOR_COLUMNS = 512
# The driver takes this shared memory for each block, so an SM has this much more than one block may ask for.
RESERVED_SHARED = KIB

CAPABILITIES = {
    "fp8": "FP8 conversions",
    "fp8_mma": "FP8 mma.sync in hardware; where ptxas only emulates it, widening the operands once is faster",
    "bf16": "BF16 add, multiply, compare and atomics",
    "stmatrix": "stmatrix",
    "vector_atomics": "atomic additions of 8 and 16 bytes",
    "tma": "the tensor memory accelerator, with mbarrier transaction counts",
    "setmaxnreg": "moving registers between warpgroups",
    "pdl": "programmatic dependent launch",
    "wgmma": "warpgroup matrix instructions",
    "tcgen05": "matrix instructions with accumulators in tensor memory, block-scaled ones included",
    "block_scale": "block-scaled mma.sync",
    "large_shared": "more shared memory than the 99 KiB of a workstation card",
}


class SM(NamedTuple):
    """The most warps and blocks that one SM holds, and its dense tensor-core FLOPs in a clock (0 for none or unknown).

    GeForce cards halve the BF16 and FP8 rates with FP32 accumulation.
    """

    warps: int
    blocks: int
    bf16_flops: int = 0
    fp8_flops: int = 0
    fp4_flops: int = 0


class Typical(NamedTuple):
    """A common card of a generation, which stands in where none is at hand."""

    sms: int
    gb_per_s: int


class Target(NamedTuple):
    """`arch` is ptxas's name for it; `shared_limit` is the opt-in shared memory of one block.

    `ptx_version` is the lowest that its kernels declare: that of CUDA 12.0, or the first that has `arch`.
    """

    sm: int
    arch: str
    ptx_version: str
    shared_limit: int
    multiprocessor: SM
    typical: Typical
    capabilities: frozenset[str]

    @property
    def name(self) -> str:
        return f"sm_{self.sm}"

    def has(self, capability: str) -> bool:
        assert capability in CAPABILITIES, capability
        return self.shared_limit > 99 * KIB if capability == "large_shared" else capability in self.capabilities

    def without(self, capabilities: Iterable[str]) -> Target:
        masked = frozenset(capabilities)
        if unknown := masked - CAPABILITIES.keys():
            raise TargetError(f"unknown capability {', '.join(sorted(unknown))}; choose from {', '.join(CAPABILITIES)}")
        limit = min(self.shared_limit, 99 * KIB) if "large_shared" in masked else self.shared_limit
        return self._replace(capabilities=self.capabilities - masked, shared_limit=limit)


_AMPERE: frozenset[str] = frozenset()
_ADA = _AMPERE | {"fp8", "fp8_mma"}
_PORTABLE = _AMPERE | {"fp8", "bf16", "stmatrix", "vector_atomics", "tma", "pdl"}
_HOPPER = _PORTABLE | {"setmaxnreg", "wgmma"}
_BLACKWELL = _PORTABLE | {"setmaxnreg", "tcgen05"}
_WORKSTATION = _PORTABLE | {"setmaxnreg", "fp8_mma", "block_scale"}

_TABLE = (
    Target(80, "sm_80", "8.0", 163 * KIB, SM(64, 32, 2048), Typical(108, 2039), _AMPERE),
    Target(86, "sm_86", "8.0", 99 * KIB, SM(48, 16, 1024), Typical(82, 936), _AMPERE),
    Target(87, "sm_87", "8.0", 163 * KIB, SM(48, 16), Typical(16, 205), _AMPERE),
    Target(89, "sm_89", "8.0", 99 * KIB, SM(48, 24, 1024, 2048), Typical(128, 1008), _ADA),
    Target(90, "sm_90a", "8.0", 227 * KIB, SM(64, 32, 4096, 8192), Typical(132, 3350), _HOPPER),
    Target(100, "sm_100a", "8.6", 227 * KIB, SM(64, 32, 8192, 16384, 32768), Typical(148, 8000), _BLACKWELL),
    Target(103, "sm_103a", "8.8", 227 * KIB, SM(64, 32, 8192, 16384, 49152), Typical(148, 8000), _BLACKWELL),
    Target(110, "sm_110a", "9.0", 227 * KIB, SM(48, 24), Typical(20, 273), _BLACKWELL),
    Target(120, "sm_120a", "8.7", 99 * KIB, SM(48, 24, 1024, 2048, 4096), Typical(170, 1792), _WORKSTATION),
    Target(121, "sm_121a", "8.8", 99 * KIB, SM(48, 24), Typical(48, 273), _WORKSTATION),
)  # fmt: skip
TARGETS = {target.name: target for target in _TABLE}


def target_named(name: str) -> Target:
    """Accepts "sm_90", "sm90", "sm_90a" and "90"."""
    digits = name.strip().lower().removeprefix("sm").removeprefix("_").removesuffix("a")
    if f"sm_{digits}" not in TARGETS:
        raise TargetError(f"{name!r} is not a target; choose from {', '.join(TARGETS)}")
    return TARGETS[f"sm_{digits}"]


def target_of_card(card: str, major: int, minor: int, shared_limit: int) -> Target:
    """The target for a card that the driver describes. An unknown one gets PTX that its driver can translate."""
    sm = major * 10 + minor
    if sm < 80:
        raise TargetError(
            f"{card} is an SM{sm} GPU, and Despina needs SM80 (Ampere) or newer. "
            "Use a newer card, or pass CPU tensors to run the kernel on the interpreter."
        )
    if known := TARGETS.get(f"sm_{sm}"):
        return known._replace(shared_limit=shared_limit)
    portable = TARGETS["sm_90"]._replace(arch="sm_90", capabilities=_PORTABLE) if sm >= 90 else TARGETS["sm_80"]
    # Its SMs are taken to be the smallest that there are.
    smallest = SM(warps=48, blocks=16)
    return portable._replace(
        sm=sm, shared_limit=shared_limit, multiprocessor=smallest, typical=TARGETS["sm_120"].typical
    )
