"""Ping-pong, as in FlashAttention-3: two consumer warpgroups take turns on the tensor cores.

    warpgroup 0:  dots | softmax | dots    | softmax
    warpgroup 1:       | dots    | softmax | dots

It applies to a loop that issues its two dots together and then works on the result of the first, as a rotated one
does. A turn covers issuing them. It declines if a barrier lies within a turn, where it would deadlock.
"""

from __future__ import annotations

from despina.compiler.notes import Notes
from despina.compiler.schedule.memory.barriers import synchronizes
from despina.ir import Block, Op


def add_ping_pong(consumer: Block, notes: Notes) -> bool:
    """Marks the turns of each loop that can take them, and tells whether any can."""
    found = False
    for loop in [op for op in consumer.walk() if op.name == "for"]:
        ops = loop.regions[0].ops
        dots = [at for at, op in enumerate(ops) if op.name == "async_dot"]
        if len(dots) != 2:
            continue
        first, last = dots
        if reason := _obstacle(ops, first, last):
            # Without a softmax or its like, there would be little for the other warpgroup's dots to hide.
            if any(op.name == "reduce" for op in ops):
                notes.add("declined", f"the warpgroups do not ping-pong on the tensor cores, because {reason}", loop)
            continue
        ops.insert(last + 1, Op("ping_pong_arrive", (), {}, (), (), ops[last].location))
        ops.insert(first, Op("ping_pong_wait", (), {}, (), (), ops[first].location))
        found = True
    return found


def _obstacle(ops: list[Op], first: int, last: int) -> str:
    if any(op.regions or op.name == "mma_wait" or synchronizes(op) for op in ops[first:last]):
        return "a wait, a barrier or a branch lies between the loop's two dots"
    waits = (op for op in ops[last:] if op.name == "mma_wait" and op.operands == ops[first].results)
    if not any(wait.attrs["pending"] for wait in waits):
        return "no work on the first dot's result runs beside the second"
    return ""
