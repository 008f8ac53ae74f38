"""What the operation table says of each operation: its operands, attributes, type rule, effects and traits."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from despina.core.errors import InternalError
from despina.ir.nodes import Block, Type

Attrs = dict[str, Any]
# From the types of the operands, the attributes and the regions, to the types of the results.
Rule = Callable[[Sequence[Type], Attrs, Sequence[Block]], Sequence[Type]]


class Effect(enum.IntFlag):
    """An operation with any effect is neither merged with an equal one nor hoisted."""

    NONE = 0
    # Of global memory.
    READS = 1
    WRITES = 2
    # Memory accesses may not move across it, and it is never removed, merged or repeated.
    ORDERS = 4
    # The user sees it, but the kernel's memory does not.
    REPORTS = 8
    # Of shared memory, tensor memory, mbarriers or the tensor cores' queue.
    READS_ON_CHIP = 16
    WRITES_ON_CHIP = 32


class Trait(enum.IntFlag):
    """What passes ask of an operation, so that none keeps a list of names."""

    NONE = 0
    # Each thread can compute its part of the result from its own parts of the operands.
    THREAD_LOCAL = 1
    # Element i of the result follows from element i of each operand.
    ELEMENTWISE = 2
    # It only moves or repeats its operand's elements, by a map between index bits.
    REARRANGES = 4
    # Its regions may run many times.
    LOOP = 8
    # Its results are what its regions yield.
    FORWARDS_YIELDS = 16
    # It reaches global memory through its `pointers` and under its `mask`, or through a descriptor's `base`.
    POINTER_ACCESS = 32
    DESCRIPTOR_ACCESS = 64
    # It multiplies matrices into its `acc`.
    DOT = 128
    # It may take an accumulator that the tensor cores own.
    TAKES_IN_FLIGHT = 256
    # It is what a producer warp is there for.
    PRODUCES = 512
    # All of its tiles have one layout, which its results share.
    ONE_LAYOUT = 1024


class TupleOf(NamedTuple):
    element: type


class Attribute(NamedTuple):
    """`kind` is a type, a tuple of one type, or the set of the values that it may have."""

    kind: type | TupleOf | frozenset[Any]
    required: bool

    def accepts(self, value: Any) -> bool:
        if isinstance(self.kind, TupleOf):
            return isinstance(value, tuple) and all(isinstance(part, self.kind.element) for part in value)
        return value in self.kind if isinstance(self.kind, frozenset) else isinstance(value, self.kind)


def required(kind: type | TupleOf | frozenset[Any]) -> Attribute:
    return Attribute(kind, required=True)


def optional(kind: type | TupleOf | frozenset[Any]) -> Attribute:
    return Attribute(kind, required=False)


def one_of(*values: Any) -> frozenset[Any]:
    return frozenset(values)


class BufferUse(NamedTuple):
    """What an operation does to the buffers that its attributes name, as READS_ON_CHIP or WRITES_ON_CHIP.

    An asynchronous access `begins` in one operation, and has `ended` once another has waited for it.
    """

    begins: Effect
    ended: Effect


class OpSpec(NamedTuple):
    """`operands` names them in order, and a last name with a star stands for any number.

    `effects` may depend on attributes, and leaves out those of an operation's regions.
    """

    operands: str
    rule: Rule
    attrs: Mapping[str, Attribute] = {}
    effects: Effect | Callable[[Attrs], Effect] = Effect.NONE
    traits: Trait = Trait.NONE
    regions: int = 0
    buffers: BufferUse | None = None


def require(holds: object, rule: str) -> None:
    if not holds:
        raise InternalError(rule)
