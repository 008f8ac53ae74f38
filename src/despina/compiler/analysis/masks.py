"""What scalars can say about a whole tile: where its mask cuts it off, and whether it is masked or clamped at all.

A linear function of iotas is least at a corner of the tile, so "true everywhere" is a *tile predicate*: a test on
scalars. For `(top + iota < M)[:, None] & (iota >= left)[None, :]`, on a tile of 128 by 64,

    throughout      M - top - 127 > 0 and 1 - left > 0
    bounds_of       rows below M - top are kept, in the tiles where 1 - left > 0

Scalars keep the values that the kernel's arithmetic wraps them to. That `top + iota` does not wrap within the tile is
proved where 128 divides `top`. Otherwise it is a launch condition, or one more margin of the predicate.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis.addresses import Address, Addresses
from despina.compiler.analysis.host_expressions import ALWAYS, Conditions, all_of
from despina.compiler.analysis.linear_forms import (
    SAFE_IN_INT64,
    Difference,
    Form,
    LinearForms,
    Polynomial,
    Ramp,
    added,
    composed,
    evaluate,
    iota_axis,
    iota_extremes,
    moved,
    plus,
    tile_part,
    underlying,
)
from despina.compiler.analysis.movement import embedding_of
from despina.compiler.analysis.ranges import limits_of
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import REARRANGEMENTS, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, produced_by
from despina.layout.bits import Bits, Shape, all_bits


class TilePredicate(NamedTuple):
    """It passes where every margin is positive and every flag true."""

    margins: tuple[Polynomial, ...] = ()
    flags: tuple[Value, ...] = ()

    @property
    def trivial(self) -> bool:
        return not (self.margins or self.flags)

    def and_also(self, other: TilePredicate) -> TilePredicate:
        return TilePredicate(self.margins + other.margins, self.flags + other.flags)

    def build(self, rewriter: Rewriter) -> Value:
        builder = rewriter.builder
        passes, zero = builder.const(True, dtypes.int1), builder.const(0, dtypes.int64)
        positive = [builder.emit("cmp", evaluate(rewriter, margin), zero, relation="gt") for margin in self.margins]
        for flag in (*positive, *rewriter.all_new(self.flags)):
            passes = builder.emit("and", passes, flag)
        return passes


class MaskBounds(NamedTuple):
    """A mask that keeps what is below every limit on its axis, or nothing if `any_kept` fails.

    That is so in launches that meet `conditions`, for the tiles that pass `applies`.
    """

    limits: list[tuple[int, Polynomial]]
    any_kept: TilePredicate
    applies: TilePredicate
    conditions: Conditions


class Comparison(NamedTuple):
    """`lesser < greater`, or `lesser <= greater` if it is `inclusive`."""

    lesser: Ramp
    greater: Ramp
    inclusive: bool

    @property
    def slack(self) -> Form:
        """What is positive where the comparison holds, as long as neither side wraps."""
        tiles = added(tile_part(self.greater.form), tile_part(self.lesser.form), -1)
        return plus(added(tiles, _difference(self.greater, self.lesser)), self.inclusive)

    @property
    def no_wrap(self) -> Conditions | None:
        return all_of(self.lesser.no_wrap, self.greater.no_wrap)

    def throughout(self) -> TilePredicate:
        # Sides that are in order can leave their types' range only by moving apart.
        within_range = _does_not_underflow(self.lesser).and_also(_does_not_overflow(self.greater))
        return _positive(self.slack).and_also(within_range)

    def limit(self, embedding: Bits, shape: Shape) -> tuple[int, Polynomial] | None:
        """The axis and the bound, if it says that the index along one axis is less than a scalar."""
        slack = moved(self.slack, embedding)
        atoms = [atom for atom in slack if atom]
        if len(atoms) != 1 or slack[atoms[0]] != {(): -1}:
            return None
        axis = iota_axis(atoms[0], shape)
        return None if axis is None else (axis, slack.get(None, {}))


def comparison_of(forms: LinearForms, compare: Op) -> Comparison | None:
    relation = compare.attrs["relation"]
    sides = compare.operands if relation in ("lt", "le") else compare.operands[::-1]
    lesser, greater = map(forms.ramp, sides)
    return lesser and greater and Comparison(lesser, greater, inclusive=relation in ("le", "ge"))


def _constant(number: int, dtype: DType) -> Ramp:
    return Ramp(plus({}, number), dtype, 0, 0, ALWAYS, is_small=abs(number) < SAFE_IN_INT64)


def _difference(minuend: Ramp, subtrahend: Ramp) -> Form:
    """Of their scalar parts."""
    if minuend.is_small and subtrahend.is_small:
        return added({None: minuend.start}, {None: subtrahend.start}, -1)
    return {None: {(Difference(tuple(minuend.start.items()), tuple(subtrahend.start.items())),): 1}}


def _positive(form: Form) -> TilePredicate:
    """That every element of a scalar plus constant multiples of iotas is."""
    extremes = iota_extremes(form)
    assert extremes is not None
    margin = plus({None: form.get(None, {})}, extremes[0]).get(None, {})
    always = margin.keys() == {()} and margin[()] > 0
    return TilePredicate() if always else TilePredicate((margin,))


def _does_not_overflow(ramp: Ramp) -> TilePredicate:
    if ramp.no_wrap == ALWAYS or ramp.highest == 0:
        return TilePredicate()
    most = _constant(limits_of(ramp.dtype)[1], ramp.dtype)
    return _positive(plus(_difference(most, ramp), 1 - ramp.highest))


def _does_not_underflow(ramp: Ramp) -> TilePredicate:
    if ramp.no_wrap == ALWAYS or ramp.lowest == 0:
        return TilePredicate()
    least = _constant(limits_of(ramp.dtype)[0], ramp.dtype)
    return _positive(plus(_difference(ramp, least), 1 + ramp.lowest))


def _does_not_wrap(ramp: Ramp) -> TilePredicate:
    return _does_not_overflow(ramp).and_also(_does_not_underflow(ramp))


class Conjuncts(NamedTuple):
    """What a mask is the AND of: ordering comparisons of signed tiles, with their embeddings, and scalars."""

    comparisons: list[tuple[Op, Bits]]
    scalars: tuple[Value, ...]


def conjuncts_of(mask: Value, unless: Waiver | None = None) -> Conjuncts | None:
    """With `unless`, those of the tiles in which its scalar is false."""
    comparisons, scalars = [], []
    pending = [(mask, all_bits(mask.type.size))]
    while pending:
        value, embedding = pending.pop()
        op = produced_by(value, "and", "cmp", "hint", *REARRANGEMENTS)
        if not value.shape:
            if constant_of(value) != 1:
                scalars.append(value)
        elif unless and value.op is unless.op:
            pending.append((unless.op.operands[1], embedding))
        elif op is None:
            return None
        elif op.name in REARRANGEMENTS:
            pending.append((op.operands[0], composed(embedding, embedding_of(op))))
        elif op.name != "cmp":
            pending += [(operand, embedding) for operand in op.operands]
        elif op.attrs["relation"] in ("eq", "ne") or op.operands[0].dtype.kind != "int":
            return None
        else:
            comparisons.append((op, embedding))
    return Conjuncts(comparisons, tuple(scalars))


class Waiver(NamedTuple):
    """The operation of a mask that is `scalar or rest`."""

    op: Op
    scalar: Value


def waiver_of(mask: Value) -> Waiver | None:
    either = produced_by(underlying(mask)[0], "or")
    if either is None or not either.result.shape:
        return None
    scalar = underlying(either.operands[0])[0]
    return None if scalar.shape else Waiver(either, scalar)


def mask_without(rewriter: Rewriter, mask: Value, comparisons: set[Op]) -> Value:
    """Rebuilds a mask, less some of its conjuncts."""
    if mask.op in comparisons:
        return rewriter.builder.const(True, *mask.type)
    op = produced_by(mask, "and", "or", "hint", *REARRANGEMENTS)
    if op is None or not comparisons or not mask.shape:
        return rewriter.new(mask)
    operands = [mask_without(rewriter, operand, comparisons) for operand in op.operands]
    return rewriter.builder.emit(op.name, *operands, **op.attrs)


def throughout(forms: LinearForms, mask: Value) -> TilePredicate | None:
    """A predicate that passes only where every element is true. It needs no guard."""
    if waiver := waiver_of(mask):
        return TilePredicate(flags=(waiver.scalar,))
    conjuncts = conjuncts_of(mask)
    if conjuncts is None:
        return None
    predicate = TilePredicate(flags=conjuncts.scalars)
    for compare, _ in conjuncts.comparisons:
        comparison = comparison_of(forms, compare)
        if comparison is None:
            return None
        predicate = predicate.and_also(comparison.throughout())
    return predicate


def kept_count(rewriter: Rewriter, extent: int, limits: list[Polynomial]) -> Value:
    """How many of an axis's elements lie below every limit, as an int64."""
    builder = rewriter.builder
    kept, zero = builder.const(extent, dtypes.int64), builder.const(0, dtypes.int64)
    for limit in limits:
        kept = builder.emit("min", kept, builder.emit("max", evaluate(rewriter, limit), zero))
    return kept


def bounds_of(forms: LinearForms, mask: Value) -> MaskBounds | None:
    if waiver := waiver_of(mask):
        return MaskBounds([], TilePredicate(), TilePredicate(flags=(waiver.scalar,)), ALWAYS)
    conjuncts = conjuncts_of(mask)
    if conjuncts is None:
        return None
    limits, conditions = [], ALWAYS
    any_kept, applies = TilePredicate(flags=conjuncts.scalars), TilePredicate()
    for compare, embedding in conjuncts.comparisons:
        comparison = comparison_of(forms, compare)
        if comparison is None:
            return None
        if limit := comparison.limit(embedding, mask.shape):
            limits.append(limit)
        elif not tile_part(comparison.slack):
            any_kept = any_kept.and_also(_positive(comparison.slack))
        else:
            applies = applies.and_also(comparison.throughout())
            continue
        for side in (comparison.lesser, comparison.greater):
            if side.no_wrap is not None and forms.axis_info.may_assume:
                conditions |= side.no_wrap
            else:
                applies = applies.and_also(_does_not_wrap(side))
    return MaskBounds(limits, any_kept, applies, conditions)


def unclamped_address(forms: LinearForms, pointers: Value) -> tuple[Address, TilePredicate]:
    """Sees through `i % n`, `minimum(i, n)` and `where(i < n, i, ...)`, for the tiles that pass a predicate."""
    addresses = _Unclamped(forms)
    return addresses.address(pointers), addresses.predicate


class _Unclamped(Addresses):
    def __init__(self, forms: LinearForms) -> None:
        super().__init__(forms.axis_info)
        self._forms = forms
        self.predicate = TilePredicate()

    def exact(self, value: Value) -> Form:
        source, embedding = underlying(value)
        index = self._unclamped(source.op) if source.op else None
        ramp = self._forms.ramp(index) if index else None
        if ramp is None:
            return self._forms.exact(value)
        self.predicate = self.predicate.and_also(_does_not_wrap(ramp))
        return moved(ramp.form, embedding)

    def _decompose(self, op: Op, depth: int) -> Form | None:
        index = self._unclamped(op)
        if index is None:
            return super()._decompose(op, depth)
        form = self.residue(index, depth)
        self._assumed[op.result] = self._assumed.get(index, ALWAYS)
        return form

    def _unclamped(self, op: Op) -> Value | None:
        """The operand that a clamp passes on, in the tiles that the predicate now admits."""
        if op.name not in ("rem", "min", "select") or op.result.dtype.kind != "int" or not op.result.shape:
            return None
        unchanged = throughout(self._forms, op.operands[0]) if op.name == "select" else self._within_bound(op)
        if unchanged is None:
            return None
        self.predicate = self.predicate.and_also(unchanged)
        return op.operands[-2]

    def _within_bound(self, op: Op) -> TilePredicate | None:
        index, bound = map(self._forms.ramp, op.operands)
        if index is None or bound is None:
            return None
        if op.name == "min":
            return Comparison(index, bound, inclusive=True).throughout()
        not_negative = Comparison(_constant(0, index.dtype), index, inclusive=True).throughout()
        return Comparison(index, bound, inclusive=False).throughout().and_also(not_negative)
