"""The one table of all operations, portable and scheduled, and what it answers about an operation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from despina.ir.buffers import Buffer, Pipeline, SharedOperand
from despina.ir.nodes import Op, Value
from despina.ir.scheduled import SCHEDULED_OPS
from despina.ir.schema import Effect, Trait
from despina.ir.table import OPS

SPECS = OPS | SCHEDULED_OPS
_POSITIONS = {name: {operand: at for at, operand in enumerate(spec.operands.split())} for name, spec in SPECS.items()}
_OFF_CHIP = Effect.READS | Effect.WRITES | Effect.ORDERS | Effect.REPORTS


def names_with(traits: Trait) -> frozenset[str]:
    """The operations that have all of these traits."""
    return frozenset(name for name, spec in SPECS.items() if spec.traits & traits == traits)


ELEMENTWISE = names_with(Trait.ELEMENTWISE)
THREAD_LOCAL = names_with(Trait.THREAD_LOCAL)
REARRANGEMENTS = names_with(Trait.REARRANGES)
LOOPS = names_with(Trait.LOOP)
# `for` and `while`, which carry values from one iteration to the next.
CARRYING_LOOPS = names_with(Trait.LOOP | Trait.FORWARDS_YIELDS)
POINTER_ACCESSES = names_with(Trait.POINTER_ACCESS)
DESCRIPTOR_ACCESSES = names_with(Trait.DESCRIPTOR_ACCESS)
DOTS = names_with(Trait.DOT)


def operand(op: Op, name: str) -> Value:
    return op.operands[_POSITIONS[op.name][name]]


def variadic(op: Op, name: str) -> tuple[Value, ...]:
    """The operands that the table lists as `*name`."""
    return op.operands[_POSITIONS[op.name]["*" + name] :]


def own_effects(op: Op) -> Effect:
    declared = SPECS[op.name].effects
    return declared(op.attrs) if callable(declared) else declared


def effects_of(op: Op) -> Effect:
    """Those of its regions included."""
    effects = own_effects(op)
    for region in op.regions:
        for inner in region.ops:
            effects |= effects_of(inner)
    return effects


def reaches_global_memory(op: Op) -> bool:
    """Whether it, or anything within it, may. Assembly that calls itself pure is not taken at its word."""
    return any(inner.name == "asm" or own_effects(inner) & _OFF_CHIP for inner in op.walk())


def buffers_of(op: Op) -> list[Buffer]:
    """The buffers that an operation uses, which are all that its attributes name."""
    if SPECS[op.name].buffers is None:
        return []
    return [buffer for value in op.attrs.values() for buffer in _buffers_in(value)]


def _buffers_in(value: Any) -> Iterator[Buffer]:
    if isinstance(value, SharedOperand):
        yield value.buffer
    elif isinstance(value, Buffer):
        yield value
        if isinstance(value, Pipeline):
            yield from value.buffers
    elif type(value) is tuple:
        for part in value:
            yield from _buffers_in(part)
