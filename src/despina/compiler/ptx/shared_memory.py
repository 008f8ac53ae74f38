"""Tiles in shared memory: stores, loads, and changes of layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from despina.compiler.ptx import integers
from despina.compiler.ptx.elements import Tile, extend, fresh_words, pack, shuffle, truncate, unpack
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.writer import Writer, at, braces
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import Op, Value
from despina.ir.buffers import Buffer, SharedExchange, TileBuffer
from despina.layout.bits import Bits, span
from despina.layout.registers import Layout, register_numbers
from despina.layout.shared import Access, SharedLayout, plan_access


def vector_suffix(words: Sequence[str], size: int, loads: bool) -> str:
    """The type of an `ld` or `st` that moves `size` bytes in `words`."""
    if size < 4:
        return f"{'u' if loads else 'b'}{8 * size}"
    return f"{f'v{len(words)}.' if len(words) > 1 else ''}b{8 * size // len(words)}"


def vector_operand(words: Sequence[str]) -> str:
    return braces(list(words)) if len(words) > 1 else words[0]


def displaced(writer: Writer, address: str, offset: int = 0) -> str:
    """An address operand, with any constant part of the register as the immediate."""
    register, number = writer.displaced.get(address, (address, 0))
    return at(register, number + offset)


def slot_address(emitter: Emitter, buffer: TileBuffer, slot: Value) -> str:
    offset = integers.multiply_constant(emitter.writer, emitter.scalar(slot), buffer.slot_bytes)
    return integers.add(emitter.writer, emitter.shared_address(buffer), offset)


def addresser(emitter: Emitter, base: str, shared: SharedLayout, threads: Bits) -> Callable[[int], str]:
    """Gives the address operand of a thread's element at a register's index.

    Only the bits that the swizzle mixes with the thread's own need an XOR; the rest is an immediate.
    """
    writer, images = emitter.writer, tuple(shared.offset(bit) for bit in threads)
    own, mixed = emitter.by_thread(images), reduce(or_, images, 0)

    def address(index: int) -> str:
        offset = shared.offset(index)
        varying = writer.pure("r", "xor.b32", own, offset & mixed) if offset & mixed else own
        return displaced(writer, integers.add(writer, base, varying), offset & ~mixed)

    return address


def _matrix_opcode(verb: str, access: Access, words: Sequence[str]) -> str:
    return f"{verb}matrix.sync.aligned.m8n8.x{len(words)}{'.trans' * (access.kind == 'transposed')}.shared.b16"


def store_tile(
    emitter: Emitter, tile: Tile, dtype: DType, layout: Layout, shared: SharedLayout, base: str, owners: int
) -> None:
    """Only the threads whose id is zero under the mask `owners` write."""
    writer = emitter.writer
    if dtype.bits == 1:
        tile, dtype = [(extend(writer, element, dtype), 0) for element in tile], dtypes.uint8
    access = plan_access(shared, layout, emitter.target.has("stmatrix") and all(layout.lanes))
    address, guard = addresser(emitter, base, shared, access.address_lanes + layout.warps), emitter.first_among(owners)
    ordered = [tile[number] for number in register_numbers(layout.registers, access.moved + access.rest)]
    count = 1 << len(access.moved)
    for number, index in enumerate(span(access.rest)):
        words = pack(writer, ordered[number * count : (number + 1) * count], dtype)
        if access.kind == "vector":
            opcode = f"st.shared.{vector_suffix(words, count * dtype.bytes, False)}"
            writer.statement(opcode, address(index), vector_operand(words), guard=guard)
        else:
            writer.statement(_matrix_opcode("st", access, words), address(index), braces(words), guard=guard)


def load_tile(emitter: Emitter, dtype: DType, layout: Layout, shared: SharedLayout, base: str, start: int = 0) -> Tile:
    """A layout that leaves index bits out is read where those bits are as in `start`."""
    writer = emitter.writer
    if dtype.bits == 1:
        tile = load_tile(emitter, dtypes.uint8, layout, shared, base)
        return [truncate(writer, extend(writer, element, dtypes.uint8), dtype) for element in tile]
    access = plan_access(shared, layout, True)
    address, count = addresser(emitter, base, shared, access.address_lanes + layout.warps), 1 << len(access.moved)
    ordered: Tile = []
    for index in (start + index for index in span(access.rest)):
        words = fresh_words(writer, dtype, count)
        if access.kind == "vector":
            opcode = f"ld.shared.{vector_suffix(words, count * dtype.bytes, True)}"
            writer.statement(opcode, vector_operand(words), address(index))
        else:
            writer.statement(_matrix_opcode("ld", access, words), braces(words), address(index))
        ordered += unpack(words, dtype, count)
    return [ordered[number] for number in register_numbers(access.moved + access.rest, layout.registers)]


def travel(
    emitter: Emitter, crossing: SharedExchange, scratch: Buffer, tiles: Sequence[Tile], types: Sequence[DType]
) -> list[Tile]:
    """One round of an exchange, for several tiles at once."""
    bases = [emitter.shared_address(scratch, offset) for offset in crossing.offsets]
    for tile, dtype, exchange, base in zip(tiles, types, crossing.exchanges, bases):
        store_tile(emitter, tile, dtype, exchange.source, exchange.shared, base, exchange.source.copy_mask)
    emitter.barrier(crossing.exchanges[0].within_warps)
    legs = zip(types, crossing.exchanges, bases)
    return [load_tile(emitter, dtype, exchange.result, exchange.shared, base) for dtype, exchange, base in legs]


def convert_layout(emitter: Emitter, op: Op) -> list[Tile]:
    (tile,), dtype = emitter.operands(op), op.result.dtype
    source, result = emitter.layouts.working(op), emitter.layouts[op.result]
    if "scratch" not in op.attrs:
        return [shuffled_to(emitter, tile, dtype, source, result)]
    (crossing,) = op.attrs["scratch"].crossings
    (exchange,) = crossing.exchanges
    ordered = [
        tile[number] for number in register_numbers(source.registers, exchange.source.registers + exchange.rounds)
    ]
    arrived: Tile = []
    for start in range(0, len(ordered), exchange.source.per_thread):
        if start:
            emitter.barrier(exchange.within_warps)
        arrived += travel(
            emitter, crossing, op.attrs["scratch"], [ordered[start : start + exchange.source.per_thread]], [dtype]
        )[0]
    return [[arrived[n] for n in register_numbers(exchange.result.registers + exchange.rounds, result.registers)]]


def shuffled_to(emitter: Emitter, tile: Tile, dtype: DType, source: Layout, result: Layout) -> Tile:
    """Changes a layout within warps. Of lanes that hold copies, it reads the first."""

    def lane_of(bit: int) -> int:
        return 1 << source.lanes.index(bit) if bit else 0

    kept = tuple(bit for bit in result.registers if bit in source.registers)
    fetched = tuple(bit for bit in result.registers if bit not in kept)
    own = [tile[number] for number in register_numbers(source.registers, kept)]
    first = emitter.by_thread(tuple(map(lane_of, result.lanes)))
    arrived: Tile = []
    for lane in span(tuple(map(lane_of, fetched))):
        arrived += shuffle(emitter.writer, "idx", own, dtype, integers.add_constant(emitter.writer, first, lane))
    return [arrived[number] for number in register_numbers(kept + fetched, result.registers)]


def fence_for_tensor_cores(emitter: Emitter, buffers: Sequence[TileBuffer]) -> None:
    """wgmma reads through the async proxy, which sees ordinary writes only after a fence (PTX ISA 9.7.15.4)."""
    if any(buffer.feeds_tensor_cores for buffer in buffers):
        emitter.writer.statement("fence.proxy.async.shared::cta")


def shared_store(emitter: Emitter, op: Op) -> None:
    (tile,), buffer, layout = emitter.operands(op), op.attrs["buffer"], emitter.layouts.working(op)
    store_tile(
        emitter, tile, buffer.type.dtype, layout, buffer.layout, emitter.shared_address(buffer), layout.copy_mask
    )
    fence_for_tensor_cores(emitter, [buffer])


def shared_load(emitter: Emitter, op: Op) -> list[Tile]:
    buffer, base = op.attrs["buffer"], slot_address(emitter, op.attrs["buffer"], op.operands[0])
    return [load_tile(emitter, buffer.type.dtype, emitter.layouts[op.result], buffer.layout, base)]


LOWERINGS = {"convert_layout": convert_layout, "shared_store": shared_store, "shared_load": shared_load}
