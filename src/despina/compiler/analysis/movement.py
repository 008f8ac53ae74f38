"""Operations that only rearrange a tile, seen as maps between index bits."""

from __future__ import annotations

from despina.ir import Op, Value
from despina.ir.rewrite import produced_by
from despina.layout.bits import Bits, all_bits, apply, broadcast_embedding, permute_embedding


def embedding_of(op: Op) -> Bits:
    """The bit of the result that each bit of the operand becomes."""
    source = op.operands[0]
    if op.name == "broadcast":
        return broadcast_embedding(source.shape, op.result.shape)
    if op.name == "permute":
        return permute_embedding(op.result.shape, op.attrs["order"])
    return all_bits(source.type.size)


def rearranged_source(value: Value) -> tuple[Value, Bits]:
    """Looks back through transposes and reshapes, and returns the tile behind them with its embedding."""
    embedding = all_bits(value.type.size)
    while (op := produced_by(value, "reshape", "permute")) and op.operands[0].shape:
        value, embedding = op.operands[0], tuple(apply(embedding, bit) for bit in embedding_of(op))
    return value, embedding
