"""Logic, shifts and bit fields. Shifts lean on NumPy, where as in PTX a count past the width shifts everything out."""

from __future__ import annotations

import numpy as np

from despina.sim.block import Block
from despina.sim.decoding import Builder, Opcode, assignment, decodes, pure
from despina.sim.operands import Operands
from despina.sim.scalars import B32, BITS, INTEGERS, PRED, U32, Array, Mask
from despina.sim.signals import Step

LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_WORDS = ("u32", "u64", "s32", "s64")
_ONES = np.array([bin(byte).count("1") for byte in range(256)], np.uint32)
_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@decodes("and", "or", "xor", "not")
def _logic(opcode: Opcode) -> Builder:
    scalar, operation = opcode.scalar("pred", *BITS), LOGIC.get(opcode.name, np.invert)
    if scalar is not PRED:
        return pure(scalar, [scalar] * operation.nin, operation)

    def build(operands: Operands) -> Step:
        first, *texts = operands.exactly(operation.nin + 1)
        destination, conditions = operands.destination(first, PRED), [operands.condition(text) for text in texts]

        def step(block: Block, mask: Mask) -> None:
            block.write(destination, operation(*[condition(block) for condition in conditions]), mask)

        return step

    return build


@decodes("cnot")
def _logical_not(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*BITS)
    return pure(scalar, [scalar], lambda value: (value == 0).astype(scalar.storage))


@decodes("lop3")
def _lookup(opcode: Opcode) -> Builder:
    opcode.require("b32")

    def build(operands: Operands) -> Step:
        destination, *texts, table = operands.exactly(5)
        rows = [row for row in range(8) if operands.integer(table) >> row & 1]

        def lookup(a: Array, b: Array, c: Array) -> Array:
            result = np.zeros_like(a)
            for row in rows:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            return result

        sources = [operands.source(text, B32) for text in texts]
        return assignment(operands.destination(destination, B32), sources, lookup)

    return build


@decodes("shl", "shr")
def _shift(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*BITS) if opcode.name == "shl" else opcode.scalar(*BITS, *INTEGERS)
    operation = np.left_shift if opcode.name == "shl" else np.right_shift
    if not scalar.signed and scalar.bits >= 32:
        return pure(scalar, [scalar, U32], operation)

    def shift(value: Array, count: Array) -> Array:
        return operation(value.view(scalar.dtype), count).astype(scalar.storage)

    return pure(scalar, [scalar, U32], shift)


@decodes("shf")
def _funnel_shift(opcode: Opcode) -> Builder:
    leftward, clamp = opcode.require("l", "r") == "l", opcode.require("clamp", "wrap") == "clamp"
    opcode.require("b32")

    def shift(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamp else count & 31
        return high << count | low >> (32 - count) if leftward else high << (32 - count) | low >> count

    return pure(B32, [B32] * 3, shift)


@decodes("prmt")
def _permute(opcode: Opcode) -> Builder:
    opcode.require("b32")
    mode = opcode.take(*_PERMUTE_MODES)
    selectors = np.array(_PERMUTE_MODES.get(mode, ()), np.uint32)
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)[:, None]

    def permute(low: Array, high: Array, control: Array) -> Array:
        choices = (selectors[control & 3] if mode else control) >> nibbles
        picked = ((high.astype(np.uint64) << 32 | low) >> ((choices & 7) << 3)).astype(np.int8)
        # The top bit of a choice asks for the byte's sign in place of the byte.
        picked = np.where(choices & 8, picked >> 7, picked)
        return np.ascontiguousarray(picked.T).view(np.uint32).ravel()

    return pure(B32, [B32] * 3, permute)


def _low_ones(like: Array, count: Array) -> Array:
    return ~(~np.zeros_like(like) << count)


@decodes("bfe")
def _extract(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*_WORDS)

    def extract(value: Array, position: Array, length: Array) -> Array:
        position, length = position & 0xFF, length & 0xFF
        ones = _low_ones(value, length)
        field = (value.view(scalar.dtype) >> position).astype(scalar.storage) & ones
        if not scalar.signed:
            return field
        return np.where((field >> (length - 1)) & 1, field | ~ones, field)

    return pure(scalar, [scalar, U32, U32], extract)


@decodes("bfi")
def _insert(opcode: Opcode) -> Builder:
    scalar = opcode.scalar("b32", "b64")

    def insert(field: Array, base: Array, position: Array, length: Array) -> Array:
        place = _low_ones(base, length & 0xFF) << (position & 0xFF)
        return base & ~place | field << (position & 0xFF) & place

    return pure(scalar, [scalar, scalar, U32, U32], insert)


def _count_ones(value: Array) -> Array:
    return _ONES[value.view(np.uint8)].reshape(len(value), -1).sum(axis=1, dtype=np.uint32)


def _bit_length(value: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | value >> shift
    return _count_ones(value)


@decodes("popc", "clz")
def _count(opcode: Opcode) -> Builder:
    scalar = opcode.scalar("b32", "b64")
    if opcode.name == "popc":
        return pure(U32, [scalar], _count_ones)
    return pure(U32, [scalar], lambda value: scalar.bits - _bit_length(value))


@decodes("bfind")
def _find(opcode: Opcode) -> Builder:
    scalar, as_shift = opcode.scalar(*_WORDS), opcode.take("shiftamt")

    def find(value: Array) -> Array:
        length = _bit_length(np.where(value.view(scalar.dtype) < 0, ~value, value))
        return np.where(length > 0, scalar.bits - length, length - 1) if as_shift else length - 1

    return pure(U32, [scalar], find)


@decodes("brev")
def _reverse(opcode: Opcode) -> Builder:
    scalar = opcode.scalar("b32", "b64")
    return pure(scalar, [scalar], lambda value: _REVERSED[value.byteswap().view(np.uint8)].view(scalar.storage))
