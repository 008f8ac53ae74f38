"""Which int32 values need 64 bits when some of a kernel's tensors are too large for int32 offsets.

    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)         # wide: it may overflow, and it reaches `x`
    data = tl.load(x + at, mask=at < rows * columns)            # wide: the product, for the mask
    scale = tl.load(scales + at // 128)                         # wide: the quotient, whatever the size of `scales`
    noise = at * 1103515245 + 12345                             # it wraps, as ever

The *index slice* is all that a large tensor's offsets and masks are computed from, with the bounds of the loops around
its accesses. It ends at loads, at unsigned arithmetic, at `^` of two variables, and at a cast to int32 that the author
wrote. The values in it that range analysis cannot keep well inside int32 are *wide*, with all in it that follows from
them. Comparing or dividing a wrapped value would lose what was gained, so those operations join the slice too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from despina.compiler.analysis.host_expressions import ALWAYS, Conditions, all_of
from despina.compiler.analysis.ranges import RangeAnalysis
from despina.core import dtypes
from despina.ir import (
    CARRYING_LOOPS,
    DESCRIPTOR_ACCESSES,
    POINTER_ACCESSES,
    Block,
    Function,
    Op,
    Value,
    constant_of,
    operand,
)
from despina.ir.pointers import MOVES, PointerOrigins, handovers, reachable
from despina.ir.rewrite import carried_of
from despina.ir.table import pointee

_INDEX_TYPES = (dtypes.int1, dtypes.int32, dtypes.int64, dtypes.uint64)
_MAY_OVERFLOW = frozenset({"add", "sub", "mul", "neg", "abs", "shl"})
# The low bits of their results depend on the high bits of their operands.
READ_HIGH_BITS = frozenset({"div", "rem", "shr", "min", "max", "abs", "cmp"})
# What these make of an index is still that index, or one near it.
_SHIFT_AN_INDEX = MOVES | {"add", "sub", "select", "cast", "bitcast"}
_ARITHMETIC = _MAY_OVERFLOW | READ_HIGH_BITS | MOVES | {"and", "or", "select", "bitcast"}


class IndexSlice(NamedTuple):
    """`wide` is the part of `values` that may leave int32, starting at the results that are `overflowing`."""

    values: set[Value]
    wide: set[Value]
    overflowing: list[Value]


def _index_operands(op: Op) -> tuple[Value, ...]:
    """The operands that an index is followed back to."""
    if op.name == "xor":
        flips_bits = op.result.dtype is dtypes.int1 or constant_of(op.operands[1]) is not None
        return op.operands if flips_bits else ()
    if op.name == "cast":
        is_truncation = op.result.dtype is dtypes.int32 and op.operands[0].dtype.bits == 64
        return () if is_truncation and not op.attrs.get("implicit") else op.operands
    if op.name == "gather":
        return op.operands[:1]
    if op.name in ("reduce", "scan"):
        return op.operands if combiner_of(op) in ("add", "min", "max") else ()
    return op.operands if op.name in _ARITHMETIC else ()


def combiner_of(op: Op) -> str | None:
    """The name of the one operation that a reduction or a scan applies."""
    (region,) = op.regions
    is_simple = len(region.ops) == 1 and region.ops[0].operands == region.args
    return region.ops[0].name if is_simple and region.ops[0].results == region.yields else None


class OffsetAnalysis:
    """An origin is a pointer parameter's index, or None for pointers that come from memory or from integers."""

    def __init__(self, function: Function) -> None:
        # Address analysis trusts an int32 offset only in the inner half of its range.
        self._ranges = RangeAnalysis(function, headroom=1)
        self._origins = PointerOrigins(function)
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        # The offsets, masks and loop indices of each origin's accesses.
        self._roots: dict[int | None, list[Value]] = defaultdict(list)
        # Each origin's `addptr`s.
        self._steps: dict[int | None, list[Op]] = defaultdict(list)
        # What else decides which memory is touched: conditions, and the coordinates of descriptors.
        self._deciders: list[Value] = []
        # The size of the narrowest element that is counted from each origin.
        self.element_bytes: dict[int | None, int] = {}
        self._visit(function.body, ())
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for value, sources in self._sources.items():
            for source in sources:
                self._users[source].append(value)

    def _visit(self, block: Block, loop_indices: tuple[Value, ...]) -> None:
        for op in block.ops:
            self._link((result, source) for result in op.results for source in _index_operands(op))
            self._link(handovers(op))
            if op.name in CARRYING_LOOPS:
                # A carried value has one type in all its places.
                for _, args, _, result in carried_of(op):
                    self._link(pair for arg in args for pair in ((arg, result), (result, arg)))
            own_index = op.regions[0].args[:1] if op.name == "for" else ()
            self._link((index, bound) for index in own_index for bound in op.operands[:3])
            self._note_roots(op, loop_indices)
            for region in op.regions:
                self._visit(region, loop_indices + own_index)

    def _link(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        for value, source in pairs:
            if value.dtype in _INDEX_TYPES and source.dtype in _INDEX_TYPES:
                self._sources[value].append(source)

    def _note_roots(self, op: Op, loop_indices: tuple[Value, ...]) -> None:
        if op.name == "addptr":
            self._add_roots(op.result, op.operands[1])
            for origin in self._origins.of(op.result) or ():
                self._steps[origin].append(op)
        elif op.name == "bitcast" and op.result.dtype.kind == "pointer" and op.operands[0].dtype.integral:
            self._add_roots(op.result, op.operands[0])
        elif op.name in POINTER_ACCESSES:
            self._add_roots(op.operands[0], operand(op, "mask"), *loop_indices)
        elif op.name in DESCRIPTOR_ACCESSES:
            geometry = op.operands[1 : 1 + 3 * len(op.attrs["shape"])]
            self._add_roots(op.operands[0], *(value for value in geometry if value.dtype is dtypes.int64))
            self._deciders += geometry
        elif op.name in ("if", "while"):
            self._deciders += op.operands if op.name == "if" else op.regions[0].yields

    def _add_roots(self, pointer: Value, *roots: Value) -> None:
        size = pointee(pointer.dtype).bytes
        origins: Iterable[int | None] = self._origins.of(pointer) or (None,)
        for origin in origins:
            self._roots[origin] += roots
            self.element_bytes[origin] = min(size, self.element_bytes.get(origin, size))

    def index_slice(self, large: Collection[int | None]) -> IndexSlice:
        roots = [root for origin in large for root in self._roots.get(origin, ())]
        found = self._slice_from(roots)
        if not found.wide:
            return found
        every_root = (root for own in self._roots.values() for root in own)
        deciding = reachable([*every_root, *self._deciders], self._sources)
        while joining := self._misled(found.wide, deciding) - found.values:
            roots += joining
            found = self._slice_from(roots)
        return found

    def may_overflow(self, origin: int | None) -> bool:
        return bool(self._overflowing(reachable(self._roots[origin], self._sources)))

    def may_cancel(self, origin: int) -> bool:
        """Whether a tile's offset that wraps might be brought back into the tensor by another offset."""
        pointers, offsets = ([op.operands[side] for op in self._steps[origin]] for side in (0, 1))
        if not any(value.shape for value in self._overflowing(reachable(offsets, self._sources))):
            return False
        has_two = not all(map(self._origins.is_unmoved, pointers))
        return has_two or any(offset.dtype is not dtypes.int32 for offset in offsets)

    def no_overflow(self, found: IndexSlice) -> Conditions | None:
        """Conditions under which 64 bits would change nothing, or None if the launcher cannot tell."""
        conditions = all_of(*map(self._ranges.does_not_wrap, found.overflowing))
        return conditions and self._ranges.pruned(conditions)

    def _slice_from(self, roots: list[Value]) -> IndexSlice:
        values = reachable(roots, self._sources)
        overflowing = self._overflowing(values)
        users = {
            value: [user for user in self._users.get(value, ()) if user in values and user.dtype is dtypes.int32]
            for value in values
        }
        return IndexSlice(values, reachable(overflowing, users), overflowing)

    def _overflowing(self, values: set[Value]) -> list[Value]:
        """Range analysis goes only so deep, so it is asked in program order, which also makes it repeatable."""
        return [value for value in self._sources if value in values and self._overflows(value)]

    def _overflows(self, value: Value) -> bool:
        op = value.op
        if op is None or value.dtype is not dtypes.int32:
            return False
        if op.name in ("reduce", "scan"):
            return combiner_of(op) == "add"
        if op.name == "cast":
            return bool(op.operands[0].dtype.bits == 64)
        return op.name in _MAY_OVERFLOW and self._ranges.does_not_wrap(value) != ALWAYS

    def _misled(self, wide: set[Value], deciding: set[Value]) -> set[Value]:
        """The results that would be wrong if they saw only the low half of a wide value."""
        shifted, pending = set(wide), list(wide)
        misled = set()
        while pending:
            value = pending.pop()
            for user in self._users.get(value, ()):
                # Control flow passes a value on as a hint does.
                name = user.op.name if user.op and not user.op.regions else "hint"
                if name in READ_HIGH_BITS and (user in deciding or (name == "cmp" and value in wide)):
                    misled.add(user)
                elif name in _SHIFT_AN_INDEX and user in deciding and user not in shifted:
                    shifted.add(user)
                    pending.append(user)
        return misled
