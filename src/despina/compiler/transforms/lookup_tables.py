"""Replaces a long computation on a few bits by a table of its results, as where FP4 or NF4 codes are decoded.

    code = packed & 15
    size = where(code & 4, where(code & 2, ...), ...)       becomes     value = lookup(packed) table=(0, 0.5, 1, ...)
    value = where(code & 8, -size, size)

A value that follows from one small integer and from constants is computed here for each number that the integer can
be. If the results depend on at most five neighbouring bits, a warp holds them in one register, a lane each, and a
shuffle looks one up. Only operations with one exact result are followed, so the bits stay the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from despina.compiler.analysis.ranges import RangeAnalysis
from despina.compiler.notes import Notes
from despina.core.floats import float_bits, round_float
from despina.ir import ELEMENTWISE, Function, Op, Value, constant_of
from despina.ir.fold import evaluate
from despina.ir.rewrite import Rewriter, ops_behind
from despina.layout.registers import LANE_BITS

_SOURCE_BITS = 8
# Instructions for each element. A look-up takes a shift and a shuffle, which runs at half the rate.
_LEAST_COST = 4.5
_LOADS = ("load", "descriptor_load")
_PACKED = ("and", "or", "xor", "shl", "shr")
_FLOAT_OPERATIONS: dict[str, Callable[..., float]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "abs")
}


def tabulate(function: Function, notes: Notes) -> Function:
    ops = list(function.body.walk())
    if not any(op.name in ("and", "shr") and op.result.shape for op in ops):
        return function
    functions, elementwise = _Functions(function), (op for op in ops if op.name in ELEMENTWISE)
    tables = {op: found for op in elementwise if (found := functions.worth_tabulating(op.result))}
    for op in list(tables)[-1:]:
        notes.add("chosen", "what follows from a few bits of a code is looked up in a table", op)
    return _Tabulator(function, tables).run(function) if tables else function


def _cost(op: Op) -> float:
    dtype = op.operands[-1].dtype
    if op.name == "cast" and dtype.integral:
        return 2 if op.result.dtype.kind == "float" else 0.5
    if op.name in _PACKED or dtype.kind == "float":
        return max(dtype.bits, _SOURCE_BITS) / 32 if op.name != "bitcast" else 0
    return float(op.name != "bitcast")


def _result(op: Op, numbers: list[float]) -> float | None:
    """What an operation gives on every back end, or None."""
    dtype = op.result.dtype
    if op.name == "select":
        return numbers[1] if numbers[0] else numbers[2]
    if op.name == "bitcast" and op.operands[0].dtype.kind == "float":
        return dtype.wrap(float_bits(numbers[0], op.operands[0].dtype)) if dtype.integral else None
    exact: float | None
    if dtype.kind == "float" and op.name in _FLOAT_OPERATIONS and not op.attrs:
        exact = _FLOAT_OPERATIONS[op.name](*numbers)
    elif op.name == "approx":
        is_exact = op.attrs["function"] == "ex2" and numbers[0] in range(-126, 128)
        exact = 2.0 ** numbers[0] if is_exact else None
    elif op.name == "fdiv":
        exact = numbers[0] / numbers[1] if abs(math.frexp(numbers[1])[0]) == 0.5 and abs(numbers[1]) < 2**64 else None
    else:
        exact = evaluate(op.name, numbers, op.attrs, op.operands[0].type, op.result.type)
    if exact is None or math.isnan(exact):
        return None
    if dtype.kind == "float":
        return round_float(exact, dtype)
    return int(bool(exact)) if dtype.kind == "bool" else dtype.wrap(int(exact))


class _Table(NamedTuple):
    shift: int
    entries: tuple[int, ...]


class _Function:
    """A value as a function of `source`, which lies in `domain`. Only the source itself has no `inputs`."""

    def __init__(self, value: Value, source: Value, domain: range, inputs: Sequence[_Function | float] = ()) -> None:
        self.value, self.source, self.domain, self.inputs = value, source, domain, inputs
        self.op = value.op if inputs else None
        self.cost = _cost(self.op) if self.op else 0
        self.steps: frozenset[_Function] = frozenset([self]).union(
            *(each.steps for each in inputs if isinstance(each, _Function))
        )

    @cached_property
    def results(self) -> list[float] | None:
        if self.op is None:
            return list(self.domain)
        columns = []
        for each in self.inputs:
            if (column := each.results if isinstance(each, _Function) else [each] * len(self.domain)) is None:
                return None
            columns.append(column)
        results = [result for numbers in zip(*columns) if (result := _result(self.op, list(numbers))) is not None]
        return results if len(results) == len(self.domain) else None

    @cached_property
    def table(self) -> _Table | None:
        """For the fewest neighbouring bits of the source that decide the result, if a warp has lanes enough."""
        dtype = self.value.dtype
        if self.results is None:
            return None
        words = [float_bits(x, dtype) if dtype.kind == "float" else int(x) % 2**dtype.bits for x in self.results]
        for bits in range(len(set(words)).bit_length() - 1 or 1, LANE_BITS + 1):
            for shift in range(_SOURCE_BITS - bits + 1):
                entries: dict[int, int] = {}
                fields = (number >> shift & (1 << bits) - 1 for number in self.domain)
                if all(entries.setdefault(field, word) == word for field, word in zip(fields, words)):
                    return _Table(shift, tuple(entries.get(field, 0) for field in range(1 << bits)))
        return None


class _Functions:
    def __init__(self, function: Function) -> None:
        self.ranges = RangeAnalysis(function)
        self.known: dict[Value, _Function | None] = {}

    def worth_tabulating(self, value: Value) -> _Function | None:
        """Values must be asked for in order, which keeps the recursion shallow."""
        function = self._function_of(value)
        if function is None or sum(step.cost for step in function.steps) < _LEAST_COST:
            return None
        behind = ops_behind([function.source], lambda op: op.name not in _LOADS)
        if not any(op.name in _LOADS for op in behind) or function.table is None:
            return None
        # A step that depends on more bits works on several fields at once, and its cost is shared between them.
        own_cost = sum(step.cost for step in function.steps if step.table)
        return function if own_cost >= _LEAST_COST and value.dtype.kind != "bool" else None

    def _function_of(self, value: Value) -> _Function | None:
        if value not in self.known:
            self.known[value] = self._derived(value) or self._as_source(value) if value.shape else None
        return self.known[value]

    def _derived(self, value: Value) -> _Function | None:
        op = value.op
        if op is None or op.name not in ELEMENTWISE or value.dtype.bits > 32:
            return None
        inputs: list[Any] = [self._function_of(x) if constant_of(x) is None else constant_of(x) for x in op.operands]
        functions = [each for each in inputs if isinstance(each, _Function)]
        if None in inputs or len({each.source for each in functions}) != 1:
            return None
        return _Function(value, functions[0].source, functions[0].domain, inputs)

    def _as_source(self, value: Value) -> _Function | None:
        if value.dtype.kind not in ("int", "uint") or value.dtype.bits > 32:
            return None
        low, high = self.ranges.bounds(value)
        return _Function(value, value, range(low, high + 1)) if high - low < 1 << _SOURCE_BITS else None


class _Tabulator(Rewriter):
    """Each step of a long computation becomes a look-up. Dead-code removal keeps those that something else needs."""

    def __init__(self, function: Function, tables: dict[Op, _Function]) -> None:
        super().__init__(self.builder_like(function))
        self.tables = tables

    def rewrite(self, op: Op) -> Sequence[Value]:
        function = self.tables.get(op)
        if function is None or function.table is None:
            return self.copy(op)
        attrs = {"shift": function.table.shift, "table": function.table.entries, "dtype": op.result.dtype}
        return self.builder.create("lookup", [self.new(function.source)], attrs)
