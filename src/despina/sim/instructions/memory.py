"""`ld` and `st`, and the hints about caches that go with them."""

from __future__ import annotations

import numpy as np

from despina.sim import spaces
from despina.sim.block import Block
from despina.sim.decoding import SCOPES, Builder, Opcode, decodes, no_effect
from despina.sim.errors import InvalidPtx
from despina.sim.global_memory import ROW
from despina.sim.instructions.convert import resize
from despina.sim.operands import Address, Operands
from despina.sim.scalars import B64, BITS, INTEGERS, Array, Mask, Scalar
from despina.sim.signals import Step

_TYPES = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")
_EVICTION = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_POLICIES = tuple(f"{level}::{policy}" for level in ("L1", "L2") for policy in _EVICTION)
PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")


def vector_length(opcode: Opcode) -> int:
    return int(opcode.take("v2", "v4", "v8")[1:] or 1)


def policy_operands(opcode: Opcode) -> int:
    """`.L2::cache_hint` brings one more operand, which changes no result."""
    return int(bool(opcode.take("L2::cache_hint")))


def gather_rows(block: Block, slots: list[int], scalar: Scalar, mask: Mask) -> Array:
    """Each executing thread's registers, side by side as one row."""
    if len(slots) == 1:
        return block.read(slots[0], mask).astype(scalar.storage, copy=False)
    columns = np.empty((block.size, len(slots)), scalar.storage)
    for index, slot in enumerate(slots):
        columns[:, index] = block.values[slot]
    rows = columns.view(ROW[len(slots) * scalar.bits // 8]).ravel()
    return rows if mask is None else rows[mask]


def scatter_rows(block: Block, slots: list[int], scalar: Scalar, rows: Array, mask: Mask) -> None:
    columns = (rows,) if len(slots) == 1 else rows.view(scalar.storage).reshape(-1, len(slots)).T.copy()
    for slot, column in zip(slots, columns):
        block.write_active(slot, resize(column, scalar, 8 * block.values[slot].itemsize), mask)


def _shape(opcode: Opcode) -> tuple[Scalar, int, int]:
    scalar, length = opcode.scalar(*_TYPES), vector_length(opcode)
    if length * scalar.bits > 256:
        raise opcode.unknown("one access moves at most 32 bytes")
    opcode.ignore("weak", *SCOPES, *_POLICIES, *PREFETCH_SIZES)
    return scalar, length, length * scalar.bits // 8


@decodes("ld", "ldu")
def _load(opcode: Opcode) -> Builder:
    space = opcode.space("global", "shared", "local", "const", "param")
    order = opcode.take("volatile", "relaxed", "acquire", "cv")
    polls = bool(order)
    opcode.ignore("nc", "ca", "cg", "cs", "lu", "mmio")
    (scalar, length, size), extra = _shape(opcode), policy_operands(opcode)

    def build(operands: Operands) -> Step:
        texts = operands.exactly(2 + extra)
        address = operands.address(texts[1], space, size)
        destinations = [operands.destination(text, scalar, wider=True) for text in operands.vector(texts[0], length)]
        if address.space == "param" and address.slot in operands.symbols.constants:
            return _load_parameter(operands, address, destinations, scalar, size)

        def step(block: Block, mask: Mask) -> None:
            rows = spaces.load(block, address.space, address.evaluate(block, mask), block.active(mask), size, polls)
            scatter_rows(block, destinations, scalar, rows, mask)
            block.polled |= polls
            if order == "acquire":
                block.global_races.acquire()

        return step

    return build


def _load_parameter(operands: Operands, address: Address, destinations: list[int], scalar: Scalar, size: int) -> Step:
    start = operands.symbols.constants[address.slot] + address.offset
    if start % size or not 0 <= start <= operands.symbols.parameter_bytes - size:
        raise InvalidPtx(f"{size} bytes at byte {start} of the parameters are misaligned, or past their end.")

    def step(block: Block, mask: Mask) -> None:
        row = block.resources.parameters[start : start + size].view(ROW[size])
        scatter_rows(block, destinations, scalar, row.repeat(len(block.active(mask))), mask)

    return step


@decodes("st")
def _store(opcode: Opcode) -> Builder:
    space = opcode.space("global", "shared", "local", "param")
    order = opcode.take("volatile", "relaxed", "release")
    opcode.ignore("wb", "cg", "cs", "wt", "mmio")
    (scalar, length, size), extra = _shape(opcode), policy_operands(opcode)

    def build(operands: Operands) -> Step:
        texts = operands.exactly(2 + extra)
        address = operands.address(texts[0], space, size)
        sources = [operands.source(text, scalar, wider=True) for text in operands.vector(texts[1], length)]

        def step(block: Block, mask: Mask) -> None:
            rows = gather_rows(block, sources, scalar, mask)
            if order == "release":
                block.global_races.release()
            spaces.store(block, address.space, address.evaluate(block, mask), block.active(mask), rows, bool(order))

        return step

    return build


@decodes("prefetch", "prefetchu")
def _prefetch(opcode: Opcode) -> Builder:
    space = opcode.space("global", "local", "const", "param")
    opcode.require("L1", "L2", "tensormap", *_POLICIES)

    def build(operands: Operands) -> Step:
        operands.address(operands.exactly(1)[0], space)
        return no_effect

    return build


@decodes("createpolicy")
def _create_policy(opcode: Opcode) -> Builder:
    opcode.require("b64")
    opcode.ignore("fractional", "range", "global", *_POLICIES)

    def build(operands: Operands) -> Step:
        operands.destination(operands.between(1, 4)[0], B64)
        return no_effect

    return build
