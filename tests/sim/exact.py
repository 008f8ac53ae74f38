"""Floats as rational numbers, rounded by the definition: the reference for the simulator's float instructions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
MODES = ["rn", "rz", "rm", "rp"]
TO_INTEGER = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(value, kind, mode):
    limits = ml_dtypes.finfo(DTYPES[kind])
    value = Fraction(value)
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    magnitude = abs(TO_INTEGER[mode](value / step) * step)
    if magnitude > float(limits.max):
        magnitude = math.inf if mode in ("rn", "rp" if value > 0 else "rm") else float(limits.max)
    return -float(magnitude) if value < 0 else float(magnitude)


def finite_samples(kind, seed, count=256):
    """Numbers of any size, numbers near one, and numbers with few bits, which make ties and cancellations."""
    generator, dtype = np.random.default_rng(seed), np.dtype(DTYPES[kind])
    limits = ml_dtypes.finfo(dtype)
    anything = generator.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    ordinary = generator.standard_normal(count).astype(dtype)
    short = np.ldexp(generator.integers(1, 9, count) * 1.0, -generator.integers(0, limits.nmant + 4, count)).astype(
        dtype
    )
    edges = generator.choice(
        np.array([limits.max, -limits.max, limits.tiny, limits.smallest_subnormal], dtype), count // 4
    )
    values = np.concatenate([anything, ordinary, np.where(generator.random(count) < 0.5, short, ordinary), edges])
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(values) & (values != 0), values, np.ones(1, dtype))


def fractions(values):
    return [Fraction(value) for value in values.astype(np.float64).tolist()]


def assert_identical(actual, expected):
    """Equal, down to the sign of zero."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))
