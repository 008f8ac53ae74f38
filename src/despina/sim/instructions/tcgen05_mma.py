"""`tcgen05.mma`: one thread's asynchronous matrix product into tensor memory.

Row r of the accumulator, and of an A in tensor memory, is lane r. With 64 rows, each quarter of the lanes takes 16 of
them, in its lower or its upper half. The scales of row r of A, or column r of B, are bytes of the word at lane r % 32
of column r // 32, and every quarter of the lanes has a copy.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from despina.sim import fragments
from despina.sim.block import Block
from despina.sim.block_scaling import SCALE_TYPES, apply_scales, scale_count
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.errors import InvalidPtx, UndefinedBehavior
from despina.sim.instructions.tcgen05_memory import address_for, first_column, require_one_block, tensor_address
from despina.sim.operands import Address, Operands
from despina.sim.rounding import FORMATS
from despina.sim.scalars import B32, B64, WARP, Array, Mask
from despina.sim.signals import Step
from despina.sim.tcgen05_descriptors import (
    ELEMENT_CODES,
    Factor,
    InvalidDescriptor,
    Product,
    decode_product,
    read_shared,
)
from despina.sim.tensor_memory import LANES, Operation, TensorMemory, split_address

_PACKED_BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}
_COLLECTORS = tuple(f"collector::a::{use}" for use in ("fill", "use", "lastuse", "discard"))
_A_COLUMNS = 8


@dataclass
class _Statement:
    kind: str
    scale_count: int
    accumulator: Address
    left: Address | int
    """In tensor memory, or the register of a descriptor."""
    right: int
    descriptor: int
    scales: list[Address]
    disabled_lanes: list[int]
    input_shift: int


def _decode(data: Array, factor: Factor, kind: str) -> Array:
    return fragments.decode(data, fragments.in_a_byte(factor.element) if "f8f6f4" in kind else factor.element)


def _shared_factor(block: Block, operation: Operation, slot: int, factor: Factor, kind: str) -> Array:
    """An operand as [M or N, K]."""
    descriptor = int(block.values[slot][operation.threads[0]])
    packed_bits = _PACKED_BITS.get(factor.element, 8) if "f8f6f4" in kind else 8
    size = 2 if kind == "kind::f16" else 1
    shape = (32 // size, factor.extent * size // 16) if factor.transposed else (factor.extent, 2)
    elements = _decode(read_shared(block, operation, descriptor, shape, factor.transposed, packed_bits), factor, kind)
    return elements.T if factor.transposed else elements


def _scale_bytes(block: Block, operation: Operation, address: Address, factor: Factor, count: int) -> Array:
    """As [quarter of the lanes, M or N, count]."""
    memory, thread, row = block.unit(TensorMemory), int(operation.threads[0]), np.arange(factor.extent)
    column = first_column(block, address, thread)
    lanes = np.arange(0, LANES, WARP)[:, None] + row % WARP
    for start in range(0, factor.extent, WARP):
        operation.reads |= memory.cells(lanes[:, start : start + WARP].ravel(), column + start // WARP, 1, thread)
    words = np.ascontiguousarray(memory.data[lanes, column + row // WARP])
    return words.view(np.uint8).reshape(4, -1, 4)[..., factor.first_scale_byte :][..., :count]


def _scaled(block: Block, elements: Array, copies: Array, scale_type: str, thread: int) -> Array:
    if (copies != copies[0]).any():
        problem = "The block scales of a tcgen05.mma differ between the quarters of tensor memory."
        remedy = "store them from all four warps, or copy them with tcgen05.cp.32x128b.warpx4"
        raise block.site.error(UndefinedBehavior, problem, remedy, thread)
    return apply_scales(elements, np.ascontiguousarray(copies[0]), scale_type)


def _accumulate(total: Array, old: Array | None, product: Product, input_shift: int) -> Array:
    """An f16 accumulator has a column to each element too, and uses the lower half of it."""
    if old is not None:
        bits = old.astype(np.uint16) if product.result == "f16" else old
        total = total + fragments.decode(bits, product.result) * 2.0**-input_shift
    if product.result == "s32":
        return (total.clip(-(2**31), 2**31 - 1) if product.saturate else total).astype(np.int64).astype(np.uint32)
    return FORMATS[product.result].encode(total)


def _read_descriptor(block: Block, statement: _Statement, thread: int) -> Product:
    descriptor = int(block.values[statement.descriptor][thread])
    try:
        product = decode_product(descriptor, statement.kind, statement.scale_count)
        if product.left.transposed and isinstance(statement.left, Address):
            raise InvalidDescriptor("an A in tensor memory cannot be transposed")
    except InvalidDescriptor as error:
        problem = f"The instruction descriptor {descriptor:#010x} is refused: {error}."
        raise block.site.error(UndefinedBehavior, problem, "correct the descriptor", thread) from None
    return product


def _issue(block: Block, statement: _Statement, thread: int, accumulates: bool) -> None:
    memory, kind, product = block.unit(TensorMemory), statement.kind, _read_descriptor(block, statement, thread)
    rows, columns = product.left.extent, product.right.extent
    address = address_for(block, statement.accumulator, thread)
    first_lane = 16 if rows == 64 and split_address(address)[0] == 16 else 0
    column = first_column(block, statement.accumulator, thread, first_lane)
    lanes = (np.arange(0, LANES, WARP)[:, None] + first_lane + np.arange(rows // 4)).ravel()
    cells = memory.cells(lanes, column, columns, thread)
    operation = Operation("mma", np.array([thread]), cells * accumulates, cells, chain=(address, rows, columns))
    if isinstance(statement.left, Address):
        start = first_column(block, statement.left, thread, first_lane)
        operation.reads |= memory.cells(lanes, start, _A_COLUMNS, thread)
        left = _decode(memory.data[lanes, start : start + _A_COLUMNS], product.left, kind)
    else:
        left = _shared_factor(block, operation, statement.left, product.left, kind)
    right = _shared_factor(block, operation, statement.right, product.right, kind)
    scales = [
        _scale_bytes(block, operation, place, factor, statement.scale_count)
        for place, factor in zip(statement.scales, (product.left, product.right))
    ]
    memory.begin(operation)
    if scales:
        left, right = (_scaled(block, *each, product.scale_type, thread) for each in zip((left, right), scales))
    if statement.disabled_lanes:
        words = np.array([block.values[slot][thread] for slot in statement.disabled_lanes])
        enabled = np.unpackbits(words.view(np.uint8), bitorder="little")[lanes] == 0
        lanes, left = lanes[enabled], left[enabled]
    place = lanes, slice(column, column + columns)
    old = memory.data[place] if accumulates else None
    memory.data[place] = _accumulate(product.sign * left @ right.T, old, product, statement.input_shift)


@decodes("tcgen05.mma")
def _multiply(opcode: Opcode) -> Builder:
    require_one_block(opcode)
    kind = opcode.require(*ELEMENT_CODES)
    count = scale_count(opcode, kind, by_block=True) if kind in SCALE_TYPES else 0
    # The collector is a cache that the hardware is free not to use, so A must stay in place regardless.
    opcode.take(*_COLLECTORS)

    def build(operands: Operands) -> Step:
        first, a_text, b_text, descriptor, *rest = operands.exactly(7) if count else operands.between(5, 7)
        scales = [tensor_address(operands, rest.pop(0)) for _ in range(2 if count else 0)]
        disabled = operands.vector(rest.pop(0), 4) if len(rest) > 1 and rest[0][0] == "{" else []
        accumulates, shifts = operands.condition(rest[0]), [operands.integer(text) for text in rest[1:]]
        if shifts and (kind not in ("kind::f16", "kind::tf32") or len(shifts) > 1 or shifts[0] not in range(16)):
            raise InvalidPtx("Only .kind::f16 and .kind::tf32 take scale-input-d, which is one number from 0 to 15.")
        statement = _Statement(
            kind,
            count,
            tensor_address(operands, first),
            tensor_address(operands, a_text) if a_text[0] == "[" else operands.source(a_text, B64),
            operands.source(b_text, B64),
            operands.source(descriptor, B32),
            scales,
            [operands.source(text, B32) for text in disabled],
            sum(shifts),
        )
        operands.symbols.shared_granule = min(operands.symbols.shared_granule, 4)

        def step(block: Block, mask: Mask) -> None:
            for thread in block.active(mask).tolist():
                _issue(block, statement, thread, bool(accumulates(block)[thread]))

        return step

    return build
