"""Atomic operations on global memory. The scheduler has already placed the barriers that their order needs."""

from __future__ import annotations

from despina.compiler.ptx.casts import type_name
from despina.compiler.ptx.elements import Tile, constant, half, join_halves, kind_of
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.global_memory import Vectors
from despina.compiler.ptx.shared_memory import vector_operand
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import Op


def _ordering(op: Op) -> str:
    return f"{op.attrs['order']}.{op.attrs['scope']}.global"


def _perform(emitter: Emitter, opcode: str, address: str, guard: str, halves: bool, *operands: list[str]) -> list[str]:
    """Gives the old values, or zero where the guard is false. With `halves`, each operand is one 16-bit element."""
    writer = emitter.writer
    if halves:
        operands = tuple([half(writer, (words[0], 0))] for words in operands)
    old = [writer.fresh(word[1]) for word in operands[0]]
    for register in old:
        writer.move(register, 0)
    writer.statement(opcode, vector_operand(old), address, *map(vector_operand, operands), guard=guard)
    return [join_halves(writer, old[0], old[0])] if halves else old


def _float_suffix(dtype: DType, size: int) -> str:
    """The type of an atomic addition of `size` bytes (PTX ISA 9.7.13.5)."""
    vector = f"v{size // 4}." if size > 4 and dtype.bits < 64 else ""
    if dtype.bits > 16:
        return vector + type_name(dtype)
    return f"noftz.{vector}{type_name(dtype)}{'x2' if size > 2 else ''}"


def atomic(emitter: Emitter, op: Op) -> list[Tile]:
    kind, dtype, target = op.attrs["kind"], op.result.dtype, emitter.target
    adds_floats = kind == "add" and dtype.kind == "float"
    if adds_floats and dtype is dtypes.bfloat16 and not target.has("bf16"):
        return _add_by_exchange(emitter, op)
    widest = 16 if target.has("vector_atomics") and dtype.bits < 64 else 4
    vectors = Vectors.of(emitter, op, max(1, widest // dtype.bytes) if adds_floats else 1)
    size = vectors.width * dtype.bytes
    if adds_floats:
        suffix = _float_suffix(dtype, size)
    else:
        suffix = type_name(dtype) if kind in ("min", "max") else f"{'u' if kind == 'add' else 'b'}{dtype.bits}"
    # `red` does not wait for the old value, but cannot acquire or exchange (PTX ISA 9.7.13.6).
    forgets = op.result not in emitter.users and kind != "exch" and op.attrs["order"] in ("relaxed", "release")
    old = []
    for (address, guard), words in zip(vectors.places(owners_only=True), vectors.words(op.operands[1])):
        if forgets:
            data = half(emitter.writer, (words[0], 0)) if size == 2 else vector_operand(words)
            emitter.writer.statement(f"red.{_ordering(op)}.{kind}.{suffix}", address, data, guard=guard)
        else:
            old.append(_perform(emitter, f"atom.{_ordering(op)}.{kind}.{suffix}", address, guard, size == 2, words))
    return [] if forgets else [vectors.result(old)]


def cas(emitter: Emitter, op: Op) -> list[Tile]:
    vectors, bits = Vectors.of(emitter, op, 1), op.result.dtype.bits
    opcode = f"atom.{_ordering(op)}.cas.b{bits}"
    instructions = zip(vectors.places(owners_only=True), vectors.words(op.operands[1]), vectors.words(op.operands[2]))
    old = [_perform(emitter, opcode, *place, bits == 16, expected, data) for place, expected, data in instructions]
    return [vectors.result(old)]


def _add_by_exchange(emitter: Emitter, op: Op) -> list[Tile]:
    """Where there is no BF16 addition in memory, retries a compare-and-swap until nobody came between."""
    writer, vectors, dtype = emitter.writer, Vectors.of(emitter, op, 1), op.result.dtype
    one, old = constant(writer, 1.0, dtype)[0], []
    for (address, guard), (word,) in zip(vectors.places(owners_only=True), vectors.words(op.operands[1])):
        seen, expected, retry, done = writer.fresh("h"), writer.fresh("h"), writer.label("retry"), writer.label("added")
        addend, factor = half(writer, (word, 0)), half(writer, (one, 0))
        writer.move(seen, 0)
        writer.statement("bra", done, guard=writer.pure("p", "not.pred", guard))
        writer.line(f"{retry}:")
        writer.move(expected, seen)
        total = writer.compute("h", "fma.rn.bf16", addend, factor, expected)
        writer.statement(f"atom.{_ordering(op)}.cas.b16", seen, address, expected, total)
        writer.statement("bra", retry, guard=writer.compute("p", "setp.ne.b16", seen, expected))
        writer.line(f"{done}:")
        old.append([writer.compute(kind_of(dtype), "cvt.u32.u16", seen)])
    return [vectors.result(old)]


LOWERINGS = {"atomic": atomic, "cas": cas}
