"""Skips `tl.where(mask, scores, ...)` in the iterations of a dot loop whose tile lies wholly inside the mask.

    where(top + rows >= k + columns, scores, -inf)    becomes    scores if top >= k + 63 else where(...)

A causal or ragged mask cuts few of a loop's tiles, but costs two or three instructions for every element of each. A
tile predicate chooses between the masked form and the plain one. It declines where the mask is not linear in iotas.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.linear_forms import LinearForms
from despina.compiler.analysis.masks import TilePredicate, throughout
from despina.ir import ELEMENTWISE, Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, users_of

# Below this many elements in a thread, the test costs more than it saves.
_MIN_ELEMENTS = 32


def skip_interior_masks(function: Function, threads: int) -> Function:
    bodies = [op.regions[0].ops for op in function.body.walk() if op.name == "for"]
    selects = [op for ops in bodies if any(op.name == "dot" for op in ops) for op in ops if op.name == "select"]
    selects = [op for op in selects if op.result.type.size >= _MIN_ELEMENTS * threads]
    if not selects:
        return function
    forms, users = LinearForms(AxisInfoAnalysis(function, may_assume=False)), users_of(function.body)
    branches: dict[Op, tuple[Op, TilePredicate]] = {}
    for select in selects:
        if select.result.dtype.kind == "float" and (test := throughout(forms, select.operands[0])):
            user, *others = users[select.result]
            if constant_of(select.operands[1]) is None:
                branches[select] = select, test
            elif not others and isinstance(user, Op) and user.name in ELEMENTWISE:
                # As in `scores + where(mask, 0, -inf)`, where a tile of zeros should not take up registers.
                branches[user] = select, test
    return _Brancher(function, branches).run(function)


class _Brancher(Rewriter):
    def __init__(self, function: Function, branches: dict[Op, tuple[Op, TilePredicate]]) -> None:
        super().__init__(self.builder_like(function))
        self.branches = branches

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.branches:
            return self.copy(op)
        builder, (select, test) = self.builder, self.branches[op]
        chosen = self.new(select.operands[1])
        operands = [chosen if operand is select.result else self.new(operand) for operand in op.operands]
        return builder.either(
            test.build(self),
            lambda: (chosen,) if op is select else builder.create(op.name, operands, op.attrs),
            lambda: self.copy(op),
        )
