"""Ping-pong: two consumer warpgroups take turns on the tensor cores, so that one's softmax hides the other's dots.

It applies to a loop whose last wgmma needs the settled result of its first. A turn runs from the last wgmma of one
iteration through the first of the next. It declines if a barrier lies within a turn, where it would deadlock.
"""

from __future__ import annotations

from despina.ir import Block, Op
from despina.ir.rewrite import blocks_of
from despina.schedule.barriers import synchronises


def take_turns(consumer: Block) -> bool:
    used = False
    for block in list(blocks_of(consumer)):
        for loop in [op for op in block.ops if op.name == "for"]:
            if _mark_turns(loop.regions[0]):
                at = block.ops.index(loop)
                block.ops[at : at + 1] = [_marker("take_turn", loop), loop, _marker("pass_turn", loop)]
                used = True
    return used


def _marker(name: str, near: Op) -> Op:
    return Op(name, (), {}, (), (), near.location)


def _mark_turns(body: Block) -> bool:
    ops = body.ops
    dots = [at for at, op in enumerate(ops) if op.name == "wgmma"]
    if len(dots) != 2 or any(op.name in ("for", "while") or synchronises(op) for op in body.walk()):
        return False
    first, last = dots
    if not any(op.name == "settle" and ops[first].result in op.operands for op in ops[first:last]):
        return False
    ops.insert(last, _marker("take_turn", ops[last]))
    ops.insert(first + 1, _marker("pass_turn", ops[first]))
    return True
