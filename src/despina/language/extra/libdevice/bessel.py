"""Bessel functions of orders 0 and 1: a series near zero, and an amplitude and a phase beyond it."""

from __future__ import annotations

from typing import Any

import despina.language as tl
from despina.core.errors import CompilationError
from despina.language.extra.libdevice.blocks import (
    INFINITY,
    divide,
    fitted,
    fma,
    inverse_root,
    negate,
    real,
    reciprocal,
    root,
    scale,
    select,
    smaller,
    with_sign,
)
from despina.language.extra.libdevice.exponentials import exp_parts
from despina.language.extra.libdevice.logarithms import log
from despina.language.extra.libdevice.signatures import Tile, of_floats, public
from despina.language.extra.libdevice.trigonometry import sine_and_cosine
from despina.language.source import jit


@jit
def _waves(size: Tile, in_phase: Any, quadrature: Any) -> tuple[Tile, Tile]:
    """(J0, Y0) from the fits of order 0, and (-Y1, J1) from those of order 1, whose phase is a quarter turn behind."""
    inverse = reciprocal(size)
    p, q = fitted(inverse * inverse, in_phase), inverse * fitted(inverse * inverse, quadrature)
    sine, cosine = sine_and_cosine(size)
    # These are the cosine and the sine of x - pi/4, times the square root of 2.
    along, across = cosine + sine, sine - cosine
    amplitude = inverse_root(size) * (0.5 * real(size, "2/pi")) ** 0.5
    first, second = amplitude * fma(p, along, negate(q) * across), amplitude * fma(p, across, q * along)
    return select(size == INFINITY, 0.0, first), select(size == INFINITY, 0.0, second)


@of_floats
def j0(x: Tile) -> Tile:
    size = tl.abs(x)
    return select(size < 4.0, fitted(x * x, "j0"), _waves(size, "hankel_p0", "hankel_q0")[0])


@of_floats
def j1(x: Tile) -> Tile:
    size = tl.abs(x)
    return with_sign(select(size < 4.0, size * fitted(x * x, "j1"), _waves(size, "hankel_p1", "hankel_q1")[1]), x)


@of_floats
def y0(x: Tile) -> Tile:
    near = fma(log(x) * real(x, "2/pi"), fitted(x * x, "j0"), fitted(x * x, "y0"))
    return select(x < 4.0, near, _waves(tl.abs(x), "hankel_p0", "hankel_q0")[1])


@of_floats
def y1(x: Tile) -> Tile:
    regular = fma(log(x) * real(x, "2/pi"), fitted(x * x, "j1"), fitted(x * x, "y1"))
    near = select(x == 0.0, -INFINITY, fma(x, regular, divide(-real(x, "2/pi"), x)))
    return select(x < 4.0, near, 0.0 - _waves(tl.abs(x), "hankel_p1", "hankel_q1")[0])


@jit
def _growth(size: Tile, name: Any) -> Tile:
    bounded = smaller(size, 1024.0, True)
    factor, exponent = exp_parts(bounded, 0.0)
    return scale(divide(factor * fitted(reciprocal(bounded), name), root(bounded)), exponent)


@of_floats
def cyl_bessel_i0(x: Tile) -> Tile:
    size = tl.abs(x)
    return select(size < 9.0, fitted(x * x, "i0"), _growth(size, "i0_far"))


@of_floats
def cyl_bessel_i1(x: Tile) -> Tile:
    size = tl.abs(x)
    return with_sign(select(size < 9.0, size * fitted(x * x, "i1"), _growth(size, "i1_far")), x)


def _of_any_order(*values: Any) -> Tile:
    raise CompilationError(
        "libdevice.jn and libdevice.yn are not available: Despina has Bessel functions of orders 0 and 1 only",
        "use j0, j1, y0 or y1, and the recurrence f(n + 1) = 2n / x * f(n) - f(n - 1) for higher orders",
    )


jn, yn = (public(name, lambda name, values: values, _of_any_order, 2) for name in ("jn", "yn"))
