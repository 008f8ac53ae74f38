"""Exponentials and hyperbolic functions."""

from __future__ import annotations

from typing import Any

import despina.language as tl
from despina.language.extra.libdevice.blocks import (
    by_format,
    clamp,
    fitted,
    fma,
    from_words,
    integral,
    is_fp32,
    larger,
    like,
    odd_series,
    power_of_two,
    real,
    reciprocal,
    scale,
    select,
    smaller,
    special,
    two_product,
    with_sign,
    words,
)
from despina.language.extra.libdevice.signatures import Tile, of_floats
from despina.language.source import jit


@jit
def _expm1_near_zero(r: Tile) -> Tile:
    return fma(r * r, fitted(r, "expm1"), r)


@jit
def _reduce(x: Tile, steps: Tile) -> Tile:
    return fma(steps, -real(x, "ln 2", 1), fma(steps, -real(x, "ln 2"), x))


@jit
def exp_parts(high: Tile, low: Any) -> tuple[Tile, Tile]:
    """e**(high + low) as a factor near 1 and a power of two, so that the caller can multiply before it scales."""
    limit = like(high, 1.25 * high.dtype.exponent_bias)
    beyond = tl.abs(high) > limit
    high = select(beyond, with_sign(limit, high), high)
    steps = integral(high * real(high, "log2 e"))
    rest = fma(steps, -real(high, "ln 2", 1), select(beyond, like(high, 0.0), low))
    return 1.0 + _expm1_near_zero(fma(steps, -real(high, "ln 2"), high) + rest), steps.to(tl.int32)


@jit
def _exp_fp32(x: Tile, log2_base: Any, shift: Any) -> Tile:
    """base**x * 2**shift. The special function unit gets what is left after an integer, which keeps it accurate."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits, ready to become an exponent field.
    biased = clamp(x * real(x, log2_base), -126.0 - shift, 127.0 - shift) + (12582912.0 + 127 + shift)
    rest = fma(x, real(x, log2_base), (12582912.0 + 127 + shift) - biased)
    return special("ex2", fma(x, real(x, log2_base, 1), rest)) * from_words(x, words(biased) << 23)


@jit
def _shifted_exp(x: Tile, shift: Any) -> Tile:
    if is_fp32(x):
        result = _exp_fp32(x, "log2 e", shift)
    else:
        factor, exponent = exp_parts(x, 0.0)
        result = scale(factor, exponent + shift)
    return result


@jit
def _power_fp64(x: Tile, log_base: Any) -> Tile:
    high, low = two_product(x, real(x, log_base))
    factor, exponent = exp_parts(high, fma(x, real(x, log_base, 1), low))
    return scale(factor, exponent)


@of_floats
def exp(x: Tile) -> Tile:
    return _shifted_exp(x, 0)


@of_floats
def exp2(x: Tile) -> Tile:
    return special("ex2", x, False) if is_fp32(x) else _power_fp64(x, "ln 2")


@of_floats
def exp10(x: Tile) -> Tile:
    return _exp_fp32(x, "log2 10", 0) if is_fp32(x) else _power_fp64(x, "ln 10")


@of_floats
def expm1(x: Tile) -> Tile:
    bounded = smaller(larger(x, -40.0, True), by_format(x, 89.0, 710.0), True)
    steps = integral(bounded * real(x, "log2 e"))
    near = tl.abs(x) < 0.41
    series = _expm1_near_zero(select(near, x, _reduce(bounded, steps)))
    # Half of the power of two is a float even where the result is about to overflow.
    half = power_of_two(x, steps.to(tl.int32) - 1)
    return select(near, select(x == 0.0, x, series), 2.0 * fma(half, series, half - 0.5))


@of_floats
def sinh(x: Tile) -> Tile:
    size = tl.abs(x)
    half = _shifted_exp(size, -1)
    return with_sign(select(size < 1.0, odd_series(size, "sinh"), fma(reciprocal(half), -0.25, half)), x)


@of_floats
def cosh(x: Tile) -> Tile:
    half = _shifted_exp(tl.abs(x), -1)
    return fma(reciprocal(half), 0.25, half)


@of_floats
def tanh(x: Tile) -> Tile:
    size = tl.abs(x)
    growth = special("ex2", size * (2 * real(x, "log2 e"))) if is_fp32(x) else exp(size + size)
    return with_sign(select(size < 0.625, odd_series(size, "tanh"), fma(reciprocal(growth + 1.0), -2.0, 1.0)), x)
