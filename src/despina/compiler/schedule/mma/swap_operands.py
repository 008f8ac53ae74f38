"""Transposes a dot where that suits wgmma, which takes only its A from registers, and wants 64 rows.

    for k, carrying acc:                              for k, carrying acc.T:
      acc = dot(x, decode(w), acc)        becomes       acc.T = dot(decode(w).T, x.T, acc.T)

Decoded weights then never pass through shared memory, and `x` is read there as it lies. An FP8 tile of 16 tokens is
transposed too: they become 16 columns, where `mma.sync` would have to widen both operands.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.schedule.context import Context
from despina.compiler.schedule.mma.dots import factors_of, is_asynchronous, is_decoded, is_loaded
from despina.compiler.transforms.combine import is_fp8
from despina.ir import Function, Op, Value, constant_of, operand
from despina.ir.mma import suits_tensor_cores
from despina.ir.rewrite import Rewriter, carried_of, ops_behind, produced_by

# Of a thread's registers, what its accumulator and a decoded operand may take together.
_MAX_HELD_BYTES = 192 * 4


def swap_operands(function: Function, context: Context) -> Function:
    swapped = _worth_swapping(function, context)
    for dot in swapped:
        context.notes.add("chosen", "the dot is transposed, so that wgmma can take its operands as they are", dot)
    return _Swapper(function, swapped, context).run(function) if swapped else function


def dots_with_fp8_instruction(function: Function, context: Context) -> set[Op]:
    """The dots that can take FP8 operands, as they stand or transposed."""
    dots = [op for op in function.body.walk() if op.name == "dot" and context.target.has("fp8")]
    direct = {dot for dot in dots if context.target.has("fp8_mma") or is_asynchronous(dot, context)}
    return direct | _worth_swapping(function, context) if dots else direct


def _worth_swapping(function: Function, context: Context) -> set[Op]:
    dots = [op for op in function.body.walk() if op.name == "dot"]
    gaining = {dot for dot in dots if _gains(dot, context)}
    # In attention the first dot's rows are reduced and become the second's A, so they must stay within warps.
    factors = (factor for dot in dots if gaining for factor in factors_of(dot))
    return gaining.difference(*map(_dots_behind, factors))


def _gains(dot: Op, context: Context) -> bool:
    (a, b), acc = factors_of(dot), dot.result
    if context.mma.register_operands != "a" or not context.choices.asynchronous_mma or not is_loaded(a):
        return False
    if not suits_tensor_cores(a.dtype, a.shape[-1], dot.attrs.get("precision")):
        return False
    if not context.mma.takes(acc.shape[::-1], acc.dtype, context.warps):
        return False
    if not is_loaded(b):
        # The whole of A must be in registers when the instruction starts.
        held = b.type.size * b.dtype.bytes + acc.type.size * acc.dtype.bytes
        if held > _MAX_HELD_BYTES * context.threads:
            return False
    return is_decoded(b) or _is_short_fp8(dot, context)


def _dots_behind(factor: Value) -> set[Op]:
    return {op for op in ops_behind([factor], lambda op: op.name != "dot") if op.name == "dot"}


def _is_short_fp8(dot: Op, context: Context) -> bool:
    return is_fp8(operand(dot, "a")) and not is_asynchronous(dot, context)


class _Swapper(Rewriter):
    def __init__(self, function: Function, swapped: set[Op], context: Context) -> None:
        super().__init__(self.builder_like(function))
        self.swapped, self.context = swapped, context

    def _transposed(self, value: Value) -> Value:
        return self.builder.emit("permute", value, order=(1, 0))

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.swapped:
            a, b, acc = (self._transposed(self.new(operand(op, name))) for name in ("a", "b", "acc"))
            if _is_short_fp8(op, self.context) and constant_of(acc) != 0:
                # wgmma sums FP8 products at reduced precision, which `mma.sync` would not have done.
                product = self.builder.emit("dot", b, a, self.builder.const(0, *acc.type))
                return [self._transposed(self.builder.emit("add", acc, product))]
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
