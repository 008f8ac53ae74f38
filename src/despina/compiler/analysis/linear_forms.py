"""Integer tiles in symbolic form: sums of tiles, each times a polynomial in scalars.

`(top + iota)[:, None] * stride + iota[None, :]` has the form

    {None: top * stride,  iota on axis 0: stride,  iota on axis 1: 1}

Whatever is not linear (a remainder, a loaded index) is an opaque tile. Multiplying out is right in wrapping arithmetic,
so a form always equals its value modulo 2**32 or 2**64: it is the value's *residue*. To say that a form equals its
value outright takes more. Its scalar part is wrapped as the kernel would wrap it, which makes the tile's first element
right. The others are right too unless the value wraps within the tile, and a `Ramp` says when it cannot.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.host_expressions import ALWAYS, Conditions, all_of
from despina.compiler.analysis.movement import embedding_of
from despina.compiler.analysis.ranges import limits_of
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import REARRANGEMENTS, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, produced_by
from despina.layout.bits import Bits, all_bits, apply, axis_bits

# Multiplying sums out can square their length, so longer ones are left as they are.
_MAX_TERMS = 24
MAX_DEPTH = 48
# A few numbers below this can be added in int64.
SAFE_IN_INT64 = 1 << 59


class Atom(NamedTuple):
    """A tile, with the bit of the whole's index that each of its own bits follows."""

    value: Value
    embedding: Bits

    @property
    def is_iota(self) -> bool:
        return produced_by(self.value, "iota") is not None


class Wrapped(NamedTuple):
    """The scalar that a polynomial gives in int32 arithmetic."""

    terms: Terms

    @property
    def dtype(self) -> DType:
        return dtypes.int32


class Difference(NamedTuple):
    """One int64 less another. Where that is far from zero, and might overflow, only its sign is kept."""

    minuend: Terms
    subtrahend: Terms

    @property
    def dtype(self) -> DType:
        return dtypes.int64


Scalar = Value | Wrapped | Difference
# The scalars of each product, in a fixed order, and its constant factor.
Polynomial = dict[tuple[Scalar, ...], int]
Terms = tuple[tuple[tuple[Scalar, ...], int], ...]
# The scalar part is under None.
Form = dict[Atom | None, Polynomial]


class Ramp(NamedTuple):
    """A tile that is a scalar plus constant multiples of iotas, which add from `lowest` to `highest` to it.

    `form` equals the tile unless that wraps around in `dtype` from one element to another. It does not where
    `no_wrap` holds, which is None if the launcher cannot tell. With `is_small`, the scalar is below `SAFE_IN_INT64`.
    """

    form: Form
    dtype: DType
    lowest: int
    highest: int
    no_wrap: Conditions | None
    is_small: bool

    @property
    def start(self) -> Polynomial:
        return self.form.get(None, {})


def added(left: Form, right: Form, sign: int = 1) -> Form:
    total = {atom: dict(polynomial) for atom, polynomial in left.items()}
    for atom, polynomial in right.items():
        terms = total.setdefault(atom, {})
        for product, factor in polynomial.items():
            terms[product] = terms.get(product, 0) + sign * factor
            if not terms[product]:
                del terms[product]
    return {atom: polynomial for atom, polynomial in total.items() if polynomial}


def plus(form: Form, number: int) -> Form:
    return added(form, {None: {(): number}})


def tile_part(form: Form) -> Form:
    return {atom: polynomial for atom, polynomial in form.items() if atom is not None}


def composed(outer: Bits, inner: Bits) -> Bits:
    return tuple(apply(outer, bit) for bit in inner)


def moved(form: Form, embedding: Bits) -> Form:
    return {atom and Atom(atom.value, composed(embedding, atom.embedding)): terms for atom, terms in form.items()}


def opaque(value: Value) -> Form:
    if value.shape:
        return {Atom(value, all_bits(value.type.size)): {(): 1}}
    return {None: {(value,): 1}}


def wrapped(polynomial: Polynomial) -> Form:
    """The int32 that a polynomial gives."""
    if polynomial.keys() <= {()}:
        return plus({}, dtypes.int32.wrap(polynomial.get((), 0)))
    terms = [([scalar.dtype for scalar in product], factor) for product, factor in polynomial.items()]
    return {None: polynomial if terms == [([dtypes.int32], 1)] else {(Wrapped(tuple(polynomial.items())),): 1}}


def iota_axis(atom: Atom, shape: tuple[int, ...]) -> int | None:
    """The axis that an atom counts along, if it is an iota over exactly one."""
    axes = (axis for axis in range(len(shape)) if axis_bits(shape, axis) == atom.embedding)
    return next(axes, None) if atom.is_iota else None


def iota_extremes(form: Form) -> tuple[int, int] | None:
    """The least and the greatest element of the tile part, if that is made of constant multiples of iotas."""
    lowest = highest = 0
    for atom, polynomial in form.items():
        if atom is None:
            continue
        if not atom.is_iota or polynomial.keys() != {()}:
            return None
        last = polynomial[()] * (atom.value.type.size - 1)
        lowest, highest = lowest + min(last, 0), highest + max(last, 0)
    return lowest, highest


def values_in(polynomial: Polynomial) -> Iterator[Value]:
    for scalar in (scalar for product in polynomial for scalar in product):
        if isinstance(scalar, Value):
            yield scalar
        else:
            yield from (value for terms in scalar for value in values_in(dict(terms)))


def underlying(value: Value) -> tuple[Value, Bits]:
    """Looks back through all that keeps the numbers as they are: movements, hints and sign extensions."""
    embedding = all_bits(value.type.size)
    while (op := value.op) and (op.name in ("hint", *REARRANGEMENTS) or _extends_sign(op)):
        if op.name in REARRANGEMENTS:
            embedding = composed(embedding, embedding_of(op))
        value = op.operands[0]
    return value, embedding


def _extends_sign(op: Op) -> bool:
    if op.name != "cast":
        return False
    source, result = op.operands[0].dtype, op.result.dtype
    return source.kind == result.kind == "int" and source.bits <= result.bits


def evaluate(rewriter: Rewriter, polynomial: Polynomial, dtype: DType = dtypes.int64) -> Value:
    builder = rewriter.builder
    total = builder.const(0, dtype)
    for product, factor in polynomial.items():
        term = builder.const(dtype.wrap(factor), dtype)
        for scalar in product:
            term = builder.emit("mul", term, builder.cast(_evaluate_scalar(rewriter, scalar), dtype))
        total = builder.emit("add", total, term)
    return total


def _evaluate_scalar(rewriter: Rewriter, scalar: Scalar) -> Value:
    if isinstance(scalar, Value):
        return rewriter.new(scalar)
    if isinstance(scalar, Wrapped):
        return evaluate(rewriter, dict(scalar.terms), scalar.dtype)
    builder = rewriter.builder
    minuend, subtrahend = (evaluate(rewriter, dict(terms)) for terms in scalar)
    one, limit = builder.const(1, dtypes.int64), builder.const(2 * SAFE_IN_INT64, dtypes.int64)
    # The difference of the halves cannot overflow.
    half = builder.emit("sub", builder.emit("shr", minuend, one), builder.emit("shr", subtrahend, one))
    clamped = builder.emit("min", builder.emit("max", half, builder.emit("neg", limit)), limit)
    is_near = builder.emit("cmp", half, clamped, relation="eq")
    return builder.emit(
        "select", is_near, builder.emit("sub", minuend, subtrahend), builder.emit("add", clamped, clamped)
    )


class LinearForms:
    """The forms that hold in every launch."""

    def __init__(self, axis_info: AxisInfoAnalysis) -> None:
        self.axis_info, self.ranges = axis_info, axis_info.ranges
        self._residues: dict[Value, Form] = {}
        self._order: dict[Scalar, int] = {}

    def residue(self, value: Value, depth: int = 0) -> Form:
        if value not in self._residues:
            found = self._decompose(value.op, depth + 1) if value.op and depth < MAX_DEPTH else None
            too_long = found is not None and sum(map(len, found.values())) > _MAX_TERMS
            self._residues[value] = opaque(value) if found is None or too_long else found
        return self._residues[value]

    def exact(self, value: Value) -> Form:
        """A form that equals a value of at most 32 bits, if need be an opaque one."""
        ramp = self.ramp(value)
        if ramp is not None and ramp.no_wrap == ALWAYS:
            return ramp.form
        source, embedding = underlying(value)
        return moved(opaque(source), embedding)

    def ramp(self, value: Value) -> Ramp | None:
        source, embedding = underlying(value)
        is_variable_scalar = not source.shape and constant_of(source) is None
        form = opaque(source) if is_variable_scalar else self.residue(source)
        extremes = iota_extremes(form)
        if extremes is None or max(map(abs, extremes)) >= SAFE_IN_INT64:
            return None
        start, dtype = form.get(None, {}), source.dtype
        no_wrap = self._no_wrap(source, start, *extremes)
        if dtype is dtypes.int32:
            form = added(tile_part(form), wrapped(start))
        is_small = dtype.bits <= 32 or self._within(source, -SAFE_IN_INT64, SAFE_IN_INT64) == ALWAYS
        return Ramp(moved(form, embedding), dtype, *extremes, no_wrap, is_small)

    def _no_wrap(self, value: Value, start: Polynomial, lowest: int, highest: int) -> Conditions | None:
        # A type's limits are multiples of any alignment, so a run that stays between two multiples passes neither.
        if lowest == 0 and (highest == 0 or highest < self._divisibility(start, value.dtype)):
            return ALWAYS
        # The first element is among those that the range covers.
        least, most = limits_of(value.dtype)
        return self._within(value, least - lowest, most - highest)

    def _within(self, value: Value, least: int, most: int) -> Conditions | None:
        type_least, type_most = limits_of(value.dtype)
        above = self.ranges.at_least(value, least) if least > type_least else ALWAYS
        below = self.ranges.at_most(value, most) if most < type_most else ALWAYS
        return all_of(above, below)

    def _divisibility(self, polynomial: Polynomial, dtype: DType) -> int:
        divisibility = 1 << dtype.bits - 1
        for product, factor in polynomial.items():
            of_term = factor & -factor
            for scalar in product:
                if isinstance(scalar, Wrapped):
                    of_term *= self._divisibility(dict(scalar.terms), scalar.dtype)
                elif isinstance(scalar, Value):
                    of_term *= self.axis_info.proved.divisibility(scalar)
            divisibility = min(divisibility, of_term)
        return divisibility

    def _decompose(self, op: Op, depth: int) -> Form | None:
        if op.name == "const" or (op.name == "iota" and op.attrs["size"] == 1):
            return plus({}, op.attrs.get("value", 0))
        if op.name in REARRANGEMENTS:
            return moved(self.residue(op.operands[0], depth), embedding_of(op))
        if _extends_sign(op):
            return self._extended(op)
        dtype = op.results[0].dtype
        if self._keeps_scalar(op):
            return None
        if op.name == "hint":
            return self.residue(op.operands[0], depth)
        if dtype not in (dtypes.int32, dtypes.int64) or op.name not in ("add", "sub", "neg", "mul", "shl"):
            return None
        left = self.residue(op.operands[0], depth)
        if op.name == "neg":
            return added({}, left, -1)
        if op.name == "shl":
            count = constant_of(op.operands[1])
            return added({}, left, 1 << count) if count in range(dtype.bits - 1) else None
        right = self.residue(op.operands[1], depth)
        if op.name == "mul":
            return self._multiplied(left, right)
        return added(left, right, 1 if op.name == "add" else -1)

    def _keeps_scalar(self, op: Op) -> bool:
        """The kernel computes an int32 scalar anyway, and wraps it as it should."""
        return op.results[0].dtype is dtypes.int32 and not op.results[0].shape and not _adds_constant(op)

    def _extended(self, cast: Op) -> Form:
        """A wider type shows whether its operand wrapped, so a residue will not do."""
        return self.exact(cast.operands[0])

    def _multiplied(self, left: Form, right: Form) -> Form | None:
        if tile_part(right):
            left, right = right, left
        if tile_part(right):
            return None
        total = Form()
        for scalars, factor in right.get(None, {}).items():
            for atom, polynomial in left.items():
                scaled = {self._product(own + scalars): by for own, by in polynomial.items()}
                total = added(total, {atom: scaled}, factor)
        return total

    def _product(self, scalars: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        return tuple(sorted(scalars, key=lambda scalar: self._order.setdefault(scalar, len(self._order))))


def _adds_constant(op: Op) -> bool:
    return op.name in ("add", "sub") and constant_of(op.operands[1]) is not None
