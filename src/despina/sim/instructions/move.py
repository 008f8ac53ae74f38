"""`mov`, with its packing forms, and conversions between address spaces."""

from __future__ import annotations

import numpy as np

from despina.sim.block import Block, Unit
from despina.sim.decoding import Builder, Opcode, assignment, decodes, pure
from despina.sim.errors import InvalidPtx
from despina.sim.operands import Operands
from despina.sim.scalars import B64, BITS, INTEGERS, PRED, SCALARS, Array, Mask, Scalar
from despina.sim.signals import Step
from despina.sim.spaces import WINDOWS, in_window

_TIMERS = {"%clock": 0, "%clock_hi": 32, "%clock64": 0, "%globaltimer": 0, "%globaltimer_lo": 0, "%globaltimer_hi": 32}
"""How far each is shifted."""
_SPACES = ("global", "shared", "local", "const", "param")


class _Timer(Unit):
    """Time moves only when it is read: enough that a loop waiting for it ends, and the same in every run."""

    now = 0


@decodes("mov")
def _move(opcode: Opcode) -> Builder:
    scalar = opcode.scalar("pred", *BITS, *INTEGERS, "f32", "f64")

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        if first[0] == "{":
            return _unpack(operands, scalar)
        destination = operands.destination(first, scalar)
        if second[0] == "{":
            texts, part = _parts(operands, second, scalar)
            return assignment(destination, [operands.source(text, part) for text in texts], _pack)
        if second in _TIMERS:
            return _read_timer(destination, scalar, _TIMERS[second])
        if second[0] == "!":
            return assignment(destination, [operands.source(second[1:], PRED)], np.invert)
        source = operands.source(second, scalar)

        def step(block: Block, mask: Mask) -> None:
            values = block.values
            values[destination] = (
                values[source] if mask is None else np.where(mask, values[source], values[destination])
            )

        return step

    return build


def _parts(operands: Operands, text: str, scalar: Scalar) -> tuple[list[str], Scalar]:
    texts = operands.vector(text)
    if len(texts) not in (1, 2, 4) or scalar.bits < 8 * len(texts):
        raise InvalidPtx(f"A .{scalar.name} cannot be split into {len(texts)} registers.")
    return texts, SCALARS[f"b{scalar.bits // len(texts)}"]


def _pack(*parts: Array) -> Array:
    whole = np.empty(len(parts) * len(parts[0]), parts[0].dtype)
    for index, part in enumerate(parts):
        whole[index :: len(parts)] = part
    return whole.view(f"u{len(parts) * whole.itemsize}")


def _unpack(operands: Operands, scalar: Scalar) -> Step:
    texts, part = _parts(operands, operands.texts[0], scalar)
    source = operands.source(operands.texts[1], scalar)
    destinations = [operands.destination(text, part) for text in texts]

    def step(block: Block, mask: Mask) -> None:
        parts = block.values[source].view(part.storage)
        for index, destination in enumerate(destinations):
            block.write(destination, parts[index :: len(destinations)].copy(), mask)

    return step


def _read_timer(destination: int, scalar: Scalar, shift: int) -> Step:
    def step(block: Block, mask: Mask) -> None:
        timer = block.unit(_Timer)
        timer.now += 1024
        block.write(destination, np.full(block.size, timer.now >> shift).astype(scalar.storage), mask)

    return step


@decodes("cvta")
def _convert_address(opcode: Opcode) -> Builder:
    from_generic, space = opcode.take("to"), opcode.space(*_SPACES)
    opcode.require("u64")

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        source, destination = operands.source(second, B64), operands.destination(first, B64)

        def step(block: Block, mask: Mask) -> None:
            window = np.uint64(block.resources.parameters.ctypes.data if space == "param" else WINDOWS.get(space, 0))
            address = block.values[source]
            block.write(destination, address - window if from_generic else address + window, mask)

        return step

    return build


@decodes("isspacep")
def _is_in_space(opcode: Opcode) -> Builder:
    space = opcode.space("global", "shared", "local")
    return pure(PRED, [B64], lambda address: in_window(address.view(np.int64), space))
