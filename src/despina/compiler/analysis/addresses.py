"""Addresses in symbolic form.

An offset is a sum of tiles, each times a polynomial in scalars: `(top + iota)[:, None] * stride + iota[None, :]` is
`top * stride`, plus the iota on axis 0 times `stride`, plus the iota on axis 1. Whatever has no such form (a
remainder, a loaded index) is an opaque tile. The sum is exact, so it differs from the kernel's own arithmetic only
where a signed offset overflows, which is the one thing that address analysis may assume not to happen.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis.axis_info import Facts
from despina.compiler.analysis.movement import embedding_of
from despina.ir import REARRANGEMENTS, Op, Value, constant_of
from despina.ir.rewrite import produced_by
from despina.layout.bits import Bits, all_bits, apply, axis_bits

# Multiplying sums out can square their length, so longer ones are left as they are.
_MOST_TERMS = 24
_DEEPEST = 48


class Atom(NamedTuple):
    """A tile, with the bit of the whole's index that each of its own bits follows."""

    value: Value
    embedding: Bits

    @property
    def is_iota(self) -> bool:
        return produced_by(self.value, "iota") is not None


# The scalars of a product, in a fixed order, and their constant factor.
Polynomial = dict[tuple[Value, ...], int]
# The scalar part is under None.
Form = dict[Atom | None, Polynomial]


class Address(NamedTuple):
    """`base` is a scalar pointer or an opaque tile of them, and `offset` counts elements."""

    base: Atom
    offset: Form


def added(left: Form, right: Form, sign: int = 1) -> Form:
    total = {atom: dict(polynomial) for atom, polynomial in left.items()}
    for atom, polynomial in right.items():
        terms = total.setdefault(atom, {})
        for product, factor in polynomial.items():
            terms[product] = terms.get(product, 0) + sign * factor
            if not terms[product]:
                del terms[product]
    return {atom: polynomial for atom, polynomial in total.items() if polynomial}


def _length(form: Form) -> int:
    return sum(map(len, form.values()))


def _embedded(atom: Atom, embedding: Bits) -> Atom:
    return Atom(atom.value, tuple(apply(embedding, bit) for bit in atom.embedding))


def moved(form: Form, embedding: Bits) -> Form:
    return {atom and _embedded(atom, embedding): polynomial for atom, polynomial in form.items()}


def _whole(value: Value) -> Atom:
    return Atom(value, all_bits(value.type.size))


def iota_axis(atom: Atom, shape: tuple[int, ...]) -> int | None:
    """The axis that an atom counts along, if it is an iota over exactly one."""
    axes = (axis for axis in range(len(shape)) if axis_bits(shape, axis) == atom.embedding)
    return next(axes, None) if atom.is_iota else None


class Addresses:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._forms: dict[Value, Form] = {}
        self._order: dict[Value, int] = {}

    def address(self, pointers: Value) -> Address:
        embedding, offset = all_bits(pointers.type.size), Form()
        while op := produced_by(pointers, "addptr", "hint", *REARRANGEMENTS):
            if op.name == "addptr":
                offset = added(offset, moved(self.form(op.operands[1]), embedding))
            elif op.name != "hint":
                embedding = tuple(apply(embedding, bit) for bit in embedding_of(op))
            pointers = op.operands[0]
        return Address(Atom(pointers, embedding), offset)

    def form(self, value: Value, depth: int = 0) -> Form:
        if value not in self._forms:
            found = self._decompose(value.op, depth + 1) if value.op and depth < _DEEPEST else None
            self._forms[value] = self._opaque(value) if found is None or _length(found) > _MOST_TERMS else found
        return self._forms[value]

    def _decompose(self, op: Op, depth: int) -> Form | None:
        if op.name == "const" or (op.name == "iota" and op.attrs["size"] == 1):
            return added({}, {None: {(): op.attrs.get("value", 0)}})
        if op.name in REARRANGEMENTS:
            return moved(self.form(op.operands[0], depth), embedding_of(op))
        if op.name == "hint":
            return self.form(op.operands[0], depth)
        if op.name == "cast":
            return self._widened(op, depth)
        dtype = op.results[0].dtype
        if dtype.kind != "int" or dtype.bits < 32 or op.name not in ("add", "sub", "neg", "mul", "shl"):
            return None
        left = self.form(op.operands[0], depth)
        if op.name == "neg":
            return added({}, left, -1)
        if op.name == "shl":
            count = constant_of(op.operands[1])
            return added({}, left, 1 << count) if count in range(dtype.bits - 1) else None
        right = self.form(op.operands[1], depth)
        if op.name == "mul":
            return self.multiplied(left, right)
        return added(left, right, 1 if op.name == "add" else -1)

    def _widened(self, cast: Op, depth: int) -> Form | None:
        source, result = cast.operands[0], cast.result
        if source.dtype.kind != "int" or result.dtype.kind != "int" or source.dtype.bits > result.dtype.bits:
            return None
        return self.form(source, depth) if cast.attrs.get("implicit") else self._as_wrapped(source)

    def _as_wrapped(self, value: Value) -> Form:
        """A cast that the author wrote widens whatever the arithmetic wrapped to, so this assumes nothing.

        It still sees `start + iota` where the length divides the start, since such a run cannot wrap.
        """
        if op := produced_by(value, *REARRANGEMENTS):
            return moved(self._as_wrapped(op.operands[0]), embedding_of(op))
        if op := produced_by(value, "add"):
            for start, steps in (op.operands, op.operands[::-1]):
                runs = produced_by(steps, "iota") and produced_by(start, "broadcast")
                if runs and self._facts.divisor(start) >= value.type.size:
                    return added(self._as_wrapped(start), self._opaque(steps))
        return self.form(value) if produced_by(value, "const") else self._opaque(value)

    def _opaque(self, value: Value) -> Form:
        self._order.setdefault(value, len(self._order))
        return {_whole(value): {(): 1}} if value.shape else {None: {(value,): 1}}

    def multiplied(self, left: Form, right: Form) -> Form | None:
        if any(right):
            left, right = right, left
        if any(right):
            return None
        product = Form()
        for scalars, factor in right.get(None, {}).items():
            scaled = {
                atom: {tuple(sorted(own + scalars, key=self._order.__getitem__)): by for own, by in polynomial.items()}
                for atom, polynomial in left.items()
            }
            product = added(product, scaled, factor)
        return product
