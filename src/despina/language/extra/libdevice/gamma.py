"""The gamma function and its logarithm."""

from __future__ import annotations

import despina.language as tl
from despina.language.extra.libdevice.blocks import (
    INFINITY,
    NAN,
    divide,
    fitted,
    fma,
    integral,
    like,
    negate,
    ordered_sum,
    real,
    reciprocal,
    scale,
    select,
    smaller,
    two_product,
)
from despina.language.extra.libdevice.exponentials import exp_parts
from despina.language.extra.libdevice.logarithms import extended_log, log
from despina.language.extra.libdevice.signatures import Tile, of_floats
from despina.language.extra.libdevice.trigonometry import sinpi
from despina.language.source import jit


@jit
def _stirling_correction(x: Tile) -> Tile:
    """lgamma(x) - ((x - 1/2) log x - x + log sqrt(2 pi)), from 4 up."""
    inverse = reciprocal(x)
    return inverse * fitted(inverse * inverse, "stirling")


@of_floats
def lgamma(x: Tile) -> Tile:
    size = tl.abs(x)
    logarithm = log(size)
    # The zeros at 1 and 2 are factored out, so that results near them keep their relative accuracy.
    from_one, from_two = select(size < 0.5, size, size - 1.0), size - 2.0
    near_one = fma(from_one, fitted(from_one, "lgamma_at_1"), select(size < 0.5, negate(logarithm), 0.0))
    far = fma(size - 0.5, logarithm - 1.0, _stirling_correction(size) + (real(x, "ln sqrt(2 pi)") - 0.5))
    direct = select(size < 1.5, near_one, select(size < 4.0, from_two * fitted(from_two, "lgamma_at_2"), far))
    reflected = negate(log(tl.abs(sinpi(size)) * size * (0.5 * real(x, "2/pi")))) - direct
    negative = select(size == integral(size), INFINITY, select(size < 2.0**-60, direct, reflected))
    return select(size == INFINITY, size, select(x < 0.0, negative, direct))


@jit
def _gamma_near_zero(x: Tile) -> Tile:
    """Steps from gamma(1 + rest) to `x`, which lies within 4.5 of zero."""
    steps = integral(x)
    rest = x - steps
    above, below = like(x, 1.0), fma(rest, fitted(rest, "inverse_gamma"), 1.0)
    for step in tl.static_range(1, 4):
        above = select(steps > step, above * (x - step), above)
    for step in tl.static_range(1, 5):
        below = select(steps <= -step, below * (x + step), below)
    return divide(above, select(steps <= 0.0, below * x, below))


@jit
def _gamma_far(x: Tile) -> Tile:
    size = smaller(tl.abs(x), 256.0)
    log_high, log_low = extended_log(size)
    power, power_low = two_product(size - 0.5, log_high)
    high, low = ordered_sum(power, negate(size))
    high, rest = ordered_sum(high, _stirling_correction(size))
    high, last = ordered_sum(high, like(x, real(x, "ln sqrt(2 pi)")))
    low = (fma(size - 0.5, log_low, power_low) + real(x, "ln sqrt(2 pi)", 1)) + (low + rest + last)
    factor, exponent = exp_parts(high, low)
    reflected = scale(divide(real(x, "pi"), sinpi(x) * size * factor), -exponent)
    return select(x < 0.0, reflected, scale(factor, exponent))


@of_floats
def tgamma(x: Tile) -> Tile:
    result = select(tl.abs(x) > 4.25, _gamma_far(x), _gamma_near_zero(x))
    return select((x < 0.0) & (x == integral(x)), NAN, result)
