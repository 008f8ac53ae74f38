"""Finds a place in shared memory for the operands of dots that read them there: `async_dot` and `fma_dot`.

Both operands of tcgen05 lie in shared memory, and so do wgmma's, but for a computed A. A tile that is already in a
ring is read there, if the instruction can address it; any other is staged, once, in the block that defines it.
"""

from __future__ import annotations

from collections import defaultdict

from despina.compiler.analysis.axis_info import Facts
from despina.compiler.analysis.movement import rearranged_source
from despina.compiler.schedule.context import Context, describe
from despina.compiler.schedule.layouts.vectorization import pattern_of
from despina.compiler.schedule.mma.dots import is_asynchronous, uses_tensor_cores
from despina.core import dtypes
from despina.ir import Block, Function, Op, Type, Value
from despina.ir.rewrite import blocks_of, produced_by
from despina.ir.scheduled import SharedOperand, TileBuffer
from despina.layout.bits import Bits
from despina.layout.fragments import MMA_K_BYTES
from despina.layout.shared import panelled, swizzle_bytes


def bind_shared_operands(function: Function, context: Context) -> None:
    dots = [op for op in function.body.walk() if op.name == "dot"]
    dots = [op for op in dots if is_asynchronous(op, context) or not uses_tensor_cores(op)]
    if dots:
        binder = _Binder(function, context)
        for dot in dots:
            (binder.bind_asynchronous if uses_tensor_cores(dot) else binder.bind_multiply_adds)(dot)
        for block in blocks_of(function.body):
            block.ops = [placed for op in block.ops for placed in (*binder.before[op], op)]


def _addressable(buffer: TileBuffer, embedding: Bits, operand: Value, k_axis: int) -> SharedOperand | None:
    """Only 16-bit operands may be contiguous along M or N."""
    layout, element_bytes = buffer.layout.moved(embedding), operand.dtype.bytes
    for axis in (k_axis, 1 - k_axis)[: 2 if element_bytes == 2 else 1]:
        swizzled = swizzle_bytes(operand.shape, axis, element_bytes) >= MMA_K_BYTES
        if swizzled and layout == panelled(operand.shape, axis, element_bytes):
            return SharedOperand(buffer, layout, axis == k_axis)
    return None


class _Binder:
    def __init__(self, function: Function, context: Context) -> None:
        self.facts = Facts(function, context.guard)
        self.takes_registers = context.target.has("wgmma")
        self.home: dict[Op | Value, Block] = {}
        for block in blocks_of(function.body):
            self.home.update(dict.fromkeys((*block.args, *block.ops), block))
        self.owner = {region: op for op in function.body.walk() for region in op.regions}
        self.before: defaultdict[Op, list[Op]] = defaultdict(list)
        self.staged: dict[Value, list[TileBuffer]] = {}

    def bind_multiply_adds(self, dot: Op) -> None:
        """Each thread needs whole rows and columns, which it reads a few at a time and does not keep."""
        attrs, slots = dict(dot.attrs), []
        for name, operand in zip("ab", dot.operands):
            source, embedding = rearranged_source(operand)
            if read := produced_by(source, "shared_load"):
                buffer, slot = read.attrs["buffer"], read.operands[0]
            else:
                fresh = TileBuffer(describe(source.op or dot, "dot operand"), source.type, self._natural_axis(source))
                buffer, slot = next(iter(self.staged.get(source, ())), fresh), self._slot_zero(dot)
                self._write(dot, source, buffer)
            attrs[name] = SharedOperand(buffer, buffer.layout.moved(embedding), True)
            slots.append(slot)
        dot.name, dot.operands, dot.attrs = "fma_dot", (dot.operands[2], *slots), attrs

    def bind_asynchronous(self, dot: Op) -> None:
        a, b, total, *scales = dot.operands
        attrs, places = {}, []
        for name, operand, k_axis in (("a", a, 1), ("b", b, 0)):
            source, embedding = rearranged_source(operand)
            read = produced_by(source, "shared_load")
            if read and (shared := _addressable(read.attrs["buffer"], embedding, operand, k_axis)):
                places.append(read.operands[0])
            elif name == "a" and self.takes_registers and not self._worth_staging(source, dot):
                places.append(a)
                continue
            else:
                shared = self._stage(dot, operand, k_axis)
                places.append(self._slot_zero(dot))
            shared.buffer.feeds_tensor_cores = True
            attrs[name] = shared
        dot.name, dot.operands, dot.attrs = "async_dot", (total, *places, *scales), attrs

    def _worth_staging(self, source: Value, dot: Op) -> bool:
        """A tile from outside the dot's loop would otherwise hold registers throughout it."""
        return produced_by(source, "load") is not None or self.home[source.op or source] is not self.home[dot]

    def _slot_zero(self, dot: Op) -> Value:
        zero = Op("const", (), {"value": 0, "dtype": dtypes.int32}, (), [Type(dtypes.int32)], dot.location)
        self.before[dot].append(zero)
        return zero.result

    def _stage(self, dot: Op, operand: Value, k_axis: int) -> SharedOperand:
        source, embedding = rearranged_source(operand)
        what = "expanded operand" if "expanded" in dot.attrs and not produced_by(source, "load") else "dot operand"
        owner, axes = describe(source.op or dot, what), (self._natural_axis(source), *range(len(source.shape)))
        for buffer in (*self.staged.get(source, ()), *(TileBuffer(owner, source.type, axis) for axis in axes)):
            if shared := _addressable(buffer, embedding, operand, k_axis):
                break
        else:
            source, buffer = operand, TileBuffer(owner, operand.type, k_axis)
            shared = SharedOperand(buffer, buffer.layout, True)
        self._write(dot, source, buffer)
        return shared

    def _natural_axis(self, source: Value) -> int:
        """Staging is fastest along the axis that the tile is contiguous on in memory, or was computed along."""
        load = produced_by(source, "load")
        return pattern_of(load, self.facts).axis if load else len(source.shape) - 1

    def _write(self, dot: Op, source: Value, buffer: TileBuffer) -> None:
        if buffer not in self.staged.setdefault(source, []):
            self.staged[source].append(buffer)
            user = dot
            while self.home[user] is not self.home[source.op or source]:
                user = self.owner[self.home[user]]
            self.before[user].append(Op("shared_store", (source,), {"buffer": buffer}, (), (), dot.location))
