"""How one element of a tile is held.

Booleans are predicates, and 32- and 64-bit values are whole registers. A narrower value is a *slot* of a 32-bit word,
whose other slots may hold its neighbours or anything at all. Data that is loaded, converted and stored in pairs or
fours is thus never taken apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from despina.compiler.ptx.writer import Extraction, Writer
from despina.core.dtypes import DType
from despina.core.floats import float_bits
from despina.core.integers import cdiv

# A register, or (word, slot). Which of them follows from a dtype that the type checker cannot see.
Element = Any
Tile = list[Element]
_IDENTITY = 0x3210
_REPEATED_HALVES = (0x1010, 0x3232)


def kind_of(dtype: DType) -> str:
    return "p" if dtype.bits == 1 else "d" if dtype.bits == 64 else "r"


def is_narrow(dtype: DType) -> bool:
    return 1 < dtype.bits < 32


def constant(writer: Writer, value: float, dtype: DType) -> Element:
    bits = float_bits(value, dtype) if dtype.kind == "float" else int(value) & (1 << dtype.bits) - 1
    if is_narrow(dtype):
        return writer.constant("r", bits * (0x01010101 if dtype.bits == 8 else 0x00010001)), 0
    return writer.constant(kind_of(dtype), bits)


def _gather_bytes(writer: Writer, sources: Sequence[tuple[str, int]]) -> str:
    """A word that starts with these (word, byte)s."""
    words = list(dict.fromkeys(word for word, _ in sources))
    if all(word in writer.constants for word in words):
        values = [writer.constants[word] >> 8 * byte & 0xFF for word, byte in sources]
        return writer.constant("r", int.from_bytes(bytes(values * 4)[:4], "little"))
    if len(words) > 2:
        low, high = _gather_bytes(writer, sources[:2]), _gather_bytes(writer, sources[2:])
        return writer.pure("r", "prmt.b32", low, high, 0x5410)
    selector = sum((4 * words.index(word) + byte) << 4 * place for place, (word, byte) in enumerate(sources))
    if selector == _IDENTITY & (1 << 4 * len(sources)) - 1:
        return words[0]
    if selector in _REPEATED_HALVES:
        # ptxas folds this form, and not a `prmt`, into the operand of a packed instruction.
        repeated = half(writer, (words[0], _REPEATED_HALVES.index(selector)))
        return join_halves(writer, repeated, repeated)
    return writer.pure("r", "prmt.b32", words[0], words[-1], hex(selector))


def pack(writer: Writer, tile: Sequence[Element], dtype: DType) -> list[str]:
    """The registers that hold the elements side by side. Narrow ones start at the low end of the first word."""
    if not is_narrow(dtype):
        return list(tile)
    size = dtype.bytes
    sources = [(word, slot * size + byte) for word, slot in tile for byte in range(size)]
    return [_gather_bytes(writer, sources[start : start + 4]) for start in range(0, len(sources), 4)]


def unpack(words: Sequence[str], dtype: DType, count: int) -> Tile:
    if not is_narrow(dtype):
        return list(words)
    slots = range(32 // dtype.bits)
    return [(word, slot) for word in words for slot in slots][:count]


def word_count(dtype: DType, count: int) -> int:
    return cdiv(count * dtype.bits, 32) if is_narrow(dtype) else count


def fresh_words(writer: Writer, dtype: DType, count: int) -> list[str]:
    return [writer.fresh(kind_of(dtype)) for _ in range(word_count(dtype, count))]


def extend(writer: Writer, element: Element, dtype: DType) -> str:
    """A whole register with an element's value as an integer, or with its bits if it is a float."""
    if dtype.bits == 1:
        return writer.pure("r", "selp.b32", 1, 0, element)
    if not is_narrow(dtype):
        return element
    word, slot = element
    if word in writer.constants:
        bits = writer.constants[word] >> slot * dtype.bits
        return writer.constant("r", dtype.wrap(bits))
    whole = writer.pure("r", f"bfe.{'s' if dtype.kind == 'int' else 'u'}32", word, slot * dtype.bits, dtype.bits)
    writer.extracted[whole] = Extraction(word, slot * dtype.bits, dtype.bits)
    return whole


def truncate(writer: Writer, register: str, dtype: DType) -> Element:
    """The inverse of `extend`."""
    if dtype.bits == 1:
        return writer.pure("p", "setp.ne.b32", register, 0)
    if not is_narrow(dtype):
        return register
    # What was shifted down only to be narrowed is still in its slot of the word, beside its neighbours.
    word, offset, width = writer.extracted.get(register, (register, 0, 32))
    return (word, offset // dtype.bits) if offset % dtype.bits == 0 and width >= dtype.bits else (register, 0)


def half(writer: Writer, element: Element) -> str:
    """A 16-bit slot as a 16-bit register, which a few instructions insist on."""
    word, slot = element
    return writer.pure_text("hh", "mov.b32 {{{0}, {1}}}, {2};", word)[slot]


def join_halves(writer: Writer, low: str, high: str) -> str:
    return writer.pure_text("r", "mov.b32 {0}, {{{1}, {2}}};", low, high)[0]


def select(writer: Writer, condition: str, chosen: Element, other: Element, dtype: DType) -> Element:
    if chosen == other or condition in writer.constants:
        return chosen if writer.constants.get(condition) else other
    if dtype.bits == 1:
        sides = both(writer, condition, chosen), both(writer, writer.pure("p", "not.pred", condition), other)
        return writer.pure("p", "or.pred", *sides)
    if not is_narrow(dtype):
        return writer.pure(kind_of(dtype), f"selp.b{dtype.bits}", chosen, other, condition)
    chosen, other = _beside(writer, chosen, other, dtype), _beside(writer, other, chosen, dtype)
    if chosen[1] != other[1]:
        chosen, other = ((pack(writer, [element], dtype)[0], 0) for element in (chosen, other))
    return writer.pure("r", "selp.b32", chosen[0], other[0], condition), chosen[1]


def _beside(writer: Writer, element: Element, other: Element, dtype: DType) -> Element:
    """A constant that fills its word is in every slot, and so in the other's."""
    (word, slot), bits = element, writer.constants.get(element[0])
    if bits is None or other[0] in writer.constants:
        return element
    own, wanted = (bits >> at * dtype.bits & (1 << dtype.bits) - 1 for at in (slot, other[1]))
    return (word, other[1]) if own == wanted else element


def both(writer: Writer, left: str, right: str | None) -> str:
    if right is None or writer.constants.get(right) == 1 or writer.constants.get(left) == 0:
        return left
    return right if left in writer.constants else writer.pure("p", "and.pred", left, right)


def shuffle(writer: Writer, mode: str, tile: Sequence[Element], dtype: DType, lane: str | int) -> Tile:
    """Each element as another lane holds it."""

    def moved(word: str) -> str:
        if word[1] == "d":
            low, high = map(moved, writer.pure_text("rr", "mov.b64 {{{0}, {1}}}, {2};", word))
            return writer.pure_text("d", "mov.b64 {0}, {{{1}, {2}}};", low, high)[0]
        return writer.compute("r", f"shfl.sync.{mode}.b32", word, lane, 0 if mode == "up" else 31, -1)

    if dtype.bits == 1:
        return [truncate(writer, moved(extend(writer, element, dtype)), dtype) for element in tile]
    return unpack([moved(word) for word in pack(writer, tile, dtype)], dtype, len(tile))
