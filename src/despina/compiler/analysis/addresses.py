"""Addresses in symbolic form: a base pointer, plus a linear form that counts elements.

An int32 offset wraps before it is added to its pointer, but code that works from a form adds its terms in 64 bits. So
each offset is split into one *anchor*, which is computed in int32 as the kernel says, and a *spread* of small terms:

    (top + iota)[:, None] * stride + iota[None, :]          anchor: top * stride
                                                            spread: 127 * abs(stride) + 63, guarded to be below 2**30
    tl.load(rows)[:, None] * stride + iota[None, :]         anchor: the column rows * stride
                                                            spread: 63

The sum then differs from the kernel's offset by a multiple of 2**32, and only for an element whose offset is 2**30 or
more from zero. That is outside the tensor, since a larger one gets a kernel with 64-bit offsets, and so it is masked
off. An offset that cannot be split stays one opaque tile.

A second offset could bring such an element back into the tensor. So an address's anchors are added to each other in
int32 too. The result is right modulo 2**32 and less than 2**32 away, and so exact, for each element of the tensor.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis import host_expressions as host
from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.host_expressions import ALWAYS, Conditions, HostExpression, number
from despina.compiler.analysis.linear_forms import (
    MAX_DEPTH,
    Atom,
    Form,
    LinearForms,
    Polynomial,
    added,
    composed,
    moved,
    opaque,
    plus,
    tile_part,
    wrapped,
)
from despina.compiler.analysis.movement import embedding_of
from despina.compiler.lowered import NARROW_REACH
from despina.core import dtypes
from despina.ir import REARRANGEMENTS, Op, Value
from despina.ir.pointers import PointerOrigins
from despina.ir.rewrite import produced_by
from despina.layout.bits import all_bits

# A constant up to this stays out of the anchor, so that it can become an instruction's immediate offset.
_MAX_IMMEDIATE = 1 << 24


class Address(NamedTuple):
    """`base` is a scalar pointer or an opaque tile of them. `offset` counts elements, where `conditions` hold.

    The terms of `offset` that are named in `in_int32` are added up in that type, and the others in 64 bits.
    """

    base: Atom
    offset: Form
    conditions: Conditions
    in_int32: frozenset[Atom | None] = frozenset()


class _Split(NamedTuple):
    """`form` is at most `spread` away from its anchor, where `conditions` hold. They keep that below the reach."""

    form: Form
    spread: HostExpression = number(0)
    conditions: Conditions = ALWAYS


def _without_immediate(polynomial: Polynomial) -> tuple[Polynomial, int]:
    rest = dict(polynomial)
    return rest, rest.pop(()) if 0 < abs(rest.get((), 0)) <= _MAX_IMMEDIATE else 0


class Addresses(LinearForms):
    """Its forms hold for the elements that an access may reach, and so are of no use for a mask."""

    def __init__(self, axis_info: AxisInfoAnalysis) -> None:
        super().__init__(axis_info)
        self._origins, self._plain = PointerOrigins(axis_info.function), LinearForms(axis_info)
        self._splits: dict[Value, _Split] = {}
        # What the residue of an int64 value rests on, by way of the int32 values that were promoted to it.
        self._assumed: dict[Value, Conditions] = {}

    def address(self, pointers: Value) -> Address:
        embedding, steps = all_bits(pointers.type.size), []
        while op := produced_by(pointers, "addptr", "hint", *REARRANGEMENTS):
            if op.name == "addptr":
                steps.append((op.operands[1], embedding))
            elif op.name != "hint":
                embedding = composed(embedding, embedding_of(op))
            pointers = op.operands[0]
        # Sizes are checked in every launch wherever offsets might cancel.
        params = [self.axis_info.function.params[index] for index in self._origins.of(pointers) or ()]
        may_cancel = any(param.is_large is False for param in params)
        is_near = may_cancel and all(param.is_large is False for param in params) and self._origins.is_unmoved(pointers)
        offset, conditions, is_exact = Form(), ALWAYS, True
        for value, at in steps:
            step = self._offset(value)
            if may_cancel and not self._is_exact(value, step):
                step, is_exact = (step, False) if is_near else (self._unsplit(value), is_exact)
            offset, conditions = added(offset, moved(step.form, at)), conditions | step.conditions
        address = Address(Atom(pointers, embedding), offset, self.ranges.pruned(conditions))
        return address if is_exact else self._with_one_anchor(address)

    def _is_exact(self, value: Value, split: _Split) -> bool:
        if value.dtype is not dtypes.int32:
            return split.form == self._unsplit(value).form
        has_anchor = any(not atom.is_iota if atom else terms.keys() != {()} for atom, terms in split.form.items())
        is_far = abs(split.form.get(None, {}).get((), 0)) > _MAX_IMMEDIATE
        return not (has_anchor or is_far) or split.spread.is_number(0) or split.form == self._unsplit(value).form

    def _unsplit(self, value: Value) -> _Split:
        return _Split(self._plain.exact(value) if value.dtype.bits <= 32 else self._plain.residue(value))

    def _with_one_anchor(self, address: Address) -> Address:
        start, immediate = _without_immediate(address.offset.get(None, {}))
        spread, anchors = number(abs(immediate)), set()
        for atom, stride in tile_part(address.offset).items():
            if (wider := self._widened(spread, atom, stride)) and self._if_narrow(Form(), wider):
                spread = wider
            else:
                anchors.add(atom)
        conditions = self.ranges.pruned(address.conditions | (host.at_most(spread, NARROW_REACH) or ALWAYS))
        if not anchors:
            offset = plus(added(tile_part(address.offset), wrapped(start)), immediate)
            return address._replace(offset=offset, conditions=conditions)
        return address._replace(conditions=conditions, in_int32=frozenset({None, *anchors}))

    def _offset(self, value: Value) -> _Split:
        if value.dtype is dtypes.int32:
            return self._split(value)
        # An int64 wraps as an address does, and no other type is multiplied out.
        form = self.residue(value)
        return _Split(form, conditions=self._assumed.get(value, ALWAYS))

    def _decompose(self, op: Op, depth: int) -> Form | None:
        form = super()._decompose(op, depth)
        if form is not None and self._assumed:
            inherited = (self._assumed.get(value, ALWAYS) for value in (*op.operands, op.result))
            self._assumed[op.result] = ALWAYS.union(*inherited)
        return form

    def _extended(self, cast: Op) -> Form:
        """A cast that the author wrote may be meant to show a wrap, but a promotion only passes an offset on."""
        if not cast.attrs.get("implicit"):
            return super()._extended(cast)
        split = self._offset(cast.operands[0])
        if split.conditions:
            self._assumed[cast.result] = split.conditions
        return split.form

    def _split(self, value: Value, depth: int = 0) -> _Split:
        if value not in self._splits:
            found = self._split_linear(self.residue(value))
            if found is None and value.op and depth < MAX_DEPTH:
                found = self._split_operation(value.op, depth + 1)
            self._splits[value] = found or _Split(opaque(value))
        return self._splits[value]

    def _split_linear(self, form: Form) -> _Split | None:
        """Where all tiles are iotas, the scalar part is the anchor."""
        start, immediate = _without_immediate(form.get(None, {}))
        spread = number(abs(immediate))
        for atom, stride in tile_part(form).items():
            if (wider := self._widened(spread, atom, stride)) is None:
                return None
            spread = wider
        return self._if_narrow(plus(added(tile_part(form), wrapped(start)), immediate), spread)

    def _widened(self, spread: HostExpression, atom: Atom | None, stride: Polynomial) -> HostExpression | None:
        """The spread with one more term, if that is a bounded multiple of an iota."""
        if atom is None or not atom.is_iota or (size := self._magnitude(stride)) is None:
            return None
        return host.plus(spread, host.times(size, number(atom.value.type.size - 1)))

    def _magnitude(self, polynomial: Polynomial) -> HostExpression | None:
        total = number(0)
        for product, factor in polynomial.items():
            term = number(abs(factor))
            for scalar in product:
                if not isinstance(scalar, Value):
                    return None
                term = host.times(term, self.ranges[scalar].magnitude)
            total = host.plus(total, term)
        return total

    def _split_operation(self, op: Op, depth: int) -> _Split | None:
        if op.name == "hint":
            return self._split(op.operands[0], depth)
        if op.name in REARRANGEMENTS:
            split = self._split(op.operands[0], depth)
            return split._replace(form=moved(split.form, embedding_of(op)))
        if op.name not in ("add", "sub"):
            return None
        orders = [op.operands]
        if op.name == "add":
            # A term of iotas alone has a bound that is exact, and that does not grow with the grid.
            orders = sorted([op.operands, op.operands[::-1]], key=lambda order: not self._is_of_iotas(order[1]))
        splits = (self._split_sum(op, anchored, small, depth) for anchored, small in orders)
        return next(filter(None, splits), None)

    def _is_of_iotas(self, value: Value) -> bool:
        return all(atom is not None and atom.is_iota for atom in self.residue(value))

    def _split_sum(self, op: Op, anchored: Value, small: Value, depth: int) -> _Split | None:
        left, right = self._split(anchored, depth), self._split(small, depth)
        form = added(left.form, right.form, 1 if op.name == "add" else -1)
        spread = host.plus(left.spread, self.ranges[small].magnitude)
        split = self._if_narrow(form, spread.given(right.conditions))
        tiles = (atom.value for atom in form if atom is not None and not atom.is_iota)
        if split and split.conditions and any(tile.type.size == op.result.type.size for tile in tiles):
            # Each element needs an address of its own anyway, so this is not worth a guard.
            return None
        return split

    def _if_narrow(self, form: Form, spread: HostExpression) -> _Split | None:
        conditions = host.at_most(spread, NARROW_REACH)
        if conditions is None or (conditions and not self.axis_info.may_assume):
            return None
        return _Split(form, spread, conditions)
