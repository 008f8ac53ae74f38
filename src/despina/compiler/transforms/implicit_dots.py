"""Finds matrix products that are written as a sum over a broadcast product.

    sum(a[:, :, None] * b[None, :, :], 1)        becomes        dot(a, b)

As written, each thread would compute whole rows of both operands for itself, or exchange partial sums. Triton
makes it a dot in TF32. Here it is one only if TF32 holds both operands exactly, as when they were widened from 16 bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.notes import Notes
from despina.compiler.transforms.combine import summed_product
from despina.core import dtypes
from despina.ir import REARRANGEMENTS, Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, produced_by

# Below this along any axis, staging the operands in shared memory costs more than it saves.
_MIN_EXTENT = 16
# The low bits of an FP32 that TF32 lacks.
_DROPPED_BITS = 13


def find_implicit_dots(function: Function, notes: Notes) -> Function:
    found = {op: factors for op in function.body.walk() if op.name == "reduce" and (factors := _factors(op))}
    for op in found:
        notes.add("chosen", "this sum of products runs as a dot", op)
    return _DotMaker(function, found).run(function) if found else function


def _factors(reduce: Op) -> tuple[Value, Value] | None:
    """The tile that is repeated along the result's columns, and the one that is repeated along its rows."""
    product = summed_product(reduce)
    if product is None:
        return None
    shape = product.result.shape
    if product.result.dtype is not dtypes.float32 or len(shape) != 3 or min(shape) < _MIN_EXTENT:
        return None
    repeats = [produced_by(operand, "broadcast") for operand in product.operands]
    by_shape = {repeat.operands[0].shape: repeat.operands[0] for repeat in repeats if repeat}
    rows, columns = (axis for axis in range(3) if axis != reduce.attrs["axis"])
    a, b = (by_shape.get((*shape[:axis], 1, *shape[axis + 1 :])) for axis in (columns, rows))
    return (a, b) if a is not None and b is not None else None


def _fits_tf32(tile: Value) -> bool:
    """It has FP32's exponent and FP16's mantissa."""
    op = tile.op
    if op is not None and op.name in (*REARRANGEMENTS, "join", "select"):
        return all(map(_fits_tf32, op.operands[op.name == "select" :]))
    if op is not None and op.name == "lookup":
        return not any(entry % 2**_DROPPED_BITS for entry in op.attrs["table"])
    if op is not None and op.name == "cast":
        source = op.operands[0].dtype
        return source.bits <= (16 if source.kind == "float" else 8)
    return constant_of(tile) == 0


class _DotMaker(Rewriter):
    def __init__(self, function: Function, found: dict[Op, tuple[Value, Value]]) -> None:
        super().__init__(self.builder_like(function))
        self.found = found

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.found:
            return self.copy(op)
        builder, depth = self.builder, op.attrs["axis"]
        rows, columns = (axis for axis in range(3) if axis != depth)
        a, b = self.all_new(self.found[op])
        factors = self._matrix(a, rows, depth), self._matrix(b, depth, columns)
        start = builder.const(-0.0, *op.result.type)
        precision = "tf32" if all(map(_fits_tf32, self.found[op])) else None
        return [builder.emit("dot", *factors, start, precision=precision)]

    def _matrix(self, tile: Value, down: int, across: int) -> Value:
        flat = self.builder.reshape(tile, tuple(tile.shape[axis] for axis in sorted((down, across))))
        return flat if down < across else self.builder.emit("permute", flat, order=(1, 0))
