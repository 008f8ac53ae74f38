"""The global addresses of an access, from its symbolic form.

Each is a 64-bit base that the thread computes once, plus a multiple of a stride that all threads share, plus an
immediate. A tile of pointers therefore costs a couple of registers, whatever its size.
"""

from __future__ import annotations

from despina.compiler.analysis.addresses import Address
from despina.compiler.analysis.linear_forms import Atom, Polynomial, Scalar, Wrapped
from despina.compiler.ptx import integers
from despina.compiler.ptx.elements import Tile, extend
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.writer import Writer, at
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import Op, Value
from despina.ir.table import pointee
from despina.layout.bits import span
from despina.layout.registers import Layout, register_numbers

_IMMEDIATE_LIMIT = 1 << 31


def addresses(emitter: Emitter, op: Op, layout: Layout) -> list[str]:
    """An address operand for each register of `layout`."""
    writer, address = emitter.writer, emitter.layouts.addresses[op]
    size = pointee(op.operands[0].dtype).bytes
    offset = {atom: terms for atom, terms in address.offset.items() if atom not in address.in_int32}
    shared = _terms(emitter, offset.get(None, {}), size)
    # For each register, the terms that differ between registers.
    own: list[list[str]] = [[] for _ in range(layout.per_thread)]

    def include(terms: Tile, atom: Atom) -> None:
        for mine, term in zip(own, _by_register(terms, atom, layout)):
            mine.append(term)

    bases = emitter.tile(address.base.value, layout.pull(address.base.embedding))
    if len(bases) > 1:
        include(bases, address.base)
    else:
        shared += bases
    for atom, polynomial in offset.items():
        if atom is None:
            continue
        inner = layout.pull(atom.embedding)
        if atom.is_iota and (word := _word_stride(emitter, polynomial, size * atom.value.type.size)):
            # One instruction multiplies two words into 64 bits, where a 64-bit stride would take three.
            scale = size * next(iter(polynomial.values()))
            first = integers.multiply_constant(writer, emitter.by_thread(inner.threads), scale)
            shared.append(_wide_product(writer, word, first))
            include([_wide_product(writer, word, writer.constant("r", scale * i)) for i in span(inner.registers)], atom)
            continue
        stride = _sum(writer, _terms(emitter, polynomial, size))
        if atom.is_iota:
            shared.append(_scaled(writer, emitter.by_thread(inner.threads), stride, True))
            include([integers.multiply_constant(writer, stride, index) for index in span(inner.registers)], atom)
        else:
            dtype = atom.value.dtype
            indices = (extend(writer, element, dtype) for element in emitter.tile(atom.value, inner))
            terms = [_scaled(writer, index, stride, dtype.kind == "int") for index in indices]
            if len(terms) > 1:
                include(terms, atom)
            else:
                shared += terms
    if address.in_int32:
        anchors = [
            _scaled(writer, word, writer.constant("d", size), True) for word in _anchors(emitter, address, layout)
        ]
        if len(set(anchors)) == 1:
            shared.append(anchors[0])
        else:
            own = [[*terms, anchor] for terms, anchor in zip(own, anchors)]
    base = _sum(writer, shared)
    return [_operand(writer, integers.add(writer, base, _sum(writer, terms))) for terms in own]


def _by_register(elements: Tile, atom: Atom, layout: Layout) -> Tile:
    """The element of an atom that each register of `layout` follows."""
    held = layout.pull(atom.embedding).push(atom.embedding).registers
    return [elements[number] for number in register_numbers(held, layout.registers)]


def _anchors(emitter: Emitter, address: Address, layout: Layout) -> Tile:
    """For each register, the sum of the terms that are added up in int32."""
    writer, parts = emitter.writer, []
    for atom, polynomial in address.offset.items():
        if atom not in address.in_int32:
            continue
        factor = _word(emitter, polynomial)
        if atom is None:
            parts.append([factor] * layout.per_thread)
        else:
            elements = emitter.tile(atom.value, layout.pull(atom.embedding))
            words = (integers.low_word(writer, extend(writer, element, atom.value.dtype)) for element in elements)
            parts.append(_by_register([integers.multiply(writer, word, factor) for word in words], atom, layout))
    return [_sum(writer, list(terms), "r") for terms in zip(*parts)]


def _word_stride(emitter: Emitter, polynomial: Polynomial, reach: int) -> str | None:
    """The one int32 scalar that a stride is a multiple of, if `reach` times that multiple fits an int32 too."""
    if [len(scalars) for scalars in polynomial] != [1]:
        return None
    (((scalar,), factor),) = polynomial.items()
    register, dtype = _scalar(emitter, scalar)
    return register if dtype is dtypes.int32 and abs(factor) * reach < _IMMEDIATE_LIMIT else None


def _wide_product(writer: Writer, left: str, right: str) -> str:
    if writer.constants.get(right) == 0:
        return writer.constant("d", 0)
    return writer.pure("d", "mul.wide.s32", left, right)


def _terms(emitter: Emitter, polynomial: Polynomial, size: int) -> list[str]:
    writer, terms = emitter.writer, []
    for scalars, factor in polynomial.items():
        term = writer.constant("d", factor * size)
        factors = [_scalar(emitter, scalar) for scalar in scalars]
        if [dtype for _, dtype in factors] == [dtypes.int32] * 2 and not any(writer.varies(r) for r, _ in factors):
            factors = [(_wide_product(writer, factors[0][0], factors[1][0]), dtypes.int64)]
        for register, dtype in sorted(factors, key=lambda entry: writer.varies(entry[0])):
            term = _scaled(writer, register, term, dtype.kind == "int")
        terms.append(term)
    return terms


def _scalar(emitter: Emitter, scalar: Scalar) -> tuple[str, DType]:
    writer = emitter.writer
    if isinstance(scalar, Value):
        return extend(writer, emitter.scalar(scalar), scalar.dtype), scalar.dtype
    assert isinstance(scalar, Wrapped)
    return _word(emitter, dict(scalar.terms)), scalar.dtype


def _word(emitter: Emitter, polynomial: Polynomial) -> str:
    """Its value in int32 arithmetic."""
    writer, terms = emitter.writer, []
    for product, factor in polynomial.items():
        term = writer.constant("r", factor)
        for register in sorted((_scalar(emitter, inner)[0] for inner in product), key=writer.varies):
            term = integers.multiply(writer, integers.low_word(writer, register), term)
        terms.append(term)
    return _sum(writer, terms, "r")


def _scaled(writer: Writer, index: str, stride: str, is_signed: bool) -> str:
    number = writer.constants.get(stride, _IMMEDIATE_LIMIT)
    if index[1] == "r" and index not in writer.constants and number < _IMMEDIATE_LIMIT:
        return writer.pure("d", f"mul.wide.{'s' if is_signed else 'u'}32", index, number)
    return integers.multiply(writer, integers.widen(writer, index, is_signed), stride)


def _sum(writer: Writer, terms: list[str], kind: str = "d") -> str:
    """Terms that the loop does not change come first, so that their sum leaves it."""
    total = writer.constant(kind, 0)
    for term in sorted(terms, key=writer.varies):
        total = integers.add(writer, total, term)
    return total


def _operand(writer: Writer, address: str) -> str:
    register, number = writer.displaced.get(address, (address, 0))
    return at(register, number) if abs(number) < _IMMEDIATE_LIMIT else at(address)
