"""Range analysis: the least and the greatest element of each integer value, in any program of a launch.

Both ends are host expressions. Integers wrap, so the range of a sum holds only where the sum fits its type. That is
either proved, or becomes a condition of the range, or else the value may be anything in its type.

    rows = tl.program_id(0) * 128 + tl.arange(0, 128)     # 0 to (g0 - 1) * 128 + 127, if that is below 2**31
    page = tl.load(table) // 64                           # -2**25 to 2**25 - 1, always
    slot = page * 64 + tl.arange(0, 64)                   # fits, by proof
    byte = slot * 2                                       # anything

The analysis commits to nothing. Whoever relies on an answer gives its conditions to the launch guard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from despina.compiler.analysis import host_expressions as host
from despina.compiler.analysis.host_expressions import ALWAYS, Conditions, HostExpression, all_of, number
from despina.core.dtypes import DType
from despina.ir import REARRANGEMENTS, Function, Op, Value, constant_of
from despina.ir.rewrite import carried_of, produced_by

# Values are visited on demand. What lies further back than this may be anything.
_MAX_DEPTH = 64
_ZERO, _ONE = number(0), number(1)


class Range(NamedTuple):
    low: HostExpression
    high: HostExpression

    @property
    def is_exact(self) -> bool:
        return host.are_equal(self.low, self.high)

    @property
    def magnitude(self) -> HostExpression:
        if self.is_exact:
            return host.absolute(self.high.given(self.low.conditions))
        return host.maximum(self.high, host.minus(_ZERO, self.low))

    def given(self, conditions: Conditions) -> Range:
        return Range(self.low.given(conditions), self.high.given(conditions))


def limits_of(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "int":
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, (1 << dtype.bits) - 1


@functools.cache
def _anything(dtype: DType) -> Range:
    least, most = limits_of(dtype)
    return Range(number(least, loose=True), number(most, loose=True))


def _exactly(expression: HostExpression) -> Range:
    return Range(expression, expression)


class RangeAnalysis:
    """With `headroom`, arithmetic counts as overflowing that many bits before its type does."""

    def __init__(self, function: Function, headroom: int = 0) -> None:
        self._function, self._headroom = function, headroom
        self._ranges: dict[Value, Range] = {}
        # For the results of arithmetic, the conditions under which it does not wrap.
        self._fits: dict[Value, Conditions] = {}
        # Conditions, each with another that implies it.
        self._implied_by: dict[str, str] = {}
        self._depth = 0
        for position, value in enumerate(function.body.args):
            if value.dtype.kind in ("int", "pointer"):
                self._ranges[value] = _exactly(HostExpression(f"p{position}", *limits_of(value.dtype)))

    def __getitem__(self, value: Value) -> Range:
        if value not in self._ranges:
            anything = _anything(value.dtype)
            if self._depth > _MAX_DEPTH:
                return anything
            # A value that a loop carries may be asked for while it is being worked out.
            self._ranges[value] = anything
            self._depth += 1
            self._ranges[value] = self._derive(value) or anything
            self._depth -= 1
        return self._ranges[value]

    def exact(self, value: Value) -> HostExpression | None:
        """The value of an integer or a pointer that is the same in every program."""
        found = self[value]
        if not found.is_exact:
            return None
        return found.low._replace(conditions=self.pruned(found.low.conditions | found.high.conditions))

    def at_least(self, value: Value, limit: int) -> Conditions | None:
        """Conditions under which every element is, or None if the launcher cannot tell."""
        conditions = host.at_least(self[value].low, limit)
        return conditions and self.pruned(conditions)

    def at_most(self, value: Value, limit: int) -> Conditions | None:
        conditions = host.at_most(self[value].high, limit)
        return conditions and self.pruned(conditions)

    def bounds(self, value: Value) -> tuple[int, int]:
        """Numbers that no element is below or above, in any launch."""
        (low, high), (least, most) = self[value], limits_of(value.dtype)
        return least if low.conditions else max(low.least, least), most if high.conditions else min(high.most, most)

    def does_not_wrap(self, result: Value) -> Conditions | None:
        """Conditions under which an operation gives what it would with unlimited bits."""
        self[result]
        return self._fits.get(result)

    def pruned(self, conditions: Conditions) -> Conditions:
        return frozenset(text for text in conditions if self._implied_by.get(text) not in conditions)

    def _derive(self, value: Value) -> Range | None:
        op = value.op
        if op is None:
            loop = self._loops.get(value)
            return self._of_loop_argument(value, loop) if loop else None
        if op.name in ("hint", *REARRANGEMENTS):
            return self[op.operands[0]]
        if not value.dtype.integral:
            return None
        if op.name == "const":
            return _exactly(number(op.attrs["value"]))
        if op.name == "iota":
            return Range(_ZERO, number(op.attrs["size"] - 1))
        if op.name == "program_id":
            return Range(_ZERO, host.minus(host.grid_extent(op.attrs["axis"]), _ONE))
        if op.name == "num_programs":
            return Range(_ONE, host.grid_extent(op.attrs["axis"]))
        if op.name == "select":
            return _union(self[op.operands[1]], self[op.operands[2]])
        if op.name in ("join", "split"):
            return functools.reduce(_union, (self[operand] for operand in op.operands))
        if op.name == "if":
            position = op.results.index(value)
            return _union(*(self[region.yields[position]] for region in op.regions))
        if op.name not in _RULES or op.operands[0].dtype.kind not in ("int", "uint", "bool"):
            return None
        if op.name in ("shl", "shr") and constant_of(op.operands[1]) not in range(value.dtype.bits):
            return None
        unlimited = _RULES[op.name](*(self[operand] for operand in op.operands))
        if unlimited is None or op.name in _NEVER_WRAP:
            return unlimited
        self._note_implications(op, unlimited)
        return self._fitted(value, unlimited)

    def _limits(self, dtype: DType) -> tuple[int, int]:
        least, most = limits_of(dtype)
        return least >> self._headroom, most >> self._headroom

    def _fitted(self, value: Value, unlimited: Range) -> Range | None:
        least, most = self._limits(value.dtype)
        not_below = _is_natural(unlimited) if least == 0 else host.at_least(unlimited.low, least)
        conditions = all_of(not_below, host.at_most(unlimited.high, most))
        if conditions is None:
            return None
        self._fits[value] = conditions
        low, high = unlimited.given(conditions)
        # The other limit of each end says nothing of a value that is never computed, as in a loop that never runs.
        low, high = low._replace(least=max(low.least, least)), high._replace(most=min(high.most, most))
        if unlimited.is_exact:
            return _exactly(low._replace(most=high.most))
        return Range(low, high)

    def _note_implications(self, op: Op, unlimited: Range) -> None:
        """Where `a * 128 + 127` fits, so does `a * 128`, and the launcher need not test both."""
        if op.name not in ("add", "mul") or unlimited.high.loose:
            return
        operand, other = (self[value] for value in op.operands)
        grows = other.high.least >= 0 if op.name == "add" else other.low.least >= 1
        if grows and not other.high.conditions and operand.high.text != unlimited.high.text:
            _, most = self._limits(op.result.dtype)
            self._implied_by[f"{operand.high.text} <= {most}"] = f"{unlimited.high.text} <= {most}"

    @functools.cached_property
    def _loops(self) -> dict[Value, Op]:
        loops = (op for op in self._function.body.walk() if op.name == "for")
        return {argument: loop for loop in loops for argument in loop.regions[0].args}

    def _of_loop_argument(self, argument: Value, loop: Op) -> Range | None:
        start, stop, step = (self[bound] for bound in loop.operands[:3])
        rises, falls = host.at_least(step.low, 1), host.at_most(step.high, -1)
        if argument is loop.regions[0].args[0]:
            if rises is not None:
                return Range(start.low, host.minus(stop.high, _ONE)).given(rises)
            if falls is not None:
                return Range(host.plus(stop.low, _ONE), start.high).given(falls)
            return _union(start, stop)
        initial, following = next((first, last) for first, args, last, _ in carried_of(loop) if argument in args)
        counts = produced_by(following, "add")
        if rises is None or counts is None or counts.operands[0] is not argument or not argument.dtype.integral:
            return None
        # A second counter is its first value, plus an increment for each iteration so far.
        span = host.maximum(host.minus(host.minus(stop.high, start.low), _ONE), _ZERO)
        trips = Range(_ZERO, host.quotient(span, step.low)).given(rises)
        return self._fitted(argument, _sum(self[initial], _product(trips, self[counts.operands[1]])))


def _union(left: Range, right: Range) -> Range:
    return Range(host.minimum(left.low, right.low), host.maximum(left.high, right.high))


def _sum(left: Range, right: Range) -> Range:
    return Range(host.plus(left.low, right.low), host.plus(left.high, right.high))


def _difference(left: Range, right: Range) -> Range:
    return Range(host.minus(left.low, right.high), host.minus(left.high, right.low))


def _product(left: Range, right: Range) -> Range:
    if left.low.least >= 0 and right.low.least >= 0:
        signs = left.low.conditions | right.low.conditions
        return Range(host.times(left.low, right.low), host.times(left.high, right.high)).given(signs)
    for factor, other in ((left, right), (right, left)):
        if factor.is_exact and factor.low.least >= 0:
            return Range(host.times(other.low, factor.low), host.times(other.high, factor.high))
    corners = [host.times(first, second) for first in _ends(left) for second in _ends(right)]
    return Range(functools.reduce(host.minimum, corners), functools.reduce(host.maximum, corners))


def _ends(of: Range) -> tuple[HostExpression, ...]:
    return (of.low.given(of.high.conditions),) if of.is_exact else of


def _quotient(dividend: Range, divisor: Range) -> Range | None:
    """A zero divisor gives any value, so this may as well be one in the range."""
    if divisor.is_exact:
        keeps_sign = host.at_least(divisor.low, 0)
        if keeps_sign is None:
            return None
        low, high = host.quotient(dividend.low, divisor.low), host.quotient(dividend.high, divisor.high)
        return Range(low, high).given(keeps_sign | divisor.high.conditions)
    low, high = _union(dividend, _exactly(_ZERO))
    # This is -1 in a launch where the divisor may be negative, and 0 in any other.
    flips = host.maximum(host.minimum(divisor.low, _ZERO), number(-1))
    return Range(host.minimum(low, host.times(flips, high)), host.maximum(high, host.times(flips, low)))


def _remainder(dividend: Range, divisor: Range) -> Range:
    """It has the sign of the dividend, and is nearer to zero than either operand."""
    low, high = _union(dividend, _exactly(_ZERO))
    largest = host.minus(divisor.magnitude, _ONE)
    if largest.loose:
        return Range(low, high)
    return Range(host.minus(_ZERO, largest) if low.loose else low, largest)


def _shift_left(value: Range, count: Range) -> Range:
    return _product(value, _exactly(number(1 << count.low.least)))


def _shift_right(value: Range, count: Range) -> Range:
    def shifted(end: HostExpression) -> HostExpression:
        bits = count.low.least
        if end.least >> bits == end.most >> bits:
            return number(end.least >> bits, end.loose).given(end.conditions)
        return end._replace(text=f"({end.text} >> {bits})", least=end.least >> bits, most=end.most >> bits)

    return Range(shifted(value.low), shifted(value.high))


def _and(left: Range, right: Range) -> Range | None:
    multiple = -right.low.least
    if right.high.is_number(-multiple) and multiple > 0 and multiple.bit_count() == 1:
        # A mask such as -16 rounds down to a multiple.
        count = _exactly(number(multiple.bit_length() - 1))
        return _shift_left(_shift_right(left, count), count).given(right.low.conditions | right.high.conditions)
    # It keeps some of the bits of an operand that is not negative.
    for side in (right, left):
        if (conditions := _is_natural(side)) is not None:
            return Range(_ZERO, side.high).given(conditions)
    return None


def _merged_bits(left: Range, right: Range) -> Range | None:
    """OR and XOR set no bit above the highest of either operand."""
    if any(end.conditions for side in (left, right) for end in side) or min(left.low.least, right.low.least) < 0:
        return None
    return Range(_ZERO, number((1 << max(left.high.most, right.high.most).bit_length()) - 1, loose=True))


def _is_natural(of: Range) -> Conditions | None:
    """A low end is often far below the least element, so only the sign of an exact value is worth a condition."""
    return host.at_least(of.low, 0) if of.is_exact or of.low.least >= 0 else None


def _minimum(left: Range, right: Range) -> Range:
    return Range(host.minimum(left.low, right.low), _either_bound(left.high, right.high, host.minimum))


def _maximum(left: Range, right: Range) -> Range:
    high = host.maximum(left.high, right.high)
    clamps = [side.low for side in (left, right) if side.low.least >= 0 and side.low.conditions == ALWAYS]
    if clamps and not (left.is_exact and right.is_exact):
        # `max(x, 0)` is not negative, whatever became of `x`.
        return Range(clamps[0], high)
    return Range(_either_bound(left.low, right.low, host.maximum), high)


def _either_bound(
    left: HostExpression, right: HostExpression, tighter: Callable[[HostExpression, HostExpression], HostExpression]
) -> HostExpression:
    """Of two bounds that both hold."""
    if left.loose == right.loose:
        return tighter(left, right)
    return right if left.loose else left


# Each gives the range that the operation would have if it did not wrap.
_RULES: dict[str, Callable[..., Range | None]] = {
    "add": _sum,
    "sub": _difference,
    "neg": lambda value: _difference(_exactly(_ZERO), value),
    "abs": lambda value: Range(_ZERO, value.magnitude),
    "mul": _product,
    "div": _quotient,
    "rem": _remainder,
    "shl": _shift_left,
    "shr": _shift_right,
    "and": _and,
    "or": _merged_bits,
    "xor": _merged_bits,
    "min": _minimum,
    "max": _maximum,
    "cast": lambda value: value,
    "bitcast": lambda value: value,
}
_NEVER_WRAP = ("rem", "shr", "and", "or", "xor", "min", "max")
