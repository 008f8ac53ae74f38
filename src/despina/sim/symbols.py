"""Gives every register, constant and variable of a kernel its place."""

from __future__ import annotations

import re
import struct

import numpy as np

from despina.sim.errors import InvalidPtx
from despina.sim.global_memory import Region, aligned_buffer
from despina.sim.parser import Kernel, Scope, Variable
from despina.sim.scalars import STORAGE, Array, Scalar, align_up, poison
from despina.sim.shared_memory import SHARED_BASE
from despina.sim.special_registers import SPECIAL_REGISTERS

_DIGITS = "0123456789"
_INTEGER = re.compile(r"([-+~]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?")


def parse_integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    if match is None:
        return 32 if text == "WARP_SZ" else None
    sign, digits = match.groups()
    value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    return -value if sign == "-" else ~value if sign == "~" else value


def parse_literal(text: str, scalar: Scalar) -> int | None:
    """The bits of a literal used as `scalar`, or None if `text` is not a literal."""
    integer = parse_integer(text)
    if integer is not None:
        if scalar.dtype.kind == "f":
            raise InvalidPtx(f"The integer {text} cannot be an operand of type .{scalar.name}; write it as a float.")
        return int(integer != 0) if scalar.bits == 1 else integer % (1 << scalar.bits)
    if match := re.fullmatch(r"(-?)0([fF][0-9a-fA-F]{8}|[dD][0-9a-fA-F]{16})", text):
        raw = bytes.fromhex(match[2][1:])
        if len(raw) * 8 == scalar.bits:
            return int.from_bytes(raw, "big") ^ (len(match[1]) << (scalar.bits - 1))
        value = struct.unpack(">f" if len(raw) == 4 else ">d", raw)[0] * (-1 if match[1] else 1)
    elif re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        value = float(text)
    else:
        return None
    if scalar.bits < 32:
        raise InvalidPtx(f"The float {text} cannot be an operand of type .{scalar.name}; move its bits to a register.")
    with np.errstate(over="ignore"):
        return int(np.array(value, f"f{scalar.bits // 8}").view(scalar.storage))


class Symbols:
    """Registers, special registers and constants are all slots in one list, so that every operand is an index."""

    def __init__(self, kernel: Kernel) -> None:
        self.widths: list[int] = []
        self.constants: dict[int, int] = {}
        self.specials: dict[str, int] = {}
        self.addresses: dict[Variable, int] = {}
        self.regions: list[Region] = []
        self.parameter_bytes = self._place(kernel.parameters, 0)
        self.local_bytes = self._place([each for each in kernel.variables if each.space == "local"], 0)
        shared = [each for each in kernel.variables if each.space == "shared"]
        static_end = self._place([each for each in shared if each.size], SHARED_BASE)
        dynamic = [each for each in shared if not each.size]
        dynamic_start = align_up(static_end, max((each.alignment for each in dynamic), default=1))
        self.addresses |= dict.fromkeys(dynamic, dynamic_start)
        self.static_shared_bytes = dynamic_start - SHARED_BASE
        self.shared_granule = 16
        self._buffers = [self._allocate(each) for each in kernel.variables if each.space in ("global", "const")]
        self._constant_slots: dict[tuple[int, int], int] = {}

    def new_slot(self, bits: int) -> int:
        self.widths.append(bits)
        return len(self.widths) - 1

    def constant(self, value: int, bits: int) -> int:
        slot = self._constant_slots.get((value, bits))
        if slot is None:
            slot = self._constant_slots[value, bits] = self.new_slot(bits)
            self.constants[slot] = value
        return slot

    def register(self, scope: Scope, name: str) -> int | None:
        slot = scope.slots.get(name)
        if slot is None:
            bits = scope.registers.get(name) or self._width_in_range(scope, name)
            if bits:
                slot = self.new_slot(bits)
            elif scope.parent is None or (slot := self.register(scope.parent, name)) is None:
                return None
            scope.slots[name] = slot
        return slot

    def special(self, name: str) -> int | None:
        if name not in self.specials and name in SPECIAL_REGISTERS:
            self.specials[name] = self.new_slot(32)
        return self.specials.get(name)

    def initial_values(self, threads: int) -> list[Array]:
        unwritten = {bits: np.full(threads, poison(bits), dtype) for bits, dtype in STORAGE.items()}
        values = [unwritten[bits] for bits in self.widths]
        for slot, value in self.constants.items():
            values[slot] = np.full(threads, value, STORAGE[self.widths[slot]])
        return values

    @staticmethod
    def _width_in_range(scope: Scope, name: str) -> int:
        for split in range(len(name.rstrip(_DIGITS)), len(name)):
            count, bits = scope.ranges.get(name[:split], (0, 0))
            if int(name[split:]) < count:
                return bits
        return 0

    def _place(self, variables: list[Variable], end: int) -> int:
        for variable in variables:
            self.addresses[variable] = align_up(end, variable.alignment)
            end = self.addresses[variable] + variable.size
        return end

    def _allocate(self, variable: Variable) -> Array:
        """Module variables are host memory too, and last as long as the program."""
        buffer = aligned_buffer(variable.size, variable.alignment)
        initial = [parse_literal(text, variable.element) for text in variable.initial]
        elements = buffer.view(variable.element.storage)
        if None in initial or len(initial) > len(elements):
            raise InvalidPtx(f"The initialiser of {variable.name} must be at most {len(elements)} numbers.")
        elements[: len(initial)] = initial
        self.addresses[variable] = buffer.ctypes.data
        self.regions.append(Region(variable.name, buffer.ctypes.data, variable.size))
        return buffer
