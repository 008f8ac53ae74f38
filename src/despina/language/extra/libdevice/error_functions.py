"""The error function, its complements and inverses, and the normal distribution."""

from __future__ import annotations

from typing import Any

import despina.language as tl
from despina.language.extra.libdevice.blocks import (
    INFINITY,
    by_format,
    divide,
    fitted,
    fma,
    inverse_root,
    is_fp32,
    negate,
    reciprocal,
    root,
    scale,
    select,
    smaller,
    special,
    two_product,
    with_sign,
)
from despina.language.extra.libdevice.exponentials import exp_parts
from despina.language.extra.libdevice.logarithms import log
from despina.language.extra.libdevice.signatures import Tile, of_floats
from despina.language.source import jit


@jit
def _erfcx_of_size(size: Tile) -> Tile:
    """(1 + 2x) erfcx(x) stays near 1 on the whole half line, which (x - 3) / (x + 3) maps to an interval."""
    bounded = smaller(size, 2.0**60)
    inverse = reciprocal(bounded + 3.0)
    position = fma(inverse, -6.0, 1.0)
    # One Newton step, on the residual of position * (x + 3) = x - 3.
    position = fma(fma(negate(position), bounded, fma(position + 1.0, -3.0, bounded)), inverse, position)
    return divide(fma(fitted(position, "erfcx"), 0.5, 0.5), size + 0.5)


@jit
def _times_gaussian(factor: Tile, x: Tile, coefficient: Any) -> Tile:
    """factor * exp(coefficient * x**2), for a power of two as the coefficient. The square is kept exact."""
    high, low = two_product(x * coefficient, x)
    near_one, exponent = exp_parts(high, low)
    return scale(factor * near_one, exponent)


@of_floats
def erf(x: Tile) -> Tile:
    size = tl.abs(x)
    if is_fp32(x):
        complement = special("ex2", fitted(smaller(size, 4.0), "log2_erfc"))
    else:
        complement = _times_gaussian(_erfcx_of_size(size), x, -1.0)
    return with_sign(select(size >= 1.0, 1.0 - complement, fma(fitted(x * x, "erf"), size, size)), x)


@of_floats
def erfc(x: Tile) -> Tile:
    tail = _times_gaussian(_erfcx_of_size(tl.abs(x)), x, -1.0)
    return select(x < 0.0, 2.0 - tail, tail)


@of_floats
def erfcx(x: Tile) -> Tile:
    scaled = _erfcx_of_size(tl.abs(x))
    return select(x < 0.0, _times_gaussian(2.0, x, 1.0) - scaled, scaled)


@of_floats
def normcdf(x: Tile) -> Tile:
    tail = _times_gaussian(0.5 * _erfcx_of_size(tl.abs(x) * 0.5**0.5), x, -0.5)
    return select(x > 0.0, 1.0 - tail, tail)


@jit
def _inverse(x: Tile, depth: Tile, to_smallest_tail: Any) -> Tile:
    """erfinv(x), given depth = -log(1 - x**2), in which it is smooth."""
    inverse = inverse_root(depth)
    tail = fitted(inverse, "erfinv_tail")
    if to_smallest_tail:
        tail = select(depth > by_format(x, 16.0, 36.5), fitted(inverse, "erfcinv_tail"), tail)
    tail = select(depth == INFINITY, depth, tail * root(depth))
    return x * select(depth < 5.0, fitted(depth, "erfinv"), tail)


@of_floats
def erfinv(x: Tile) -> Tile:
    return _inverse(x, negate(log(fma(negate(x), x, 1.0))), False)


@of_floats
def erfcinv(y: Tile) -> Tile:
    return _inverse(1.0 - y, negate(log(y * (2.0 - y))), True)


@of_floats
def normcdfinv(p: Tile) -> Tile:
    return fma(erfcinv(p + p), -(2.0**0.5), 0.0)
