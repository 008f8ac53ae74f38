"""Powers, roots and Euclidean norms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import despina.language as tl
from despina.language.extra.libdevice.blocks import (
    INFINITY,
    NAN,
    by_format,
    clamp,
    decompose,
    divide,
    fma,
    integral,
    inverse_root,
    is_finite,
    is_odd,
    larger,
    negate,
    power_of_two,
    product,
    reciprocal,
    root,
    scale,
    select,
    special,
    two_product,
    with_sign,
    words,
)
from despina.language.extra.libdevice.exponentials import exp_parts
from despina.language.extra.libdevice.logarithms import extended_log
from despina.language.extra.libdevice.signatures import (
    Public,
    Tile,
    broadcast_all,
    float_arguments,
    is_tile,
    of_floats,
    public,
)
from despina.language.source import jit


@jit
def _power(x: Tile, y: Tile, odd: Tile) -> Tile:
    size = tl.abs(x)
    log_high, log_low = extended_log(size)
    high, low = two_product(y, log_high)
    ordinary = (size > 0.0) & (size < INFINITY)
    # The logarithm of zero, infinity or NaN has the sign of this, and only a NaN needs more than the sign.
    high = select(ordinary, high, (size - 1.0) * INFINITY * y)
    factor, exponent = exp_parts(high, fma(y, log_low, low))
    result = select(size == 1.0, select(y == y, 1.0, y), scale(factor, exponent))
    result = select(odd, with_sign(result, x), result)
    result = select(ordinary & (x < 0.0) & (y != integral(y)), NAN, result)
    return select((y == 0.0) | (x == 1.0), 1.0, result)


def _pow(x: Any, y: Any) -> Tile:
    if is_tile(y) and y.dtype.integral:
        x, y = broadcast_all([*float_arguments("pow", [x]), y])
        # A large exponent loses its parity on the way to a float.
        return _power(x, y.to(x.dtype), y & 1 == 1)
    squares = not is_tile(y) and y == 2
    x, y = float_arguments("pow", [x, y])
    return product(x, x) if squares else _power(x, y, is_odd(y))


pow = public("pow", lambda name, values: values, _pow, 2)


@of_floats
def rsqrt(x: Tile) -> Tile:
    return inverse_root(x)


@of_floats
def rsqrt_rn(x: Tile) -> Tile:
    return inverse_root(x.to(tl.float64)).to(x.dtype)


@jit
def _cube_root_parts(x: Tile) -> tuple[Tile, Tile]:
    significand, exponent = decompose(tl.abs(x), 1.0)
    # The offset keeps the dividend positive, where division rounds down.
    third = (exponent + 1200) // 3 - 400
    reduced = significand * power_of_two(x, exponent - 3 * third)
    estimate = special("ex2", special("lg2", reduced.to(tl.float32)) * (1 / 3)).to(x.dtype)
    for _ in tl.static_range(by_format(x, 1, 2)):
        square, square_low = two_product(estimate, estimate)
        excess = fma(square_low, estimate, fma(square, estimate, negate(reduced)))
        estimate = fma(excess * reciprocal(square), -1 / 3, estimate)
    return with_sign(estimate, x), third


@of_floats
def cbrt(x: Tile) -> Tile:
    estimate, exponent = _cube_root_parts(x)
    return select(is_finite(x) & (x != 0.0), estimate * power_of_two(x, exponent), x)


@of_floats
def rcbrt(x: Tile) -> Tile:
    return divide(1.0, cbrt(x))


@jit
def _norm_scale(largest: Tile) -> tuple[Tile, Tile]:
    """A power of two that brings `largest` to where its square is a normal number, and its inverse."""
    exponent = (words(largest) >> largest.dtype.fp_mantissa_width).to(tl.int32) - largest.dtype.exponent_bias
    exponent = clamp(exponent, 1 - largest.dtype.exponent_bias, largest.dtype.exponent_bias - 1)
    return power_of_two(largest, -exponent), power_of_two(largest, exponent)


def _norm(name: str, arity: int, inverted: bool) -> Public:
    def body(*sides: Tile) -> Tile:
        largest = functools.reduce(larger, map(tl.abs, sides))
        down, up = _norm_scale(largest)
        length = root(_sum_of_squares([side * down for side in sides]))
        result = divide(1.0, length) * down if inverted else length * up
        return select(largest == INFINITY, 0.0 if inverted else INFINITY, result)

    return public(name, float_arguments, body, arity)


def _sum_of_squares(sides: Sequence[Tile]) -> Tile:
    return functools.reduce(lambda total, side: fma(side, side, total), sides[1:], product(sides[0], sides[0]))


hypot, rhypot = _norm("hypot", 2, False), _norm("rhypot", 2, True)
norm3d, rnorm3d = _norm("norm3d", 3, False), _norm("rnorm3d", 3, True)
norm4d, rnorm4d = _norm("norm4d", 4, False), _norm("rnorm4d", 4, True)
