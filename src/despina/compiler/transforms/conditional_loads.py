"""If-conversion of loads: a branch that only chooses how a tile is loaded becomes one load, which can be pipelined.

    x = load(p, mask) if ragged else load(p)      becomes      x = load(p, not ragged or mask)
    x = load(p, mask) if wanted else zeros        becomes      x = load(p, wanted and mask, zeros)

It works in loops with a dot. Whoever makes the load later finds the scalar in its mask, and keeps a plain form for the
tiles that it waives. It declines if the branch does anything else, or if its sides read different addresses.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.notes import Notes
from despina.core import dtypes
from despina.ir import THREAD_LOCAL, Block, Effect, Function, Op, Value, constant_of, own_effects
from despina.ir.rewrite import Rewriter

_SPECULATED = frozenset({"const", "program_id", "num_programs", *THREAD_LOCAL})


def merge_conditional_loads(function: Function, notes: Notes) -> Function:
    bodies = [op.regions[0].ops for op in function.body.walk() if op.name == "for"]
    branches = [op for ops in bodies if any(op.name == "dot" for op in ops) for op in ops if op.name == "if"]
    merged = set()
    for branch in branches:
        loads = [op for op in branch.walk() if op.name == "load" and op.result.shape]
        if loads and (reason := _obstacle(branch)):
            notes.add("declined", f"the load is not prefetched: it lies in a branch {reason}", loads[0])
        elif loads:
            merged.add(branch)
    return _Merger(function, merged).run(function) if merged else function


def _load_of(value: Value, side: Block) -> Op | None:
    return value.op if value.op in side.ops and value.op.name == "load" else None


def _obstacle(branch: Op) -> str:
    for side in branch.regions:
        loads = [op for op in side.ops if op.name not in _SPECULATED]
        if not all(op.name == "load" and own_effects(op) == Effect.READS for op in loads):
            return "that does more than load"
        used = {value for op in side.ops for value in op.operands}
        if any(op.result in used or side.yields.count(op.result) != 1 for op in loads):
            return "that computes with what it loads"
    for values in zip(*(side.yields for side in branch.regions)):
        first, second = map(_load_of, values, branch.regions)
        if first and second:
            if first.attrs != second.attrs or not _equal(first.operands[0], second.operands[0], branch):
                return "whose sides read different addresses"
            if 1 not in (constant_of(first.operands[1]), constant_of(second.operands[1])):
                return "whose sides both have masks"
    return ""


def _equal(first: Value, second: Value, branch: Op) -> bool:
    """Whether the branch's two sides compute them alike."""
    pending, seen = [(first, second)], set()
    while pending:
        one, other = pair = pending.pop()
        if one is other or pair in seen:
            continue
        seen.add(pair)
        left, right = one.op, other.op
        if left is None or right is None or left not in branch.regions[0].ops or right not in branch.regions[1].ops:
            return False
        if (left.name, left.attrs, left.results.index(one)) != (right.name, right.attrs, right.results.index(other)):
            return False
        pending += zip(left.operands, right.operands)
    return True


class _Merger(Rewriter):
    def __init__(self, function: Function, merged: set[Op]) -> None:
        super().__init__(self.builder_like(function))
        self.merged = merged

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.merged:
            return self.copy(op)
        builder, condition = self.builder, self.new(op.operands[0])
        conditions = condition, builder.emit("xor", condition, builder.const(True, dtypes.int1))
        # No pure operation can fault, so those of both sides may run.
        self.replay(inner for side in op.regions for inner in side.ops if inner.name != "load")
        pairs = zip(*(side.yields for side in op.regions))
        return [self._chosen(values, op.regions, conditions) for values in pairs]

    def _chosen(self, values: Sequence[Value], sides: Sequence[Block], conditions: Sequence[Value]) -> Value:
        builder = self.builder
        loads = {at: load for at, load in enumerate(map(_load_of, values, sides)) if load}
        if not loads:
            return builder.emit("select", builder.broadcast(conditions[0], values[0].shape), *self.all_new(values))
        at = min(loads, key=lambda at: constant_of(loads[at].operands[1]) == 1)
        builder.location = loads[at].location
        pointers, mask, other = self.all_new(loads[at].operands)
        if len(loads) == 2:
            mask = builder.emit("or", builder.broadcast(conditions[1 - at], mask.shape), mask)
        else:
            taken, instead = builder.broadcast(conditions[at], mask.shape), self.new(values[1 - at])
            other = instead if constant_of(mask) == 1 else builder.emit("select", taken, other, instead)
            mask = builder.emit("and", taken, mask)
        return builder.emit("load", pointers, mask, other, **loads[at].attrs)
