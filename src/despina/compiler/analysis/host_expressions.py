"""Host expressions: integers that the launcher can compute, as Python source.

They read the kernel's parameters as `p0`, `p1`, ... and the extents of its grid as `g0`, `g1` and `g2`. Python's
integers do not wrap, so an expression means what it says. Each also knows the least and the most that it can be in any
launch, which settles many questions at compile time:

    last = plus(times(minus(grid_extent(0), number(1)), number(128)), number(127))
    at_least(last, 0)           # no conditions: it always holds
    at_most(last, 2**31 - 1)    # {"(((g0 - 1) * 128) + 127) <= 2147483647"}
    at_most(last, 100)          # None: no launch meets it
"""

from __future__ import annotations

from typing import NamedTuple

from despina.ir.fold import truncated_quotient

# Python expressions that must all be true.
Conditions = frozenset[str]
ALWAYS: Conditions = frozenset()

_MAX_GRID_EXTENT = 2**31 - 1
# An expression repeats its shared parts, and the launcher has to evaluate it.
_MAX_TEXT = 800
# A bound this near to zero is worth computing with, even if it only follows from a type.
_MAX_TIGHT = 256
# Dividing such integers as floats never rounds across a whole number.
_MAX_EXACT_FLOAT = 2**52


class HostExpression(NamedTuple):
    """It is valid where `conditions` hold, and lies from `least` to `most`.

    Of a `loose` one only those two are known. It stems from a type's limits, as the bound of a loaded value does, so a
    condition on it would fail in ordinary launches.
    """

    text: str
    least: int
    most: int
    conditions: Conditions = ALWAYS
    loose: bool = False

    def given(self, conditions: Conditions) -> HostExpression:
        return self._replace(conditions=self.conditions | conditions) if conditions else self

    def is_number(self, value: int) -> bool:
        return self.least == self.most == value


def number(value: int, loose: bool = False) -> HostExpression:
    text = str(value) if value >= 0 else f"({value})"
    return HostExpression(text, value, value, loose=loose and abs(value) > _MAX_TIGHT)


def grid_extent(axis: int) -> HostExpression:
    return HostExpression(f"g{axis}", 1, _MAX_GRID_EXTENT)


def all_of(*parts: Conditions | None) -> Conditions | None:
    """None stands for what no launch is known to meet."""
    known = [part for part in parts if part is not None]
    return ALWAYS.union(*known) if len(known) == len(parts) else None


def at_least(expression: HostExpression, limit: int) -> Conditions | None:
    if expression.least >= limit:
        return expression.conditions
    if expression.loose or expression.most < limit:
        return None
    return expression.conditions | {f"{expression.text} >= {limit}"}


def at_most(expression: HostExpression, limit: int) -> Conditions | None:
    if expression.most <= limit:
        return expression.conditions
    if expression.loose or expression.least > limit:
        return None
    return expression.conditions | {f"{expression.text} <= {limit}"}


def _combined(text: str, values: list[int], left: HostExpression, right: HostExpression) -> HostExpression:
    """`values` holds the extremes of the result."""
    least, most = min(values), max(values)
    conditions, loose = left.conditions | right.conditions, left.loose or right.loose
    if least == most:
        return number(least, loose).given(conditions)
    loose = loose or len(text) > _MAX_TEXT
    return HostExpression("" if loose else text, least, most, conditions, loose)


def plus(left: HostExpression, right: HostExpression) -> HostExpression:
    for zero, other in ((left, right), (right, left)):
        if zero.is_number(0):
            return other.given(zero.conditions)
    return _combined(f"({left.text} + {right.text})", [left.least + right.least, left.most + right.most], left, right)


def minus(left: HostExpression, right: HostExpression) -> HostExpression:
    if right.is_number(0):
        return left.given(right.conditions)
    return _combined(f"({left.text} - {right.text})", [left.least - right.most, left.most - right.least], left, right)


def times(left: HostExpression, right: HostExpression) -> HostExpression:
    for one, other in ((left, right), (right, left)):
        if one.is_number(1):
            return other.given(one.conditions)
    corners = [first * second for first in (left.least, left.most) for second in (right.least, right.most)]
    return _combined(f"({left.text} * {right.text})", corners, left, right)


def quotient(dividend: HostExpression, divisor: HostExpression) -> HostExpression:
    """Truncated toward zero, as in a kernel. A divisor below 1 counts as 1."""
    divisor = maximum(divisor, number(1))
    if dividend.least >= 0:
        text = f"({dividend.text} // {divisor.text})"
    elif max(-dividend.least, dividend.most) < _MAX_EXACT_FLOAT:
        text = f"int({dividend.text} / {divisor.text})"
    else:
        text = f"(({dividend.text} + ({dividend.text} < 0) * ({divisor.text} - 1)) // {divisor.text})"
    dividends, divisors = (dividend.least, dividend.most), (divisor.least, divisor.most)
    corners = [truncated_quotient(first, second) for first in dividends for second in divisors]
    return _combined(text, corners, dividend, divisor)


def minimum(left: HostExpression, right: HostExpression) -> HostExpression:
    for lesser, greater in ((left, right), (right, left)):
        if lesser.most <= greater.least or are_equal(lesser, greater):
            return lesser.given(greater.conditions)
    extremes = [min(left.least, right.least), min(left.most, right.most)]
    return _combined(f"min({left.text}, {right.text})", extremes, left, right)


def maximum(left: HostExpression, right: HostExpression) -> HostExpression:
    for greater, lesser in ((left, right), (right, left)):
        if lesser.most <= greater.least or are_equal(lesser, greater):
            return greater.given(lesser.conditions)
    extremes = [max(left.least, right.least), max(left.most, right.most)]
    return _combined(f"max({left.text}, {right.text})", extremes, left, right)


def absolute(expression: HostExpression) -> HostExpression:
    if expression.least >= 0:
        return expression
    extremes = [max(-expression.most, 0), max(-expression.least, expression.most)]
    return _combined(f"abs({expression.text})", extremes, expression, expression)


def are_equal(left: HostExpression, right: HostExpression) -> bool:
    return left.text == right.text and not (left.loose or right.loose)
