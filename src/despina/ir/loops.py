"""The arithmetic of a counted loop, which runs as often as Python's `range(start, stop, step)`.

The bounds may lie anywhere in their type. `range(0, 2**31 - 1, 2**30)` runs twice, yet its third index
wraps to a negative int32, which is below `stop`. So nothing here compares a next index. It compares distances, which
always fit the unsigned type of the same width.
"""

from __future__ import annotations

from despina.core import dtypes
from despina.ir.builder import Builder
from despina.ir.nodes import Value, constant_of


def is_negative_constant(step: Value) -> bool:
    return (constant_of(step) or 0) < 0


class LoopBounds:
    """Builds scalars that describe a loop. The three have one width, but each may be signed or unsigned.

    With `normalized`, the step is known to be a constant or positive, as it is once `normalize_loops` has run.
    """

    def __init__(self, builder: Builder, start: Value, stop: Value, step: Value, *, normalized: bool = False) -> None:
        self.builder, self.start, self.stop, self.step = builder, start, stop, step
        self._unsigned = dtypes.integer_type(step.dtype.bits, signed=False)
        if normalized or step.dtype.kind == "uint":
            self._downward = builder.const(is_negative_constant(step), dtypes.int1)
        else:
            self._downward = self._is_negative(step)
        self._may_stand_still = not normalized

    def is_entered(self) -> Value:
        builder = self.builder
        before_stop = self._by_direction(self._less(self.start, self.stop), self._less(self.stop, self.start))
        if not self._may_stand_still:
            return before_stop
        moves = builder.emit("cmp", self.step, builder.const(0, self.step.dtype), relation="ne")
        return builder.emit("and", before_stop, moves)

    def continues_after(self, index: Value) -> Value:
        """Whether another iteration follows the one at `index`."""
        return self.builder.emit("cmp", self._distance_from(index), self._stride(), relation="gt")

    def trip_count(self) -> Value:
        """It is unsigned, since a loop may run more often than its own type can count."""
        builder = self.builder
        count = builder.emit("add", self.last_turn(), builder.const(1, self._unsigned))
        return builder.emit("select", self.is_entered(), count, builder.const(0, self._unsigned))

    def last_turn(self) -> Value:
        """The number of the last iteration, counting from zero, in a loop that is entered."""
        builder = self.builder
        covered = builder.emit("sub", self._distance_from(self.start), builder.const(1, self._unsigned))
        return builder.emit("div", covered, self._stride())

    def index_at(self, trip: Value) -> Value:
        """The product may wrap, but the index that it leads to is in range, and so comes out right."""
        builder, dtype = self.builder, self.start.dtype
        moved = builder.emit("mul", self._as(trip, dtype), self._as(self.step, dtype))
        return builder.emit("add", self.start, moved)

    def assert_it_ends(self) -> None:
        """Stops the kernel where a step of zero would never reach `stop`."""
        builder = self.builder
        if constant_of(self.step) or (self.step.op and self.step.op.name == "num_programs"):
            return
        moves = builder.emit("cmp", self.step, builder.const(0, self.step.dtype), relation="ne")
        is_empty = builder.emit("xor", self._less(self.start, self.stop), builder.const(True, dtypes.int1))
        ends = builder.emit("or", moves, is_empty)
        builder.create("assert", (ends,), {"message": "the step of a range must not be zero"})

    def _stride(self) -> Value:
        step = self._as(self.step, self._unsigned)
        return self._by_direction(step, self.builder.emit("neg", step))

    def _distance_from(self, index: Value) -> Value:
        index, stop = self._as(index, self._unsigned), self._as(self.stop, self._unsigned)
        return self._by_direction(self.builder.emit("sub", stop, index), self.builder.emit("sub", index, stop))

    def _by_direction(self, upward: Value, downward: Value) -> Value:
        return self.builder.emit("select", self._downward, downward, upward)

    def _less(self, left: Value, right: Value) -> Value:
        builder = self.builder
        if left.dtype is right.dtype:
            return builder.emit("cmp", left, right, relation="lt")
        # One is signed. Where that one is negative it is the lesser, and otherwise their bits compare.
        left_is_signed = left.dtype.kind == "int"
        by_bits = builder.emit("cmp", self._as(left, self._unsigned), self._as(right, self._unsigned), relation="lt")
        by_sign = builder.const(left_is_signed, dtypes.int1)
        return builder.emit("select", self._is_negative(left if left_is_signed else right), by_sign, by_bits)

    def _is_negative(self, value: Value) -> Value:
        return self.builder.emit("cmp", value, self.builder.const(0, value.dtype), relation="lt")

    def _as(self, value: Value, dtype: dtypes.DType) -> Value:
        return self.builder.emit("bitcast", value, dtype=dtype) if value.dtype is not dtype else value
