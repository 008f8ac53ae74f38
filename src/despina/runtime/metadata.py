"""`CompiledKernel.metadata`, with the fields that Triton's callers read."""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.lowered import LoweredKernel
from despina.runtime.arguments.signature import GPUTarget
from despina.runtime.variant import Variant

_TRITON_DEFAULT_STAGES = 3


class KernelMetadata(NamedTuple):
    """`shared` is in bytes. `threads` are one program's: 32 * `num_warps`, unless the compiler chose otherwise."""

    name: str
    hash: str
    target: GPUTarget
    num_warps: int
    num_stages: int
    num_ctas: int
    threads: int
    shared: int
    maxnreg: int | None
    debug: bool
    enable_fp_fusion: bool
    launch_pdl: bool
    launch_cooperative_grid: bool
    cluster_dims: tuple[int, int, int] = (1, 1, 1)
    warp_size: int = 32
    tmem_size: int = 0
    global_scratch_size: int = 0
    profile_scratch_size: int = 0


def metadata_of(name: str, key: str, variant: Variant, lowered: LoweredKernel | None) -> KernelMetadata:
    (options, num_ctas, cooperative), target = variant.options, variant.target
    return KernelMetadata(
        name=name,
        hash=key,
        target=GPUTarget.describing(target),
        num_warps=options.num_warps,
        num_stages=options.num_stages or _TRITON_DEFAULT_STAGES,
        num_ctas=num_ctas,
        threads=lowered.threads if lowered else 32 * options.num_warps,
        shared=lowered.shared_bytes if lowered else 0,
        maxnreg=options.maxnreg,
        debug=options.debug,
        enable_fp_fusion=options.enable_fp_fusion,
        launch_pdl=options.launch_pdl,
        launch_cooperative_grid=cooperative,
    )
