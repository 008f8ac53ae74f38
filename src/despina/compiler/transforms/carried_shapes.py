"""Makes a loop carry an accumulator in the shape of its dot, where the kernel reshapes it in every iteration.

    for k, carrying acc[1, M, N]:                            for k, carrying acc[M, N]:
      acc = reshape(dot(a, b, reshape(acc)))     becomes       acc = dot(a, b, acc)

Generators write a batch of one like this. The passes that overlap dots look for a result that is carried as it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.ir import Function, Op, Value
from despina.ir.nodes import Shape
from despina.ir.rewrite import Rewriter, produced_by


def carry_dot_shapes(function: Function) -> Function:
    if not any(_dot_shapes(op) for op in function.body.walk()):
        return function
    return _Reshaper(Rewriter.builder_like(function)).run(function)


def _dot_shapes(op: Op) -> dict[int, Shape]:
    """By position, for the carried values that are a dot's result reshaped."""
    reshapes = [produced_by(value, "reshape") for value in op.regions[0].yields] if op.name == "for" else []
    sources = {at: reshape.operands[0] for at, reshape in enumerate(reshapes) if reshape}
    return {at: source.shape for at, source in sources.items() if produced_by(source, "dot")}


class _Reshaper(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if not (changed := _dot_shapes(op)):
            return self.copy(op)
        builder, written = self.builder, [result.shape for result in op.results]
        carried = [changed.get(at, shape) for at, shape in enumerate(written)]

        def reshaped(values: Sequence[Value], shapes: list[Shape]) -> tuple[Value, ...]:
            return tuple(map(builder.reshape, values, shapes))

        start, stop, step, *initial = self.all_new(op.operands)
        operands = (start, stop, step, *reshaped(initial, carried))
        with builder.region([value.type for value in operands[2:]]) as block:
            index, *args = block.args
            block.yields = reshaped(self.inline(op.regions[0], (index, *reshaped(args, written))), carried)
        builder.location = op.location
        return reshaped(builder.create("for", operands, op.attrs, [block]), written)
