"""Blackwell's matrix instructions, which one thread issues and which sum in tensor memory (PTX ISA 9.7.16).

Dots are numbered as they are issued, and dot n reports on mbarrier n % 2. Before it is issued, every thread waits for
dot n - 2 and then for the other threads, so no barrier can get two phases ahead of a thread that waits on it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from despina.compiler.ptx import integers
from despina.compiler.ptx.descriptors import TCGEN05_MODES, descriptors
from despina.compiler.ptx.elements import Tile, pack
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.shared_memory import displaced, slot_address
from despina.compiler.ptx.tma import await_phase
from despina.compiler.ptx.writer import braces
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.integers import cdiv
from despina.core.targets import WARP_SIZE
from despina.ir import Op, Value, constant_of
from despina.ir.buffers import MBARRIER_BYTES, TensorBuffer
from despina.layout.bits import axis_bits, span
from despina.layout.fragments import MMA_K_BYTES, WARPGROUP_WARPS
from despina.layout.registers import Layout, leading
from despina.layout.tensor_memory import MAX_DOT_COLUMNS, SCALES_IN_WORD, TENSOR_LANES, scale_block

_LANE_SHIFT = 16
_MAX_REPEATS = 64
# The instruction descriptor's code for each operand type. FP4 comes packed in bytes.
_OPERAND_CODES = {
    dtypes.float16: 0,
    dtypes.bfloat16: 1,
    dtypes.float32: 2,
    dtypes.float8e4nv: 0,
    dtypes.float8e5: 1,
    dtypes.uint8: 1,
}
_PLAIN_KINDS = {1: "f8f6f4", 2: "f16", 4: "tf32"}
# By the number of scales that a row has in one instruction.
_SCALED_KINDS = {1: "mxf8f6f4", 2: "mxf4", 4: "mxf4nvf4"}


def _in_first_warps(emitter: Emitter, count: int) -> str | None:
    return emitter.writer.pure("p", "setp.lt.u32", emitter.warp(), count) if count < emitter.layouts.warps else None


def _control(emitter: Emitter, offset: int) -> str:
    assert emitter.schedule.tensor_control is not None
    return emitter.shared_address(emitter.schedule.tensor_control, offset)


def _synchronize(emitter: Emitter) -> None:
    emitter.writer.statement("tcgen05.fence::before_thread_sync")
    emitter.barrier()
    emitter.writer.statement("tcgen05.fence::after_thread_sync")


@contextmanager
def tensor_memory(emitter: Emitter) -> Iterator[None]:
    """Holds the kernel's tensor memory, if it has any, for the code within."""
    if emitter.schedule.tensor_control:
        _allocate(emitter)
    yield
    if emitter.schedule.tensor_control:
        _free(emitter)


def _allocate(emitter: Emitter) -> None:
    writer, first_warp = emitter.writer, _in_first_warps(emitter, 1)
    result = displaced(writer, _control(emitter, 2 * MBARRIER_BYTES))
    opcode = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32"
    writer.statement(opcode, result, emitter.schedule.tensor_columns, guard=first_warp)
    writer.statement("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned", guard=first_warp)
    for offset in (0, MBARRIER_BYTES):
        barrier = displaced(writer, _control(emitter, offset))
        writer.statement("mbarrier.init.shared::cta.b64", barrier, 1, guard=emitter.first_among(emitter.threads - 1))
    _synchronize(emitter)
    emitter.tensor_base, emitter.dots_issued = (
        writer.compute("r", "ld.shared.b32", result),
        writer.compute("r", "mov.b32", 0),
    )


def _free(emitter: Emitter) -> None:
    _synchronize(emitter)
    opcode, columns = "tcgen05.dealloc.cta_group::1.sync.aligned.b32", emitter.schedule.tensor_columns
    emitter.writer.statement(opcode, emitter.tensor_base, columns, guard=_in_first_warps(emitter, 1))


def _barrier_of(emitter: Emitter, number: str) -> str:
    writer = emitter.writer
    offset = integers.multiply_constant(writer, writer.pure("r", "and.b32", number, 1), MBARRIER_BYTES)
    return displaced(writer, integers.add(writer, _control(emitter, 0), offset))


def _await_all_but(emitter: Emitter, pending: int) -> None:
    """Before the first dots, this waits for the phase before the first, which passes at once."""
    writer = emitter.writer
    number = writer.compute("r", "sub.s32", emitter.dots_issued, 1 + pending)
    await_phase(writer, _barrier_of(emitter, number), writer.pure("r", "bfe.u32", number, 1, 1))


def _own_lanes(emitter: Emitter, buffer: TensorBuffer, other_warps: tuple[int, ...] = ()) -> str:
    """The address of a buffer in the warp's quarter. Each further warp bit adds its entry of `other_warps`."""
    quarters = WARP_SIZE << _LANE_SHIFT, 2 * WARP_SIZE << _LANE_SHIFT
    own = integers.spread_bits(emitter.writer, emitter.warp(), quarters + other_warps)
    return integers.add_constant(emitter.writer, integers.add(emitter.writer, emitter.tensor_base, own), buffer.offset)


def _pieces(emitter: Emitter, buffer: TensorBuffer, value: Value, layout: Layout) -> Iterator[tuple[str, slice]]:
    """The address and the registers of each instruction that moves an accumulator."""
    columns = value.shape[1]

    def column_of(index: int) -> int:
        return index // columns // TENSOR_LANES * columns + index % columns

    base = _own_lanes(emitter, buffer, tuple(map(column_of, layout.warps[2:])))
    count = min(_MAX_REPEATS, 1 << len(leading(axis_bits(value.shape, 1), layout.registers)))
    for start in range(0, layout.per_thread, count):
        yield displaced(emitter.writer, base, column_of(span(layout.registers)[start])), slice(start, start + count)


def acc_init(emitter: Emitter, op: Op) -> list[Tile]:
    writer, (value,), layout = emitter.writer, op.operands, emitter.layouts[op.result]
    overwritten = all(isinstance(user, Op) and user.attrs.get("fresh") for user in emitter.users[op.result])
    if not (overwritten and constant_of(value) == 0):
        tile, owner = emitter.tile(value, layout), emitter.first_among(layout.copy_mask)
        for address, part in _pieces(emitter, op.attrs["tensors"][0], value, layout):
            opcode = f"tcgen05.st.sync.aligned.32x32b.x{len(tile[part])}.b32"
            writer.statement(opcode, address, braces(tile[part]), guard=owner)
        writer.statement("tcgen05.wait::st.sync.aligned")
    return [[]]


def mma_wait(emitter: Emitter, op: Op) -> list[Tile]:
    writer, tiles = emitter.writer, []
    if op.attrs["pending"] < 2:
        _await_all_but(emitter, op.attrs["pending"])
    writer.statement("tcgen05.fence::after_thread_sync")
    for result, buffer in zip(op.results, op.attrs["tensors"]):
        layout = emitter.layouts[result]
        tile = [writer.fresh("r") for _ in range(layout.per_thread)]
        for address, part in _pieces(emitter, buffer, result, layout):
            writer.statement(f"tcgen05.ld.sync.aligned.32x32b.x{len(tile[part])}.b32", braces(tile[part]), address)
        tiles.append(tile)
    if tiles:
        writer.statement("tcgen05.wait::ld.sync.aligned")
    return tiles


def _write_scales(emitter: Emitter, scale: Value, layout: Layout, buffer: TensorBuffer, of_a: bool, number: str) -> str:
    """Writes the set that dot `number` uses, and gives its address."""
    writer, tile, (rows, groups) = emitter.writer, emitter.tile(scale, layout), scale.shape
    block, columns = scale_block(rows, of_a)
    chosen = integers.multiply_constant(writer, writer.pure("r", "and.b32", number, 1), buffer.size // 2)
    base, column = integers.add(writer, _own_lanes(emitter, buffer), chosen), 0
    for first in range(0, rows // WARP_SIZE, block // WARP_SIZE):
        words = [
            pack(writer, tile[row * groups :][:groups], scale.dtype) for row in range(first, first + block // WARP_SIZE)
        ]
        for word in zip(*words):
            opcode, filled = f"tcgen05.st.sync.aligned.32x32b.x{columns}.b32", braces((word * columns)[:columns])
            writer.statement(
                opcode, displaced(writer, base, column), filled, guard=_in_first_warps(emitter, WARPGROUP_WARPS)
            )
            column += columns
    return integers.add_constant(writer, integers.add(writer, emitter.tensor_base, chosen), buffer.offset)


def _instruction_descriptor(op: Op, types: list[DType], width: int) -> int:
    a, b = op.attrs["a"], op.attrs["b"]
    bits = _OPERAND_CODES[types[0]] << 7 | _OPERAND_CODES[types[1]] << 10
    bits |= (not a.k_major) << 15 | (not b.k_major) << 16 | width >> 3 << 17 | TENSOR_LANES >> 4 << 24
    if len(op.operands) == 3:
        return bits | 1 << 4
    return bits | (op.operands[3].dtype is dtypes.uint8) << 23


def async_dot(emitter: Emitter, op: Op) -> list[Tile]:
    writer, (rows, columns), (accumulator, *scale_buffers) = emitter.writer, op.result.shape, op.attrs["tensors"]
    shared, scales = [op.attrs["a"], op.attrs["b"]], emitter.layouts.dot_demands(op)[:-1]
    types = [operand.buffer.type.dtype for operand in shared]
    k_size, step, width = (
        shared[0].buffer.type.size // rows,
        MMA_K_BYTES // types[0].bytes,
        min(columns, MAX_DOT_COLUMNS),
    )
    _await_all_but(emitter, 1)
    number = writer.copy(emitter.dots_issued)
    writer.statement("add.s32", emitter.dots_issued, number, 1)
    if scales:
        writer.statement("tcgen05.fence::after_thread_sync")
    sets = [
        _write_scales(emitter, *scale, buffer, not side, number)
        for side, (scale, buffer) in enumerate(zip(scales, scale_buffers))
    ]
    if scales:
        writer.statement("tcgen05.wait::st.sync.aligned")
    _synchronize(emitter)

    groups = scales[0][0].shape[1] if scales else 0
    each, words = groups * step // k_size, cdiv(groups, SCALES_IN_WORD)
    kind = f"{_SCALED_KINDS[each]}.block_scale.scale_vec::{each}X" if scales else _PLAIN_KINDS[types[0].bytes]
    issued = writer.label("issued")
    writer.statement("bra", issued, guard=f"!{emitter.first_among(emitter.threads - 1)}")
    with writer.scope():
        a, b = (
            descriptors(writer, operand, shape, axis, slot_address(emitter, operand.buffer, slot), TCGEN05_MODES)
            for operand, shape, axis, slot in zip(shared, ((rows, k_size), (k_size, columns)), (1, 0), op.operands[1:])
        )
        for k in range(0, k_size, step):
            word, byte = divmod(k // step * each, SCALES_IN_WORD)
            instruction = writer.constant("r", _instruction_descriptor(op, types, width) | byte << 4 | byte << 29)
            accumulates = writer.constant("p", k > 0 or not op.attrs.get("fresh"))
            for blocks in ((m, n) for m in range(rows // TENSOR_LANES) for n in range(columns // width)):
                acc = displaced(
                    writer, emitter.tensor_base, accumulator.offset + blocks[0] * columns + blocks[1] * width
                )
                operands = [a(blocks[0] * TENSOR_LANES * k_size + k), b(k * columns + blocks[1] * width), instruction]
                for side, (base, (scale, _)) in enumerate(zip(sets, scales)):
                    offset = (blocks[side] * words + word) * scale_block(scale.shape[0], not side)[1]
                    operands.append(displaced(writer, base, offset))
                writer.statement(f"tcgen05.mma.cta_group::1.kind::{kind}", acc, *operands, accumulates)
        writer.statement(
            "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64", _barrier_of(emitter, number)
        )
    writer.line(f"{issued}:")
    return [[]]


LOWERINGS = {"acc_init": acc_init, "mma_wait": mma_wait, "async_dot": async_dot}
