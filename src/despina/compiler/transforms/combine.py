"""Contracts a product and the sum that uses it, and states each dot in a form that the target can run.

    acc + dot(a, b)     becomes     dot(a, b, acc)
    x * y + z           becomes     fma(x, y, z)

Fusing is decided here and not by ptxas, so that the simulator and the hardware round alike.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.notes import Notes
from despina.core import dtypes
from despina.ir import Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, blocks_of, produced_by, users_of


def combine(function: Function, fp8_dots: set[Op], fuse: bool, notes: Notes) -> Function:
    """`fp8_dots` are those that will run on a unit with FP8 instructions."""
    return _Combiner(function, fp8_dots, fuse, notes).run(function)


def is_fp8(value: Value) -> bool:
    return value.dtype.kind == "float" and value.dtype.bits == 8


def summed_product(reduce: Op) -> Op | None:
    """The multiplication whose elements a reduction adds up, if that is all that it does."""
    product, combiner = produced_by(reduce.operands[0], "mul"), reduce.regions[0]
    steps = [(op.name, op.attrs) for op in combiner.ops]
    if len(reduce.operands) != 1 or steps != [("add", {})] or product is None or product.attrs:
        return None
    (add,) = combiner.ops
    return product if set(add.operands) == set(combiner.args) and combiner.yields == add.results else None


class _Combiner(Rewriter):
    def __init__(self, function: Function, fp8_dots: set[Op], fuse: bool, notes: Notes) -> None:
        super().__init__(self.builder_like(function))
        self.fp8_dots, self.fuse, self.notes = fp8_dots, fuse, notes
        self.users = users_of(function.body)
        self.block_of = {op: block for block in blocks_of(function.body) for op in block.ops}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "dot":
            return [self._dot(op, self.new(op.operands[2]))]
        if op.name == "reduce" and op.operands[0].shape[op.attrs["axis"]] == 1 and op.results[0].shape:
            return [self.builder.reshape(tile, op.results[0].shape) for tile in self.all_new(op.operands)]
        if op.name == "reduce" and self.fuse and self._sums_products(op):
            return self.copy(Op("reduce", op.operands, op.attrs | {"fuses": True}, op.regions, (), op.location))
        if op.name in ("add", "sub") and "rounding" not in op.attrs:
            for side in (1, 0) if produced_by(op.operands[1], "dot") else (0, 1):
                if contracted := self._contract(op, side):
                    return [contracted]
        return self.copy(op)

    def _sums_products(self, reduce: Op) -> bool:
        product = summed_product(reduce)
        if not product or product.result.dtype not in (dtypes.float32, dtypes.float64):
            return False
        return self.users[product.result] == [reduce]

    def _contract(self, op: Op, side: int) -> Value | None:
        product, addend = produced_by(op.operands[side], "mul", "dot"), self.new(op.operands[1 - side])
        if not product or self.block_of[product] is not self.block_of[op]:
            return None
        users = self.users[product.result]
        if product.name == "dot":
            # FP8 tensor cores sum at reduced precision, and a separate addition is how a kernel avoids that.
            exact = (
                len(product.operands) > 3 or not is_fp8(product.operands[0])
            ) and addend.dtype is not dtypes.float16
            folds = op.name == "add" and len(users) == 1 and exact and constant_of(product.operands[2]) == 0
            return self._dot(product, addend) if folds else None
        if not self.fuse or addend.dtype.kind != "float" or "rounding" in product.attrs:
            return None
        # A product that anything else sees must be the same number here, as in `x * s - max(x * s)`.
        if not all(
            isinstance(user, Op) and user.name in ("add", "sub") and len(set(user.operands)) == 2 for user in users
        ):
            return None
        left, right = self.all_new(product.operands)
        if op.name == "sub" and side == 0:
            addend = self.builder.emit("neg", addend)
        elif op.name == "sub":
            right = self.builder.emit("neg", right)
        return self.builder.emit("fma", left, right, addend)

    def _dot(self, op: Op, acc: Value) -> Value:
        builder, (a, b) = self.builder, self.all_new(op.operands[:2])
        if len(op.operands) > 3:
            return builder.emit("dot", a, b, acc, *self.all_new(op.operands[3:]))
        if "expanded" in op.attrs:
            self.notes.add("emulated", f"the block-scaled dot runs as a plain one: {op.attrs['expanded']}", op)
        precision, k_size = op.attrs.get("precision"), a.shape[-1]
        imprecise = op.attrs.get("max_imprecise") if is_fp8(a) else None
        if is_fp8(a) and (reason := self._reason_to_widen(op, k_size, imprecise)):
            self.notes.add("emulated", f"the FP8 dot runs in FP16, which holds its operands exactly: {reason}", op)
            a, b = builder.cast(a, dtypes.float16), builder.cast(b, dtypes.float16)
        elif imprecise is not None and imprecise < 2**30 and constant_of(acc) != 0:
            return builder.emit("add", acc, builder.emit("dot", a, b, builder.const(0, *acc.type)))
        return builder.emit("dot", a, b, acc, precision=precision, expanded=op.attrs.get("expanded"))

    def _reason_to_widen(self, dot: Op, k_size: int, imprecise: int | None) -> str:
        if dot not in self.fp8_dots:
            return "the target has no FP8 matrix instruction for this tile"
        if imprecise is not None and imprecise < k_size:
            return f"max_num_imprecise_acc={imprecise} is less than its depth of {k_size}"
        return "it accumulates in FP16" if dot.result.dtype is dtypes.float16 else ""
