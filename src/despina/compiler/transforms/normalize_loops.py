"""Leaves every `for` with a step that is a constant or positive, so that later passes know which way it counts.

Most run-time steps are positive by proof or by a launch guard. Any other loop comes to count its iterations:

    for i in range(start, stop, step): ...

    assert step != 0 or start >= stop
    for trip in range(0, len(range(start, stop, step))): i = start + trip * step; ...
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.analysis.guards import Guard
from despina.compiler.analysis.ranges import RangeAnalysis
from despina.ir import Function, Op, Value, constant_of
from despina.ir.loops import LoopBounds
from despina.ir.rewrite import Rewriter


def normalize_loops(function: Function, guard: Guard) -> Function:
    ranges = RangeAnalysis(function)
    loops = [op for op in function.body.walk() if op.name == "for" and not constant_of(op.operands[2])]
    undirected = {loop for loop in loops if not guard.require(ranges.at_least(loop.operands[2], 1))}
    return _TurnCounter(function, undirected).run(function) if undirected else function


class _TurnCounter(Rewriter):
    def __init__(self, function: Function, loops: set[Op]) -> None:
        super().__init__(self.builder_like(function))
        self.loops = loops

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return self.copy(op)
        builder, (start, stop, step, *initial) = self.builder, self.all_new(op.operands)
        bounds = LoopBounds(builder, start, stop, step)
        bounds.assert_it_ends()
        trips = bounds.trip_count()
        operands = (builder.const(0, trips.dtype), trips, builder.const(1, trips.dtype), *initial)
        with builder.region([value.type for value in (trips, *initial)]) as body:
            trip, *carried = body.args
            body.yields = self.inline(op.regions[0], (bounds.index_at(trip), *carried))
        builder.location = op.location
        return builder.create("for", operands, op.attrs, [body])
