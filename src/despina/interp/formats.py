"""How each dtype is held in NumPy, and conversions between dtypes that round once."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.floats import float_bits, float_value

# A NumPy array or scalar.
Array = Any

_WIDE_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
_FP8 = {dtypes.float8e4nv: (ml_dtypes.float8_e4m3fn, 448.0), dtypes.float8e5: (ml_dtypes.float8_e5m2, 57344.0)}
_FP8_NAN = np.uint8(0x7F)
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@functools.cache
def storage(dtype: DType) -> np.dtype:
    """Pointers are int64 addresses, and 8-bit floats, which have no arithmetic, are their bits."""
    if dtype.kind == "float":
        return np.dtype(_WIDE_FLOATS.get(dtype.name, np.uint8))
    return np.dtype({"bool": "bool", "pointer": "int64"}.get(dtype.kind, dtype.name))


def bits_of(values: Array) -> Array:
    return np.asarray(values).view(_UNSIGNED[values.dtype.itemsize])


def scalar(number: float, dtype: DType) -> Array:
    """A Python number as a NumPy scalar. Integers wrap and floats round."""
    if dtype.kind == "bool":
        return np.bool_(number)
    bits = float_bits(float(number), dtype) if dtype.kind == "float" else int(number) & ((1 << dtype.bits) - 1)
    return np.array(bits, _UNSIGNED[dtype.bytes]).view(storage(dtype))[()]


@functools.cache
def _fp8_values(dtype: DType) -> Array:
    return np.array([float_value(bits, dtype) for bits in range(256)], np.float32)


def widen(values: Array, dtype: DType) -> Array:
    """A float of any format, exactly, as fp32 or as the fp64 that it is."""
    if dtype.bits == 8:
        return _fp8_values(dtype)[values]
    return values if dtype.bits >= 32 else values.astype(np.float32)


def two_sum(left: Array, right: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what rounding left out of it."""
    total = left + right
    right_part = total - left
    return total, (left - (total - right_part)) + (right - right_part)


def round_to_odd(nearest: Array, error: Array) -> Array:
    """Of the two floats around `nearest + error`, the one with an odd significand; an exact value is kept.

    Rounding that again, in any direction, to a format at least two bits narrower is the same as rounding once.
    """
    move = ((error > 0) | (error < 0)) & (bits_of(nearest) & 1 == 0)
    return np.where(move, np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype)), nearest)


def redirect(nearest: Array, above: Array, below: Array, rounding: str) -> Array:
    """Turn a result rounded to nearest into a directed one, given where it lies `above` or `below` the exact value."""
    bits = bits_of(nearest)
    one = bits.dtype.type(1)
    negative = bits >> bits.dtype.type(8 * bits.itemsize - 1) == one
    too_large, too_small = np.where(negative, below, above), np.where(negative, above, below)
    outward = {"rz": np.False_, "rm": negative, "rp": ~negative}[rounding]
    moved = np.where(too_large & ~outward, bits - one, np.where(too_small & outward, bits + one, bits))
    return moved.view(nearest.dtype)


def narrow(values: Array, dtype: DType, rounding: str = "rn") -> Array:
    """Round fp32 or fp64 values to `dtype`. 8-bit formats saturate."""
    source = values
    if values.dtype == np.float64 and dtype.bits < 32:
        single = values.astype(np.float32)
        source = round_to_odd(single, values - single)
    if dtype.bits == 8:
        format, largest = _FP8[dtype]
        rounded = bits_of(np.clip(source, np.float32(-largest), np.float32(largest)).astype(format))
        result = np.where(np.isnan(source), _FP8_NAN, rounded)
    else:
        result = source.astype(storage(dtype))
    if rounding == "rn":
        return result
    held = widen(result, dtype)
    return redirect(result, held > values, held < values, rounding)


def _integer_to_float(values: Array, dtype: DType, rounding: str) -> Array:
    if values.dtype.itemsize < 8:
        return narrow(values.astype(np.float64), dtype, rounding)
    low = values & values.dtype.type(0xFFFFFFFF)
    nearest, error = two_sum((values - low).astype(np.float64), low.astype(np.float64))
    if dtype is not dtypes.float64:
        return narrow(round_to_odd(nearest, error), dtype, rounding)
    return nearest if rounding == "rn" else redirect(nearest, error < 0, error > 0, rounding)


def _float_to_integer(values: Array, dtype: DType) -> Array:
    held = storage(dtype)
    limits = np.iinfo(held)
    wide = values.astype(np.float64)
    too_large = wide >= float(limits.max + 1)
    inside = np.where(too_large | np.isnan(wide), 0.0, np.maximum(wide, float(limits.min)))
    return np.where(too_large, held.type(limits.max), inside.astype(held))


def convert(values: Array, source: DType, target: DType, rounding: str = "rn") -> Array:
    """The `cast` operation."""
    if source is target:
        return values
    if source.kind != "float":
        if target.kind == "float":
            return _integer_to_float(values, target, rounding)
        return values.astype(storage(target))
    wide = widen(values, source)
    if target.kind == "float":
        return narrow(wide, target, rounding)
    return wide != 0 if target.kind == "bool" else _float_to_integer(wide, target)
