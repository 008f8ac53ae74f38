"""Transposes a dot whose B is decoded and whose A is not, since wgmma takes only its A from registers.

    for k, carrying acc:                              for k, carrying acc.T:
      acc = dot(x, decode(w), acc)        becomes       acc.T = dot(decode(w).T, x.T, acc.T)

The decoded weights then never pass through shared memory, and `x` is read there as it lies. A tile of 16 tokens, too
short for wgmma's 64 rows, becomes 16 of its columns.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.schedule.context import Context
from despina.compiler.schedule.mma.dots import factors_of, is_decoded, is_loaded
from despina.ir import Function, Op, Value, operand, variadic
from despina.ir.mma import suits_tensor_cores
from despina.ir.rewrite import Rewriter, carried_of, produced_by


def swap_operands(function: Function, context: Context) -> Function:
    if context.mma.register_operands != "a":
        return function
    swapped = {op for op in function.body.walk() if op.name == "dot" and _gains(op, context)}
    for dot in swapped:
        context.notes.add("chosen", "the dot is transposed, so that its decoded operand stays in registers", dot)
    return _Swapper(function, swapped).run(function) if swapped else function


def _gains(dot: Op, context: Context) -> bool:
    (a, b), acc = factors_of(dot), dot.result
    if variadic(dot, "scales") or not suits_tensor_cores(a.dtype, a.shape[-1], dot.attrs.get("precision")):
        return False
    return is_decoded(b) and is_loaded(a) and context.mma.takes(acc.shape[::-1], acc.dtype, context.warps)


class _Swapper(Rewriter):
    def __init__(self, function: Function, swapped: set[Op]) -> None:
        super().__init__(self.builder_like(function))
        self.swapped = swapped

    def _transposed(self, value: Value) -> Value:
        return self.builder.emit("permute", value, order=(1, 0))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.swapped:
            a, b, acc = (self._transposed(self.new(operand(op, name))) for name in ("a", "b", "acc"))
            return [self._transposed(self.builder.emit("dot", b, a, acc, **op.attrs))]
        if op.name == "for":
            ends = [produced_by(following, "dot") in self.swapped for _, _, following, _ in carried_of(op)]
            if any(ends):
                return self._carrying_transposes(op, ends)
        return self.copy(op)

    def _carrying_transposes(self, loop: Op, transposed: list[bool]) -> Sequence[Value]:
        """The transposes on either side of the back edge then cancel, and the accumulator can stay in flight."""
        builder, body = self.builder, loop.regions[0]

        def flipped(values: Sequence[Value]) -> list[Value]:
            return [self._transposed(value) if flips else value for value, flips in zip(values, transposed)]

        start, stop, step, *initial = self.all_new(loop.operands)
        initial = flipped(initial)
        with builder.region([value.type for value in (start, *initial)]) as block:
            block.yields = tuple(flipped(self.inline(body, [block.args[0], *flipped(block.args[1:])])))
        builder.location = loop.location
        return flipped(builder.create("for", (start, stop, step, *initial), loop.attrs, [block]))
