"""What the launcher can know of a value: Python expressions over parameters `p0`, ... and the grid `g0` to `g2`.

An optimisation that is right only for some arguments states its condition here. The launcher tests the conditions,
and runs a variant that was compiled without them when one fails. Like all address analysis, this assumes that signed
arithmetic does not overflow.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.ir import CARRYING_LOOPS, Function, Op, Value, constant_of
from despina.ir.rewrite import carried_of

Conditions = frozenset[str]
_NONE: Conditions = frozenset()
_TRANSPARENT = ("hint", "broadcast", "reshape", "permute")
# An expression repeats its shared parts, and is evaluated at each launch.
_LONGEST_EXPRESSION = 400


class Bound(NamedTuple):
    """An expression, valid where `conditions` hold."""

    text: str
    conditions: Conditions = _NONE


def _combined(template: str, *bounds: Bound | None) -> Bound | None:
    known = [bound for bound in bounds if bound is not None]
    if len(known) < len(bounds) or sum(len(bound.text) for bound in known) > _LONGEST_EXPRESSION:
        return None
    text = template.format(*(bound.text for bound in known))
    return Bound(text, _NONE.union(*(bound.conditions for bound in known)))


def _given(bound: Bound | None, conditions: Conditions) -> Bound | None:
    return bound and Bound(bound.text, bound.conditions | conditions)


def _union(*parts: Conditions | None) -> Conditions | None:
    known = [part for part in parts if part is not None]
    return _NONE.union(*known) if len(known) == len(parts) else None


def _see_through(op: Op) -> bool:
    source, result = op.operands[0].dtype if op.operands else None, op.results[0].dtype
    if op.name == "cast":
        return source is not None and source.kind == result.kind == "int" and source.bits <= result.bits
    return op.name in _TRANSPARENT


class Host:
    """Values are visited in program order as they are asked for, so deep chains need no deep recursion."""

    def __init__(self, function: Function) -> None:
        self.parameter = {value: f"p{position}" for position, value in enumerate(function.body.args)}
        self._function = function
        self._low: dict[Value, Bound | None] = {}
        self._high: dict[Value, Bound | None] = {}
        self._nonnegative: dict[Value, Conditions | None] = {}
        self._analysed = False

    def exact(self, value: Value) -> Bound | None:
        """The value of an integer or a pointer that is the same in every program."""
        self._analyse()
        low = self._low.get(value)
        return low if low == self._high.get(value) else None

    def nonnegative(self, value: Value) -> Conditions | None:
        """Conditions under which no element is negative, or None if the launcher cannot tell."""
        self._analyse()
        return _NONE if value.dtype.kind in ("uint", "bool") else self._nonnegative.get(value)

    def _analyse(self) -> None:
        if self._analysed:
            return
        self._analysed = True
        for value, name in self.parameter.items():
            if value.dtype.integral or value.dtype.kind == "pointer":
                self._record(value, Bound(name), Bound(name), None)
        for op in self._function.body.walk():
            if op.name in CARRYING_LOOPS:
                self._visit_loop(op)
            elif (
                len(op.results) == 1 and op.result.dtype.kind == "int" and op.result.dtype.bits >= 32
            ) or op.name == "hint":
                self._visit(op)

    def _record(self, value: Value, low: Bound | None, high: Bound | None, nonnegative: Conditions | None) -> None:
        if nonnegative is None and low is not None and value.dtype.integral:
            nonnegative = low.conditions | {f"{low.text} >= 0"}
        elif low is None and nonnegative is not None:
            low = Bound("0", nonnegative)
        self._low[value], self._high[value], self._nonnegative[value] = low, high, nonnegative

    def _visit_loop(self, loop: Op) -> None:
        if loop.name == "for" and (constant_of(loop.operands[2]) or 1) > 0:
            start, stop, step = loop.operands[:3]
            rises = self._low.get(start) if self.nonnegative(step) is not None else None
            nonnegative = _union(self.nonnegative(start), self.nonnegative(step))
            self._record(loop.regions[0].args[0], rises, _combined("({} - 1)", self._high.get(stop)), nonnegative)
        for initial, args, following, _ in carried_of(loop):
            op = following.op
            if op and op.name == "add" and op.operands[0] is args[-1] and (constant_of(op.operands[1]) or -1) >= 0:
                for arg in args:
                    self._record(arg, None, None, self.nonnegative(initial))

    def _visit(self, op: Op) -> None:
        name, result = op.name, op.result
        lows, highs = ([table.get(value) for value in op.operands] for table in (self._low, self._high))
        signs = [self.nonnegative(value) for value in op.operands]
        if name == "const":
            number = Bound(f"({op.attrs['value']})")
            self._record(result, number, number, _NONE if op.attrs["value"] >= 0 else None)
        elif name == "iota":
            self._record(result, None, Bound(str(op.attrs["size"] - 1)), _NONE)
        elif name == "program_id":
            self._record(result, None, Bound(f"(g{op.attrs['axis']} - 1)"), _NONE)
        elif name == "num_programs":
            self._record(result, Bound("1"), Bound(f"g{op.attrs['axis']}"), _NONE)
        elif _see_through(op):
            self._record(result, lows[0], highs[0], signs[0])
        elif name in ("add", "min", "max"):
            template = "({} + {})" if name == "add" else name + "({}, {})"
            sign = _union(*signs) if name != "max" else min(filter(_is_known, signs), key=_size, default=None)
            self._record(result, _combined(template, *lows), _combined(template, *highs), sign)
        elif name == "sub":
            template = "({} - {})"
            self._record(result, _combined(template, lows[0], highs[1]), _combined(template, highs[0], lows[1]), None)
        elif name == "mul" and lows == highs and None not in lows:
            product = _combined("({} * {})", *lows)
            self._record(result, product, product, _union(*signs))
        elif name in ("mul", "div") and (sign := _union(*signs)) is not None:
            # Both are monotonic where nothing is negative, and there truncation is Python's floor.
            template = "({} * {})" if name == "mul" else "({} // max({}, 1))"
            seconds = (lows[1], highs[1]) if name == "mul" else (highs[1], lows[1])
            low, high = _combined(template, lows[0], seconds[0]), _combined(template, highs[0], seconds[1])
            self._record(result, _given(low, sign), _given(high, sign), sign)
        elif name in ("rem", "shr", "and") and signs[0] is not None:
            self._record(result, None, _given(highs[0], signs[0]), signs[0])
        elif name == "and" and signs[1] is not None:
            self._record(result, None, None, signs[1])
        elif name == "select":
            self._record(result, None, None, _union(*signs[1:]))


def _is_known(conditions: Conditions | None) -> bool:
    return conditions is not None


def _size(conditions: Conditions | None) -> int:
    return len(conditions or ())


class Guard:
    """The conditions that one compilation has come to rely on.

    With `allowed` off none may be added, and with `may_separate` off no pair to `disjoint`.
    """

    def __init__(self, allowed: bool, may_separate: bool = False) -> None:
        self.allowed, self.may_separate = allowed, allowed and may_separate
        self.conditions: set[str] = set()
        # Pairs of pointer parameters whose tensors must not overlap.
        self.disjoint: set[tuple[int, int]] = set()

    def require(self, conditions: Conditions | None) -> bool:
        if conditions is None or (conditions and not self.allowed):
            return False
        self.conditions |= conditions
        return True
