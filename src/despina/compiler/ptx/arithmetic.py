"""Elementwise operations. Floating-point ones always name their rounding, so that ptxas cannot fuse them."""

from __future__ import annotations

from despina.compiler.ptx import integers
from despina.compiler.ptx.casts import cast, type_name
from despina.compiler.ptx.elements import (
    Element,
    Tile,
    both,
    constant,
    extend,
    is_narrow,
    kind_of,
    pack,
    select,
    truncate,
    unpack,
)
from despina.compiler.ptx.halves import half_arithmetic
from despina.compiler.ptx.small_integers import lookup, small_int_to_float
from despina.compiler.ptx.writer import Writer
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.targets import Target
from despina.ir import Op
from despina.ir.table import pointee

_ROUNDED = ("add", "sub", "mul", "fma")
_BITWISE = ("and", "or", "xor")
# The truth tables of (a & b) | c and (a & b) ^ c (PTX ISA 9.7.8.6).
_AFTER_MASK = {"or": "0xea", "xor": "0x6a"}


def elementwise(writer: Writer, target: Target, op: Op, tiles: list[Tile]) -> Tile:
    name, dtype = op.name, op.operands[-1].dtype
    if name == "bitcast":
        return tiles[0]
    if name == "cast":
        return cast(writer, target, tiles[0], dtype, op.result.dtype, op.attrs.get("rounding", "rn"))
    if name == "small_int_to_float":
        return small_int_to_float(writer, target, op, tiles)
    if name == "lookup":
        return lookup(writer, op, tiles[0])
    if name == "select":
        return [select(writer, condition, chosen, other, dtype) for condition, chosen, other in zip(*tiles)]
    if name == "cmp":
        return compare(writer, target, op.attrs["relation"], tiles, dtype)
    if name == "addptr":
        size, is_signed = pointee(op.result.dtype).bytes, dtype.kind == "int"
        offsets = (integers.widen(writer, extend(writer, offset, dtype), is_signed) for offset in tiles[1])
        return [integers.add(writer, p, integers.multiply_constant(writer, o, size)) for p, o in zip(tiles[0], offsets)]
    if dtype.kind == "bool":
        return [both(writer, a, b) if name == "and" else writer.pure("p", f"{name}.pred", a, b) for a, b in zip(*tiles)]
    if dtype.kind != "float":
        return integer_arithmetic(writer, name, tiles, dtype, op.attrs.get("function", ""))
    if dtype.bits == 16:
        words = zip(*(pack(writer, tile, dtype) for tile in tiles))
        keeps_nan = op.attrs.get("propagate_nan", False)
        pairs = [half_arithmetic(writer, target, name, dtype, *operands, propagate_nan=keeps_nan) for operands in words]
        return unpack(pairs, dtype, len(tiles[0]))
    return _float(writer, op, tiles, dtype)


def compare(writer: Writer, target: Target, relation: str, tiles: list[Tile], dtype: DType) -> Tile:
    if dtype.kind == "float":
        wide = dtypes.float64 if dtype.bits == 64 else dtypes.float32
        tiles, dtype = [cast(writer, target, tile, dtype, wide) for tile in tiles], wide
        relation = "neu" if relation == "ne" else relation
    elif relation in ("eq", "ne") and is_narrow(dtype) and all(word in writer.constants for word, _ in tiles[1]):
        return [_equals_in_place(writer, relation, ours, constant, dtype) for ours, constant in zip(*tiles)]
    opcode = f"setp.{relation}.{type_name(dtype)}"

    def one(left: str, right: str) -> str:
        known = integers.known_order(writer, relation, left, right) if dtype.integral else None
        return writer.pure("p", opcode, left, right) if known is None else writer.constant("p", known)

    return [one(extend(writer, a, dtype), extend(writer, b, dtype)) for a, b in zip(*tiles)]


def _equals_in_place(writer: Writer, relation: str, element: Element, number: Element, dtype: DType) -> str:
    """Compares a slot with a constant without moving it. Against zero that is one instruction, with its mask."""
    (word, slot), ones = element, (1 << dtype.bits) - 1
    shift, kept = slot * dtype.bits, ones << slot * dtype.bits
    if word in writer.masked:
        word, kept = writer.masked[word][0], kept & writer.constants[writer.masked[word][1]]
    wanted = (writer.constants[extend(writer, number, dtype)] & ones) << shift
    return writer.pure("p", f"setp.{relation}.b32", integers.mask(writer, word, kept), writer.constant("r", wanted))


def integer_arithmetic(writer: Writer, name: str, tiles: list[Tile], dtype: DType, function: str = "") -> Tile:
    kind, width, is_signed = kind_of(dtype), max(32, dtype.bits), dtype.kind == "int"
    if name == "and" and is_narrow(dtype) and len(set(tiles[1])) == 1 and tiles[1][0][0] in writer.constants:
        # Each word is masked where it lies, so that a conversion can still tell where each field came from.
        kept = writer.constants[pack(writer, tiles[1][:1] * (32 // dtype.bits), dtype)[0]]
        return [(integers.mask(writer, word, kept), slot) for word, slot in tiles[0]]
    if name in _BITWISE:
        words = zip(*(pack(writer, tile, dtype) for tile in tiles))
        return unpack([_bitwise(writer, name, kind, a, b) for a, b in words], dtype, len(tiles[0]))

    if is_narrow(dtype) and (name == "shl" or (name == "shr" and not is_signed)):
        counts = {writer.constants.get(extend(writer, count, dtype)) for count in dict.fromkeys(tiles[1])}
        if len(counts) == 1 and (count := counts.pop()) is not None and count < dtype.bits:
            return _shift_packed(writer, name, tiles[0], count, dtype)

    if dtype.bits == 16 and name == "add" and all(word in writer.constants for word, _ in tiles[1]):
        # Each is added to in its own slot, which no carry reaches since nothing is added below it.
        pairs = zip(tiles[0], (writer.constants[extend(writer, step, dtype)] for step in tiles[1]))
        return [(integers.add_constant(writer, word, step << 16 * slot), slot) for (word, slot), step in pairs]

    def one(first: str, second: str = "") -> str:
        if name == "sub" and second in writer.constants:
            return integers.add_constant(writer, first, -writer.constants[second])
        if name in ("add", "mul"):
            return (integers.add if name == "add" else integers.multiply)(writer, first, second)
        if name in ("div", "rem"):
            return (integers.divide if name == "div" else integers.remainder)(writer, first, second, is_signed)
        if name == "mulhi" and width == 32 and not is_signed:
            return integers.halves_of_product(writer, first, second)[1]
        if name == "shr" and width == 32:
            return integers.shift_right(writer, first, second, is_signed)
        if name == "shl" and width == 32 and writer.constants.get(second, 32) < 31:
            return integers.multiply_constant(writer, first, 1 << writer.constants[second])
        if name == "bits" and function != "brev":
            count = writer.pure("r", f"{function}.b{width}", first)
            return integers.widen(writer, count, False) if width == 64 else count
        if name in ("shl", "shr") and width == 64:
            second = integers.low_word(writer, second)
        if name in ("min", "max"):
            # Both elements of a sorted pair ask for the same two results.
            first, second = sorted((first, second))
        opcode = {
            "shl": f"shl.b{width}",
            "bits": f"brev.b{width}",
            "neg": f"neg.s{width}",
            "mulhi": f"mul.hi.{type_name(dtype)}",
        }.get(name, f"{name}.{type_name(dtype)}")
        return writer.pure(kind, opcode, first, second) if second else writer.pure(kind, opcode, first)

    extended = zip(*([extend(writer, element, dtype) for element in tile] for tile in tiles))
    return [truncate(writer, one(*operands), dtype) for operands in extended]


def _bitwise(writer: Writer, name: str, kind: str, first: str, second: str) -> str:
    if first in writer.constants:
        first, second = second, first
    if name in _AFTER_MASK and first in writer.masked and second in writer.constants:
        # An instruction has room for one immediate, so left to itself ptxas makes two of this.
        return writer.pure("r", "lop3.b32", *writer.masked[first], second, _AFTER_MASK[name])
    if name == "and" and kind == "r" and second in writer.constants:
        return integers.mask(writer, first, writer.constants[second])
    for total, part in ((first, second), (second, first)) if name == "xor" else ():
        # This is how a sorting network fetches an element's partner.
        if (parts := writer.xored.get(total)) and part in parts:
            return parts[1] if part == parts[0] else parts[0]
    result = writer.pure(kind, f"{name}.b{64 if kind == 'd' else 32}", first, second)
    if name == "xor":
        writer.xored[result] = first, second
    return result


def _shift_packed(writer: Writer, name: str, tile: Tile, count: int, dtype: DType) -> Tile:
    """Shifts whole words, and clears the bits that crossed from one element into the next."""
    ones = (1 << dtype.bits) - 1
    kept = writer.constants[constant(writer, ones << count if name == "shl" else ones >> count, dtype)[0]]

    def shifted(word: str) -> str:
        if name == "shl":
            return writer.pure("r", "shl.b32", word, count)
        return integers.shift_right(writer, word, writer.constant("r", count), False)

    return [(integers.mask(writer, shifted(word), kept), slot) for word, slot in tile]


def _float(writer: Writer, op: Op, tiles: list[Tile], dtype: DType) -> Tile:
    name, attrs, kind, suffix = op.name, op.attrs, kind_of(dtype), type_name(dtype)
    if name in _ROUNDED:
        name += "." + attrs.get("rounding", "rn")
    elif name == "fdiv":
        name = "div." + attrs["mode"]
    elif name == "sqrt":
        name += ".approx.ftz" if attrs["mode"] == "approx" else "." + attrs["mode"]
    elif name == "approx":
        name = f"{attrs['function']}.approx{'.ftz' if attrs.get('ftz') and attrs['function'] != 'tanh' else ''}"
    elif name == "round":
        name = f"cvt.{attrs['rounding']}i.{suffix}"
    elif attrs.get("propagate_nan") and dtype.bits == 32:
        name += ".NaN"
    results = [writer.pure(kind, f"{name}.{suffix}", *operands) for operands in zip(*tiles)]
    if attrs.get("propagate_nan") and dtype.bits == 64:
        nan = constant(writer, float("nan"), dtype)
        unordered = (writer.pure("p", "setp.nan.f64", a, b) for a, b in zip(*tiles))
        results = [select(writer, either, nan, result, dtype) for either, result in zip(unordered, results)]
    return results
