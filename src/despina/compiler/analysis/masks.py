"""What scalars can say about a whole tile: where its mask cuts it off, and whether it is masked or wraps at all.

A linear function of iotas is least at a corner of the tile, so "true everywhere" is a test on scalars.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis.addresses import Addresses, Form, Polynomial, added, iota_axis, moved
from despina.compiler.analysis.movement import embedding_of
from despina.core import dtypes
from despina.ir import REARRANGEMENTS, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, produced_by
from despina.layout.bits import Bits, Shape, all_bits, apply

_INT32_RANGE = 1 << 31
# Margins are evaluated in int64, which a bound such as the largest int64 would overflow.
_LARGEST_CONSTANT = 1 << 62


class Test(NamedTuple):
    """It passes where every margin is positive and every condition true."""

    margins: tuple[Polynomial, ...] = ()
    conditions: tuple[Value, ...] = ()

    @property
    def trivial(self) -> bool:
        return not (self.margins or self.conditions)

    def and_also(self, other: Test) -> Test:
        return Test(self.margins + other.margins, self.conditions + other.conditions)

    def build(self, rewriter: Rewriter) -> Value:
        builder = rewriter.builder
        passes, zero = builder.const(True, dtypes.int1), builder.const(0, dtypes.int64)
        positive = [builder.emit("cmp", evaluate(rewriter, margin), zero, relation="gt") for margin in self.margins]
        for condition in (*positive, *rewriter.all_new(self.conditions)):
            passes = builder.emit("and", passes, condition)
        return passes


class Bounds(NamedTuple):
    """Where `applies` passes, a mask keeps what is below every limit on its axis, or nothing if `any_kept` fails."""

    limits: list[tuple[int, Polynomial]]
    any_kept: Test
    applies: Test


def evaluate(rewriter: Rewriter, polynomial: Polynomial) -> Value:
    builder = rewriter.builder
    total = builder.const(0, dtypes.int64)
    for scalars, factor in polynomial.items():
        term = builder.const(factor, dtypes.int64)
        for scalar in scalars:
            term = builder.emit("mul", term, builder.cast(rewriter.new(scalar), dtypes.int64))
        total = builder.emit("add", total, term)
    return total


def _plus(form: Form, number: int) -> Form:
    return added(form, {None: {(): number}})


def _in_range(polynomial: Polynomial) -> bool:
    return all(abs(factor) < _LARGEST_CONSTANT for factor in polynomial.values())


def _positive(*forms: Form) -> Test | None:
    """A test that every element of each is positive."""
    margins = []
    for form in forms:
        least: Form = {None: form.get(None, {})}
        for atom, polynomial in form.items():
            if atom and not (atom.is_iota and polynomial.keys() == {()}):
                return None
            least = _plus(least, min(0, polynomial[()] * (atom.value.type.size - 1)) if atom else 0)
        margin = least.get(None, {})
        margins += [] if margin.keys() == {()} and margin[()] > 0 else [margin]
    return Test(tuple(margins)) if all(map(_in_range, margins)) else None


class Conjuncts(NamedTuple):
    """What a mask is the AND of: ordering comparisons of signed tiles, with their embeddings, and scalars."""

    comparisons: list[tuple[Op, Bits]]
    scalars: tuple[Value, ...]


def conjuncts_of(mask: Value) -> Conjuncts | None:
    comparisons, scalars = [], []
    pending = [(mask, all_bits(mask.type.size))]
    while pending:
        value, embedding = pending.pop()
        op = produced_by(value, "and", "cmp", "hint", *REARRANGEMENTS)
        if not value.shape:
            scalars += [] if constant_of(value) == 1 else [value]
        elif op is None:
            return None
        elif op.name in REARRANGEMENTS:
            pending.append((op.operands[0], tuple(apply(embedding, bit) for bit in embedding_of(op))))
        elif op.name != "cmp":
            pending += [(operand, embedding) for operand in op.operands]
        elif op.attrs["relation"] in ("eq", "ne") or op.operands[0].dtype.kind != "int":
            return None
        else:
            comparisons.append((op, embedding))
    return Conjuncts(comparisons, tuple(scalars))


def mask_without(rewriter: Rewriter, mask: Value, comparisons: set[Op]) -> Value:
    """Rebuilds a mask, less some of its conjuncts."""
    if mask.op in comparisons:
        return rewriter.builder.const(True, *mask.type)
    op = produced_by(mask, "and", "hint", *REARRANGEMENTS)
    if op is None or not comparisons or not mask.shape:
        return rewriter.new(mask)
    return rewriter.builder.emit(op.name, *(mask_without(rewriter, o, comparisons) for o in op.operands), **op.attrs)


def _sides(addresses: Addresses, compare: Op) -> tuple[Form, Form, Form]:
    """The lesser side, the greater side, and what is positive where the comparison holds."""
    relation = compare.attrs["relation"]
    low, high = map(addresses.form, compare.operands if relation in ("lt", "le") else reversed(compare.operands))
    return low, high, _plus(added(high, low, -1), relation in ("le", "ge"))


def throughout(addresses: Addresses, mask: Value, may_wrap: bool = False) -> Test | None:
    """A test that every element is true. With `may_wrap`, it does not assume that the mask's arithmetic is exact."""
    conjuncts = conjuncts_of(mask)
    if conjuncts is None:
        return None
    forms = []
    for compare, _ in conjuncts.comparisons:
        low, high, slack = _sides(addresses, compare)
        forms.append(slack)
        if may_wrap and compare.operands[0].dtype is not dtypes.int32:
            return None
        if may_wrap:
            forms += [_plus(low, _INT32_RANGE + 1), _plus(added({}, high, -1), _INT32_RANGE)]
    test = _positive(*forms)
    return test and test.and_also(Test(conditions=conjuncts.scalars))


def limit_of(addresses: Addresses, compare: Op, embedding: Bits, shape: Shape) -> tuple[int, Polynomial] | None:
    """The axis and the bound, if the comparison says that the index along one axis is less than a scalar."""
    slack = moved(_sides(addresses, compare)[2], embedding)
    atoms = [atom for atom in slack if atom]
    if len(atoms) == 1 and slack[atoms[0]] == {(): -1} and (axis := iota_axis(atoms[0], shape)) is not None:
        limit = slack.get(None, {})
        return (axis, limit) if _in_range(limit) else None
    return None


def kept_count(rewriter: Rewriter, extent: int, limits: list[Polynomial]) -> Value:
    """How many of an axis's elements lie below every limit, as an int64."""
    builder = rewriter.builder
    kept, zero = builder.const(extent, dtypes.int64), builder.const(0, dtypes.int64)
    for limit in limits:
        kept = builder.emit("min", kept, builder.emit("max", evaluate(rewriter, limit), zero))
    return kept


def bounds_of(addresses: Addresses, mask: Value) -> Bounds | None:
    conjuncts = conjuncts_of(mask)
    if conjuncts is None:
        return None
    limits, others = [], []
    for compare, embedding in conjuncts.comparisons:
        if limit := limit_of(addresses, compare, embedding, mask.shape):
            limits.append(limit)
        else:
            others.append(_sides(addresses, compare)[2])
    any_kept, applies = _positive(*(f for f in others if not any(f))), _positive(*(f for f in others if any(f)))
    if any_kept is None or applies is None:
        return None
    return Bounds(limits, any_kept.and_also(Test(conditions=conjuncts.scalars)), applies)


def unwrapped(addresses: Addresses, form: Form) -> tuple[Form, Test]:
    """Sees through `i % n`, `minimum(i, n)` and `where(i < n, i, ...)`, for the tiles that pass a test."""
    test = Test()
    for atom in [atom for atom in form if atom]:
        op = produced_by(atom.value, "rem", "min", "select")
        if op is None or op.result.dtype.kind != "int":
            continue
        index, bound = (addresses.form(operand) for operand in op.operands[-2:])
        if op.name == "select":
            unchanged = throughout(addresses, op.operands[0])
        else:
            below = _plus(added(bound, index, -1), op.name == "min")
            unchanged = _positive(below, *[_plus(index, 1)] * (op.name == "rem"))
        replacement = addresses.multiplied(moved(index, atom.embedding), {None: form[atom]})
        if unchanged and replacement is not None:
            form, test = added(added(form, {atom: form[atom]}, -1), replacement), test.and_also(unchanged)
    return form, test
