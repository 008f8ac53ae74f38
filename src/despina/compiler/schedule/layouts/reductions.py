"""The layout of a reduction's result, and the plan that leads to it.

A result that is broadcast along the axis again, as in a softmax, must be in every thread that had a part in it. One
that only goes to memory need not be, and is spread over the threads that the axis leaves free:

    x      [64, 256]   {0 1 2 11 12 13 | 3 4 5 6 7 | 8 9 10}
    sum(x, axis=0)     {0 1 2 | 3 4 5 6 7 | - - -}      each thread would add up 8 columns of 8 warps
    spread             { | 0 1 2 3 4 | 5 6 7}           each adds up one, and all of them store
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from despina.ir import CARRYING_LOOPS, ELEMENTWISE, POINTER_ACCESSES, THREAD_LOCAL, Block, Op, Value
from despina.ir.rewrite import carried_of
from despina.layout.bits import axis_bits, embedding_without
from despina.layout.reduction import Combiner, ReductionPlan, plan_reduction, scattering
from despina.layout.registers import VECTOR_BYTES, Layout, blocked

# What `redux.sync` computes, of 32-bit integers (PTX ISA 9.7.13.12).
COMMUTATIVE = ("add", "min", "max", "and", "or", "xor")
# Its cost, alone and with the conversions by which floats go through it as integers.
_REDUX, _FLOAT_REDUX = 4, 10
# Choosing the better of two numbers with their positions.
_CHOICE = 5


def single_operation(op: Op) -> Op | None:
    """The one elementwise operation that a reduction or a scan combines with, if it is that simple."""
    (region,) = op.regions
    only = region.ops[0] if len(region.ops) == 1 else None
    plain = only and only.operands == region.args and only.results == region.yields
    return only if only and plain and only.name in ELEMENTWISE else None


def _combiner(op: Op) -> Combiner:
    dtype, single = op.operands[0].dtype, single_operation(op)
    words = sum(max(1, operand.dtype.bits // 32) for operand in op.operands)
    of_extreme = _FLOAT_REDUX if dtype.kind == "float" else _REDUX
    if "extreme" in op.attrs:
        return Combiner(_CHOICE, words, of_extreme + _REDUX + 2)
    if single is None or dtype.bits != 32:
        return Combiner(sum(inner.name != "const" for inner in op.regions[0].walk()), words)
    if single.name in ("min", "max"):
        return Combiner(1, words, of_extreme)
    return Combiner(1, words, _REDUX if dtype.integral and single.name in COMMUTATIVE else None)


def plan_of(op: Op, working: Layout, result: Layout) -> ReductionPlan:
    shape, axis = op.operands[0].shape, op.attrs["axis"]
    return plan_reduction(working, axis_bits(shape, axis), result.push(embedding_without(shape, axis)), _combiner(op))


def reduced_layout(op: Op, working: Layout, spread: bool) -> Layout:
    shape, axis = op.operands[0].shape, op.attrs["axis"]
    bits, kept = axis_bits(shape, axis), embedding_without(shape, axis)
    if not spread or not working.drop(bits).registers:
        return working.pull(kept)
    if set(bits) & set(working.warps):
        # It goes through shared memory, and can come back in any layout.
        result = op.results[0]
        longest = max(range(len(result.shape)), key=lambda axis: (result.shape[axis] > 1, axis))
        return blocked(result.shape, 1 << len(working.warps), longest, VECTOR_BYTES // result.dtype.bytes)
    return scattering(working.drop(set(bits) & set(working.registers)), bits).result.pull(kept)


class ResultUses:
    """Tells whether anything but a memory access cares for the layout of a reduction's results."""

    def __init__(self, ops: Sequence[Op], users: Mapping[Value, list[Op | Block]], free: set[Value]) -> None:
        """The `free` values can be had in any layout."""
        self.users, self.free = users, free
        # The values that name the same registers, across a loop or a branch.
        self.twins: dict[Value, list[Value]] = {}
        for op in ops:
            groups = []
            if op.name in CARRYING_LOOPS:
                groups = [[initial, *args, following, result] for initial, args, following, result in carried_of(op)]
            elif op.name == "if":
                groups = [list(group) for group in zip(op.results, *(region.yields for region in op.regions))]
            for group in groups:
                for value in group:
                    self.twins.setdefault(value, []).extend(group)

    def only_reach_memory(self, reduce: Op) -> bool:
        """Looks at every tile that would share their layout."""
        pending, seen = list(reduce.results), set[Value]()
        while pending:
            value = pending.pop()
            if value in seen or not value.shape or value in self.free:
                continue
            seen.add(value)
            pending += self.twins.get(value, ())
            if value.op is not None and value.op.name in THREAD_LOCAL:
                pending += value.op.operands
            elif value.op is not None and value.op.name not in ("reduce", "load", "if", *CARRYING_LOOPS):
                return False
            for user in self.users[value]:
                if isinstance(user, Block) or user.name in CARRYING_LOOPS:
                    continue
                if user.name in THREAD_LOCAL and user.name not in ("broadcast", "addptr"):
                    pending += user.results
                elif user.name not in POINTER_ACCESSES:
                    return False
        return True
