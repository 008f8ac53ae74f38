"""Python numbers into tensors, and tensors from one dtype into another."""

from __future__ import annotations

import math
import numbers
from typing import Any

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.errors import CompilationError
from despina.language.constants import unwrap
from despina.language.context import builder, primitive, require
from despina.language.values import Shape, block_type, method, one_of, operation, tensor

_LITERAL_INTEGERS = [
    (dtype, dtype.get_int_min_value(), dtype.get_int_max_value())
    for dtype in (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)
]
_FLOAT32_RANGE = 2.0**-126, (2 - 2.0**-23) * 2.0**127
# No NVIDIA instruction converts these. Each maps to the code of the largest value that a conversion gives.
SOFTWARE_FLOATS = {dtypes.float8e4b15: 0x7E, dtypes.float8e4b8: 0x7F, dtypes.float8e5b16: 0x7F}


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or (not isinstance(value, tensor) and isinstance(value, numbers.Real))


def literal_type(number: Any) -> DType:
    """The dtype of a Python number that has no tensor to take one from."""
    if isinstance(number, bool):
        return dtypes.int1
    if isinstance(number, (int, numbers.Integral)):
        for dtype, lowest, highest in _LITERAL_INTEGERS:
            if lowest <= int(number) <= highest:
                return dtype
        raise CompilationError(f"the integer {number} does not fit in 64 bits", "write it as a float")
    if not is_number(number):
        remedy = "pass a tensor, or skip this code under `if ... is not None`" if number is None else "pass a tensor"
        raise CompilationError(f"a tensor or a number is needed here, and this is {number!r}", remedy)
    smallest, largest = _FLOAT32_RANGE
    fits = number == 0 or not math.isfinite(number) or smallest <= abs(number) <= largest
    return dtypes.float32 if fits else dtypes.float64


def constant(number: float, dtype: DType, shape: Shape = ()) -> tensor:
    if dtype.kind == "pointer":
        return reinterpret(constant(number, dtypes.int64, shape), dtype)
    if dtype in SOFTWARE_FLOATS:
        return _encode(constant(number, dtypes.float32, shape), dtype, "rn")
    return tensor(builder().const(number, dtype, shape))


def as_tensor(value: Any) -> tensor:
    if isinstance(value, tensor):
        return value
    value = unwrap(value)
    return value if isinstance(value, tensor) else constant(value, literal_type(value))


def as_dtype(dtype: Any) -> DType:
    dtype = dtype.scalar if isinstance(dtype, block_type) else dtype
    if not isinstance(dtype, DType) or dtype is dtypes.void:
        raise CompilationError(f"{dtype!r} is not a dtype", "pass one such as `tl.float32` or `x.dtype`")
    return dtype


def reinterpret(value: tensor, dtype: DType) -> tensor:
    return value if value.dtype is dtype else operation("bitcast", value, dtype=dtype)


def as_bits(value: tensor) -> tensor:
    """The unsigned integers with the same bits."""
    return reinterpret(value, dtypes.integer_type(value.dtype.bits, signed=False))


def convert(value: Any, dtype: DType, rounding: str | None = None, implicit: bool = False) -> tensor:
    """The nearest value of `dtype`. `implicit` marks a promotion that the kernel's author did not write."""
    if not isinstance(value, tensor):
        # Going through a literal's own type would round it to 32 bits first.
        value = constant(value, dtype) if dtype is dtypes.float64 and is_number(value) else as_tensor(value)
    source = value.dtype
    if source is dtype:
        return value
    if "pointer" in (source.kind, dtype.kind):
        return _convert_pointer(value, dtype)
    if source in SOFTWARE_FLOATS:
        return convert(_decode(value), dtype, rounding)
    if dtype in SOFTWARE_FLOATS:
        return _encode(convert(value, dtypes.float32, rounding if source.bits > 32 else None), dtype, rounding or "rn")
    if (source.is_fp8() and not dtype.is_standard_floating()) or (dtype.is_fp8() and source.kind != "float"):
        return convert(convert(value, dtypes.float32), dtype)
    marked = implicit and source.integral and dtype.integral
    return operation("cast", value, dtype=dtype, rounding=rounding, implicit=marked or None)


def _convert_pointer(value: tensor, dtype: DType) -> tensor:
    require(
        "float" not in (value.dtype.kind, dtype.kind),
        f"{value.dtype} cannot be cast to {dtype}",
        "convert between a pointer and `tl.int64`; to convert what a pointer points at, load it first",
    )
    if value.dtype.bits == dtype.bits:
        return reinterpret(value, dtype)
    return convert(convert(value, dtypes.uint64), dtype)


def _exponent_shift(dtype: DType) -> int:
    """What turns an exponent field of `dtype` into one of fp32, at fp32's position."""
    return (dtypes.float32.exponent_bias - dtype.exponent_bias) << dtypes.float32.fp_mantissa_width


def _decode(value: tensor) -> tensor:
    dtype, mantissa = value.dtype, value.dtype.fp_mantissa_width
    code = convert(as_bits(value), dtypes.uint32)
    magnitude = code & 0x7F
    normal = (magnitude << (23 - mantissa)) + _exponent_shift(dtype)
    subnormal = as_bits(convert(magnitude, dtypes.float32) * 2.0 ** (1 - dtype.exponent_bias - mantissa))
    bits = operation("select", magnitude < (1 << mantissa), subnormal, normal) | ((code & 0x80) << 24)
    if dtype is not dtypes.float8e4b15:
        # These formats have no negative zero: its code is their NaN.
        bits = operation("select", code == 0x80, constant(0x7FC00000, dtypes.uint32, value.shape), bits)
    return reinterpret(bits, dtypes.float32)


def _encode(value: tensor, dtype: DType, rounding: str) -> tensor:
    mantissa, shape = dtype.fp_mantissa_width, value.shape
    dropped = 23 - mantissa
    size = operation("abs", value)
    normal = as_bits(size) - _exponent_shift(dtype)
    if rounding == "rn":
        normal = normal + ((1 << (dropped - 1)) - 1) + ((normal >> dropped) & 1)
    steps = operation("round", size * 2.0 ** (dtype.exponent_bias - 1 + mantissa), rounding=rounding)
    tiny = size < 2.0 ** (1 - dtype.exponent_bias)
    magnitude = operation("select", tiny, convert(steps, dtypes.uint32), normal >> dropped)
    magnitude = operation("min", magnitude, constant(SOFTWARE_FLOATS[dtype], dtypes.uint32, shape))
    code = magnitude | ((as_bits(value) >> 24) & 0x80)
    if dtype is not dtypes.float8e4b15:
        code = operation("select", magnitude == 0, magnitude, code)
        code = operation("select", value != value, constant(0x80, dtypes.uint32, shape), code)
    return reinterpret(convert(code, dtypes.uint8), dtype)


@primitive
def to_tensor(x: Any) -> tensor:
    """A number as a run-time scalar."""
    return as_tensor(x)


@method
@primitive
def cast(input: Any, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> tensor:
    """Convert the values to `dtype`, or with `bitcast` keep their bits. Floats narrow by "rtne", or "rtz" if asked."""
    dtype = as_dtype(dtype)
    source = input.dtype if isinstance(input, tensor) else literal_type(input)
    if bitcast and "pointer" not in (source.kind, dtype.kind):
        require(
            source.bits == dtype.bits,
            f"a bitcast keeps the width, but {source} has {source.bits} bits and {dtype} has {dtype.bits}",
            "cast to a type of the same width first",
        )
        return reinterpret(as_tensor(input), dtype)
    rounding = one_of(fp_downcast_rounding, ("rtne", "rtz"), "`fp_downcast_rounding`")
    if rounding and source is not dtype:
        require(
            source.kind == dtype.kind == "float" and dtype.bits < source.bits,
            f"`fp_downcast_rounding` applies only from a float to a narrower float, and this is {source} to {dtype}",
            "leave it out",
        )
    return convert(input, dtype, "rz" if rounding == "rtz" else None)


tensor.to = cast  # type: ignore[attr-defined]
