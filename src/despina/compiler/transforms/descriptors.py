"""Expands tensor-descriptor accesses into pointers and masks, for those that TMA does not take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from despina.core import dtypes
from despina.ir import Builder, Function, Op, Value
from despina.ir.rewrite import Rewriter
from despina.ir.table import pointee


class DescriptorAccess(NamedTuple):
    base: Value
    extents: tuple[Value, ...]
    strides: tuple[Value, ...]
    starts: tuple[Value, ...]

    @staticmethod
    def of(operands: tuple[Value, ...], rank: int) -> DescriptorAccess:
        return DescriptorAccess(operands[0], *(operands[1 + part * rank : 1 + (part + 1) * rank] for part in range(3)))


def expand_descriptors(function: Function, chosen: set[Op] | None = None) -> Function:
    """Expands the `chosen` accesses, or all."""
    if chosen is None:
        chosen = {op for op in function.body.walk() if op.name in ("descriptor_load", "descriptor_store")}
    return _Expander(function, chosen).run(function) if chosen else function


class _Expander(Rewriter):
    def __init__(self, function: Function, chosen: set[Op]) -> None:
        super().__init__(self.builder_like(function))
        self.chosen = chosen

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.chosen:
            return self.copy(op)
        return expand_access(self.builder, op, self.all_new(op.operands))


def expand_access(builder: Builder, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
    """The load or the store that does the work of `op` on these operands."""
    shape = op.attrs["shape"]
    window = DescriptorAccess.of(operands, len(shape))
    element = pointee(window.base.dtype)

    def aligned(value: Value, divisor: int) -> Value:
        return builder.emit("hint", value, kind="multiple_of", values=(divisor,))

    pointers, mask = builder.broadcast(aligned(window.base, 16), shape), builder.const(True, dtypes.int1, shape)
    for axis, size in enumerate(shape):
        along = tuple(size if other == axis else 1 for other in range(len(shape)))
        start, stride = window.starts[axis], aligned(window.strides[axis], 16 // element.bytes)
        if axis == len(shape) - 1:
            start, stride = aligned(start, 16 // element.bytes), builder.const(1, dtypes.int64)
        steps = builder.reshape(builder.emit("iota", size=size), along)
        index = builder.emit("add", builder.broadcast(start, along), steps)
        wide = builder.cast(index, dtypes.int64, implicit=True)
        offsets = builder.emit("mul", wide, builder.broadcast(stride, along))
        pointers = builder.emit("addptr", pointers, builder.broadcast(offsets, shape))
        below = builder.emit("cmp", index, builder.broadcast(window.extents[axis], along), relation="lt")
        inside = builder.emit("and", below, builder.emit("cmp", index, builder.const(0, *index.type), relation="ge"))
        mask = builder.emit("and", mask, builder.broadcast(inside, shape))
    if op.name == "descriptor_store":
        return builder.create("store", (pointers, operands[-1], mask))
    fill = builder.const(math.nan if op.attrs.get("nan_fill") else 0, element, shape)
    return builder.create("load", (pointers, mask, fill))
