"""Building `for` and `while` operations, and the variables that they carry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from despina.core import dtypes
from despina.frontend.merging import Mismatch, as_flag, map_tensors, same_type, zip_leaves
from despina.ir import Block, Type, Value, constant_of
from despina.ir.loops import LoopBounds, is_negative_constant
from despina.ir.rewrite import substitute
from despina.language import ranges
from despina.language.arithmetic import wider_integer
from despina.language.context import builder, require
from despina.language.conversions import as_tensor, constant, convert
from despina.language.shapes import item
from despina.language.values import tensor


class Bounds(NamedTuple):
    """What a loop counts through, in one type, and the `variable` that the kernel sees for each value of the counter.

    The variable has the bounds' common type by C's rules. The counter has a type that holds each bound's true value.
    """

    start: tensor
    stop: tensor
    step: tensor
    variable: Callable[[tensor], tensor]

    @staticmethod
    def of(iterable: ranges.range) -> Bounds:
        parts = [as_tensor(part) for part in (iterable.start, iterable.end, iterable.step)]
        require(
            all(part.dtype.is_int() and part.numel == 1 for part in parts),
            f"the bounds and the step of a loop must be integer scalars, and are {parts}",
            "cast them to `tl.int32`; `//` and `tl.cdiv` divide without making a float",
        )
        parts = [item(part) for part in parts]
        dtype = functools.reduce(wider_integer, (part.dtype for part in parts))
        dtype = dtypes.int32 if dtype is dtypes.int1 else dtype
        mixes_signs = dtype.kind == "uint" and any(map(_may_be_negative, parts))
        if mixes_signs and dtype is dtypes.uint64:
            return Bounds._counting_trips(parts)
        if mixes_signs and any(is_negative_constant(part.handle) for part in parts):
            dtype = dtypes.int64
        counter = dtypes.int64 if mixes_signs else wider_integer(dtype, dtypes.int32)
        start, stop, step = (convert(part, counter, implicit=True) for part in parts)
        return Bounds(start, stop, step, lambda index: convert(index, dtype))

    @staticmethod
    def _counting_trips(parts: list[tensor]) -> Bounds:
        """No type holds both uint64 and negative numbers."""
        wide = [convert(part, dtypes.int64 if _may_be_negative(part) else dtypes.uint64) for part in parts]
        written = LoopBounds(builder(), *(part.handle for part in wide))
        written.assert_it_ends()

        def variable(trip: tensor) -> tensor:
            return convert(tensor(written.index_at(trip.handle)), dtypes.uint64)

        return Bounds(constant(0, dtypes.uint64), tensor(written.trip_count()), constant(1, dtypes.uint64), variable)

    def arithmetic(self) -> LoopBounds:
        return LoopBounds(builder(), self.start.handle, self.stop.handle, self.step.handle)

    def entered(self) -> tensor:
        return tensor(self.arithmetic().is_entered())

    def continues_after(self, index: tensor) -> tensor:
        """In 64 bits, which stays right if the bounds are widened for a large tensor."""
        dtype = dtypes.int64 if index.dtype is dtypes.int32 else index.dtype
        *bounds, current = (convert(part, dtype, implicit=True).handle for part in (*self[:3], index))
        return tensor(LoopBounds(builder(), *bounds).continues_after(current))

    def last_value(self) -> tensor:
        """Of the variable, in a loop that is entered and runs to its end."""
        arithmetic = self.arithmetic()
        return self.variable(tensor(arithmetic.index_at(arithmetic.last_turn())))


def _may_be_negative(bound: tensor) -> bool:
    return bound.dtype.kind == "int" and (constant_of(bound.handle) is None or is_negative_constant(bound.handle))


class Carries:
    """The variables that a loop may assign and that exist before it. Only their tensors become block arguments."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables
        self.initial: list[Value] = []
        for value in variables.values():
            map_tensors(value, lambda leaf: self.initial.append(leaf.handle))

    def new_block(self, *leading: Type) -> Block:
        return Block([*leading, *(value.type for value in self.initial)])

    def bound_to(self, values: Sequence[Value]) -> dict[str, Any]:
        remaining = iter(values)
        return {name: map_tensors(old, lambda _: tensor(next(remaining))) for name, old in self.variables.items()}

    def next_values(self, final: dict[str, Any]) -> tuple[Value, ...] | None:
        """What the body yields, or None if it changed a constant, which must then be carried too."""
        yields: list[Value | None] = []

        def step(before: Any, after: Any) -> None:
            value = same_type(before, after)[1].handle
            yields.append(value if isinstance(before, tensor) else None)

        for name, value in self.variables.items():
            try:
                zip_leaves(value, final[name], step)
            except Mismatch as mismatch:
                subject = f"the loop-carried variable `{name}`"
                raise mismatch.error(subject, "before the loop", "at the end of its body") from None
        return None if None in yields else tuple(filter(None, yields))

    def widened(self, final: dict[str, Any]) -> Carries:
        """The same variables, with a tensor in place of each constant that the body changed."""

        def typed(before: Any, after: Any) -> tensor:
            return same_type(before, after)[0]

        return Carries({name: zip_leaves(value, final[name], typed) for name, value in self.variables.items()})


class Loop:
    """One loop whose regions are filled. `body` takes an index first if there are `bounds`, and `test` otherwise."""

    def __init__(self, carries: Carries, body: Block, test: Block | None, bounds: Bounds | None) -> None:
        self.carries, self.body, self.test, self.bounds = carries, body, test, bounds

    def finish(self, leaving: Any, exports: Any, attrs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """Create the operation, and give the carried variables and `exports` as they are after it.

        `leaving` is true in the iteration that breaks or returns. `exports` are values of that iteration, and zero if
        there is none.
        """
        initial, kept = self.carries.initial, self._drop_invariants()
        operands = [initial[at] for at in kept]
        if leaving is False and self.bounds:
            counting = [self.bounds.start.handle, self.bounds.stop.handle, self.bounds.step.handle]
            results = builder().create("for", counting + operands, attrs, [self.body])
        elif leaving is False and self.test:
            results = builder().create("while", operands, regions=[self.test, self.body])
        else:
            results, exports = self._with_exit(operands, exports)
        final = dict(zip(kept, results))
        return self.carries.bound_to([final.get(at, value) for at, value in enumerate(initial)]), exports

    def yield_exit(self, leaving: Any, exports: Any) -> None:
        """Extend the body's yields with what a loop that may be left early needs. Call this inside the body."""
        going = ~as_flag(leaving)
        extra = []
        if self.bounds:
            index = tensor(self.body.args[0])
            going = going & self.bounds.continues_after(index)
            extra.append((index + self.bounds.step).handle)
        map_tensors(exports, lambda leaf: extra.append(leaf.handle))
        self.body.yields += (going.handle, *extra)

    def _drop_invariants(self) -> list[int]:
        """A variable may be assigned only under a false constexpr, or a record changed only in part."""
        initial, body = self.carries.initial, self.body
        count, skipped = len(initial), len(body.args) - len(initial)
        kept = [at for at in range(count) if body.yields[at] is not body.args[skipped + at]]
        if len(kept) < count:
            body.yields = (*(body.yields[at] for at in kept), *body.yields[count:])
            for block, first in ((body, skipped), (self.test, 0)):
                if block is not None:
                    args = block.args[first:]
                    substitute(block, {args[at]: initial[at] for at in set(range(count)).difference(kept)})
                    block.args = (*block.args[:first], *(args[at] for at in kept))
        return kept

    def _with_exit(self, operands: list[Value], exports: Any) -> tuple[tuple[Value, ...], Any]:
        """A `while` over (*carried, still going, [index], *exports)."""
        body, count = self.body, len(operands)
        if self.bounds:
            self.bounds.arithmetic().assert_it_ends()
        state = [self.bounds.entered(), self.bounds.start] if self.bounds else [as_flag(True)]
        exported = [constant(0, *value.type) for value in body.yields[count + len(state) :]]
        initial = [*operands, *(part.handle for part in state + exported)]
        fresh = Block([value.type for value in initial]).args
        if self.bounds:
            body.args = (*body.args[1:], fresh[count], body.args[0], *fresh[count + 2 :])
        else:
            body.args += fresh[count:]
        with builder().region([value.type for value in initial]) as test:
            going = test.args[count]
            if self.test is not None and constant_of(self.test.yields[0]) != 1:
                # The loop's own test may have effects, so it must not run after a break.
                substitute(self.test, dict(zip(self.test.args, test.args)))
                self.test.args = ()
                with builder().region() as stopped:
                    stopped.yields = (going,)
                (going,) = builder().create("if", [going], regions=[self.test, stopped])
            test.yields = (going,)
        results = builder().create("while", initial, regions=[test, body])
        remaining = iter(results[count + len(state) :])
        return results[:count], map_tensors(exports, lambda _: tensor(next(remaining)))
