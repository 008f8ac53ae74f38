"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from despina.sim.block import Block, Unit
from despina.sim.decoding import Builder, Opcode, decodes, on_values, pure
from despina.sim.operands import Operands
from despina.sim.scalars import B32, INTEGERS, S32, SCALARS, SIGNED, Array, Mask, Scalar
from despina.sim.signals import Step


@decodes("add", "sub", "addc", "subc", types=INTEGERS)
def _add(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*INTEGERS)
    operation = np.add if opcode.name.startswith("add") else np.subtract
    carry_in, carry_out = opcode.name.endswith("c"), bool(opcode.take("cc"))
    if carry_in or carry_out:
        return _with_carry(scalar, 2, operation, lambda left, right: (left, right), carry_in, carry_out)
    if scalar is S32 and opcode.take("sat"):

        def saturating(left: Array, right: Array) -> Array:
            return operation(left, right, dtype=np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32)

        return pure(scalar, [scalar] * 2, on_values(scalar, saturating))
    return pure(scalar, [scalar] * 2, operation)


@decodes("mul", "mad", "madc", types=INTEGERS)
def _multiply(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*INTEGERS)
    part = opcode.require("lo", "hi") if scalar.bits == 64 else opcode.require("lo", "hi", "wide")
    result = _doubled(scalar) if part == "wide" else scalar
    product = _product(scalar, part)
    if opcode.name == "mul":
        return pure(result, [scalar] * 2, product)
    carry_in, carry_out = opcode.name == "madc", bool(opcode.take("cc"))
    if carry_in or carry_out:
        return _with_carry(scalar, 3, np.add, lambda a, b, addend: (product(a, b), addend), carry_in, carry_out)
    return pure(result, [scalar, scalar, result], lambda left, right, addend: product(left, right) + addend)


def _doubled(scalar: Scalar) -> Scalar:
    return SCALARS[f"{scalar.name[0]}{2 * scalar.bits}"]


def _product(scalar: Scalar, part: str) -> Callable[[Array, Array], Array]:
    if part == "lo":
        return np.multiply
    if scalar.bits == 64:
        return _signed_high_64 if scalar.signed else _unsigned_high_64
    wide = _doubled(scalar)

    def whole(left: Array, right: Array) -> Array:
        return np.multiply(left.view(scalar.dtype), right.view(scalar.dtype), dtype=wide.dtype).view(wide.storage)

    return whole if part == "wide" else lambda left, right: (whole(left, right) >> scalar.bits).astype(scalar.storage)


def _unsigned_high_64(left: Array, right: Array) -> Array:
    low = 0xFFFF_FFFF
    middle = (left >> 32) * (right & low) + ((left & low) * (right & low) >> 32)
    other_middle = (left & low) * (right >> 32) + (middle & low)
    return (left >> 32) * (right >> 32) + (middle >> 32) + (other_middle >> 32)


def _signed_high_64(left: Array, right: Array) -> Array:
    """A negative factor read as unsigned is 2**64 too large, which adds the other factor to the high half."""
    return _unsigned_high_64(left, right) - (left >> 63) * right - (right >> 63) * left


@decodes("div", "rem", types=INTEGERS)
def _divide(opcode: Opcode) -> Builder:
    scalar, remainder = opcode.scalar(*INTEGERS), opcode.name == "rem"

    def divide(left: Array, right: Array) -> Array:
        """Rounds toward zero. Division by zero does not trap, and has no defined result; here it is all ones."""
        rest = np.fmod(left, right)
        result = rest if remainder else (left - rest) // right
        return result if right.all() else np.where(right == 0, ~right, result)

    return pure(scalar, [scalar] * 2, on_values(scalar, divide))


@decodes("abs", "neg", types=SIGNED)
def _sign(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*SIGNED)
    return pure(scalar, [scalar], on_values(scalar, np.abs if opcode.name == "abs" else np.negative))


@decodes("min", "max", types=INTEGERS)
def _extreme(opcode: Opcode) -> Builder:
    scalar, choose = opcode.scalar(*INTEGERS), np.minimum if opcode.name == "min" else np.maximum
    if scalar is S32 and opcode.take("relu"):
        return pure(scalar, [scalar] * 2, on_values(scalar, lambda left, right: np.maximum(choose(left, right), 0)))
    return pure(scalar, [scalar] * 2, on_values(scalar, choose))


@decodes("sad")
def _absolute_difference(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*INTEGERS)
    return pure(scalar, [scalar] * 3, on_values(scalar, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c))


@decodes("dp4a")
def _byte_dot(opcode: Opcode) -> Builder:
    left_type, right_type = (np.int8 if opcode.scalar("u32", "s32").signed else np.uint8 for _ in range(2))

    def dot(left: Array, right: Array, addend: Array) -> Array:
        products = np.multiply(left.view(left_type), right.view(right_type), dtype=np.int32)
        return products.reshape(-1, 4).sum(axis=1, dtype=np.int32).view(np.uint32) + addend

    return pure(B32, [B32] * 3, dot)


class _Carry(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.flags = np.zeros(block.size, bool)


def _with_carry(
    scalar: Scalar,
    count: int,
    operation: np.ufunc,
    terms: Callable[..., tuple[Array, Array]],
    carry_in: bool,
    carry_out: bool,
) -> Builder:
    """Extended precision: add or subtract the two `terms` of `count` operands, with the carry or borrow flag."""
    wrapped = np.less if operation is np.add else np.greater

    def build(operands: Operands) -> Step:
        first, *texts = operands.exactly(count + 1)
        destination, sources = operands.destination(first, scalar), [operands.source(text, scalar) for text in texts]

        def step(block: Block, mask: Mask) -> None:
            carry = block.unit(_Carry)
            left, right = terms(*(block.values[slot] for slot in sources))
            partial = operation(left, right)
            result = operation(partial, carry.flags) if carry_in else partial
            if carry_out:
                carry.flags = np.where(
                    block.flags(mask), wrapped(partial, left) | wrapped(result, partial), carry.flags
                )
            block.write(destination, result, mask)

        return step

    return build
