"""Computing a loop's addresses for a later iteration, in the threads that run the loop."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from despina.compiler.analysis.dependence import Dependences
from despina.compiler.analysis.guards import Guard
from despina.compiler.schedule.pipelining.legality import hazards
from despina.ir import DOTS, LOOPS, Block, Effect, Op, Value, effects_of
from despina.ir.rewrite import Rewriter, inputs_of


class Slice(NamedTuple):
    """The operations of a loop body that some values depend on, and the positions of the carried values among them."""

    ops: set[Op]
    carried: list[int]


def slice_of(body: Block, values: Iterable[Value]) -> Slice:
    own, ops, carried = set(body.ops), set(), set()
    position = {arg: at for at, arg in enumerate(body.args[1:])}
    pending = list(values)
    while pending:
        value = pending.pop()
        if value in position and position[value] not in carried:
            carried.add(position[value])
            pending.append(body.yields[position[value]])
        elif value.op in own and value.op not in ops:
            ops.add(value.op)
            pending += inputs_of(value.op)
    return Slice(ops, sorted(carried))


def obstacle_to_running_ahead(loop: Op, load: Op, dependences: Dependences, guard: Guard) -> str:
    """Why a load cannot be made in an earlier iteration. If it can, the guard now has what that rests on."""
    body = loop.regions[0]
    needed = slice_of(body, load.operands).ops
    for op in needed:
        stays = effects_of(op) & ~Effect.READS or (op.regions and effects_of(op))
        if stays or op.name in DOTS or op.name in LOOPS or op.name == "asm":
            return "its address depends on a dot, a loop, assembly or a conditional load"
    found = hazards([op for op in (load, *needed) if op.name == "load"], body.walk(), dependences)
    if not found.reason:
        guard.separate(found.separations)
    return found.reason


class Lookahead(Rewriter):
    """Replays a slice for an iteration that may not exist, so its loads are masked by `exists`."""

    def __init__(
        self, outer: Rewriter, body: Block, needed: Slice, exists: Value, index: Value, carried: Sequence[Value]
    ) -> None:
        own = dict(zip((body.args[0], *(body.args[1 + at] for at in needed.carried)), (index, *carried)))
        super().__init__(outer.builder, ChainMap(own, outer.mapping))
        self.exists = exists
        self.replay(op for op in body.ops if op in needed.ops)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "load":
            return self.copy(op)
        pointers, mask, other = self.all_new(op.operands)
        mask = self.builder.emit("and", mask, self.builder.broadcast(self.exists, mask.shape))
        return self.builder.create("load", (pointers, mask, other), op.attrs)
