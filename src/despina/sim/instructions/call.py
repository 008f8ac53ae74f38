"""`call`, of the two functions that the driver provides: `vprintf` and `__assertfail`."""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from despina.sim import spaces
from despina.sim.block import Block
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.errors import InvalidPtx, Trap, UnknownInstruction
from despina.sim.operands import Operands
from despina.sim.scalars import B32, B64, Mask, Scalar, align_up
from despina.sim.signals import Step

_CONVERSION = re.compile(r"%([-+ #0]*\d*)(\.\d*)?(hh|h|ll|l|z|j|t)?([diuoxXcspfFeEgGaA%])")
_PARAMETERS = {"vprintf": (B64, B64), "__assertfail": (B64, B64, B32, B64, B64)}
_NARROW = {"hh": 8, "h": 16}


class _Reader:
    """Reads generic addresses as one thread."""

    def __init__(self, block: Block, thread: int) -> None:
        self.block, self.threads = block, np.array([thread])

    def integer(self, address: int, size: int) -> int:
        addresses = np.array([address], np.uint64).view(np.int64)
        return int(spaces.load(self.block, "generic", addresses, self.threads, size)[0])

    def string(self, address: int) -> str:
        if not address:
            return "(null)"
        if spaces.in_window(np.array([address], np.uint64).view(np.int64), "global")[0]:
            return self.block.memory.string(self.block.site, address, self.threads)
        text = bytearray()
        while byte := self.integer(address + len(text), 1):
            text.append(byte)
        return text.decode(errors="replace")


def _format(reader: _Reader, template: str, position: int) -> tuple[str, int]:
    """The text, and how many arguments it took. Each lies at its natural alignment from `position` on."""
    taken = 0

    def convert(match: re.Match[str]) -> str:
        nonlocal position, taken
        flags, precision, length, kind = match.groups("")
        if kind == "%":
            return "%"
        size = 8 if kind in "spfFeEgGaA" or length not in ("", *_NARROW) else 4
        position, taken = align_up(position, size) + size, taken + 1
        raw, bits = reader.integer(position - size, size), _NARROW.get(length, 8 * size)
        value: object = raw % (1 << bits)
        if kind in "di":
            value = (raw + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
        elif kind in "fFeEgGaA":
            (number,) = struct.unpack("<d", raw.to_bytes(8, "little"))
            value, kind = (number.hex(), "s") if kind in "aA" else (number, kind)
        elif kind in "sp":
            value, kind = reader.string(raw) if kind == "s" else hex(raw), "s"
        elif kind == "c":
            value = raw & 0xFF
        return f"%{flags}{precision}{kind}" % value

    return _CONVERSION.sub(convert, template), taken


def _argument(operands: Operands, text: str, scalar: Scalar) -> Callable[[_Reader], int]:
    variable = operands.variable(text)
    if variable and variable.space == "local":
        address = spaces.WINDOWS["local"] + operands.symbols.addresses[variable]
        return lambda reader: reader.integer(address, scalar.bits // 8)
    slot = operands.source(text, scalar)
    return lambda reader: int(reader.block.values[slot][reader.threads[0]])


def _result(operands: Operands, text: str) -> Callable[[Block, Mask, list[int]], None]:
    if not operands.variable(text):
        slot = operands.destination(text, B32)
        return lambda block, mask, values: block.write_active(slot, np.array(values, np.uint32), mask)
    address = operands.address(f"[{text}]", "local")
    return lambda block, mask, values: spaces.store(
        block, address.space, address.evaluate(block, mask), block.active(mask), np.array(values, np.uint32)
    )


@decodes("call")
def _call(opcode: Opcode) -> Builder:
    opcode.ignore("uni")

    def build(operands: Operands) -> Step:
        texts = operands.between(1, 3)
        returned = texts[0][1:-1] if texts[0][0] == "(" else ""
        name, listed = next((text for text in texts if text[0] != "("), ""), texts[-1][1:-1].split(",")
        if name not in _PARAMETERS:
            raise UnknownInstruction(f"The simulator can call {' and '.join(_PARAMETERS)}, but not {name}.")
        if len(listed) != len(_PARAMETERS[name]):
            raise InvalidPtx(f"{name} takes {len(_PARAMETERS[name])} arguments.")
        arguments = [_argument(operands, text, scalar) for text, scalar in zip(listed, _PARAMETERS[name])]
        give_back = _result(operands, returned or "_")

        def print_formatted(block: Block, mask: Mask) -> None:
            counts = []
            for thread in block.active(mask):
                reader = _Reader(block, thread)
                text, count = _format(reader, reader.string(arguments[0](reader)), arguments[1](reader))
                sys.stdout.write(text)
                counts.append(count)
            give_back(block, mask, counts)

        def fail_assertion(block: Block, mask: Mask) -> None:
            reader = _Reader(block, block.active(mask)[0])
            message, file, line = (argument(reader) for argument in arguments[:3])
            problem = f"Assertion failed at {reader.string(file)}:{line}: {reader.string(message)}"
            raise block.site.error(Trap, problem, "", reader.threads[0])

        return print_formatted if name == "vprintf" else fail_assertion

    return build
