"""Dots whose operands are in registers: `mma.sync`, or plain multiply-adds where the tensor cores cannot help."""

from __future__ import annotations

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import Op
from despina.layout.bits import axis_bits, span, without
from despina.layout.fragments import DEPTH_BYTES
from despina.ptx.casts import cast, type_name
from despina.ptx.elements import Element, Tile, fresh_words, kind_of, pack, unpack
from despina.ptx.emitter import Emitter
from despina.ptx.writer import braces
from despina.schedule.dots import uses_tensor_cores

# A thread's elements of one tile, by the register part of their index.
Elements = dict[int, Element]
_TF32_BITS = "0xffffe000"


def operand_type(dtype: DType) -> str:
    if dtype.integral:
        return "s8" if dtype.kind == "int" else "u8"
    return "tf32" if dtype is dtypes.float32 else type_name(dtype)


class _Dot:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.op = emitter, emitter.writer, op
        self.rows, self.columns = op.result.shape[-2:]
        self.depth = op.operands[0].shape[-1]
        self.indices = [span(layout.registers) for _, layout in emitter.layouts.dot_demands(op)]

    def starts(self, index: int) -> tuple[int, int]:
        """The indices in A and in B at which the row and the column of a result's element start."""
        row, column = divmod(index, self.columns)
        return row * self.depth, row // self.rows * self.depth * self.columns + column

    def by_index(self, tiles: list[Tile]) -> list[Elements]:
        return [dict(zip(indices, tile)) for indices, tile in zip(self.indices, tiles)]

    def on_tensor_cores(self) -> Tile:
        writer, op, columns, depth = self.writer, self.op, self.columns, self.depth
        (a_type, b_type, dtype), (a, b, total) = (
            (x.dtype for x in op.operands),
            self.by_index(self.emitter.operands(op)),
        )
        step, word = DEPTH_BYTES // a_type.bytes, 4 // a_type.bytes
        types = type_name(dtype), operand_type(a_type), operand_type(b_type), type_name(dtype)
        opcode = f"mma.sync.aligned.m16n8k{step}.row.col.{'.'.join(types)}"
        next_column, lower_row = min(1, columns - 1), 8 if self.rows > 8 else 0
        within = span((next_column, lower_row * columns))
        a_within = [row * depth + half + k for half in (0, step // 2) for row in (0, lower_row) for k in range(word)]
        b_within = [(half + k) * columns for half in (0, step // 2) for k in range(word)]
        layout = self.emitter.layouts[op.result]
        for k in range(0, depth, step):
            for corner in span(without(layout.registers, within)):
                row, column = self.starts(corner)
                a_words = pack(writer, [a[row + k + offset] for offset in a_within], a_type)
                b_words = pack(writer, [b[column + k * columns + offset] for offset in b_within], b_type)
                before = pack(writer, [total[corner + offset] for offset in within], dtype)
                after = fresh_words(writer, dtype, len(within))
                writer.statement(opcode, braces(after), braces(a_words), braces(b_words), braces(before))
                # A tile that is smaller than the instruction has its results more than once.
                total.update(zip((corner + offset for offset in within), unpack(after, dtype, len(within))))
        return [total[index] for index in self.indices[2]]

    def by_multiply_adds(self) -> Tile:
        writer, target, op = self.writer, self.emitter.target, self.op
        wide = dtypes.float32 if op.result.dtype is dtypes.float16 else op.result.dtype
        tiles = [cast(writer, target, tile, x.dtype, wide) for x, tile in zip(op.operands, self.emitter.operands(op))]
        if op.attrs.get("precision") == "tf32" and op.operands[0].dtype is dtypes.float32:
            tiles[:2] = ([writer.pure("r", "and.b32", element, _TF32_BITS) for element in tile] for tile in tiles[:2])
        (a, b, _), total = self.by_index(tiles), tiles[2]
        opcode, kind = "mad.lo.s32" if wide.integral else f"fma.rn.{type_name(wide)}", kind_of(wide)
        starts = [self.starts(index) for index in self.indices[2]]
        for k in span(axis_bits(op.operands[0].shape, -1)):
            sums = zip(starts, total)
            total = [
                writer.compute(kind, opcode, a[row + k], b[column + k * self.columns], s) for (row, column), s in sums
            ]
        return cast(writer, target, total, wide, op.result.dtype)


def dot(emitter: Emitter, op: Op) -> list[Tile]:
    product = _Dot(emitter, op)
    return [product.on_tensor_cores() if uses_tensor_cores(op) else product.by_multiply_adds()]


LOWERINGS = {"dot": dot}
