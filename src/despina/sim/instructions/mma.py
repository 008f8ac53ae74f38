"""`mma.sync`: one warp's matrix product."""

from __future__ import annotations

import numpy as np

from despina.sim import fragments
from despina.sim.block import Block
from despina.sim.convergence import require_every_lane, whole_warps
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.operands import Operands
from despina.sim.scalars import B32, B64, SCALARS, Mask
from despina.sim.signals import Step

_SHAPES = {
    "m8n8k4": (8, 4, ("f64",)),
    "m8n8k16": (8, 16, ("s8", "u8")),
    "m16n8k4": (16, 4, ("tf32", "f64")),
    "m16n8k8": (16, 8, ("f16", "bf16", "tf32", "f64")),
    "m16n8k16": (16, 16, ("f16", "bf16", "s8", "u8", "e4m3", "e5m2", "f64")),
    "m16n8k32": (16, 32, ("s8", "u8", "e4m3", "e5m2")),
}
"""M, K and the types of A."""
ACCUMULATORS = {
    **dict.fromkeys(("f16", "e4m3", "e5m2"), ("f16", "f32")),
    **dict.fromkeys(("bf16", "tf32"), ("f32",)),
    **dict.fromkeys(("s8", "u8"), ("s32",)),
    "f64": ("f64",),
}


def operand_types(opcode: Opcode, allowed: tuple[str, ...]) -> tuple[str, str, str]:
    """The types of D, A and B. Only 8-bit operands may differ from each other."""
    result, left = opcode.require("f16", "f32", "s32", "f64"), opcode.require(*allowed)
    right = opcode.require(*next((pair for pair in (("s8", "u8"), ("e4m3", "e5m2")) if left in pair), (left,)))
    if result not in ACCUMULATORS[left]:
        raise opcode.unknown(f"products of {left} do not accumulate in {result}")
    return result, left, right


def require_row_by_column(opcode: Opcode) -> None:
    if (opcode.take("row", "col"), opcode.take("row", "col")) != ("row", "col"):
        raise opcode.unknown("A must be .row and B .col")


@decodes("mma.sync.aligned")
def _multiply(opcode: Opcode) -> Builder:
    rows, depth, allowed = _SHAPES[opcode.require(*_SHAPES)]
    require_row_by_column(opcode)
    result, left, right = operand_types(opcode, allowed)
    addend, saturate = opcode.require(*ACCUMULATORS[left]), result == "s32" and bool(opcode.take("satfinite"))
    register, bits = B64 if left == "f64" else B32, fragments.ELEMENT_BITS[left]
    sizes = (rows * 8 * SCALARS[result].bits, rows * depth * bits, depth * 8 * bits, rows * 8 * SCALARS[addend].bits)
    counts = [size // (32 * register.bits) for size in sizes]

    def build(operands: Operands) -> Step:
        first, *vectors = (operands.vector(text, count) for text, count in zip(operands.exactly(4), counts))
        sources = [[operands.source(text, register) for text in vector] for vector in vectors]
        destinations = [operands.destination(text, register) for text in first]
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            require_every_lane(block, mask)
            values = block.values
            a, b, c = [np.array([values[slot] for slot in slots]) for slots in sources]
            product = fragments.matrix_a(a, left, rows) @ fragments.matrix_b(b, right)
            for destination, value in zip(destinations, fragments.accumulate(product, c, addend, result, saturate)):
                block.write(destination, value, mask)

        return step

    return build
