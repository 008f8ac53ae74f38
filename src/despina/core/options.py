"""The choices that a caller makes for one compilation."""

from typing import NamedTuple


class CompileOptions(NamedTuple):
    num_warps: int = 4
    # None leaves the depth of software pipelines to the compiler.
    num_stages: int | None = None
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    # The `input_precision` of an FP32 dot that names none. Empty leaves it to `allow_tf32`.
    fp32_default: str = ""
    # Keeps `tl.device_assert` and `assert`.
    debug: bool = False
    launch_pdl: bool = False
    # Refuse a `num_stages` that does not fit, instead of lowering it.
    strict: bool = False
    # False for the variants that run when tensors overlap which the fast one needs apart, or when its guard fails.
    noalias: bool = True
    guarded: bool = True
