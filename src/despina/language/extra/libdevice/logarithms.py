"""Logarithms and inverse hyperbolic functions."""

from __future__ import annotations

import despina.language as tl
from despina.language.extra.libdevice.blocks import (
    INFINITY,
    NAN,
    decompose,
    divide,
    fitted,
    fma,
    is_fp32,
    like,
    negate,
    ordered_sum,
    power_of_two,
    product,
    real,
    reciprocal,
    root,
    select,
    two_product,
    with_sign,
    word_of,
    words,
)
from despina.language.extra.libdevice.signatures import Tile, of_floats
from despina.language.source import jit

# Significands are taken from here to twice this, so that a number near 1 has the exponent 0 and nothing cancels.
_LOWEST: Tile = tl.constexpr(0.5**0.5)


@jit
def _split(x: Tile) -> tuple[Tile, Tile, Tile]:
    """log(x) = exponent * log(2) + distance + correction."""
    significand, exponent = decompose(x, _LOWEST)
    distance = significand - 1.0
    return exponent.to(x.dtype), distance, fitted(distance, "log1p") * distance * distance


@jit
def _add_exponent(exponent: Tile, rest: Tile) -> Tile:
    if not is_fp32(rest):
        rest = fma(exponent, real(rest, "ln 2", 1), rest)
    return fma(exponent, real(rest, "ln 2"), rest)


@jit
def _finish(x: Tile, result: Tile) -> Tile:
    """Puts in the logarithm of what is not positive and finite."""
    return select((x > 0.0) & (x < INFINITY), result, select(x == 0.0, -INFINITY, fma(x, INFINITY, INFINITY)))


@of_floats
def log(x: Tile) -> Tile:
    exponent, distance, correction = _split(x)
    return _finish(x, _add_exponent(exponent, distance + correction))


@of_floats
def log2(x: Tile) -> Tile:
    exponent, distance, correction = _split(x)
    return _finish(x, exponent + fma(distance, real(x, "log2 e"), correction * real(x, "log2 e")))


@of_floats
def log10(x: Tile) -> Tile:
    exponent, distance, correction = _split(x)
    small = fma(exponent, real(x, "log10 2", 1), fma(distance, real(x, "log10 e", 1), correction * real(x, "log10 e")))
    return _finish(x, fma(exponent, real(x, "log10 2"), fma(distance, real(x, "log10 e"), small)))


@of_floats
def log1p(x: Tile) -> Tile:
    whole = x + 1.0
    exponent = ((words(whole) - word_of(x, _LOWEST)) >> x.dtype.fp_mantissa_width).to(tl.int32)
    # The distance comes from `x` itself, since `whole` has lost its low bits. The factor may be subnormal.
    factor = power_of_two(x, 2 - exponent) * 0.25
    distance = fma(x, factor, factor - 1.0)
    series = fma(fitted(distance, "log1p") * distance, distance, distance)
    return select(x == 0.0, x, _finish(whole, _add_exponent(exponent.to(x.dtype), series)))


@jit
def extended_log(x: Tile) -> tuple[Tile, Tile]:
    """The logarithm of a positive, finite `x` as a sum of two floats, from log(m) = 2 atanh((m - 1) / (m + 1))."""
    significand, exponent = decompose(x, _LOWEST)
    distance, inverse = significand - 1.0, reciprocal(significand + 1.0)
    ratio = product(distance, inverse)
    ratio_low = inverse * fma(negate(ratio), distance, fma(ratio, -2.0, distance))
    square, square_low = two_product(ratio, ratio)
    cube, cube_low = two_product(square, ratio)
    term, term_low = two_product(cube, real(x, "2/3"))
    term_low = fma(cube, real(x, "2/3", 1), fma(fma(square_low, ratio, cube_low), real(x, "2/3"), term_low))
    small = fma(cube * square, fitted(square, "atanh_tail"), fma(ratio_low, fma(square, 2.0, 2.0), term_low))
    series, series_low = ordered_sum(ratio + ratio, term)
    steps = exponent.to(x.dtype)
    whole, whole_low = two_product(steps, real(x, "ln 2"))
    total, total_low = ordered_sum(whole, series)
    return ordered_sum(total, total_low + (fma(steps, real(x, "ln 2", 1), whole_low) + (series_low + small)))


@jit
def _log1p_or_double(x: Tile, small: Tile) -> Tile:
    """log1p(small), or log(2x) for an `x` so large that they are the same and its square might overflow."""
    large = x > 2.0**60
    return log1p(select(large, x, small)) + select(large, real(x, "ln 2"), like(x, 0.0))


@of_floats
def asinh(x: Tile) -> Tile:
    size = tl.abs(x)
    return with_sign(_log1p_or_double(size, fma(size, size * reciprocal(1.0 + root(fma(x, x, 1.0))), size)), x)


@of_floats
def acosh(x: Tile) -> Tile:
    excess = x - 1.0
    return select(x >= 1.0, _log1p_or_double(x, excess + root(fma(excess, x, excess))), NAN)


@of_floats
def atanh(x: Tile) -> Tile:
    size = tl.abs(x)
    return with_sign(select(size <= 1.0, 0.5 * log1p(divide(size + size, 1.0 - size)), NAN), x)
