"""Rounding one Python float to a narrower format, without NumPy, for constants."""

import math

from despina.core.dtypes import DType, float8e4nv

_E4M3_NAN = 0x7F


def float_bits(value: float, dtype: DType) -> int:
    """Round to nearest even and encode. 8-bit formats saturate, as the hardware's conversions do."""
    mantissa_bits = dtype.fp_mantissa_width
    magnitude_mask = (1 << (dtype.bits - 1)) - 1
    infinity = magnitude_mask >> mantissa_bits << mantissa_bits
    if math.isnan(value):
        return magnitude_mask
    sign = int(math.copysign(1.0, value) < 0) << (dtype.bits - 1)
    ceiling = infinity if dtype.bits > 8 else (_E4M3_NAN if dtype is float8e4nv else infinity) - 1
    if math.isinf(value):
        return sign | ceiling
    if value == 0:
        return sign
    exponent = max(math.frexp(value)[1] - 1, 1 - dtype.exponent_bias)
    # The hidden bit is left in the significand, where it carries into the exponent field.
    significand = round(math.ldexp(abs(value), mantissa_bits - exponent))
    return sign | min(((exponent + dtype.exponent_bias - 1) << mantissa_bits) + significand, ceiling)


def float_value(bits: int, dtype: DType) -> float:
    mantissa_bits = dtype.fp_mantissa_width
    magnitude_mask = (1 << (dtype.bits - 1)) - 1
    sign = -1.0 if bits >> (dtype.bits - 1) & 1 else 1.0
    exponent, mantissa = divmod(bits & magnitude_mask, 1 << mantissa_bits)
    if dtype is float8e4nv:
        if bits & magnitude_mask == _E4M3_NAN:
            return math.nan
    elif exponent == magnitude_mask >> mantissa_bits:
        return math.nan if mantissa else sign * math.inf
    significand = mantissa + (1 << mantissa_bits if exponent else 0)
    return sign * math.ldexp(significand, max(exponent, 1) - dtype.exponent_bias - mantissa_bits)


def round_float(value: float, dtype: DType) -> float:
    return float_value(float_bits(value, dtype), dtype)
