"""Gives tcgen05's accumulators and scales their columns of tensor memory (PTX ISA 9.7.16.1).

Every in-flight value that a dot or a loop passes on is the same accumulator, and shares one buffer. Scales are written
while the dot before may still be reading its own, so each dot has two sets.
"""

from __future__ import annotations

from despina.compiler.schedule.context import describe
from despina.ir import Block, Op, Value
from despina.ir.buffers import MBARRIER_BYTES, Buffer, TensorBuffer
from despina.ir.rewrite import carried_of
from despina.layout.tensor_memory import accumulator_columns, scale_columns

# Two mbarriers, on which dots report in turns, and the word in which the allocation arrives.
CONTROL_BYTES = 2 * MBARRIER_BYTES + 8


def attach_tensor_memory(body: Block) -> Buffer | None:
    """Sets `tensors` on each operation that uses tensor memory. Returns the shared memory that controls it, if any."""
    ops = list(body.walk())
    parent: dict[Value, Value] = {}

    def root(value: Value) -> Value:
        while value in parent:
            value = parent[value]
        return value

    for op in ops:
        same = [(op.result, op.operands[0])] if op.name == "async_dot" else []
        for initial, args, following, result in carried_of(op) if op.name == "for" else ():
            same += [(value, initial) for value in (*args, following, result) if initial.dtype.kind == "in_flight"]
        for value, other in same:
            if root(value) is not root(other):
                parent[root(value)] = root(other)

    accumulators: dict[Value, TensorBuffer] = {}
    for dot in (op for op in ops if op.name == "async_dot"):
        buffer = TensorBuffer(describe(dot, "accumulator"), accumulator_columns(dot.result.shape))
        own = [_scales(dot, scale, side) for scale, side in zip(dot.operands[3:], "AB")]
        dot.attrs = dot.attrs | {"tensors": (accumulators.setdefault(root(dot.result), buffer), *own)}
    for op in ops:
        if op.name in ("acc_init", "mma_wait"):
            values = op.results if op.name == "acc_init" else op.operands
            op.attrs = op.attrs | {"tensors": tuple(accumulators[root(value)] for value in values)}
    return Buffer("tcgen05 barriers", CONTROL_BYTES, MBARRIER_BYTES) if accumulators else None


def _scales(dot: Op, scale: Value, side: str) -> TensorBuffer:
    # No later operation names them, though the dot goes on reading them, so nothing else may have their columns.
    return TensorBuffer(
        describe(dot, f"two sets of scales for {side}"), 2 * scale_columns(scale.shape, side == "A"), lasting=True
    )
