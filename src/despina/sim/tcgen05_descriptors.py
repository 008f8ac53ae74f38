"""The instruction descriptor of `tcgen05.mma`, and the shared-memory operands of `tcgen05` instructions."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from despina.sim.block import Block
from despina.sim.block_scaling import SCALE_TYPES
from despina.sim.errors import UndefinedBehavior, UnknownInstruction
from despina.sim.instructions.wgmma import FENCED_WRITES
from despina.sim.matrix_descriptor import chunk_addresses
from despina.sim.scalars import Array
from despina.sim.tensor_memory import WAIT_FOR_COMMIT, Operation

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
ELEMENT_CODES = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::i8": {0: "u8", 1: "s8"},
    "kind::f8f6f4": _NARROW,
    "kind::mxf8f6f4": _NARROW,
    "kind::mxf4": {1: "e2m1"},
    "kind::mxf4nvf4": {1: "e2m1"},
}
_RESULT_CODES = {
    "kind::f16": {0: "f16", 1: "f32"},
    "kind::tf32": {1: "f32"},
    "kind::i8": {2: "s32"},
    "kind::f8f6f4": {0: "f16", 1: "f32"},
}
_RESERVED_PLAIN = 1 << 6 | 1 << 23 | 1 << 29
_RESERVED_SCALED = 0b11 | 1 << 3 | 1 << 6 | 0b111 << 24
_UNMODELLED_PLAIN = 1 << 2 | 0b11 << 30
"""Sparsity, and the shift of `.ws`."""
_UNMODELLED_SCALED = 1 << 2 | 1 << 31
"""Sparsity, and a K of 96."""


class Factor(NamedTuple):
    """A or B. `extent` is its M or N."""

    extent: int
    element: str
    transposed: bool
    first_scale_byte: int


class Product(NamedTuple):
    left: Factor
    right: Factor
    result: str
    sign: int
    saturate: bool
    scale_type: str


class InvalidDescriptor(ValueError):
    """The message says which rule is broken."""


@lru_cache(maxsize=256)
def decode_product(descriptor: int, kind: str, scale_count: int) -> Product:
    """`scale_count` is zero for a kind with no block scales."""

    def bits(first: int, count: int = 1) -> int:
        return descriptor >> first & (1 << count) - 1

    elements, scaled = ELEMENT_CODES[kind], bool(scale_count)
    left = Factor(16 * bits(24, 5), elements.get(bits(7, 3), ""), bool(bits(15)), bits(29, 2) * scaled)
    right = Factor(8 * bits(17, 6), elements.get(bits(10, 3), ""), bool(bits(16)), bits(4, 2) * scaled)
    result = "f32" if scaled else _RESULT_CODES[kind].get(bits(4, 2), "")
    scale_type = ("ue4m3", "ue8m0")[bits(23)] if scaled else ""
    integer, columns = kind == "kind::i8", right.extent
    rules = [
        (not descriptor & (_RESERVED_SCALED if scaled else _RESERVED_PLAIN), "a reserved bit is set"),
        (
            not descriptor & (_UNMODELLED_SCALED if scaled else _UNMODELLED_PLAIN),
            "the simulator does not model sparsity, a shift of B or a K of 96",
        ),
        (left.element and right.element and result, f"a type code is not one of .{kind}"),
        (kind != "kind::f16" or left.element == right.element, "A and B must both be f16, or both bf16"),
        (result != "f16" or left.element != "bf16", "products of bf16 do not accumulate in f16"),
        (left.extent in ((128,) if scaled else (64, 128)), f"M cannot be {left.extent}"),
        (8 <= columns <= 256 and not (integer and columns > 32 and columns % 16), f"N cannot be {columns}"),
        (not bits(13, 2) if integer else not bits(3), "only floats are negated, and only integers saturate"),
        (not (bits(15, 2) and kind.startswith("kind::mxf4")), "packed four-bit operands must be K-major"),
        (not (bits(15, 2) and kind == "kind::tf32"), "the simulator does not model transposed tf32"),
        (not (right.transposed and kind != "kind::f16" and columns % 16), "an N-major B of bytes needs N in 16s"),
        (not scaled or scale_type in SCALE_TYPES[kind][scale_count], f"these scales cannot be {scale_type}"),
        (
            not scaled or not (left.first_scale_byte % scale_count or right.first_scale_byte % scale_count),
            f"each scale ID must be a multiple of {scale_count}",
        ),
    ]
    for holds, problem in rules:
        if not holds:
            raise InvalidDescriptor(problem)
    return Product(left, right, result, (-1) ** (bits(13) + bits(14)), bool(bits(3)), scale_type)


def read_shared(
    block: Block, operation: Operation, descriptor: int, shape: tuple[int, int], transposed: bool, packed_bits: int = 8
) -> Array:
    """The bytes of `shape`, in lines and 16-byte chunks, which `operation` then owns.

    With `packed_bits` of 4 or 6, a chunk holds 16 such elements and then padding, which is never read. Each element
    comes in a byte of its own: six bits at the bottom of it, or four in the middle.
    """
    thread = int(operation.threads[0])
    _check_shared_descriptor(block, descriptor, thread)
    addresses, size = chunk_addresses(descriptor, *shape, transposed), 16
    if packed_bits < 8:
        addresses, size = (addresses[:, None] + np.arange(0, 2 * packed_bits, 4)).ravel(), 4
    agent = block.ordering.tensor_core_agent(thread)
    rows, lease = block.shared.begin_read(addresses, operation.threads, agent, WAIT_FOR_COMMIT, FENCED_WRITES, size)
    operation.leases.append(lease)
    data: Array = rows.view(np.uint8)
    if packed_bits < 8:
        fields = np.unpackbits(data, bitorder="little").reshape(-1, packed_bits)
        data = np.packbits(fields, axis=1, bitorder="little") << (2 if packed_bits == 4 else 0)
    return data.reshape(shape[0], -1)


def _check_shared_descriptor(block: Block, descriptor: int, thread: int) -> None:
    mode, name = descriptor >> 61, f"The shared-memory descriptor {descriptor:#018x}"
    if descriptor >> 46 & 7 != 1 or descriptor >> 53 & 0xFF or mode in (3, 5, 7):
        remedy = "set bits 46-48 to 1, bits 53-60 to 0, and bits 61-63 to 0, 2, 4 or 6; wgmma's format differs"
        raise block.site.error(UndefinedBehavior, f"{name} is not one of tcgen05.", remedy, thread)
    if mode == 1 or descriptor >> 52 & 1:
        problem = f"{name} has 32-byte swizzle atoms or an absolute leading address, which are not modelled."
        raise block.site.error(UnknownInstruction, problem, "", thread)
