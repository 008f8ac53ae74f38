"""Reduces an angle of any size to a count of quarter turns and a remainder of at most 1.

A float is an integer m times 2**e, so m * (2**e * 2/pi mod 4) counts its quarter turns mod 4. The bits of 2/pi that
matter are a window that starts e places in: higher ones add whole turns. Three words of it leave a full significand
even for the float that lies closest to a multiple of pi/2.
"""

from __future__ import annotations

import itertools

import despina.language as tl
from despina.core.dtypes import integer_type
from despina.language.context import primitive
from despina.language.extra.libdevice.blocks import (
    INFINITY,
    anywhere,
    by_format,
    fma,
    integral,
    is_fp32,
    like,
    ordered_sum,
    real,
    select,
    words,
)
from despina.language.extra.libdevice.coefficients import TWO_OVER_PI
from despina.language.extra.libdevice.signatures import Tile
from despina.language.intrinsics import emit
from despina.language.source import jit

_WINDOW_WORDS = 3
_NO_FRACTION: Tile = tl.constexpr(1.5 * 2.0**23)
# pi/2 in fixed point, with 62 bits of fraction.
_QUARTER_TURN: Tile = tl.constexpr((1 << (TWO_OVER_PI.bit_length() + 62)) // TWO_OVER_PI)


@primitive
def _window(x: Tile, exponent: Tile) -> tuple[Tile, ...]:
    """The words of the window, highest first. Selects pick them, since a table would need memory."""
    width = x.dtype.bits
    word_type, positions = integer_type(width, False), (x.dtype.exponent_bias + 1) // width
    count = positions + _WINDOW_WORDS
    # For the exponent 0, the two bits at the top of the window are worth 2 and 1 in the product.
    table = TWO_OVER_PI >> (TWO_OVER_PI.bit_length() - count * width + x.dtype.fp_mantissa_width + 2)
    row = [tl.full(x.shape, table >> (width * place) & (1 << width) - 1, word_type) for place in reversed(range(count))]
    while positions := positions // 2:
        moves = exponent & positions * width != 0
        row = [select(moves, later, word) for word, later in zip(row, row[positions:])]
    shift = exponent & width - 1
    if width == 32:
        pairs = [high.to(tl.uint64) << 32 | low.to(tl.uint64) for high, low in itertools.pairwise(row)]
        return tuple((pair << shift.to(tl.uint64) >> 32).to(word_type) for pair in pairs)
    return tuple(high << shift | low >> (width - shift) for high, low in itertools.pairwise(row))


@jit
def _turns(size: Tile) -> tuple[Tile, Tile, Tile]:
    """For a size of at least 1: the nearest quarter turn, and the signed fraction of one that is left, in two words."""
    bits = words(size, False)
    significand = bits & (1 << size.dtype.fp_mantissa_width) - 1 | 1 << size.dtype.fp_mantissa_width
    first, second, third = _window(size, (bits >> size.dtype.fp_mantissa_width) - size.dtype.exponent_bias)
    carried = tl.umulhi(significand, third)
    low = significand * second + carried
    high = significand * first + tl.umulhi(significand, second) + (low < carried).to(bits.dtype)
    quadrant = (high + (1 << by_format(size, 29, 61))) >> by_format(size, 30, 62)
    return quadrant.to(tl.int32), high << 2 | low >> by_format(size, 30, 62), low << 2


@jit
def _paired(quadrant: Tile, angle: Tile) -> Tile:
    """Both in one value, so that one branch chooses both."""
    return quadrant.to(tl.uint32).to(tl.uint64) << 32 | words(angle, False).to(tl.uint64)


@jit
def _reduce_fp32(size: Tile) -> tuple[Tile, Tile]:
    """Three parts of pi/2 do for all but huge angles (Cody and Waite)."""
    # The sum is rounded to a whole number, which is left in its lowest bits.
    shifted = fma(size, real(size, "2/pi"), _NO_FRACTION)
    angle = size
    for part in tl.static_range(3):
        angle = fma(shifted - _NO_FRACTION, -real(size, "pi/2", part), angle)
    turns, high, low = _turns(size)
    fraction = (high.to(tl.uint64) << 32 | low.to(tl.uint64)).to(tl.int64)
    exact = emit("mulhi", fraction, like(fraction, _QUARTER_TURN)).to(tl.float32) * 2.0**-62
    huge = (size >= 2.0**17) & (size < INFINITY)
    pair = emit("select", huge, _paired(turns, exact), _paired(words(shifted), angle), rare=True)
    return (pair >> 32).to(tl.int32), pair.to(tl.uint32).to(tl.float32, bitcast=True)


@jit
def _reduce_fp64(size: Tile) -> tuple[Tile, Tile]:
    steps = integral(size * real(size, "2/pi"))
    angle = size
    for part in tl.static_range(3):
        angle = fma(steps, -real(size, "pi/2", part), angle)
    quadrant = steps.to(tl.int32)
    huge = (size >= 2.0**30) & (size < INFINITY)
    if anywhere(huge):
        turns, high, low = _turns(size)
        top = (high.to(tl.int64) >> 11).to(tl.float64) * 2.0**-53
        middle = ((high & 0x7FF) << 42 | low >> 22).to(tl.float64) * 2.0**-106
        fraction, rest = ordered_sum(top, middle)
        rest = fma((low & 0x3FFFFF).to(tl.float64), 2.0**-128, rest)
        small = fma(fraction, real(size, "pi/2", 1), rest * real(size, "pi/2"))
        quadrant = select(huge, turns, quadrant)
        angle = select(huge, fma(fraction, real(size, "pi/2"), small), angle)
    return quadrant, angle


@jit
def quarter_turns(size: Tile) -> tuple[Tile, Tile]:
    """For a size that is not negative. Infinity gives the remainder NaN."""
    return _reduce_fp32(size) if is_fp32(size) else _reduce_fp64(size)
