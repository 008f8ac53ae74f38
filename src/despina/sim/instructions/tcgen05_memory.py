"""`tcgen05.alloc`, `dealloc`, `ld`, `st` and `cp`: getting tensor memory, and moving data in and out of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from despina.sim import spaces
from despina.sim.block import Block
from despina.sim.convergence import require_every_lane, whole_warps
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.errors import BadAddress, InvalidPtx, UndefinedBehavior
from despina.sim.operands import Address, Operands
from despina.sim.scalars import B32, B64, U32, WARP, Array, Mask, poison
from despina.sim.signals import Step
from despina.sim.tcgen05_descriptors import read_shared
from despina.sim.tensor_memory import LANES, Operation, TensorMemory, split_address

_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda lane, register: (lane, register)),
    "16x32bx2": (1, lambda lane, register: (lane % 16, register)),
    "16x64b": (1, lambda lane, register: (lane // 4 + lane % 2 * 8, lane // 2 % 2 + 2 * register)),
    "16x128b": (2, lambda lane, register: (lane // 4 + register % 2 * 8, lane % 4 + register // 2 * 4)),
    "16x256b": (
        4,
        lambda lane, register: (lane // 4 + register // 2 % 2 * 8, lane % 4 * 2 + register % 2 + register // 4 * 8),
    ),
}
"""The registers in one repeat, and for a lane of the warp and a register, the lane and column of tensor memory."""
_COPIED_ROWS = {
    "": (0, 1, 2, 3),
    "warpx2::02_13": (0, 1, 0, 1),
    "warpx2::01_23": (0, 0, 1, 1),
    "warpx4": (0, 0, 0, 0),
}
"""Which 32 rows of its source a copy puts in each quarter of the lanes."""


def require_one_block(opcode: Opcode) -> None:
    if not opcode.take("cta_group::1"):
        raise opcode.unknown("the simulator models only .cta_group::1")


def tensor_address(operands: Operands, text: str) -> Address:
    address = operands.address(text, "local")
    if address.slot not in operands.symbols.constants and operands.symbols.widths[address.slot] != 32:
        raise InvalidPtx(f"The tensor-memory address {text} must be in a 32-bit register.")
    return address


def address_for(block: Block, address: Address, thread: int) -> int:
    return (int(block.values[address.slot][thread]) + address.offset) % 2**32


def each_warp(block: Block, mask: Mask) -> Iterator[Array]:
    require_every_lane(block, mask)
    return iter(block.active(mask).reshape(-1, WARP))


def _uniform(block: Block, slot: int, threads: Array) -> int:
    values = block.values[slot][threads]
    for thread in threads[values != values[0]]:
        problem = "An address or a count of tensor memory differs within the warp."
        raise block.site.error(UndefinedBehavior, problem, "give every lane the same value", thread)
    return int(values[0])


def _management(opcode: Opcode) -> None:
    require_one_block(opcode)
    opcode.require("sync")
    opcode.require("aligned")


@decodes("tcgen05.alloc")
def _allocate(opcode: Opcode) -> Builder:
    _management(opcode)
    opcode.require("b32")
    space = opcode.space("shared")

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        result, count = operands.address(first, space, 4), operands.source(second, U32)
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            for threads in each_warp(block, mask):
                start = block.unit(TensorMemory).allocate(_uniform(block, count, threads), threads[0])
                # The whole warp stores the result, so any of its lanes may read it back.
                addresses = result.evaluate(block, None)[threads]
                spaces.store(block, result.space, addresses, threads, np.full(WARP, start, np.uint32))

        return step

    return build


@decodes("tcgen05.dealloc")
def _free(opcode: Opcode) -> Builder:
    _management(opcode)
    opcode.require("b32")

    def build(operands: Operands) -> Step:
        address, count = (operands.source(text, U32) for text in operands.exactly(2))
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            memory = block.unit(TensorMemory)
            for threads in each_warp(block, mask):
                memory.free(_uniform(block, address, threads), _uniform(block, count, threads), threads)

        return step

    return build


@decodes("tcgen05.relinquish_alloc_permit")
def _relinquish(opcode: Opcode) -> Builder:
    _management(opcode)

    def step(block: Block, mask: Mask) -> None:
        require_every_lane(block, mask)
        block.unit(TensorMemory).may_allocate = False

    def build(operands: Operands) -> Step:
        operands.exactly(0)
        operands.convergence = whole_warps
        return step

    return build


class _Fragment(NamedTuple):
    """Offsets from a warp's address, as [register, lane of the warp]."""

    lanes: Array
    columns: Array
    height: int
    runs: list[tuple[int, int]]
    """The first column and the count of each stretch of columns that it covers."""


@cache
def _fragment(shape: str, count: int, in_halves: bool, split: int) -> _Fragment:
    """`in_halves` gives each half of a register its own column. `split` moves the upper 16 lanes of the warp."""
    lane, register = np.meshgrid(np.arange(WARP), np.arange(count))
    lanes, columns = _SHAPES[shape][1](lane, register)
    width = (int(columns.max()) + 1) << in_halves
    runs = [(0, width), (split, width)] if split else [(0, width)]
    return _Fragment(lanes, (columns << in_halves) + lane // 16 * split, int(lanes.max()) + 1, runs)


def _read_form(opcode: Opcode, halves_qualifier: str) -> tuple[str, int, bool]:
    """The shape, the count of registers, and whether each is split over two columns."""
    shape = opcode.require(*_SHAPES)
    each = _SHAPES[shape][0]
    repeats = opcode.require(*(f"x{1 << power}" for power in range(8) if each << power <= 128))
    opcode.require("b32")
    return shape, each * int(repeats[1:]), bool(opcode.take(halves_qualifier))


def _access(block: Block, name: str, address: Address, fragment: _Fragment, threads: Array) -> tuple[Array, Array]:
    """Begin one warp's load or store, and return the lane and column of each of its registers."""
    memory, thread = block.unit(TensorMemory), int(threads[0])
    lane, column = split_address((_uniform(block, address.slot, threads) + address.offset) % 2**32)
    quarter = thread % LANES
    if lane not in range(quarter, quarter + WARP, fragment.height):
        problem = (
            f"Bad address: {fragment.height} lanes of tensor memory from lane {lane} are not an aligned part of lanes"
            f" {quarter}-{quarter + WARP - 1}, which are all that warp {thread // WARP} can reach."
        )
        raise block.site.error(BadAddress, problem, "add 32 * (warp % 4) to the address's upper 16 bits", thread)
    cells = 0
    for offset, count in fragment.runs:
        cells |= memory.cells(np.arange(lane, lane + fragment.height), column + offset, count, thread)
    memory.begin(Operation(name, threads, reads=cells) if name == "ld" else Operation(name, threads, writes=cells))
    return fragment.lanes + lane, fragment.columns + column


@decodes("tcgen05.ld.sync.aligned")
def _load(opcode: Opcode) -> Builder:
    """The manual says that a use of the registers waits for them, so `wait::ld` guards only the tensor memory."""
    shape, count, in_halves = _read_form(opcode, "pack::16b")

    def build(operands: Operands) -> Step:
        first, second, *split = operands.exactly(3 if shape == "16x32bx2" else 2)
        address = tensor_address(operands, second)
        fragment = _fragment(shape, count, in_halves, sum(map(operands.integer, split)))
        destinations = [operands.destination(text, B32) for text in operands.vector(first, count)]
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            data, parts = block.unit(TensorMemory).data, []
            for threads in each_warp(block, mask):
                lanes, columns = _access(block, "ld", address, fragment, threads)
                words = data[lanes, columns]
                parts.append(words & 0xFFFF | data[lanes, columns + 1] << 16 if in_halves else words)
            for destination, value in zip(destinations, np.concatenate(parts, axis=1)):
                block.write_active(destination, value, mask)

        return step

    return build


@decodes("tcgen05.st.sync.aligned")
def _store(opcode: Opcode) -> Builder:
    shape, count, in_halves = _read_form(opcode, "unpack::16b")
    # The manual does not say what unpacking leaves in the upper half of a column.
    upper = poison(32) & 0xFFFF_0000

    def build(operands: Operands) -> Step:
        first, *split, last = operands.exactly(3 if shape == "16x32bx2" else 2)
        address = tensor_address(operands, first)
        fragment = _fragment(shape, count, in_halves, sum(map(operands.integer, split)))
        sources = [operands.source(text, B32) for text in operands.vector(last, count)]
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            data, registers = block.unit(TensorMemory).data, np.array([block.values[slot] for slot in sources])
            for threads in each_warp(block, mask):
                lanes, columns = _access(block, "st", address, fragment, threads)
                words = registers[:, threads]
                if in_halves:
                    data[lanes, columns], data[lanes, columns + 1] = words & 0xFFFF | upper, words >> 16 | upper
                else:
                    data[lanes, columns] = words

        return step

    return build


@decodes("tcgen05.cp")
def _copy(opcode: Opcode) -> Builder:
    require_one_block(opcode)
    rows, bits = map(int, opcode.require("128x256b", "128x128b", "64x128b", "32x128b")[:-1].split("x"))
    multicasts = [name for name, parts in _COPIED_ROWS.items() if WARP * len(set(parts)) == rows]
    parts = _COPIED_ROWS[opcode.require(*multicasts) if rows < LANES else ""]
    packed_bits = int(opcode.require("b4x16_p64", "b6x16_p32")[1]) if opcode.take("b8x16") else 8

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        address, descriptor = tensor_address(operands, first), operands.source(second, B64)
        operands.symbols.shared_granule = min(operands.symbols.shared_granule, 4)

        def step(block: Block, mask: Mask) -> None:
            memory = block.unit(TensorMemory)
            for thread in block.active(mask).tolist():
                column = first_column(block, address, thread)
                cells = memory.cells(np.arange(LANES), column, bits // 32, thread)
                operation = Operation("cp", np.array([thread]), writes=cells)
                source = int(block.values[descriptor][thread])
                data = read_shared(block, operation, source, (rows, bits // 128), False, packed_bits)
                memory.begin(operation)
                words = data.view(np.uint32).reshape(-1, WARP, bits // 32)
                memory.data[:, column : column + bits // 32] = words.take(parts, axis=0).reshape(LANES, -1)

        return step

    return build


def first_column(block: Block, address: Address, thread: int, lane: int = 0) -> int:
    """The column of an operand that must start at `lane`."""
    found, column = split_address(address_for(block, address, thread))
    if found != lane:
        problem = f"Bad address: this operand must start at lane {lane} of tensor memory, not at lane {found}."
        raise block.site.error(BadAddress, problem, "correct the upper 16 bits of its address", thread)
    return column
