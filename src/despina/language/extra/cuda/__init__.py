"""`tl.extra.cuda`: special registers, and programmatic dependent launch."""

from __future__ import annotations

from typing import Any

import despina.language as tl
from despina.language.context import current, primitive
from despina.language.extra.cuda import libdevice

__all__ = [
    "convert_custom_float8_sm70",
    "convert_custom_float8_sm80",
    "gdc_launch_dependents",
    "gdc_wait",
    "globaltimer",
    "libdevice",
    "num_threads",
    "num_warps",
    "smid",
]


@primitive
def globaltimer() -> Any:
    """The GPU's clock, in nanoseconds."""
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1)


@primitive
def smid() -> Any:
    """The number of the multiprocessor that runs this program."""
    return tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, is_pure=True, pack=1)


@primitive
def num_warps() -> int:
    return current().options.num_warps


@primitive
def num_threads() -> int:
    return 32 * current().options.num_warps


def _grid_dependency(action: str) -> None:
    # Without dependent launch, a kernel starts only after the one before it has ended, so there is nothing to do.
    target = current().target
    if target is not None and target.has("pdl"):
        text = f"griddepcontrol.{action};\nmov.b32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r", [], tl.int32, is_pure=False, pack=1)


@primitive
def gdc_wait() -> None:
    """Waits until the kernel before this one has ended, and its writes are visible."""
    _grid_dependency("wait")


@primitive
def gdc_launch_dependents() -> None:
    """Lets the next kernel start, once every program of this one has called this or ended."""
    _grid_dependency("launch_dependents")


@primitive
def convert_custom_float8_sm80(arg: Any, dst_ty: Any, fp_downcast_rounding: str | None = None) -> Any:
    """An ordinary cast, which covers `float8e4b15` on every target."""
    return arg.to(dst_ty.scalar, fp_downcast_rounding=fp_downcast_rounding)


convert_custom_float8_sm70 = convert_custom_float8_sm80
