"""Replaces a `for` that is known to run once, or never, by its body or by nothing."""

from __future__ import annotations

from collections.abc import Sequence

from despina.ir import Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter


def trip_count(loop: Op) -> int | None:
    start, stop, step = (constant_of(bound) for bound in loop.operands[:3])
    return None if None in (start, stop) or not step else max(0, -((start - stop) // step))


def inline_short_loops(function: Function) -> Function:
    if not any(op.name == "for" and trip_count(op) in (0, 1) for op in function.body.walk()):
        return function
    return _Inliner(Rewriter.builder_like(function)).run(function)


class _Inliner(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "for" or (trips := trip_count(op)) not in (0, 1):
            return self.copy(op)
        start, _, _, *initial = self.all_new(op.operands)
        return self.inline(op.regions[0], (start, *initial)) if trips else initial
