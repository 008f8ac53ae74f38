"""Loads, stores and asynchronous copies from global memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from despina.compiler.ptx import integers
from despina.compiler.ptx.addressing import addresses
from despina.compiler.ptx.elements import Tile, both, fresh_words, pack, shuffle, unpack
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.shared_memory import (
    addresser,
    fence_for_tensor_cores,
    slot_address,
    travel,
    vector_operand,
    vector_suffix,
)
from despina.compiler.ptx.tma import pipeline_barrier
from despina.compiler.schedule.memory.scratch import returns_to_copies
from despina.ir import Op, Value, operand
from despina.layout.bits import Bits, axis_bits, span
from despina.layout.registers import LANE_BITS, Layout, leading, register_numbers
from despina.layout.shared import plan_access


class Vectors(NamedTuple):
    """The instructions of one access: each covers the register bits `bits`, from an element of the layout `starts`."""

    emitter: Emitter
    op: Op
    bits: Bits
    starts: Layout

    @staticmethod
    def of(emitter: Emitter, op: Op, most: int = 16) -> Vectors:
        layout = emitter.layouts.working(op)
        bits = emitter.layouts.patterns[op].vector_in(layout)[: most.bit_length() - 1]
        return Vectors(emitter, op, bits, layout.drop(bits))

    @property
    def width(self) -> int:
        return 1 << len(self.bits)

    def places(self, owners_only: bool) -> Iterator[tuple[str, str]]:
        """The address and the guard of each."""
        emitter = self.emitter
        owner = emitter.first_among(emitter.layouts.working(self.op).copy_mask) if owners_only else None
        guards = [both(emitter.writer, mask, owner) for mask in emitter.tile(operand(self.op, "mask"), self.starts)]
        return zip(addresses(emitter, self.op, self.starts), guards)

    def words(self, value: Value) -> list[list[str]]:
        """The registers of each."""
        tile = self.emitter.tile(value, self.starts.in_registers(self.bits))
        parts = (tile[start : start + self.width] for start in range(0, len(tile), self.width))
        return [pack(self.emitter.writer, part, value.dtype) for part in parts]

    def result(self, words: list[list[str]]) -> Tile:
        emitter, op = self.emitter, self.op
        layout, dtype = emitter.layouts.working(op), op.result.dtype
        ordered = [element for part in words for element in unpack(part, dtype, self.width)]
        tile = [ordered[number] for number in register_numbers(self.bits + self.starts.registers, layout.registers)]
        if "scratch" in op.attrs:
            return travel(emitter, op.attrs["scratch"].crossings[0], op.attrs["scratch"], [tile], [dtype])[0]
        if returns_to_copies(op) and op.result in emitter.users and not all(layout.lanes):
            owner = emitter.by_thread(tuple(1 << at if layout.lanes[at] else 0 for at in range(LANE_BITS)))
            return shuffle(emitter.writer, "idx", tile, dtype, owner)
        return tile


def _qualifiers(emitter: Emitter, op: Op) -> tuple[str, list[str]]:
    """What follows `ld` or `st`, and the cache policy operand if there is one. PTX takes one kind of hint at a time."""
    attrs = op.attrs
    if attrs.get("order"):
        return f".{attrs['order']}.{attrs.get('scope', 'gpu')}.global", []
    if attrs.get("volatile"):
        return ".volatile.global", []
    if attrs.get("cache"):
        return f".global{attrs['cache']}", []
    if attrs.get("eviction") in ("evict_first", "evict_last"):
        policy = emitter.writer.pure("d", f"createpolicy.fractional.L2::{attrs['eviction']}.b64", "1.0")
        return f".global.L1::{attrs['eviction']}.L2::cache_hint", [policy]
    return ".global", []


def load(emitter: Emitter, op: Op) -> list[Tile]:
    writer, vectors, dtype = emitter.writer, Vectors.of(emitter, op), op.result.dtype
    qualifiers, policy = _qualifiers(emitter, op)
    loaded = []
    for (address, guard), other in zip(vectors.places(returns_to_copies(op)), vectors.words(op.operands[2])):
        always = writer.constants.get(guard) == 1
        words = fresh_words(writer, dtype, vectors.width) if always else [writer.copy(word) for word in other]
        opcode = f"ld{qualifiers}.{vector_suffix(words, vectors.width * dtype.bytes, True)}"
        writer.statement(opcode, vector_operand(words), address, *policy, guard=guard)
        loaded.append(words)
    return [vectors.result(loaded)]


def store(emitter: Emitter, op: Op) -> None:
    vectors, data = Vectors.of(emitter, op), op.operands[1]
    qualifiers, policy = _qualifiers(emitter, op)
    for (address, guard), words in zip(vectors.places(owners_only=True), vectors.words(data)):
        opcode = f"st{qualifiers}.{vector_suffix(words, vectors.width * data.dtype.bytes, False)}"
        emitter.writer.statement(opcode, address, vector_operand(words), *policy, guard=guard)


def cp_async(emitter: Emitter, op: Op) -> None:
    writer, buffer, layout = emitter.writer, op.attrs["buffer"], emitter.layouts.working(op)
    vectors = Vectors.of(emitter, op)
    # The buffer is contiguous along the same axis as the memory.
    assert leading(vectors.bits, plan_access(buffer.layout, layout, False).moved) == vectors.bits
    target = addresser(emitter, slot_address(emitter, buffer, op.operands[2]), buffer.layout, layout.threads)
    size = vectors.width * buffer.layout.element_bytes
    enabled = both(writer, emitter.scalar(op.operands[3]), emitter.first_among(layout.copy_mask))
    # Only copies of 16 bytes can bypass L1 (PTX ISA 9.7.9.25.3.1).
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global"
    count, along = emitter.scalar(op.operands[4]), axis_bits(buffer.type.shape, buffer.contiguous_axis)
    first = emitter.by_thread(tuple(bit // along[0] if bit in along else 0 for bit in layout.threads))
    for (address, inside), index in zip(vectors.places(owners_only=False), span(vectors.starts.registers)):
        fetched: str | int = size
        if writer.constants.get(count) != 1 << len(along):
            position = integers.add_constant(writer, first, (index & sum(along)) // min(along, default=1))
            left = writer.pure("r", "max.s32", writer.pure("r", "sub.s32", count, position), 0)
            fetched = writer.pure("r", "min.s32", integers.multiply_constant(writer, left, size // vectors.width), size)
        if writer.constants.get(inside) != 1:
            fetched = writer.pure("r", "selp.b32", fetched, 0, inside)
        sizes = (size,) if fetched == size else (size, fetched)
        writer.statement(opcode, target(index), address, *sizes, guard=enabled)
    if "pipeline" in op.attrs:
        # This holds the barrier's phase open until the thread's copies have landed (PTX ISA 9.7.13.15.15).
        barrier = pipeline_barrier(emitter, op.attrs["pipeline"], emitter.scalar(op.operands[2]), empty=False)
        writer.statement("cp.async.mbarrier.arrive.shared::cta.b64", barrier)


def cp_async_commit(emitter: Emitter, op: Op) -> None:
    emitter.writer.statement("cp.async.commit_group")


def cp_async_wait(emitter: Emitter, op: Op) -> None:
    emitter.writer.statement("cp.async.wait_group", op.attrs["pending"])
    if not op.attrs.get("drains"):
        fence_for_tensor_cores(emitter, op.attrs["buffers"])


LOWERINGS = {
    "load": load,
    "store": store,
    "cp_async": cp_async,
    "cp_async_commit": cp_async_commit,
    "cp_async_wait": cp_async_wait,
}
