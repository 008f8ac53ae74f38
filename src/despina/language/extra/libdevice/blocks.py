"""What the math functions are built from. Each serves fp32 and fp64, and a Python number takes the tiles' dtype.

A plain product may be fused into the sum that uses it. Where that would matter, `product` and `fma` say which is meant.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import despina.language as tl
from despina.core.dtypes import integer_type
from despina.core.floats import float_bits, round_float
from despina.language.context import primitive
from despina.language.extra.libdevice.coefficients import POLYNOMIALS
from despina.language.extra.libdevice.signatures import Tile, convert_all, is_tile
from despina.language.intrinsics import emit
from despina.language.source import jit

INFINITY: Any = tl.constexpr(math.inf)
NAN: Any = tl.constexpr(math.nan)

_PI = Fraction("3.14159265358979323846264338327950288419717")
_LN2 = Fraction("0.69314718055994530941723212145817656807550")
_LN10 = Fraction("2.30258509299404568401799145468436420760110")
_REALS = {
    "1": Fraction(1),
    "2/3": Fraction(2, 3),
    "pi": _PI,
    "pi/2": _PI / 2,
    "2/pi": 2 / _PI,
    "ln 2": _LN2,
    "ln 10": _LN10,
    "log2 e": 1 / _LN2,
    "log2 10": _LN10 / _LN2,
    "log10 e": 1 / _LN10,
    "log10 2": _LN2 / _LN10,
    "ln sqrt(2 pi)": Fraction("0.91893853320467274178032973640561763986140"),
}


def _alike(*values: Any) -> list[Tile]:
    return convert_all(values, next(value.dtype for value in values if is_tile(value)))


@primitive
def is_fp32(x: Tile) -> bool:
    return x.dtype.bits == 32


@primitive
def by_format(x: Tile, for_fp32: Any, for_fp64: Any) -> Any:
    return for_fp32 if x.dtype.bits == 32 else for_fp64


@primitive
def like(x: Tile, number: float) -> Tile:
    return tl.full(x.shape, number, x.dtype)


@primitive
def real(x: Tile, name: str, part: int = 0) -> float:
    """A mathematical constant in the format of `x`. Each later part is what the earlier ones leave out."""
    rest = _REALS[name]
    for _ in range(part):
        rest -= Fraction(round_float(float(rest), x.dtype))
    return round_float(float(rest), x.dtype)


@primitive
def word_of(x: Tile, number: float) -> int:
    """The bits that `number` has in the format of `x`."""
    return float_bits(number, x.dtype)


@primitive
def words(x: Tile, signed: bool = True) -> Tile:
    return x.to(integer_type(x.dtype.bits, signed), bitcast=True)


@primitive
def from_words(x: Tile, bits: Tile) -> Tile:
    return bits.to(x.dtype, bitcast=True)


@primitive
def sign_of(x: Tile) -> Tile:
    return words(x, False) & 1 << (x.dtype.bits - 1)


@primitive
def select(condition: Tile, chosen: Any, other: Any) -> Tile:
    return tl.where(condition, *_alike(chosen, other))


@primitive
def fma(a: Any, b: Any, c: Any) -> Tile:
    return emit("fma", *_alike(a, b, c))


@primitive
def product(a: Any, b: Any) -> Tile:
    return emit("mul", *_alike(a, b), rounding="rn")


@primitive
def divide(a: Any, b: Any) -> Tile:
    return emit("fdiv", *_alike(a, b), mode="rn")


@primitive
def negate(x: Tile) -> Tile:
    """Unlike `-x`, which subtracts from zero, it changes the sign of a zero."""
    return emit("neg", x)


@primitive
def root(x: Tile) -> Tile:
    return emit("sqrt", x, mode="rn")


@primitive
def integral(x: Tile, rounding: str = "rn") -> Tile:
    return emit("round", x, rounding=rounding)


@primitive
def smaller(a: Any, b: Any, propagate_nan: bool | None = None) -> Tile:
    return emit("min", *_alike(a, b), propagate_nan=propagate_nan)


@primitive
def larger(a: Any, b: Any, propagate_nan: bool | None = None) -> Tile:
    return emit("max", *_alike(a, b), propagate_nan=propagate_nan)


@primitive
def special(function: str, x: Tile, ftz: bool = True) -> Tile:
    """The special function unit's approximation, for fp32."""
    return emit("approx", x, function=function, ftz=ftz or None)


@primitive
def reciprocal(x: Tile) -> Tile:
    """Within one ULP, where neither `x` nor the result is subnormal."""
    return special("rcp", x) if is_fp32(x) else divide(1.0, x)


@primitive
def inverse_root(x: Tile) -> Tile:
    return special("rsqrt", x, False) if is_fp32(x) else divide(1.0, root(x))


@primitive
def fitted(t: Tile, name: str) -> Tile:
    """One of the polynomials in `coefficients.py`."""
    centre, coefficients = POLYNOMIALS[name, t.dtype.bits]
    distance = t - centre if centre else t
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, distance, coefficient)
    return total


@primitive
def anywhere(condition: Tile) -> Tile:
    return tl.max(condition.to(tl.int32)) != 0 if condition.shape else condition


@jit
def odd_series(x: Tile, name: Any) -> Tile:
    square = x * x
    return fma(fitted(square, name) * square, x, x)


@jit
def clamp(x: Tile, low: Any, high: Any) -> Tile:
    return smaller(larger(x, low), high)


@jit
def with_sign(magnitude: Tile, source: Tile) -> Tile:
    """`magnitude`, negated where the sign bit of `source` is set."""
    return from_words(source, words(magnitude, False) ^ sign_of(source))


@jit
def is_finite(x: Tile) -> Tile:
    return tl.abs(x) < INFINITY


@jit
def is_odd(x: Tile) -> Tile:
    return tl.abs(fma(integral(x * 0.5, "rz"), -2.0, x)) == 1.0


@jit
def two_product(a: Tile, b: Any) -> tuple[Tile, Tile]:
    """The rounded product, and exactly what rounding left out."""
    high = product(a, b)
    return high, fma(a, b, negate(high))


@jit
def ordered_sum(large: Tile, small: Tile) -> tuple[Tile, Tile]:
    """The rounded sum and what it left out, exactly if `large` is zero or has an exponent no lower than `small`'s."""
    high = large + small
    return high, (large - high) + small


@jit
def power_of_two(x: Tile, exponent: Tile) -> Tile:
    """In the format of `x`, in which it must be a normal number."""
    biased = (exponent + x.dtype.exponent_bias).to(words(x).dtype)
    return from_words(x, biased << x.dtype.fp_mantissa_width)


@jit
def scale(x: Tile, exponent: Tile) -> Tile:
    """x * 2**exponent with one rounding, for an `x` near 1 and any int32 exponent."""
    exponent = clamp(exponent, 8 - 2 * x.dtype.exponent_bias, 2 * x.dtype.exponent_bias - 8)
    half = exponent >> 1
    return product(x * power_of_two(x, half), power_of_two(x, exponent - half))


@jit
def decompose(x: Tile, lowest: Any) -> tuple[Tile, Tile]:
    """A positive, finite `x` as significand * 2**exponent, with the significand from `lowest` up to twice that."""
    subnormal = x < like(x, 2.0 ** (1 - x.dtype.exponent_bias))
    bits = words(select(subnormal, x * 2.0**x.dtype.fp_mantissa_width, x))
    exponent = (bits - word_of(x, lowest)) >> x.dtype.fp_mantissa_width
    significand = from_words(x, bits - (exponent << x.dtype.fp_mantissa_width))
    return significand, exponent.to(tl.int32) - tl.where(subnormal, x.dtype.fp_mantissa_width, 0)
