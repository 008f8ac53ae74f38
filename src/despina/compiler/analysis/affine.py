"""The addresses of an access as an affine function of its tile's indices and of loop counters.

Offsets are multiplied out, and scalars are followed through loops (scalar evolution). A loop's index, and a scalar or a
pointer that a loop advances by a fixed amount, become their first value plus a multiple of a counter.

    p = out + top                              base: out
    for i in range(0, n, 64):                  offset: top + 64 * counter + iota
        store(p + i + iota, mask=i + iota < n) limit: 0 <= 64 * counter + iota < n
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.host_expressions import ALWAYS, Conditions
from despina.compiler.analysis.linear_forms import Atom, Form, LinearForms, added, composed, iota_axis, moved, tile_part
from despina.compiler.analysis.masks import comparison_of
from despina.compiler.analysis.movement import embedding_of
from despina.compiler.transforms.descriptors import DescriptorAccess
from despina.core import dtypes
from despina.ir import CARRYING_LOOPS, DESCRIPTOR_ACCESSES, REARRANGEMENTS, Function, Op, Type, Value, operand
from despina.ir.rewrite import carried_of, produced_by
from despina.ir.table import pointee
from despina.layout.bits import Bits, all_bits, axis_bits

# The scalars of each product, in a fixed order, and its constant factor.
Polynomial = dict[tuple[Value, ...], int]


class Limit(NamedTuple):
    """Elements are accessed only where the index along `bits` is less than `bound`, if `conditions` hold.

    With an `extent`, the index is that of a descriptor's box, which starts at `extent - bound` and is clipped at zero.
    """

    bits: Bits
    bound: Polynomial
    conditions: Conditions = ALWAYS
    extent: Polynomial | None = None


class AffineAccess(NamedTuple):
    """In elements from `base`. `strides` has an iota as the index bits that it counts, and other tiles as atoms."""

    base: Value
    element_bytes: int
    offset: Polynomial
    strides: dict[Bits | Atom, Polynomial]
    limits: list[Limit]


def plus(left: Polynomial, right: Polynomial, factor: int = 1) -> Polynomial:
    total = dict(left)
    for scalars, coefficient in right.items():
        total[scalars] = total.get(scalars, 0) + factor * coefficient
    return {scalars: coefficient for scalars, coefficient in total.items() if coefficient}


def times(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for scalars, coefficient in left.items():
        terms = {tuple(sorted(scalars + others, key=id)): factor for others, factor in right.items()}
        product = plus(product, terms, coefficient)
    return product


class _Residues(LinearForms):
    """Forms in which int32 scalars are multiplied out too, so that they equal their values modulo 2**32."""

    def _keeps_scalar(self, op: Op) -> bool:
        return False

    def _extended(self, cast: Op) -> Form:
        return self.residue(cast.operands[0])

    def address(self, pointers: Value) -> tuple[Value, Form]:
        embedding, offset = all_bits(pointers.type.size), Form()
        while op := produced_by(pointers, "addptr", "hint", *REARRANGEMENTS):
            if op.name == "addptr":
                offset = added(offset, moved(self.residue(op.operands[1]), embedding))
            elif op.name != "hint":
                embedding = composed(embedding, embedding_of(op))
            pointers = op.operands[0]
        return pointers, offset


def _scalar_part(form: Form) -> Polynomial:
    return cast(Polynomial, form.get(None, {}))


class AffineAccesses:
    """A *counter* is a value that no operation defines, which starts at zero and is higher in each later iteration.

    `counted` has the loop of each. One counts a loop's iterations. Where the launcher cannot evaluate the step, another
    counts how far the index has come.
    """

    def __init__(self, function: Function, axis_info: AxisInfoAnalysis) -> None:
        self._residues, self._forms, self._ranges = _Residues(axis_info), LinearForms(axis_info), axis_info.ranges
        self._loops = [op for op in function.body.walk() if op.name in CARRYING_LOOPS]
        self._iterations, self._distances = (
            {loop: Value(Type(dtypes.int64)) for loop in self._loops} for _ in range(2)
        )
        self.counted = {
            counter: loop for table in (self._iterations, self._distances) for loop, counter in table.items()
        }
        self._indices = {loop.regions[0].args[0]: loop for loop in self._loops if loop.name == "for"}
        self._carried = {
            arg: (loop, initial, args[-1], following)
            for loop in self._loops
            for initial, args, following, _ in carried_of(loop)
            for arg in args
        }
        self._varying: dict[Op, set[Value]] = {}
        self._scalars: dict[Value, Polynomial] = {}
        self._accesses: dict[Op, AffineAccess | None] = {}

    def varying(self, loop: Op) -> set[Value]:
        """The values that may differ between the loop's iterations."""
        if loop not in self._varying:
            ops = set(loop.walk())
            values = {arg for op in ops for region in op.regions for arg in region.args}
            values.update(result for op in ops if op is not loop for result in op.results)
            values.update(counter for counter, counted in self.counted.items() if counted in ops)
            self._varying[loop] = values
        return self._varying[loop]

    def of(self, access: Op) -> AffineAccess | None:
        """None where a whole tile of pointers is opaque."""
        if access not in self._accesses:
            self._accesses[access] = self._describe(access)
        return self._accesses[access]

    def polynomial(self, scalar: Value) -> Polynomial:
        return self._expanded(_scalar_part(self._residues.residue(scalar)))

    def _describe(self, access: Op) -> AffineAccess | None:
        pointer, form = self._residues.address(access.operands[0])
        if pointer.shape:
            return None
        base, offset = self._first_pointer(pointer)
        offset = plus(offset, self._expanded(_scalar_part(form)))
        strides: dict[Bits | Atom, Polynomial] = {}
        for atom, terms in form.items():
            if atom:
                key = atom.embedding if atom.is_iota else atom
                strides[key] = plus(strides.get(key, {}), self._expanded(cast(Polynomial, terms)))
        limits = []
        if access.name in DESCRIPTOR_ACCESSES:
            shape = access.attrs["shape"]
            box = DescriptorAccess.of(access.operands, len(shape))
            for axis, geometry in enumerate(zip(box.starts, box.strides, box.extents)):
                start, stride, extent = map(self.polynomial, geometry)
                offset = plus(offset, times(start, stride))
                strides[axis_bits(shape, axis)] = stride
                limits.append(Limit(axis_bits(shape, axis), plus(extent, start, -1), extent=extent))
        else:
            limits += self._limits(operand(access, "mask"))
        return AffineAccess(base, pointee(access.operands[0].dtype).bytes, offset, strides, limits)

    def _limits(self, mask: Value) -> Iterator[Limit]:
        """Whatever else the mask is the AND of only leaves out more elements."""
        pending = [(mask, all_bits(mask.type.size))]
        while pending:
            value, embedding = pending.pop()
            if not value.shape:
                continue
            if op := produced_by(value, *REARRANGEMENTS):
                pending.append((op.operands[0], composed(embedding, embedding_of(op))))
            elif op := produced_by(value, "and", "hint"):
                pending += [(part, embedding) for part in op.operands]
            elif (op := produced_by(value, "cmp")) and (limit := self._limit(op, embedding, mask.shape)):
                yield limit

    def _limit(self, compare: Op, embedding: Bits, shape: tuple[int, ...]) -> Limit | None:
        relation = compare.attrs["relation"]
        if relation in ("eq", "ne") or compare.operands[0].dtype.kind != "int":
            return None
        comparison = comparison_of(self._forms, compare)
        if comparison is None or comparison.no_wrap is None:
            return None
        lesser, greater = compare.operands if relation in ("lt", "le") else compare.operands[::-1]
        slack = moved(added(self._residues.residue(greater), self._residues.residue(lesser), -1), embedding)
        tiles = [(atom, terms) for atom, terms in slack.items() if atom]
        if len(tiles) != 1 or tiles[0][1] != {(): -1} or iota_axis(tiles[0][0], shape) is None:
            return None
        bound = plus(self._expanded(_scalar_part(slack)), {(): comparison.inclusive})
        return Limit(tiles[0][0].embedding, bound, comparison.no_wrap)

    def _first_pointer(self, pointer: Value) -> tuple[Value, Polynomial]:
        """Looks back through the loops that advance a scalar pointer."""
        if pointer not in self._carried:
            return pointer, {}
        loop, initial, current, following = self._carried[pointer]
        (start, lead), (advanced, step) = self._residues.address(initial), self._residues.address(following)
        is_scalar = not (start.shape or tile_part(lead) or tile_part(step))
        if advanced is not current or not is_scalar or not self._is_invariant(_scalar_part(step), loop):
            return pointer, {}
        base, offset = self._first_pointer(start)
        offset = plus(offset, self._expanded(_scalar_part(lead)))
        return base, plus(offset, self._advance(loop, self._expanded(_scalar_part(step))))

    def _expanded(self, polynomial: Polynomial) -> Polynomial:
        total: Polynomial = {}
        for scalars, coefficient in polynomial.items():
            term: Polynomial = {(): coefficient}
            for scalar in scalars:
                if scalar not in self._scalars:
                    self._scalars[scalar] = self._evolution(scalar)
                term = times(term, self._scalars[scalar])
            total = plus(total, term)
        return total

    def _evolution(self, scalar: Value) -> Polynomial:
        if loop := self._indices.get(scalar):
            counter = (self._iterations if self._has_known_step(loop) else self._distances)[loop]
            return plus(self.polynomial(loop.operands[0]), times({(counter,): 1}, self.step_of(loop)))
        if scalar in self._carried:
            loop, initial, current, following = self._carried[scalar]
            step = plus(_scalar_part(self._residues.residue(following)), {(current,): 1}, -1)
            if self._is_invariant(step, loop):
                return plus(self.polynomial(initial), self._advance(loop, self._expanded(step)))
        return {(scalar,): 1}

    def step_of(self, loop: Op) -> Polynomial:
        """What a `for` adds to its index for each unit of the index's counter."""
        step = self.polynomial(loop.operands[2])
        # Of a step that the launcher cannot evaluate, only the constant factor is of use.
        return step if self._has_known_step(loop) else {(): math.gcd(*step.values())}

    def _has_known_step(self, loop: Op) -> bool:
        return all(self._ranges.exact(scalar) for scalars in self.polynomial(loop.operands[2]) for scalar in scalars)

    def _advance(self, loop: Op, step: Polynomial) -> Polynomial:
        return times({(self._iterations[loop],): 1}, step)

    def _is_invariant(self, polynomial: Polynomial, loop: Op) -> bool:
        return all(self.varying(loop).isdisjoint(scalars) for scalars in polynomial)
