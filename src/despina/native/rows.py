"""Finds an axis along which a tile of pointers is contiguous, so that its rows can be moved as vectors.

A row is an index with a lane for each of its elements. Along it, an integer has a *step* if it is its first element
plus that step for each lane, in its own wrapping arithmetic. Some steps hold only if a test passes at run time:

- An offset keeps its step when it is widened only if it did not wrap within the row.
- An offset such as `columns % n`, or one that was loaded, is guessed to have the step 1.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from despina.ir import ELEMENTWISE, Op, Value, constant_of
from despina.ir.table import pointee
from despina.native import indices
from despina.native.code import Vector, constant, constants
from despina.native.indices import Counter, Index, Lane, Nest, Order
from despina.native.tiles import Tiles

_GUESSED = ("rem", "min", "max", "select", "load", "for", "while", "if")
# A longer chain of additions is not followed, so that Python's stack cannot overflow.
_DEEPEST = 100


class Premise(NamedTuple):
    """Along the `row`, the value has this `step`; or, if that is known, it does not wrap."""

    value: Value
    row: Index
    step: int
    is_guess: bool

    @property
    def varies(self) -> bool:
        """Whether it must be tested for each row, and not once for the tile."""
        return any(isinstance(bit, Counter) for bit in self.row)


class Rows(NamedTuple):
    """`nest` loops over the rows. `order` has first the `bits` positions that run along one."""

    axis: int
    order: Order
    bits: int
    nest: Nest
    premises: Sequence[Premise]


def contiguous_rows(tiles: Tiles, pointers: Value) -> Rows | None:
    candidates = []
    for axis in reversed(range(len(pointers.shape))):
        order, bits = indices.axis_first(pointers.shape, axis), indices.log2(pointers.shape[axis])
        nest, steps = Nest(tiles.code, pointers.shape, order[bits:], order[:bits]), _Steps(bits)
        if bits and steps.of(pointers, nest.index) == pointee(pointers.dtype).bytes:
            candidates.append(Rows(axis, order, bits, nest, list(steps.premises)))
    return min(candidates, key=lambda rows: any(premise.is_guess for premise in rows.premises), default=None)


def _is_uniform(value: Value, index: Index) -> bool:
    """Whether it is broadcast along the row."""
    is_broadcast = value.op is not None and value.op.name == "broadcast"
    return is_broadcast and indices.width_of(indices.source_index(value, index)) == 1


class _Steps:
    def __init__(self, bits: int) -> None:
        self._row = tuple(map(Lane, range(bits)))
        self.premises: dict[Premise, None] = {}
        self._known: dict[tuple[Value, Index], int | None] = {}
        self._depth = 0

    def of(self, value: Value, index: Index) -> int | None:
        if indices.width_of(index) == 1:
            return 0
        if (value, index) not in self._known and self._depth < _DEEPEST:
            self._depth += 1
            self._known[value, index] = self._derive(value, index)
            self._depth -= 1
        return self._known.get((value, index))

    def _derive(self, value: Value, index: Index) -> int | None:
        op = value.op
        if not value.dtype.integral and value.dtype.kind != "pointer":
            return None
        if op is not None and op.name in ("broadcast", "reshape", "permute", "split", "hint"):
            return self.of(op.operands[0], indices.source_index(value, index))
        if op is not None and op.name in ELEMENTWISE and all(_is_uniform(part, index) for part in op.operands):
            return 0
        # A rearrangement may have dropped some of the row's bits, or changed their order.
        lanes = [bit for bit in index if isinstance(bit, Lane)]
        if op is not None and op.name == "iota":
            start = index.index(lanes[0])
            return 1 << start if index[start : start + len(lanes)] == self._row else None
        if op is not None and op.name not in _GUESSED:
            return self._of_arithmetic(op, index)
        if tuple(lanes) != self._row:
            return None
        step = pointee(value.dtype).bytes if value.dtype.kind == "pointer" else 1
        self.premises[Premise(value, index, step, is_guess=True)] = None
        return step

    def _of_arithmetic(self, op: Op, index: Index) -> int | None:
        if op.name == "cast":
            (source,) = op.operands
            return self._widened(source, index) if source.dtype.bits < op.result.dtype.bits else self.of(source, index)
        if op.name == "bitcast":
            return self.of(op.operands[0], index)
        if op.name not in ("add", "sub", "mul", "shl", "addptr"):
            return None
        left, right = op.operands
        first = self.of(left, index)
        second = self._widened(right, index) if op.name == "addptr" else self.of(right, index)
        if first is None or second is None:
            return None
        if op.name == "addptr":
            return first + second * pointee(left.dtype).bytes
        if op.name in ("add", "sub"):
            return first + second if op.name == "add" else first - second
        if first == second == 0:
            return 0
        if (factor := constant_of(right)) is not None:
            if op.name == "mul":
                return first * int(factor)
            return first << int(factor) if 0 <= factor < right.dtype.bits else None
        factor = constant_of(left)
        return second * int(factor) if op.name == "mul" and factor is not None else None

    def _widened(self, value: Value, index: Index) -> int | None:
        step = self.of(value, index)
        if step and value.dtype.bits < 64:
            self.premises[Premise(value, index, step, is_guess=False)] = None
        return step


def surely_true(tiles: Tiles, mask: Value, whole: int) -> Vector:
    """A quick test that all of a mask is true, which may also fail if it is. The mask covers `whole` elements."""
    code, op = tiles.code, mask.op
    if mask.type.size == 1:
        return tiles.scalar(mask)
    if op is not None and op.name in ("broadcast", "reshape", "permute"):
        return surely_true(tiles, op.operands[0], whole)
    if op is not None and op.name == "and" and mask not in tiles.buffers:
        return code.op("and", *(surely_true(tiles, side, whole) for side in op.operands))
    if op is not None and op.name == "cmp" and op.attrs["relation"] != "ne" and op.operands[0].dtype.integral:
        # Between two sides that have steps and do not wrap, a relation holds throughout if it does at both ends.
        bits = indices.log2(mask.type.size)
        row, steps = tuple(map(Lane, range(bits))), _Steps(bits)
        sides = [(side, steps.of(side, row)) for side in op.operands]
        if all(step is not None for _, step in sides) and not any(premise.is_guess for premise in steps.premises):
            premises = [*steps.premises, *(Premise(side, row, step, is_guess=False) for side, step in sides if step)]
            tests = [holds(tiles, premise, mask.type.size) for premise in premises]
            tests += [tiles.vector(mask, (end,) * bits) for end in (0, 1)]
            return functools.reduce(lambda left, right: code.op("and", left, right), tests)
    if mask.type.size == whole:
        return constant(0, "i1")
    return code.invert(tiles.anywhere(mask.type, lambda index: code.invert(tiles.vector(mask, index))))


def holds(tiles: Tiles, premise: Premise, length: int) -> Vector:
    """Test a premise on a row of this `length`."""
    code, (value, index, step, is_guess) = tiles.code, premise
    first = tiles.vector(value, indices.first_lane(index))
    if not is_guess:
        least, greatest, span = value.dtype.get_int_min_value(), value.dtype.get_int_max_value(), step * (length - 1)
        sign = "s" if value.dtype.kind == "int" else "u"
        if abs(span) > greatest - least:
            return constant(0, "i1")
        if step > 0:
            return code.compare(f"{sign}le", first, greatest - span)
        return code.compare(f"{sign}ge", first, least - span)
    along = [position for position, bit in enumerate(index) if isinstance(bit, Lane)]
    width = min(length, tiles.machine.lanes)
    differs = code.variable(constant(0, "i1", width))
    with Nest(code, value.shape, along[tiles.lane_bits :], along[: tiles.lane_bits], index).run() as part:
        start = indices.position_of(code, tuple(part[position] for position in along))
        columns = code.op("add", code.splat(start, width), constants(range(width), "i64"))
        expected = code.op("add", code.splat(first, width), code.resize(code.op("mul", columns, step), first.kind))
        code.update(differs, "or", code.compare("ne", tiles.vector(value, part), expected))
    return code.invert(code.any(code.get(differs)))
