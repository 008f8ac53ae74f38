"""Contiguity, constancy and divisibility along each axis, which decide how wide a memory access may be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from despina.compiler.analysis.guards import Guard, Host
from despina.compiler.analysis.movement import embedding_of
from despina.ir import CARRYING_LOOPS, ELEMENTWISE, REARRANGEMENTS, Block, Function, Op, Value, constant_of
from despina.ir.rewrite import carried_of
from despina.ir.table import pointee
from despina.layout.bits import Bits, axis_bits, log2

# Zero is a multiple of everything; this is more than any access needs.
_MOST = 1 << 20


class Axis(NamedTuple):
    """Along an axis, aligned runs of `contiguous` elements count up by one, and aligned runs of `constant` are equal.

    `divisor` divides the first element of each contiguous run. Pointers count in elements for `contiguous`, and in
    bytes for `divisor`. All three are powers of two.
    """

    contiguous: int = 1
    constant: int = 1
    divisor: int = 1

    def divisor_every(self, run: int, unit: int = 1) -> int:
        """What divides every `run`-th element."""
        return self.divisor if run >= self.contiguous else min(self.divisor, run * unit)


Fact = tuple[Axis, ...]


def _unit(value: Value) -> int:
    return pointee(value.dtype).bytes if value.dtype.kind == "pointer" else 1


def _meet(left: Axis, right: Axis, unit: int) -> Axis:
    run = min(left.contiguous, right.contiguous)
    divisor = min(left.divisor_every(run, unit), right.divisor_every(run, unit))
    return Axis(run, min(left.constant, right.constant), divisor)


class Facts:
    """A scalar is treated as a tile with one axis of extent 1. Without a guard, signed arithmetic may overflow."""

    def __init__(self, function: Function, guard: Guard | None) -> None:
        self._function, self._host, self._guard = function, Host(function), guard
        self._assumes_no_overflow = False
        self._known: dict[Value, Fact] = {}
        for value, param in zip(function.body.args, function.params):
            self._known[value] = (Axis(divisor=max(param.divisor, _unit(value))),)
        self._visit_block(function.body)

    def __getitem__(self, value: Value) -> Fact:
        return self._known.get(value) or (Axis(divisor=_unit(value)),) * max(1, len(value.shape))

    @cached_property
    def of_data(self) -> Facts:
        """The facts that hold for values other than addresses, whose arithmetic may wrap around."""
        return Facts(self._function, None) if self._assumes_no_overflow else self

    def divisor(self, value: Value) -> int:
        """What divides every element."""
        return min(axis.divisor_every(1, _unit(value)) for axis in self[value])

    def steady_bits(self, value: Value) -> set[int]:
        """The index bits that the value does not depend on."""
        axes = enumerate(self[value][: len(value.shape)])
        return {bit for at, axis in axes for bit in axis_bits(value.shape, at)[: log2(axis.constant)]}

    def _visit_block(self, block: Block) -> None:
        for op in block.ops:
            if op.name in CARRYING_LOOPS:
                self._visit_loop(op)
            elif op.name == "if":
                for region in op.regions:
                    self._visit_block(region)
                for result, left, right in zip(op.results, *(region.yields for region in op.regions)):
                    self._known[result] = self._either(self[left], self[right], result)
            elif not op.results:
                for region in op.regions:
                    self._visit_block(region)
            elif len(op.results) == 1 and (fact := self._transfer(op)) is not None:
                self._known[op.result] = fact

    @staticmethod
    def _either(left: Fact, right: Fact, value: Value) -> Fact:
        return tuple(_meet(a, b, _unit(value)) for a, b in zip(left, right))

    def _visit_loop(self, loop: Op) -> None:
        if loop.name == "for":
            start, _, step = loop.operands[:3]
            self._known[loop.regions[0].args[0]] = (Axis(divisor=min(self.divisor(start), self.divisor(step))),)
        carried = list(carried_of(loop))
        assumed = [self[initial] for initial, *_ in carried]
        while True:
            for fact, (_, args, _, result) in zip(assumed, carried):
                self._known.update(dict.fromkeys((*args, result), fact))
            for region in loop.regions:
                self._visit_block(region)
            found = [self._either(fact, self[entry[2]], entry[2]) for fact, entry in zip(assumed, carried)]
            if found == assumed:
                return
            assumed = found

    def _transfer(self, op: Op) -> Fact | None:
        name, result = op.name, op.result
        if name == "const":
            number = op.attrs["value"]
            return (Axis(divisor=min(number & -number or _MOST, _MOST) if result.dtype.integral else 1),)
        if name == "iota":
            return (Axis(contiguous=result.shape[0], divisor=_MOST),)
        if name == "hint":
            return self._hinted(op)
        if name in REARRANGEMENTS:
            return self._moved(op)
        if name == "load" and not op.attrs.get("volatile") and not op.attrs.get("order"):
            return tuple(Axis(1, min(a.constant for a in axes), _unit(result)) for axes in self._by_axis(op))
        if name not in ELEMENTWISE:
            return None
        is_index = result.dtype.kind != "float" and (name == "select" or op.operands[0].dtype.kind != "float")
        rule = _RULES.get(name) if is_index else None
        fact = []
        for axes in self._by_axis(op):
            plain = Axis(1, min(axis.constant for axis in axes), _unit(result))
            fact.append(rule(self, op, plain, *axes) if rule else plain)
        return tuple(fact)

    def _by_axis(self, op: Op) -> Sequence[tuple[Axis, ...]]:
        return list(zip(*(self[operand] for operand in op.operands)))

    def _hinted(self, op: Op) -> Fact:
        fact = self[op.operands[0]]
        extents = op.result.shape or (1,)
        promises = [min(value & -value or 1, _MOST) for value in op.attrs["values"]]
        promises = promises if len(promises) == len(fact) else promises[:1] * len(fact)
        hinted = []
        for axis, promise, extent in zip(fact, promises, extents):
            if op.attrs["kind"] == "multiple_of":
                hinted.append(axis._replace(divisor=max(axis.divisor, promise)))
            elif op.attrs["kind"] == "max_contiguous":
                hinted.append(axis._replace(contiguous=max(axis.contiguous, min(promise, extent))))
            else:
                hinted.append(axis._replace(constant=max(axis.constant, min(promise, extent))))
        return tuple(hinted)

    def _moved(self, op: Op) -> Fact:
        """Follows each index bit of the result back to the source, where it counts up, changes nothing, or neither."""
        (source,), result = op.operands, op.result
        origin = {bit: 1 << position for position, bit in enumerate(embedding_of(op))}
        source_axes = [(axis_bits(source.shape, at), axis) for at, axis in enumerate(self[source]) if source.shape]
        steady = {None, *self.steady_bits(source)}
        fact = []
        for at in range(len(result.shape)):
            origins = [origin.get(bit) for bit in axis_bits(result.shape, at)]
            moved = Axis(1, 1 << _prefix([bit in steady for bit in origins]), self.divisor(source))
            for bits, axis in source_axes:
                if run := _matching(origins, bits[: log2(axis.contiguous)]):
                    moved = Axis(1 << run, 1, axis.divisor_every(1 << run, _unit(source)))
            fact.append(moved)
        return tuple(fact) or (Axis(divisor=self.divisor(source)),)

    def _sum(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        unit, run = _unit(op.result), min(left.contiguous, right.constant)
        if op.name != "sub":
            run = max(run, min(left.constant, right.contiguous))
        if op.name == "addptr" and op.operands[1].dtype.bits < 32 and right.contiguous > 1:
            # A narrow offset may wrap around, though not within a run that its divisor aligns.
            run = min(run, right.divisor, 1 << op.operands[1].dtype.bits - 1)
        return Axis(run, plain.constant, min(left.divisor_every(run, unit), right.divisor_every(run) * unit, _MOST))

    def _product(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        return plain._replace(divisor=min(left.divisor_every(1) * right.divisor_every(1), _MOST))

    def _shift_left(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        count = constant_of(op.operands[1])
        return plain._replace(divisor=min(left.divisor_every(1) << (count if count in range(64) else 0), _MOST))

    def _shift_right(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        count = constant_of(op.operands[1])
        if count not in range(64):
            return plain
        equal = min(left.contiguous, left.divisor, 1 << count)
        return Axis(1, max(plain.constant, equal), max(1, left.divisor_every(1) >> count))

    def _aligned_run(self, op: Op, left: Axis, right: Axis) -> int:
        """The runs that `//` and `%` cannot split. Both truncate, so this fails for negative dividends."""
        run = min(left.contiguous, left.divisor, right.constant, right.divisor_every(1))
        if run == 1 or op.result.dtype.kind == "uint":
            return run
        if self._guard is None or not self._guard.require(self._host.nonnegative(op.operands[0])):
            return 1
        self._assumes_no_overflow = True
        return run

    def _quotient(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        by = constant_of(op.operands[1])
        divisor = left.divisor_every(1) // by if by and by > 0 and not by & (by - 1) else 1
        return Axis(1, max(plain.constant, self._aligned_run(op, left, right)), max(1, divisor))

    def _remainder(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        run = self._aligned_run(op, left, right)
        return Axis(run, plain.constant, min(left.divisor_every(run), right.divisor_every(1)))

    def _and(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        mask = constant_of(op.operands[1]) if op.result.dtype.integral else None
        run = 1 if mask is None else min(left.contiguous, left.divisor, (mask + 1) & ~mask or _MOST)
        if run > 1:
            return Axis(run, 1, left.divisor_every(run))
        return plain._replace(divisor=max(left.divisor_every(1), right.divisor_every(1)))

    def _one_of(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        return plain._replace(divisor=min(left.divisor_every(1), right.divisor_every(1)))

    def _select(self, op: Op, plain: Axis, condition: Axis, left: Axis, right: Axis) -> Axis:
        unit, run = _unit(op.result), min(condition.constant, left.contiguous, right.contiguous)
        return Axis(run, plain.constant, min(left.divisor_every(run, unit), right.divisor_every(run, unit)))

    def _compare(self, op: Op, plain: Axis, left: Axis, right: Axis) -> Axis:
        relation = op.attrs["relation"]
        if relation in ("eq", "ne") or op.operands[0].dtype.kind == "pointer":
            return plain
        rising, bound = (left, right) if relation in ("lt", "ge") else (right, left)
        run = min(rising.contiguous, rising.divisor, bound.constant, bound.divisor_every(1))
        return plain._replace(constant=max(plain.constant, min(run, 1 << op.operands[0].dtype.bits - 1)))

    def _converted(self, op: Op, plain: Axis, source: Axis) -> Axis:
        before, after = op.operands[0], op.result
        if "bool" in (before.dtype.kind, after.dtype.kind):
            return plain
        run = source.contiguous if _unit(before) == _unit(after) else 1
        if (narrowest := min(before.dtype.bits, after.dtype.bits)) < 32:
            run = min(run, source.divisor, 1 << narrowest - 1)
        return Axis(run, source.constant, max(source.divisor_every(run, _unit(before)), _unit(after)))

    def _negated(self, op: Op, plain: Axis, source: Axis) -> Axis:
        return plain._replace(divisor=source.divisor_every(1))


def _prefix(flags: list[bool]) -> int:
    return flags.index(False) if False in flags else len(flags)


def _matching(left: Sequence[int | None], right: Bits) -> int:
    return _prefix([a == b for a, b in zip(left, right)])


_RULES: dict[str, Callable[..., Axis]] = {
    **dict.fromkeys(("add", "sub", "addptr"), Facts._sum),
    **dict.fromkeys(("min", "max", "or", "xor"), Facts._one_of),
    **dict.fromkeys(("cast", "bitcast"), Facts._converted),
    **dict.fromkeys(("neg", "abs"), Facts._negated),
    "mul": Facts._product,
    "shl": Facts._shift_left,
    "shr": Facts._shift_right,
    "div": Facts._quotient,
    "rem": Facts._remainder,
    "and": Facts._and,
    "select": Facts._select,
    "cmp": Facts._compare,
}
