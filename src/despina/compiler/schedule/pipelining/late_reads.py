"""Reads a tile from its ring where it is used, so that it takes no registers while other dots run.

    v = shared_load(slot)                     s = dot(q, k)
    s = dot(q, k)                 becomes     p = softmax(s)
    p = softmax(s)                            v = shared_load(slot)
    out = dot(p, v, out)                      out = dot(p, v, out)

ptxas cannot do this itself across a barrier. Plain arithmetic on the tile moves with it, and a tile that is
used on both sides of a dot is read twice. A slot is valid to the end of its iteration, or to a release placed later.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.ir import DOTS, REARRANGEMENTS, Block, Function, Op, Value
from despina.ir.rewrite import Rewriter, inputs_of, produced_by, users_of

# Widening a tile is much work, which had better stay where it fills the wait for the earlier dot.
_ARITHMETIC = ("add", "sub", "mul", "fma", "neg", *REARRANGEMENTS)


def read_rings_late(function: Function) -> Function:
    bodies = [op.regions[0] for op in function.body.walk() if op.name == "for"]
    bodies = [body for body in bodies if sum(op.name in DOTS for op in body.ops) > 1]
    movable = {op for body in bodies for op in _movable(body)}
    return _Mover(function, movable).run(function) if movable else function


def _movable(body: Block) -> set[Op]:
    """The reads and their rearrangements, which cost little to repeat, and the steps from them that have one user."""
    users = users_of(body)
    reads: set[Op] = set()
    steps: set[Op] = set()
    for op in body.ops:
        sources = [operand.op for operand in op.operands if not _is_uniform(operand)]
        if op.name == "shared_load" or (op.name in REARRANGEMENTS and sources and sources[0] in reads):
            reads.add(op)
        elif op.name in _ARITHMETIC and len(users[op.result]) == 1 and sources and reads.union(steps) >= set(sources):
            steps.add(op)
    return reads | steps


def _is_uniform(value: Value) -> bool:
    stretched = produced_by(value, "broadcast")
    return not (stretched.operands[0] if stretched else value).shape


class _Mover(Rewriter):
    def __init__(self, function: Function, movable: set[Op]) -> None:
        super().__init__(self.builder_like(function))
        self.movable = movable

    def inline(self, block: Block, args: Sequence[Value]) -> tuple[Value, ...]:
        own = [op for op in block.ops if op in self.movable]
        if not own:
            return super().inline(block, args)
        self.mapping.update(zip(block.args, args))
        waiting = set(own)

        def provide(values: Sequence[Value]) -> None:
            needed, pending = set(), list(values)
            while pending:
                if (op := pending.pop().op) is not None and op in waiting:
                    waiting.remove(op)
                    needed.add(op)
                    pending += op.operands
            self.replay(op for op in own if op in needed)

        for op in (op for op in block.ops if op not in self.movable):
            provide(inputs_of(op))
            self.replay([op])
            if op.name in DOTS:
                waiting.update(own)
        provide(block.yields)
        return self.all_new(block.yields)
