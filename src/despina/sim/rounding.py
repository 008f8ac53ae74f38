"""Float formats, and correct rounding to them in every mode.

Results are found in float64. Where that is itself inexact it is rounded to odd: truncated, with the last bit set if
anything was lost. With two or more bits to spare, rounding that again gives what rounding the exact value would.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np

from despina.sim.scalars import Array

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda value: np.trunc(value + np.copysign(0.5, value)),
}


@dataclass(frozen=True, eq=False)
class Format:
    dtype: np.dtype
    storage: np.dtype
    precision: int
    least_exponent: int
    """Of the smallest normal number."""
    largest: float
    nan: int | None
    """The one NaN that arithmetic returns. Double precision keeps payloads instead, and a format with no NaN
    gives its largest number."""

    def decode(self, bits: Array) -> Array:
        return bits.view(self.dtype).astype(np.float64)

    def encode(self, values: Array) -> Array:
        """The bits of values that are representable already, or whose cast rounds once and to nearest."""
        bits = values.astype(self.dtype, copy=False).view(self.storage)
        if self.nan is not None:
            invalid = np.isnan(values)
            if np.count_nonzero(invalid):
                return np.where(invalid, self.storage.type(self.nan), bits)
        return bits

    def quantum(self, values: Array) -> Array:
        """The exponent of the last place that this format keeps of each value."""
        return np.maximum(np.frexp(values)[1] - 1, self.least_exponent) - (self.precision - 1)

    def round(self, values: Array, mode: str, *, finite: bool = False) -> Array:
        """The bits of float64 `values` rounded by `mode`. `finite` turns overflow into the largest number."""
        quantum = self.quantum(values)
        rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -quantum)), quantum)
        too_large = np.abs(rounded) > self.largest
        if np.count_nonzero(too_large):
            inward = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False) & np.isfinite(values)
            rounded = np.where(too_large, np.copysign(np.where(inward | finite, self.largest, np.inf), values), rounded)
        return self.encode(rounded)

    def flush(self, bits: Array) -> Array:
        """Subnormal numbers become zeros of the same sign."""
        sign = self.sign_bit
        return np.where(bits & ~sign < 1 << (self.precision - 1), bits & sign, bits)

    @property
    def sign_bit(self) -> np.unsignedinteger:
        return self.storage.type(1 << (8 * self.storage.itemsize - 1))


def _format(kind: type, nan: int | None) -> Format:
    dtype, limits = np.dtype(kind), ml_dtypes.finfo(kind)
    return Format(dtype, np.dtype(f"u{dtype.itemsize}"), limits.nmant + 1, limits.minexp, float(limits.max), nan)


FORMATS = {
    "f64": _format(np.float64, None),
    "f32": _format(np.float32, 0x7FFF_FFFF),
    "f16": _format(np.float16, 0x7FFF),
    "bf16": _format(ml_dtypes.bfloat16, 0x7FFF),
    "e4m3": _format(ml_dtypes.float8_e4m3fn, 0x7F),
    "e5m2": _format(ml_dtypes.float8_e5m2, 0x7F),
    "e3m2": _format(ml_dtypes.float6_e3m2fn, 0x1F),
    "e2m3": _format(ml_dtypes.float6_e2m3fn, 0x1F),
    "e2m1": _format(ml_dtypes.float4_e2m1fn, 0x7),
    "tf32": Format(np.dtype(np.float32), np.dtype(np.uint32), 11, -126, (2 - 2.0**-10) * 2.0**127, 0x7FFF_E000),
}


def two_sum(left: Array, right: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    total = left + right
    right_part = total - left
    return total, (left - (total - right_part)) + (right - right_part)


def odd_sum(left: Array, right: Array) -> Array:
    """The sum rounded to odd."""
    total, lost = two_sum(left, right)
    inexact = np.abs(lost) > 0
    if not np.count_nonzero(inexact):
        return total
    truncated = total.view(np.int64) - (inexact & (np.signbit(lost) != np.signbit(total)))
    return (truncated | inexact).view(np.float64)


def redirect(nearest: Array, lost: Array, mode: str) -> Array:
    """Round a float64 by `mode`, given its nearest value and the sign of the exact value less that."""
    if mode == "rn":
        return nearest
    upward = nearest < 0 if mode == "rz" else np.array(mode == "rp")
    wrong_side = np.where(upward, lost > 0, lost < 0) & ((nearest != 0) | (mode != "rz"))
    return np.where(wrong_side, np.nextafter(nearest, np.where(upward, np.inf, -np.inf)), nearest)


def exactly(formula: Callable[..., Fraction], mode: str, estimate: Array, chosen: Array, *operands: Array) -> Array:
    """Redo the `chosen` float64 results, whose operands are finite, in rational arithmetic."""
    nearest, lost = estimate.copy(), np.zeros(len(estimate))
    for index in chosen.nonzero()[0]:
        exact = formula(*(Fraction(float(operand[index])) for operand in operands))
        if exact:
            try:
                nearest[index] = value = float(exact)
                lost[index] = (exact > value) - (exact < value)
            except OverflowError:
                nearest[index], lost[index] = (math.inf, -1) if exact > 0 else (-math.inf, 1)
    return redirect(nearest, lost, mode)


def fused_double(left: Array, right: Array, addend: Array, mode: str) -> Array:
    """`left * right + addend` in float64 with one rounding."""
    product = left * right
    finite_factors = np.isfinite(left) & np.isfinite(right)
    # A product that overflows only when rounded must not cancel an infinite addend.
    estimate = np.where(finite_factors & np.isinf(addend), addend, product + addend)
    hard = finite_factors & np.isfinite(addend)
    if mode == "rn":
        # Boldo and Melquiond's emulation, which holds while no step overflows or underflows.
        (left_high, left_low), (right_high, right_low) = _halves(left), _halves(right)
        lost = left_high * right_high - product + left_high * right_low + left_low * right_high + left_low * right_low
        high, low = two_sum(addend, product)
        result = high + odd_sum(low, lost)
        easy = np.isfinite(result) & (np.abs(product) > 2.0**-900) & (result != 0)
        easy &= np.minimum(np.abs(left), np.abs(right)) > 2.0**-900
        estimate = np.where(easy, result, estimate)
        hard &= ~easy & (left != 0) & (right != 0)
    return exactly(lambda a, b, c: a * b + c, mode, estimate, hard, left, right, addend) if hard.any() else estimate


def _halves(value: Array) -> tuple[Array, Array]:
    """Two parts of at most 26 bits, so that their products are exact."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high
