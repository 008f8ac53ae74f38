"""What each GPU generation can do. Passes ask `has(...)` and never compare SM numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from despina.core.errors import TargetError

KIB = 1024
# The driver takes this shared memory for each block, so an SM has this much more than one block may ask for.
RESERVED_SHARED = KIB

CAPABILITIES = {
    "fp8": "FP8 conversions",
    "fp8_mma": "FP8 mma.sync in hardware; where the assembler only emulates it, widening the operands once is faster",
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


class Target(NamedTuple):
    """`arch` is the assembler's name for it; `shared_limit` is the opt-in shared memory of one block.

    `ptx_version` is the lowest that its kernels declare: that of CUDA 12.0, or the first that has `arch`.
    """

    sm: int
    arch: str
    ptx_version: str
    shared_limit: int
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

TARGETS = {
    target.name: target
    for target in (
        Target(80, "sm_80", "8.0", 163 * KIB, _AMPERE),
        Target(86, "sm_86", "8.0", 99 * KIB, _AMPERE),
        Target(87, "sm_87", "8.0", 163 * KIB, _AMPERE),
        Target(89, "sm_89", "8.0", 99 * KIB, _ADA),
        Target(90, "sm_90a", "8.0", 227 * KIB, _HOPPER),
        Target(100, "sm_100a", "8.6", 227 * KIB, _BLACKWELL),
        Target(103, "sm_103a", "8.8", 227 * KIB, _BLACKWELL),
        Target(110, "sm_110a", "9.0", 227 * KIB, _BLACKWELL),
        Target(120, "sm_120a", "8.7", 99 * KIB, _WORKSTATION),
        Target(121, "sm_121a", "8.8", 99 * KIB, _WORKSTATION),
    )
}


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
    portable = Target(sm, "sm_90", "8.0", 0, _PORTABLE) if sm >= 90 else TARGETS["sm_80"]._replace(sm=sm)
    return TARGETS.get(f"sm_{sm}", portable)._replace(shared_limit=shared_limit)
