"""Ping-pong: two consumer warpgroups take turns on the tensor cores, so that one's softmax hides the other's dots.

It applies to a loop that issues its two wgmmas together and then works on the result of the first, as a rotated one
does. A turn covers issuing them. It declines if a barrier lies within a turn, where it would deadlock.
"""

from __future__ import annotations

from despina.compiler.schedule.memory.barriers import synchronizes
from despina.ir import Block, Op


def add_ping_pong(consumer: Block) -> bool:
    return any([_mark_turn(op.regions[0].ops) for op in consumer.walk() if op.name == "for"])


def _mark_turn(ops: list[Op]) -> bool:
    dots = [at for at, op in enumerate(ops) if op.name == "async_dot"]
    if len(dots) != 2:
        return False
    first, last = dots
    if any(op.regions or op.name == "mma_wait" or synchronizes(op) for op in ops[first:last]):
        return False
    if not any(
        op.name == "mma_wait" and op.operands == ops[first].results and op.attrs["pending"] for op in ops[last:]
    ):
        return False
    ops.insert(last + 1, Op("ping_pong_arrive", (), {}, (), (), ops[last].location))
    ops.insert(first, Op("ping_pong_wait", (), {}, (), (), ops[first].location))
    return True
