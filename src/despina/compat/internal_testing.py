"""`triton._internal_testing`: the helpers that Triton's test suite imports. It needs pytest and PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pytest
import torch

from despina import language
from despina.compat import knobs
from despina.compat.driver import driver
from despina.compat.utilities import type_canonicalisation_dict
from despina.core import settings
from despina.core.dtypes import DType
from despina.runtime.arguments.arrays import TensorWrapper, reinterpret
from despina.runtime.arguments.binding import parse_type
from despina.runtime.arguments.signature import GPUTarget

int_dtypes = [f"int{bits}" for bits in (8, 16, 32, 64)]
uint_dtypes = [f"u{name}" for name in int_dtypes]
float_dtypes = [f"float{bits}" for bits in (16, 32, 64)]
integral_dtypes = [*int_dtypes, *uint_dtypes]
dtypes = [*integral_dtypes, *float_dtypes]
float_dtypes_with_bfloat16 = [*float_dtypes, "bfloat16"]
dtypes_with_bfloat16 = [*dtypes, "bfloat16"]
torch_float8_dtypes = ["float8_e4m3fn", "float8_e5m2"]
torch_dtypes = ["bool", *int_dtypes, "uint8", *float_dtypes_with_bfloat16]
tma_dtypes = sorted(name for name in dtypes_with_bfloat16 if not name.endswith("64"))

# The suite's tolerances were chosen for the data that this seed gives.
_SEED = 17


def is_interpreter() -> bool:
    return settings.current().interpret


def get_current_target() -> GPUTarget | None:
    return None if is_interpreter() else driver.active.get_current_target()


def get_arch() -> str:
    target = get_current_target()
    return str(target.arch) if target else ""


def _generation() -> int:
    """The major compute capability, or 0 without a GPU target."""
    return int(get_arch() or 0) // 10


def is_cuda() -> bool:
    return _generation() > 0


def is_ampere_or_newer() -> bool:
    return _generation() >= 8


def is_hopper() -> bool:
    return _generation() == 9


def is_hopper_or_newer() -> bool:
    return _generation() >= 9


def is_blackwell() -> bool:
    return _generation() in (10, 11)


def is_blackwell_ultra() -> bool:
    return get_arch() == "103"


def is_rubin() -> bool:
    return get_arch() == "107"


def is_sm12x() -> bool:
    return _generation() == 12


def _other_vendor() -> bool:
    return False


is_hip = is_hip_cdna = is_hip_cdna2 = is_hip_cdna3 = is_hip_cdna4 = _other_vendor
is_hip_cdna3_or_newer = is_hip_rdna = is_hip_rdna3 = is_hip_rdna4 = _other_vendor
is_hip_gfx11 = is_hip_gfx12 = is_hip_gfx1250 = is_xpu = _other_vendor


def supports_tma(byval_only: bool = False) -> bool:
    return is_interpreter() or is_hopper_or_newer()


supports_ws = supports_tma


def tma_skip_msg(byval_only: bool = False) -> str:
    return "needs the tensor memory accelerator of SM90 or later"


requires_tma = pytest.mark.skipif(not supports_tma(), reason=tma_skip_msg())


def numpy_random(
    shape: Any, dtype_str: str, rs: np.random.RandomState | None = None, low: Any = None, high: Any = None
) -> Any:
    """Integers are never zero, so that they may divide. BF16 comes as FP32, and FP8 as the int8 of small values."""
    generator = rs or np.random.RandomState(_SEED)
    if dtype_str in integral_dtypes:
        limits = np.iinfo(dtype_str)
        low = limits.min if low is None else max(low, limits.min)
        high = limits.max if high is None else min(high, limits.max)
        integers = generator.randint(low, high, shape, dtype=np.dtype(dtype_str))
        integers[integers == 0] = 1
        return integers
    if dtype_str and "float8" in dtype_str:
        return generator.randint(20, 40, shape, dtype=np.int8)
    normal = generator.normal(size=shape)
    if dtype_str in ("bool", "bool_", "int1"):
        return normal > 0
    if dtype_str == "bfloat16":
        return (normal.astype(np.float32).view(np.uint32) >> 16 << 16).view(np.float32)
    if dtype_str not in float_dtypes:
        raise RuntimeError(f"cannot make random data of the dtype {dtype_str!r}")
    return normal.astype(dtype_str)


def to_triton(x: Any, device: Any, dst_type: str | None = None) -> Any:
    """Unsigned and FP8 data are held in signed tensors, and reinterpreted."""
    if x.dtype.name in uint_dtypes:
        return reinterpret(torch.tensor(x.astype(x.dtype.name[1:]), device=device), DType(x.dtype.name))
    tensor = torch.tensor(x, device=device)
    if dst_type and "float8" in dst_type:
        return reinterpret(tensor, getattr(language, dst_type))
    return tensor.bfloat16() if dst_type == "bfloat16" and tensor.dtype is torch.float32 else tensor


def unwrap_tensor(tensor: Any) -> Any:
    return tensor.base if isinstance(tensor, TensorWrapper) else tensor


def to_numpy(x: Any) -> Any:
    tensor = unwrap_tensor(x).cpu()
    array = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return array.astype(torch_dtype_name(x.dtype)) if isinstance(x, TensorWrapper) else array


def torch_dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def str_to_triton_dtype(name: str) -> DType:
    return parse_type(type_canonicalisation_dict[name])


def default_alloc_fn(size: int, alignment: int, stream: int | None) -> Any:
    return torch.empty(size, dtype=torch.int8, device=driver.active.get_active_torch_device())


def _fresh_knobs_impl(skipped_attr: Collection[str] | None = None) -> tuple[Callable[[], Any], Callable[[], None]]:
    """A function that returns every knob to its default, and one that undoes it. The interpreter stays selected."""
    scopes = contextlib.ExitStack()

    def freshen() -> Any:
        interpret = is_interpreter()
        for name, group in vars(knobs).items():
            if isinstance(group, knobs.base_knobs) and name not in (skipped_attr or ()):
                scopes.enter_context(group.scope())
                group.reset()
        knobs.runtime.interpret = interpret or None
        return knobs

    return freshen, scopes.close
