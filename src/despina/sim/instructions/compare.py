"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from despina.sim.block import Block
from despina.sim.decoding import Builder, Opcode, decodes, pure
from despina.sim.instructions.bits import LOGIC
from despina.sim.instructions.floating import format_of
from despina.sim.operands import Operands
from despina.sim.scalars import BITS, FLOATS, INTEGERS, PRED, Array, Mask, Scalar
from despina.sim.signals import Step

Comparison = Callable[[Array, Array], Array]
_EQUALITY: dict[str, Comparison] = {"eq": np.equal, "ne": np.not_equal}
_ORDERED = _EQUALITY | {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNSIGNED = _ORDERED | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT: dict[str, Comparison] = _ORDERED | {
    "ne": lambda left, right: (left < right) | (left > right),
    "equ": lambda left, right: ~((left < right) | (left > right)),
    "neu": np.not_equal,
    "ltu": lambda left, right: ~(left >= right),
    "leu": lambda left, right: ~(left > right),
    "gtu": lambda left, right: ~(left <= right),
    "geu": lambda left, right: ~(left < right),
    "num": lambda left, right: ~(np.isnan(left) | np.isnan(right)),
    "nan": lambda left, right: np.isnan(left) | np.isnan(right),
}
_MOVABLE = (*BITS, *INTEGERS, "f32", "f64")


def _comparison(opcode: Opcode, scalar: Scalar) -> Comparison:
    """On raw bits. Packed operands give two flags a thread."""
    table = _FLOAT if scalar.name in FLOATS else {"b": _EQUALITY, "s": _ORDERED, "u": _UNSIGNED}[scalar.name[0]]
    compare = table[opcode.require(*table)]
    dtype = format_of(scalar).dtype if scalar.name in FLOATS else scalar.dtype
    if scalar.name in FLOATS and opcode.take("ftz"):
        form = format_of(scalar)
        return lambda left, right: compare(*(form.flush(bits.view(form.storage)).view(dtype) for bits in (left, right)))
    return compare if dtype == scalar.storage else lambda left, right: compare(left.view(dtype), right.view(dtype))


@decodes("setp")
def _set_predicate(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*BITS, *INTEGERS, *FLOATS)
    compare, combine, packed = _comparison(opcode, scalar), LOGIC.get(opcode.take(*LOGIC)), scalar.name.endswith("x2")
    simple = pure(PRED, [scalar] * 2, compare)

    def build(operands: Operands) -> Step:
        texts = operands.exactly(4 if combine else 3)
        if not (combine or packed or "|" in texts[0]):
            return simple(operands)
        left, right = operands.source(texts[1], scalar), operands.source(texts[2], scalar)
        condition = operands.condition(texts[3]) if combine else None
        destinations = operands.destination_pair(texts[0], PRED)

        def step(block: Block, mask: Mask) -> None:
            holds = compare(block.values[left], block.values[right])
            results = [holds[0::2].copy(), holds[1::2].copy()] if packed else [holds, ~holds]
            if combine and condition:
                results = [combine(result, condition(block)) for result in results]
            for destination, result in zip(destinations, results):
                if destination is not None:
                    block.write(destination, result, mask)

        return step

    return build


@decodes("set")
def _set(opcode: Opcode) -> Builder:
    """True is 1.0 in a float and all ones in an integer, in each half if the operands are packed."""
    result = opcode.scalar("u16", "s16", "u32", "s32", *FLOATS)
    scalar = opcode.scalar(*BITS, *INTEGERS, *FLOATS)
    compare, combine = _comparison(opcode, scalar), LOGIC.get(opcode.take(*LOGIC))
    parts = 2 if scalar.name.endswith("x2") else 1
    true = (
        format_of(result).encode(np.ones(1)) if result.name in FLOATS else ~np.zeros(1, f"u{result.bits // 8 // parts}")
    )

    def build(operands: Operands) -> Step:
        texts = operands.exactly(4 if combine else 3)
        left, right = operands.source(texts[1], scalar), operands.source(texts[2], scalar)
        condition = operands.condition(texts[3]) if combine else None
        destination = operands.destination(texts[0], result)

        def step(block: Block, mask: Mask) -> None:
            holds = compare(block.values[left], block.values[right])
            if combine and condition:
                holds = combine(holds, condition(block).repeat(parts))
            block.write(destination, (holds * true).view(result.storage), mask)

        return step

    return build


def _choose(first: Array, second: Array, holds: Array) -> Array:
    return np.where(holds, first, second)


@decodes("selp")
def _select(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*_MOVABLE)
    plain = pure(scalar, [scalar, scalar, PRED], _choose)

    def build(operands: Operands) -> Step:
        destination, first, second, condition = operands.exactly(4)
        if condition[0] == "!":
            operands.texts = [destination, second, first, condition[1:]]
        return plain(operands)

    return build


@decodes("slct")
def _select_by_sign(opcode: Opcode) -> Builder:
    scalar, selector = opcode.scalar(*_MOVABLE), opcode.scalar("s32", "f32")
    return pure(scalar, [scalar, scalar, selector], lambda a, b, c: _choose(a, b, c.view(selector.dtype) >= 0))
