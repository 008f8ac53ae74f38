"""Trigonometric functions and their inverses."""

from __future__ import annotations

import despina.language as tl
from despina.language.extra.libdevice.blocks import (
    divide,
    fitted,
    fma,
    integral,
    negate,
    odd_series,
    real,
    reciprocal,
    root,
    select,
    with_sign,
    words,
)
from despina.language.extra.libdevice.quadrants import quarter_turns
from despina.language.extra.libdevice.signatures import Tile, of_floats
from despina.language.source import jit


@jit
def _cosine_series(angle: Tile) -> Tile:
    square = angle * angle
    return fma(fitted(square, "cos"), square, 1.0)


@jit
def _sine(quadrant: Tile, angle: Tile) -> Tile:
    size = select(quadrant & 1 == 0, odd_series(angle, "sin"), _cosine_series(angle))
    # Subtracting from zero leaves an exact zero positive.
    return select(quadrant & 2 == 0, size, 0.0 - size)


@jit
def sine_and_cosine(size: Tile) -> tuple[Tile, Tile]:
    quadrant, angle = quarter_turns(size)
    return _sine(quadrant, angle), _sine(quadrant + 1, angle)


@of_floats
def sin(x: Tile) -> Tile:
    quadrant, angle = quarter_turns(tl.abs(x))
    return with_sign(_sine(quadrant, angle), x)


@of_floats
def cos(x: Tile) -> Tile:
    quadrant, angle = quarter_turns(tl.abs(x))
    return _sine(quadrant + 1, angle)


@of_floats
def tan(x: Tile) -> Tile:
    quadrant, angle = quarter_turns(tl.abs(x))
    sine, cosine, even = odd_series(angle, "sin"), _cosine_series(angle), quadrant & 1 == 0
    return with_sign(divide(select(even, sine, negate(cosine)), select(even, cosine, sine)), x)


@jit
def _half_turns(x: Tile) -> tuple[Tile, Tile]:
    within_turn = fma(integral(tl.abs(x) * 0.5, "rz"), -2.0, tl.abs(x))
    steps = integral(within_turn + within_turn)
    rest = fma(steps, -0.5, within_turn)
    return steps.to(tl.int32), fma(rest, real(x, "pi"), rest * real(x, "pi", 1))


@of_floats
def sinpi(x: Tile) -> Tile:
    quadrant, angle = _half_turns(x)
    return with_sign(_sine(quadrant, angle), x)


@of_floats
def cospi(x: Tile) -> Tile:
    quadrant, angle = _half_turns(x)
    return _sine(quadrant + 1, angle)


@jit
def _complement(angle: Tile) -> Tile:
    return real(angle, "pi/2") - (angle - real(angle, "pi/2", 1))


@jit
def _supplement(angle: Tile) -> Tile:
    return real(angle, "pi") - (angle - real(angle, "pi", 1))


@of_floats
def atan(x: Tile) -> Tile:
    size = tl.abs(x)
    angle = odd_series(select(size > 1.0, reciprocal(size), size), "atan")
    return with_sign(select(size > 1.0, _complement(angle), angle), x)


@of_floats
def atan2(y: Tile, x: Tile) -> Tile:
    across, up = tl.abs(x), tl.abs(y)
    steep = up > across
    slope = divide(select(steep, across, up), select(steep, up, across))
    # Two zeros or two infinities have no quotient, but they have a direction.
    angle = odd_series(select(up == across, select(up == 0.0, up, 1.0), slope), "atan")
    angle = select(steep, _complement(angle), angle)
    return with_sign(select(words(x) < 0, _supplement(angle), angle), y)


@jit
def _arcsine_parts(size: Tile) -> tuple[Tile, Tile]:
    """asin(size); or, where the flag says that `size` is near 1, half of acos(size)."""
    near_one = size > 0.5625
    return near_one, odd_series(select(near_one, root(fma(size, -0.5, 0.5)), size), "asin")


@of_floats
def asin(x: Tile) -> Tile:
    near_one, angle = _arcsine_parts(tl.abs(x))
    return with_sign(select(near_one, _complement(angle + angle), angle), x)


@of_floats
def acos(x: Tile) -> Tile:
    near_one, angle = _arcsine_parts(tl.abs(x))
    doubled = angle + angle
    return select(near_one, select(x < 0.0, _supplement(doubled), doubled), _complement(with_sign(angle, x)))
