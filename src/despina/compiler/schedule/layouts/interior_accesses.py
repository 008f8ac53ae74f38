"""Gives an access whose mask would narrow it a second, unmasked form, for the tiles that the mask does not cut.

    x = load(p + i, i < n)      becomes      x = load(p + i) if i[-1] < n else load(p + i, i < n)

With n not a multiple of 16, every element needs an instruction of its own, though only the last tile is ragged. It
declines where a bound is the same for all tiles, since then all may be ragged.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.linear_forms import LinearForms, values_in
from despina.compiler.analysis.masks import TilePredicate, throughout, waiver_of
from despina.compiler.schedule.context import Context
from despina.compiler.schedule.layouts.vectorization import pattern_of
from despina.compiler.schedule.mma.dots import loaded_operands
from despina.core import dtypes
from despina.core.targets import WARP_SIZE
from despina.ir import Function, Op, Value, operand
from despina.ir.rewrite import Rewriter


def widen_interior_accesses(function: Function, context: Context) -> Function:
    axis_info = AxisInfoAnalysis(function, context.guard.allowed)
    forms, tests = LinearForms(axis_info), {}
    staged = {load for op in function.body.walk() if op.name == "dot" for load in loaded_operands(op)}
    for op in function.body.walk():
        if op.name not in ("load", "store") or op.operands[0].type.size <= WARP_SIZE * context.warps:
            continue
        if op in staged and not waiver_of(operand(op, "mask")):
            continue
        narrowed = pattern_of(op, axis_info, masked=False).width > pattern_of(op, axis_info).width
        test = throughout(forms, operand(op, "mask")) if narrowed else None
        if test and not any(all(map(axis_info.ranges.exact, values_in(margin))) for margin in test.margins):
            tests[op] = test
    return _Widener(function, tests).run(function) if tests else function


class _Widener(Rewriter):
    def __init__(self, function: Function, tests: dict[Op, TilePredicate]) -> None:
        super().__init__(self.builder_like(function))
        self.tests = tests

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.tests:
            return self.copy(op)
        builder, mask, operands = self.builder, operand(op, "mask"), self.all_new(op.operands)
        everything = builder.const(True, dtypes.int1, mask.shape)
        unmasked = [everything if old is mask else new for old, new in zip(op.operands, operands)]
        return builder.either(
            self.tests[op].build(self),
            lambda: builder.create(op.name, unmasked, op.attrs),
            lambda: builder.create(op.name, operands, op.attrs | {"edge": True}),
        )
