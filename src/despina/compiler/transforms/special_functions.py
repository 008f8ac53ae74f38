"""Leaves out the range checks of `ex2` and of division where they cannot matter, or makes them once for many elements.

The special function unit flushes subnormals, so ptxas scales the operands of each full-range `ex2` and `div`, at three
and six more instructions (PTX ISA 9.7.3.8 and 9.7.3.21). A sigmoid needs almost none of that:

    1 / (1 + ex2(t))        becomes     0.25 * rcp(0.25 * ex2.ftz(t) + 0.25)        4 instructions for 13
    x / scale[:, None]      becomes     x * factor[:, None] * rcp(scale * factor)[:, None]

A subnormal vanishes beside 1, and a quarter of any finite number has a normal reciprocal. The results are those of the
instructions that they replace.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.core import dtypes
from despina.ir import REARRANGEMENTS, Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, produced_by, users_of

_LEAST_NORMAL = 2.0**-126
# A number of this size absorbs any subnormal that is added to it, and stays normal when it is quartered.
_ORDINARY = (2.0**-100, 2.0**100)
# What brings a divisor whose reciprocal would be subnormal into range, and one that is subnormal itself.
_SHRINK, _GROW = 0.25, 2.0**24
_FEW_REPEATS = 2


def cheapen_special_functions(function: Function, threads: int) -> Function:
    if any(op.name in ("approx", "fdiv") for op in function.body.walk()):
        return _Cheapener(function, threads).run(function)
    return function


def _is_ordinary(value: Value) -> bool:
    number = constant_of(value)
    return number is not None and _ORDINARY[0] <= abs(number) <= _ORDINARY[1]


def _is_power(value: Value) -> bool:
    op = produced_by(value, "approx")
    return op is not None and op.attrs["function"] == "ex2"


def _power_plus_constant(value: Value) -> tuple[Value, float] | None:
    """The parts of a sum that is at least a positive constant."""
    total = produced_by(value, "add")
    if total is None or total.attrs:
        return None
    constant, power = sorted(total.operands, key=_is_power)
    is_bounded = _is_power(power) and _is_ordinary(constant) and constant_of(constant) > 0
    return (power, constant_of(constant)) if is_bounded else None


class _Cheapener(Rewriter):
    def __init__(self, function: Function, threads: int) -> None:
        super().__init__(self.builder_like(function))
        self.users, self.threads = users_of(function.body), threads

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "approx" and _is_power(op.result) and self._only_meets_constants(op.result):
            return [self.builder.emit("approx", self.new(op.operands[0]), function="ex2", ftz=True)]
        if op.name == "fdiv" and op.attrs["mode"] == "full" and constant_of(op.operands[1]) is None:
            quotient = self._by_bounded(*op.operands) or self._by_repeated(*op.operands)
            return [quotient] if quotient else self.copy(op)
        return self.copy(op)

    def _only_meets_constants(self, value: Value) -> bool:
        return all(
            isinstance(user, Op)
            and user.name in ("add", "sub")
            and not user.attrs
            and any(map(_is_ordinary, user.operands))
            for user in self.users[value]
        )

    def _by_bounded(self, dividend: Value, divisor: Value) -> Value | None:
        if (parts := _power_plus_constant(divisor)) is None:
            return None
        builder, (power, constant), shape = self.builder, parts, divisor.shape
        shrink = self._number(_SHRINK, shape)
        if _is_ordinary(dividend):
            quarter = builder.emit("fma", self.new(power), shrink, self._number(constant * _SHRINK, shape))
            return builder.emit("mul", self._reciprocal(quarter), self._number(constant_of(dividend) * _SHRINK, shape))
        top, bottom = self.all_new((dividend, divisor))
        is_huge = builder.emit("cmp", bottom, self._number(1 / _LEAST_NORMAL, shape), relation="gt")
        top, bottom = (builder.emit("select", is_huge, builder.emit("mul", x, shrink), x) for x in (top, bottom))
        return builder.emit("mul", top, self._reciprocal(bottom))

    def _by_repeated(self, dividend: Value, divisor: Value) -> Value | None:
        builder, source = self.builder, divisor
        moves: list[Op] = []
        while op := produced_by(source, *REARRANGEMENTS):
            source, moves = op.operands[0], [op, *moves]
        if divisor.type.size < _FEW_REPEATS * max(source.type.size, self.threads):
            return None
        bottom, shape = self.new(source), source.shape
        size, factor = builder.emit("abs", bottom), self._number(1.0, shape)
        for relation, limit, scale in (("gt", 1 / _LEAST_NORMAL, _SHRINK), ("lt", _LEAST_NORMAL, _GROW)):
            is_beyond = builder.emit("cmp", size, self._number(limit, shape), relation=relation)
            factor = builder.emit("select", is_beyond, self._number(scale, shape), factor)
        reciprocal = self._reciprocal(builder.emit("mul", bottom, factor))
        for op in moves:
            factor, reciprocal = (builder.emit(op.name, tile, **op.attrs) for tile in (factor, reciprocal))
        return builder.emit("mul", builder.emit("mul", self.new(dividend), factor), reciprocal)

    def _reciprocal(self, value: Value) -> Value:
        return self.builder.emit("approx", value, function="rcp", ftz=True)

    def _number(self, value: float, shape: tuple[int, ...]) -> Value:
        return self.builder.const(value, dtypes.float32, shape)
