"""Moves the scalar work that only follows a main loop to just after it, where its last dot hides the time.

The epilogue's tile coordinates take several divisions. Before the loop they would delay its first dot, and hold
registers throughout.
"""

from __future__ import annotations

from despina.ir import Block, Effect, Op, Value, effects_of
from despina.ir.rewrite import blocks_of, inputs_of


def sink_scalars(body: Block) -> None:
    for block in list(blocks_of(body)):
        for loop in [op for op in block.ops if op.name == "for"]:
            if any(op.name == "async_dot" for op in loop.regions[0].ops):
                at = block.ops.index(loop)
                before, sunk = _split_before(block.ops[:at], loop)
                raised, after = _split_after(block.ops[at + 1 :])
                block.ops = [*before, loop, *sunk, *raised, *after]


def is_scalar_work(op: Op) -> bool:
    return not op.regions and effects_of(op) == Effect.NONE and not any(v.shape for v in (*op.operands, *op.results))


def _split_before(ops: list[Op], loop: Op) -> tuple[list[Op], list[Op]]:
    needed = set(inputs_of(loop))
    staying: list[Op] = []
    sunk: list[Op] = []
    for op in reversed(ops):
        if is_scalar_work(op) and needed.isdisjoint(op.results):
            sunk.append(op)
        else:
            staying.append(op)
            needed.update(inputs_of(op))
    return staying[::-1], sunk[::-1]


def _split_after(ops: list[Op]) -> tuple[list[Op], list[Op]]:
    late: set[Value] = set()
    raised: list[Op] = []
    staying: list[Op] = []
    for op in ops:
        if is_scalar_work(op) and late.isdisjoint(op.operands):
            raised.append(op)
        else:
            staying.append(op)
            late.update(op.results)
    return raised, staying
