"""`mma.sync` with a `.kind`: sm_120's products of 8-, 6- and 4-bit floats, with and without block scales.

Lanes 4r to 4r+3 hold the scales of rows r and r+8 of A, and of column r of B. Thread selector t picks lanes 4r+2t and
4r+2t+1 for those two rows, or lane 4r+t for the column. The byte selector is the first byte used of their registers.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from despina.sim import fragments
from despina.sim.block import Block
from despina.sim.block_scaling import SCALE_TYPES, apply_scales, depth_of, scale_count
from despina.sim.convergence import require_every_lane, whole_warps
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.errors import UndefinedBehavior
from despina.sim.instructions.mma import require_row_by_column
from despina.sim.operands import Operands
from despina.sim.scalars import B32, SCALARS, WARP, Array, Mask
from despina.sim.signals import Step

_KINDS = ("kind::f8f6f4", *SCALE_TYPES)
_ELEMENTS = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")


def _scales(
    operands: Operands, data_text: str, selector_text: str, count: int, rows: int
) -> Callable[[Block, Mask], Array]:
    """Read a scale operand and its selectors. The result gives the bytes as [warp, row of A or column of B, count]."""
    data = operands.source(data_text, B32)
    byte_slot, thread_slot = (operands.source(text, SCALARS["u16"]) for text in operands.vector(selector_text, 2))
    halves, row = rows // 8, np.arange(rows)
    lanes = 4 * (row % 8) + row // 8

    def select(block: Block, mask: Mask) -> Array:
        byte, thread = (block.values[slot].astype(np.int64) for slot in (byte_slot, thread_slot))
        invalid = (byte % count != 0) | (byte > 3) | (thread * halves > 3)
        for culprit in (invalid & block.flags(mask)).nonzero()[0]:
            problem = f"The selectors {{{byte[culprit]}, {thread[culprit]}}} of a block scale are out of range."
            remedy = f"use a byte among {list(range(0, 4, count))} and a thread below {4 // halves}"
            raise block.site.error(UndefinedBehavior, problem, remedy, culprit)
        # A warp that is not executing may hold anything as its selectors.
        byte, thread = ((each * ~invalid)[::WARP, None] for each in (byte, thread))
        holders = block.threads[::WARP, None] + lanes + halves * thread
        return block.values[data].view(np.uint8).take((4 * holders + byte)[..., None] + np.arange(count))

    return select


@decodes("mma.sync.aligned", types=_KINDS)
def _multiply(opcode: Opcode) -> Builder:
    kind = opcode.require(*_KINDS)
    scaled, depth = kind in SCALE_TYPES, depth_of(kind)
    opcode.require(f"m16n8k{depth}")
    require_row_by_column(opcode)
    result = opcode.require("f32") if scaled else opcode.require("f32", "f16")
    left, right = (
        opcode.require("e2m1") if depth == 64 else fragments.in_a_byte(opcode.require(*_ELEMENTS)) for _ in range(2)
    )
    opcode.require(result)
    count = scale_count(opcode, kind) if scaled else 0
    scale_type = opcode.require(*SCALE_TYPES[kind][count]) if scaled else ""
    accumulators = 4 if result == "f32" else 2

    def build(operands: Operands) -> Step:
        texts = operands.exactly(8 if scaled else 4)
        first, *vectors = (operands.vector(*each) for each in zip(texts, (accumulators, 4, 2, accumulators)))
        sources = [[operands.source(text, B32) for text in vector] for vector in vectors]
        scales = [_scales(operands, texts[at], texts[at + 1], count, rows) for at, rows in ((4, 16), (6, 8)) if scaled]
        destinations = [operands.destination(text, B32) for text in first]
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            require_every_lane(block, mask)
            a, b, c = [np.array([block.values[slot] for slot in slots]) for slots in sources]
            factors = [fragments.matrix_a(a, left), fragments.matrix_b(b, right).swapaxes(1, 2)]
            for index, select in enumerate(scales):
                factors[index] = apply_scales(factors[index], select(block, mask), scale_type)
            product = factors[0] @ factors[1].swapaxes(1, 2)
            for destination, value in zip(destinations, fragments.accumulate(product, c, result, result, False)):
                block.write(destination, value, mask)

        return step

    return build
