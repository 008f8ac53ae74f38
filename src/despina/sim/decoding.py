"""The table of instructions.

Decoding has two stages. A decoder reads an opcode's qualifiers, once per process, and returns a builder. The builder
reads one statement's operands and returns its step. A family of instructions is a module that registers decoders.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np

from despina.sim.block import Block
from despina.sim.errors import UnknownInstruction
from despina.sim.operands import Operands
from despina.sim.scalars import SCALARS, Array, Mask, Scalar
from despina.sim.signals import Step

SCOPES = ("cta", "cluster", "gpu", "sys")


class Opcode:
    """An instruction's name and qualifiers. A qualifier that no decoder takes makes the instruction unknown."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.qualifiers = text[len(name) :].split(".")[1:]

    def take(self, *choices: str) -> str:
        """Remove and return the first qualifier that is among `choices`, or return the empty string."""
        for qualifier in self.qualifiers:
            if qualifier in choices:
                self.qualifiers.remove(qualifier)
                return qualifier
        return ""

    def require(self, *choices: str) -> str:
        qualifier = self.take(*choices)
        if not qualifier:
            raise self.unknown(f"it needs one of .{', .'.join(choices)}")
        return qualifier

    def ignore(self, *choices: str) -> None:
        self.qualifiers = [qualifier for qualifier in self.qualifiers if qualifier not in choices]

    def scalar(self, *choices: str) -> Scalar:
        return SCALARS[self.require(*(choices or SCALARS))]

    def space(self, *choices: str) -> str:
        """A block is a cluster of one, so `shared::cluster` is its own shared memory."""
        spellings = [
            *choices,
            *(f"{space}::{part}" for space in choices for part in ("cta", "cluster", "entry", "func")),
        ]
        return self.take(*spellings).partition("::")[0] or "generic"

    def unknown(self, reason: str) -> UnknownInstruction:
        return UnknownInstruction(f"Unknown instruction {self.text}: {reason}.")


Builder = Callable[[Operands], Step]
Decoder = Callable[[Opcode], Builder]
_DECODERS: dict[str, list[tuple[Collection[str], Decoder]]] = {}


def decodes(*names: str, types: Collection[str] = ()) -> Callable[[Decoder], Decoder]:
    """Register a decoder for these instructions, and if `types` are given only for opcodes that have one of them.

    A decoder with `types` is tried before one without.
    """

    def register(decoder: Decoder) -> Decoder:
        for name in names:
            _DECODERS.setdefault(name, []).append((types, decoder))
            _DECODERS[name].sort(key=lambda entry: not entry[0])
        return decoder

    return register


@cache
def builder_for(text: str) -> Builder:
    name = text
    while name and name not in _DECODERS:
        name = name.rpartition(".")[0]
    if not name:
        raise UnknownInstruction(f"Unknown instruction {text}.")
    opcode = Opcode(text, name)
    for types, decoder in _DECODERS[name]:
        if not types or any(qualifier in types for qualifier in opcode.qualifiers):
            builder = decoder(opcode)
            if opcode.qualifiers:
                raise opcode.unknown(f"the simulator does not model .{opcode.qualifiers[0]} here")
            return builder
    raise opcode.unknown(f"the simulator has no {name} of this type")


def pure(result: Scalar, sources: Sequence[Scalar], compute: Callable[..., Array]) -> Builder:
    """`d, a, b, ...`, where `compute` maps raw bits to raw bits for all threads at once."""

    def build(operands: Operands) -> Step:
        destination, *texts = operands.exactly(len(sources) + 1)
        slots = [operands.source(text, scalar) for text, scalar in zip(texts, sources)]
        return assignment(operands.destination(destination, result), slots, compute)

    return build


def assignment(destination: int, sources: Sequence[int], compute: Callable[..., Array]) -> Step:
    """Most statements are these, so the common counts of operands have steps with no loop."""
    if len(sources) == 1:
        (only,) = sources

        def unary(block: Block, mask: Mask) -> None:
            values = block.values
            value = compute(values[only])
            values[destination] = value if mask is None else np.where(mask, value, values[destination])

        return unary
    if len(sources) == 2:
        left, right = sources

        def binary(block: Block, mask: Mask) -> None:
            values = block.values
            value = compute(values[left], values[right])
            values[destination] = value if mask is None else np.where(mask, value, values[destination])

        return binary

    def general(block: Block, mask: Mask) -> None:
        values = block.values
        value = compute(*[values[slot] for slot in sources])
        values[destination] = value if mask is None else np.where(mask, value, values[destination])

    return general


def on_values(scalar: Scalar, compute: Callable[..., Array]) -> Callable[..., Array]:
    """Adapt a function of values of one type to raw bits."""
    dtype, storage = scalar.dtype, scalar.storage
    if dtype == storage:
        return compute
    return lambda *sources: compute(*[source.view(dtype) for source in sources]).view(storage)


def no_effect(block: Block, mask: Mask) -> None:
    """The step of a hint, and of a fence that a machine with one view of memory already obeys."""
