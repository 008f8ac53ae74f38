"""Float arithmetic that NumPy lacks: a fused multiply-add, and results rounded in a chosen direction."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.interp.formats import Array, narrow, redirect, round_to_odd, two_sum

# Multiplying by this splits an fp64 significand into halves whose products are exact.
_SPLITTER = 2.0**27 + 1
# Where operands lie between these, no step of the fp64 multiply-add overflows or underflows.
_SMALLEST_SAFE, _LARGEST_SAFE = 2.0**-400, 2.0**400


def _halves(values: Array) -> tuple[Array, Array]:
    scaled = values * _SPLITTER
    high = scaled - (scaled - values)
    return high, values - high


def _nearest_float(exact: Fraction) -> float:
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma_of_extremes(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    return _nearest_float(Fraction(a) * Fraction(b) + Fraction(c)) if math.isfinite(c) else c


def _fma_fp64(a: Array, b: Array, c: Array) -> Array:
    """The product and the sum as three exact parts, the two small ones added with rounding to odd."""
    a, b, c = np.broadcast_arrays(a, b, c)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = two_sum(product, c)
    rest = round_to_odd(*two_sum(total_error, product_error))
    result = np.where(rest == 0, total, total + rest)
    sizes = np.abs(np.stack([a, b, c]))
    extreme = ~((sizes == 0) | ((sizes > _SMALLEST_SAFE) & (sizes < _LARGEST_SAFE))).all(axis=0)
    if extreme.any():
        triples = zip(a[extreme].tolist(), b[extreme].tolist(), c[extreme].tolist())
        result[extreme] = [_fma_of_extremes(*triple) for triple in triples]
    return result


def _redirect_fp64(nearest: Array, excess: Callable[..., Fraction], operands: list[Array], rounding: str) -> Array:
    """`excess(result, *operands)` has the sign of the result less the exact value."""
    nearest, *operands = np.broadcast_arrays(nearest, *operands)
    signs = np.zeros(nearest.shape)
    for at in np.ndindex(nearest.shape):
        result, numbers = float(nearest[at]), [float(operand[at]) for operand in operands]
        if math.isnan(result) or not all(map(math.isfinite, numbers)):
            continue
        difference = result if math.isinf(result) else excess(Fraction(result), *map(Fraction, numbers))
        signs[at] = (difference > 0) - (difference < 0)
    return redirect(nearest, signs > 0, signs < 0, rounding)


def fma(a: Array, b: Array, c: Array, dtype: DType, rounding: str) -> Array:
    if rounding == "rm":
        # Rounding down mirrors rounding up, which also gives an exact zero sum its negative sign.
        return -fma(-a, b, -c, dtype, "rp")
    if dtype is not dtypes.float64:
        exact_product = a.astype(np.float64) * b.astype(np.float64)
        return narrow(round_to_odd(*two_sum(exact_product, c.astype(np.float64))), dtype, rounding)
    nearest = _fma_fp64(a, b, c)
    if rounding == "rn":
        return nearest
    return _redirect_fp64(nearest, lambda result, x, y, z: result - (x * y + z), [a, b, c], rounding)


def add(a: Array, b: Array, dtype: DType, rounding: str) -> Array:
    return fma(a, np.ones_like(a), b, dtype, rounding)


def subtract(a: Array, b: Array, dtype: DType, rounding: str) -> Array:
    return add(a, -b, dtype, rounding)


def multiply(a: Array, b: Array, dtype: DType, rounding: str) -> Array:
    if dtype is not dtypes.float64:
        return narrow(a.astype(np.float64) * b.astype(np.float64), dtype, rounding)
    return _redirect_fp64(a * b, lambda result, x, y: result - x * y, [a, b], rounding)


def divide(a: Array, b: Array, dtype: DType, rounding: str) -> Array:
    if dtype is not dtypes.float64:
        # An inexact quotient of fp32 values is never within an fp64 rounding of an fp32 value.
        return narrow(a.astype(np.float64) / b.astype(np.float64), dtype, rounding)
    directed = _redirect_fp64(a / b, lambda result, x, y: result - x / y, [a, b], rounding)
    return np.where(b == 0, a / b, directed)


def square_root(a: Array, dtype: DType, rounding: str) -> Array:
    if dtype is not dtypes.float64:
        return narrow(np.sqrt(a.astype(np.float64)), dtype, rounding)
    return _redirect_fp64(np.sqrt(a), lambda result, x: result * result - x, [a], rounding)
