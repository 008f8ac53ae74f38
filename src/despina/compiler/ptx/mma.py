"""Dots that finish where they stand: `mma.sync`, or plain multiply-adds where the tensor cores cannot help."""

from __future__ import annotations

from despina.compiler.ptx.casts import cast, type_name
from despina.compiler.ptx.elements import Tile, fresh_words, kind_of, pack, unpack
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.shared_memory import load_tile, slot_address
from despina.compiler.ptx.writer import braces
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import Op
from despina.layout.bits import Shape, span, without
from despina.layout.fragments import MMA_K_BYTES, fma_operand
from despina.layout.registers import VECTOR_BYTES

_TF32_BITS = "0xffffe000"


def operand_type(dtype: DType) -> str:
    if dtype.integral:
        return "s8" if dtype.kind == "int" else "u8"
    return "tf32" if dtype is dtypes.float32 else type_name(dtype)


def _starts(index: int, shape: Shape, k_size: int) -> tuple[int, int]:
    """The indices in A and in B at which the row and the column of a result's element start."""
    row, column = divmod(index, shape[-1])
    return row * k_size, row // shape[-2] * k_size * shape[-1] + column


def _opcode(op: Op, step: int, scales: int) -> str:
    """`scales` is how many each row has in one instruction: one for FP8, and more for FP4 (PTX ISA 9.7.14.3)."""
    a, b, acc = (operand_type(op.operands[0].dtype), operand_type(op.operands[1].dtype), type_name(op.result.dtype))
    if not scales:
        return f"mma.sync.aligned.m16n8k{step}.row.col.{acc}.{a}.{b}.{acc}"
    kind, k_size, types = ("mxf8f6f4", step, f"{a}.{b}") if scales == 1 else ("mxf4nvf4", 2 * step, "e2m1.e2m1")
    scaling = f"kind::{kind}.block_scale.scale_vec::{scales}X"
    return f"mma.sync.aligned.m16n8k{k_size}.row.col.{scaling}.f32.{types}.f32.{'ue4m3' if scales == 4 else 'ue8m0'}"


def dot(emitter: Emitter, op: Op) -> list[Tile]:
    writer, layout, (rows, columns) = emitter.writer, emitter.layouts[op.result], op.result.shape[-2:]
    (a_type, b_type, dtype), k_size = (operand.dtype for operand in op.operands[:3]), op.operands[0].shape[-1]
    # A thread's elements of each tile, by the register part of their index.
    held = [dict(zip(span(own.registers), emitter.tile(x, own))) for x, own in emitter.layouts.demands(op)]
    (a, b, *scales, acc), step, word = held, MMA_K_BYTES // a_type.bytes, 4 // a_type.bytes
    groups = op.operands[3].shape[1] if scales else 0
    each, opcode = groups * step // k_size, _opcode(op, step, groups * step // k_size)
    next_column, lower_row = min(1, columns - 1), 8 if rows > 8 else 0
    within = span((next_column, lower_row * columns))
    # One instruction takes two words along K from each thread, whichever elements the layout has put there.
    own_k = span(tuple(bit for bit in emitter.layouts.dot_demands(op)[0][1].registers if bit < k_size))
    first_word, second_word = own_k[:word], own_k[word : 2 * word]
    a_within = [row * k_size + k for half in (first_word, second_word) for row in (0, lower_row) for k in half]
    b_within = [k * columns for k in first_word + second_word]
    for k in own_k[:: 2 * word]:
        for corner in span(without(layout.registers, within)):
            row, column = _starts(corner, op.result.shape, k_size)
            a_words = pack(writer, [a[row + k + offset] for offset in a_within], a_type)
            b_words = pack(writer, [b[column + k * columns + offset] for offset in b_within], b_type)
            before = pack(writer, [acc[corner + offset] for offset in within], dtype)
            after = fresh_words(writer, dtype, len(within))
            operands = [braces(words) for words in (after, a_words, b_words, before)]
            for scale, line in zip(scales, divmod(corner, columns)):
                first = line * groups + k // step * each
                operands += [*pack(writer, [scale[first + group] for group in range(each)], dtypes.uint8), "{0, 0}"]
            writer.statement(opcode, *operands)
            # A tile that is smaller than the instruction has its results more than once.
            acc.update(zip((corner + offset for offset in within), unpack(after, dtype, len(within))))
    return [[acc[index] for index in span(layout.registers)]]


def fma_dot(emitter: Emitter, op: Op) -> list[Tile]:
    writer, target, layout, shape = emitter.writer, emitter.target, emitter.layouts[op.result], op.result.shape
    wide = dtypes.float32 if op.result.dtype is dtypes.float16 else op.result.dtype
    k_size = op.attrs["a"].buffer.type.size * shape[-1] // op.result.type.size
    step = min(k_size, VECTOR_BYTES // wide.bytes)

    def part(side: int, start: int) -> dict[int, str]:
        shared, own_shape = op.attrs["ab"[side]], (*shape[:-2], *((shape[-2], k_size), (k_size, shape[-1]))[side])
        held, dtype = fma_operand(layout, shape, own_shape, side - 2, step), shared.buffer.type.dtype
        base = slot_address(emitter, shared.buffer, op.operands[1 + side])
        tile = cast(writer, target, load_tile(emitter, dtype, held, shared.layout, base, start), dtype, wide)
        if op.attrs.get("precision") == "tf32" and dtype is dtypes.float32:
            tile = [writer.pure("r", "and.b32", element, _TF32_BITS) for element in tile]
        return dict(zip(span(held.registers), tile))

    acc = cast(writer, target, emitter.tile(op.operands[0], layout), op.result.dtype, wide)
    opcode, kind = "mad.lo.s32" if wide.integral else f"fma.rn.{type_name(wide)}", kind_of(wide)
    starts = [_starts(index, shape, k_size) for index in span(layout.registers)]
    for first in range(0, k_size, step):
        a, b = part(0, first), part(1, first * shape[-1])
        for k in range(step):
            factors = ((a[row + k], b[column + k * shape[-1]]) for row, column in starts)
            acc = [writer.compute(kind, opcode, *pair, before) for pair, before in zip(factors, acc)]
    return [cast(writer, target, acc, wide, op.result.dtype)]


LOWERINGS = {"dot": dot, "fma_dot": fma_dot}
