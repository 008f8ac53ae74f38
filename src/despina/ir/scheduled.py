"""What scheduling adds to the IR: shared-memory buffers, rings, asynchronous operations and roles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir.nodes import Block, Type
from despina.ir.table import Attrs, Effect, OpSpec, nothing, require
from despina.layout.shared import SWIZZLE_ALIGNMENT, SharedLayout, panelled

LOOPS = ("for", "while", "persistent_loop")
MBARRIER_BYTES = 8


class Buffer:
    """Shared memory with an owner to name in the ledger. Allocation sets `offset`."""

    memory = "shared"
    # Whether it keeps its place to the end of the kernel.
    lasting = False
    # How many steps of a loop it holds data for.
    stages = 1

    def __init__(self, owner: str, size: int, alignment: int = 16) -> None:
        self.owner, self.size, self.alignment, self.offset = owner, size, alignment, -1

    def overlaps(self, other: Buffer) -> bool:
        return (
            self.memory == other.memory
            and self.offset < other.offset + other.size
            and other.offset < self.offset + self.size
        )

    def __repr__(self) -> str:
        return f"<{self.owner}>"


class TensorBuffer(Buffer):
    """Columns of tensor memory."""

    memory = "tensor"

    def __init__(self, owner: str, columns: int, lasting: bool = False) -> None:
        super().__init__(owner, columns, alignment=4 if lasting else min(columns, 32))
        self.lasting = lasting


class TileBuffer(Buffer):
    """`copies` of a tile for each stage, each in a slot and panelled along `contiguous_axis`."""

    def __init__(self, owner: str, type: Type, contiguous_axis: int, stages: int = 1, copies: int = 1) -> None:
        self.type, self.contiguous_axis, self.stages, self.slots = type, contiguous_axis, stages, stages * copies
        self.layout = panelled(type.shape, contiguous_axis, type.dtype.bytes)
        # TMA writes only to multiples of 128.
        self.slot_bytes = max(self.layout.size, 128)
        super().__init__(owner, self.slot_bytes * self.slots, min(self.slot_bytes, SWIZZLE_ALIGNMENT))
        # Whether wgmma or tcgen05 reads it, which ordinary writes must then be fenced for.
        self.feeds_tensor_cores = False


class Pipeline(Buffer):
    """Buffers that a producer fills and consumers read, slot by slot. Its own memory is each slot's two mbarriers."""

    lasting = True

    def __init__(self, owner: str, buffers: Sequence[TileBuffer]) -> None:
        self.buffers, self.slots = tuple(buffers), buffers[0].slots
        super().__init__(owner, 2 * MBARRIER_BYTES * self.slots, MBARRIER_BYTES)


class SharedOperand(NamedTuple):
    """A dot's operand in `buffer`. `layout` is that of the operand, which may be a transpose of the buffer's tile."""

    buffer: TileBuffer
    layout: SharedLayout
    k_major: bool

    def __repr__(self) -> str:
        return f"{self.buffer}{'' if self.k_major else ' transposed'}"


class Boxes(NamedTuple):
    """How TMA moves a tile: with tensor map number `map`, whose dimension i runs along `axes[i]` (None for none)."""

    map: int
    axes: tuple[int | None, ...]
    box: tuple[int, ...]


class InFlight(DType):
    """An accumulator that the tensor cores own. Only `async_dot` and `mma_wait` accept it."""

    plain: DType


@cache
def in_flight(dtype: DType) -> InFlight:
    made = object.__new__(InFlight)
    made.name, made.kind, made.bits, made.plain = f"in_flight<{dtype.name}>", "in_flight", dtype.bits, dtype
    return made


def _wait_for(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    plain = [Type(type.dtype.plain, type.shape) for type in types if isinstance(type.dtype, InFlight)]
    require(len(plain) == len(types), "takes accumulators that are in flight")
    return plain


def _slot(types: Sequence[Type], attrs: Attrs, regions: Sequence[Block]) -> list[Type]:
    return [Type(dtypes.int32)]


# READS keeps an operation from being merged or moved, and REPORTS from being removed as well.
_KEPT = Effect.REPORTS

SCHEDULED_OPS: dict[str, OpSpec] = {
    # (tile): the same tile in another layout.
    "convert_layout": OpSpec(lambda types, attrs, regions: types),
    # (tile), buffer: writes slot 0.
    "shared_store": OpSpec(nothing, _KEPT),
    # (slot), buffer.
    "shared_load": OpSpec(lambda types, attrs, regions: [attrs["buffer"].type], Effect.READS),
    # (pointers, mask, slot, enabled, count), buffer, pattern, [ring]: starts to copy the tile, with zeros where it is
    # masked, and past `count` elements along the buffer's contiguous axis.
    "cp_async": OpSpec(nothing, Effect.READS | _KEPT),
    # Closes a group of copies.
    "cp_async_commit": OpSpec(nothing, _KEPT),
    # pending, buffers: waits until at most `pending` of this thread's groups are unfinished. [drains] if none is read.
    "cp_async_wait": OpSpec(nothing, _KEPT),
    # (tile): hands a copy of it to the tensor cores.
    "acc_init": OpSpec(lambda types, attrs, regions: [Type(in_flight(types[0].dtype), types[0].shape)], Effect.READS),
    # (total, A or its slot, B's slot, *scales), [a] and b as shared operands, [fresh] to ignore the total: one group
    # of wgmma or tcgen05. With tcgen05 this, `acc_init` and `mma_wait` also name their `tensors`.
    "async_dot": OpSpec(lambda types, attrs, regions: types[:1], Effect.READS),
    # (total, A's slot, B's slot), a and b as shared operands, [precision]: a dot by multiply-adds.
    "fma_dot": OpSpec(lambda types, attrs, regions: types[:1], Effect.READS),
    # (*accumulators), pending, buffers: waits until at most `pending` groups run. The others no longer read `buffers`.
    "mma_wait": OpSpec(_wait_for, _KEPT),
    # rings, and regions for the producer and the consumers, which run side by side. Without `copies`, that is, any
    # `cp.async` or rendezvous, the producer is a single thread. `ping_pong` says that the consumers take turns.
    "warp_specialize": OpSpec(nothing),
    # Runs its region for each program that this block takes from the grid.
    "persistent_loop": OpSpec(nothing),
    # The producer and the consumers wait for each other, and then see each other's writes.
    "cta_barrier": OpSpec(nothing, Effect.ORDERS),
    # ring: the producer waits for the next slot to be free.
    "producer_acquire": OpSpec(_slot, _KEPT),
    # (slot, *coordinates), ring, buffer, boxes.
    "tma_load": OpSpec(nothing, Effect.READS | _KEPT),
    # (slot), ring: the producer has started everything that fills the slot.
    "producer_commit": OpSpec(nothing, _KEPT),
    # (slot, by_tma), copied: shows wgmma what `cp.async` wrote to those buffers, unless TMA filled them all.
    "fence_cp_async": OpSpec(nothing, _KEPT),
    # ring: a consumer waits for the next slot to be full.
    "consumer_wait": OpSpec(_slot, _KEPT),
    # (slot), ring, [optional] where the slot may be -1 for none, [after_read] where threads themselves read it.
    "consumer_release": OpSpec(nothing, _KEPT),
    # Stands for `after_read` in the releases that follow.
    "fence_reads": OpSpec(nothing, _KEPT),
    # (tile, *coordinates), buffer, boxes: each warp stages its own rows and sends them off.
    "tma_store": OpSpec(nothing, Effect.WRITES),
    # Two warpgroups use the tensor cores in turns, from `ping_pong_wait` to `ping_pong_arrive`.
    "ping_pong_wait": OpSpec(nothing, _KEPT),
    "ping_pong_arrive": OpSpec(nothing, _KEPT),
}
