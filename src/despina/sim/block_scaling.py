"""What the block-scaled products of `mma.sync` and `tcgen05.mma` have in common."""

from __future__ import annotations

from despina.sim import fragments
from despina.sim.decoding import Opcode
from despina.sim.scalars import Array

SCALE_TYPES: dict[str, dict[int, tuple[str, ...]]] = {
    "kind::mxf8f6f4": {1: ("ue8m0",)},
    "kind::mxf4": {2: ("ue8m0",)},
    "kind::mxf4nvf4": {2: ("ue8m0",), 4: ("ue8m0", "ue4m3")},
}
"""By kind, and then by how many scales a row has in one instruction."""


def depth_of(kind: str) -> int:
    """K. It always spans 32 bytes, and only the four-bit kinds put two elements in a byte."""
    return 64 if kind.startswith("kind::mxf4") else 32


def scale_count(opcode: Opcode, kind: str, *, by_block: bool = False) -> int:
    """Read how many scales a row has. `by_block` also allows that to be written as the elements that share one."""
    opcode.require("block_scale")
    spellings = {f"scale_vec::{count}X": count for count in SCALE_TYPES[kind]}
    if by_block:
        spellings |= {f"block{depth_of(kind) // count}": count for count in SCALE_TYPES[kind]}
    if len(SCALE_TYPES[kind]) > 1:
        return spellings[opcode.require(*spellings)]
    opcode.take(*spellings)
    return next(iter(SCALE_TYPES[kind]))


def apply_scales(elements: Array, scale_bytes: Array, scale_type: str) -> Array:
    """Multiply [..., K] by [..., count], each scale covering an equal run of K."""
    scales = fragments.decode(scale_bytes, scale_type)
    return elements * scales.repeat(elements.shape[-1] // scales.shape[-1], axis=-1)
