"""Makes the consumers hold each slot of a pipeline for as short a time as they can.

    slot = consumer_wait()                  p = softmax(s)
    p = softmax(s)               becomes    slot = consumer_wait()
    out = async_dot(out, p, slot)           out = async_dot(out, p, slot)
    ...                                     consumer_release(slot)

`overlap_dots` later delays a release until the dot that reads the slot has finished.
"""

from __future__ import annotations

from despina.ir import Block, Effect, Op, Value, effects_of
from despina.ir.rewrite import blocks_of, inputs_of


def hold_slots_briefly(body: Block) -> None:
    for block in list(blocks_of(body)):
        for wait in [op for op in block.ops if op.name == "consumer_wait"]:
            uses = [op for op in block.ops if wait.result in inputs_of(op)] or [wait]
            attrs = {"pipeline": wait.attrs["pipeline"], "after_read": any(_reads(op, wait.result) for op in uses)}
            release = Op("consumer_release", wait.results, attrs, (), (), wait.location)
            block.ops.insert(block.ops.index(uses[-1]) + 1, release)
            if uses[0] is not wait:
                passed = block.ops[block.ops.index(wait) + 1 : block.ops.index(uses[0])]
                block.ops.remove(wait)
                block.ops.insert(block.ops.index(_first_overwrite(wait, passed) or uses[0]), wait)


def _reads(op: Op, slot: Value) -> bool:
    """Whether threads themselves read the slot, and not only the tensor cores."""
    return any(inner.name in ("shared_load", "fma_dot") and slot in inner.operands for inner in op.walk())


def _first_overwrite(wait: Op, ops: list[Op]) -> Op | None:
    """The producer may still be reading global memory until the wait returns.

    A pipeline of several slots belongs to a loop whose stores are known to go elsewhere.
    """
    if wait.attrs["pipeline"].slots > 1:
        return None
    return next((op for op in ops if effects_of(op) & (Effect.WRITES | Effect.ORDERS)), None)
