"""Computes the offsets into large tensors, and their masks, in 64 bits.

    at = row * stride + columns                     wide = int64(row) * int64(stride) + int64(columns)
    x = load(large + at, at < n)                    x = load(large + wide, wide < int64(n))
    store(out, at)                                  store(out, row * stride + columns)

It runs on the front end's IR, so the interpreter and the compiler see the same program. `analysis.offsets` says which
values change. A launch comes here only if `size_check` sends it, so a kernel on small tensors is left as it was.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from despina.compiler.analysis.offsets import READ_HIGH_BITS, IndexSlice, OffsetAnalysis, combiner_of
from despina.compiler.lowered import NARROW_REACH, SizeCheck
from despina.compiler.transforms.dead_code import remove_dead_code
from despina.compiler.transforms.descriptors import DescriptorAccess, expand_descriptors
from despina.core import dtypes
from despina.ir import DESCRIPTOR_ACCESSES, Block, Function, Op, Type, Value
from despina.ir.pointers import PointerOrigins
from despina.ir.rewrite import Rewriter, produced_by

# Any longer a test takes the launcher more time than asking the tensors for their sizes.
_MAX_SHORTCUT = 160


def size_check(function: Function) -> SizeCheck:
    analysis = OffsetAnalysis(_without_long_descriptors(function, range(len(function.params))))
    unknown = {index for index, param in enumerate(function.params) if not param.is_large}
    exposed = sorted(origin for origin in unknown & analysis.element_bytes.keys() if analysis.may_overflow(origin))
    limits = tuple((origin, NARROW_REACH * analysis.element_bytes[origin]) for origin in exposed)
    if any(map(analysis.may_cancel, exposed)):
        # Address analysis must then know that the tensors are small, and not only that their offsets are.
        return SizeCheck(limits)
    conditions = analysis.no_overflow(analysis.index_slice(exposed))
    shortcut = " and ".join(sorted(conditions or ()))
    return SizeCheck(limits, shortcut if len(shortcut) <= _MAX_SHORTCUT else "")


def widen_offsets(function: Function, large: Collection[int]) -> Function:
    """`large` has the indices of pointer parameters. A pointer of unknown origin always counts as one."""
    function = _without_long_descriptors(function.with_sizes(large, is_large=True), large)
    found = OffsetAnalysis(function).index_slice([*large, None])
    if not found.wide:
        return function
    function = _Widener(function, found).run(function)
    remove_dead_code(function.body)
    return function


def _without_long_descriptors(function: Function, large: Collection[int]) -> Function:
    """A descriptor's coordinates are int32, so one with an axis that may be longer becomes pointers and masks."""

    def may_be_long(access: Op) -> bool:
        extents = DescriptorAccess.of(access.operands, len(access.attrs["shape"])).extents
        casts = filter(None, (produced_by(extent, "cast") for extent in extents))
        return len(extents) == 1 or any(cast.operands[0] in function.body.args for cast in casts)

    long = [op for op in function.body.walk() if op.name in DESCRIPTOR_ACCESSES and may_be_long(op)]
    if not long:
        return function
    origins = PointerOrigins(function)
    chosen = {op for op in long if any(origin in large for origin in origins.of(op.operands[0]) or ())}
    return expand_descriptors(function, chosen)


class _Widener(Rewriter):
    """A wide value gets an int64 twin. `mapping` still has an int32 for it, which its other users take."""

    def __init__(self, function: Function, found: IndexSlice) -> None:
        super().__init__(self.builder_like(function))
        self.slice, self.wide = found.values, found.wide
        self.twins: dict[Value, Value] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        builder = self.builder
        if op.name in ("for", "while", "if"):
            return self._control_flow(op)
        if not self.wide.isdisjoint(op.results):
            twins = self._in_64_bits(op)
            self.twins.update(zip(op.results, twins))
            if op.name in READ_HIGH_BITS or op.regions:
                return [builder.cast(twin, dtypes.int32) for twin in twins]
        elif not self.wide.isdisjoint(op.operands):
            if op.name == "addptr":
                return [builder.emit("addptr", self.new(op.operands[0]), self.twins[op.operands[1]])]
            if op.name == "cmp":
                return builder.create("cmp", [self._extended(value) for value in op.operands], op.attrs)
            if op.name == "cast" and op.result in self.slice:
                return [builder.cast(self.twins[op.operands[0]], op.result.dtype)]
        return self.copy(op)

    def _extended(self, value: Value) -> Value:
        if value in self.twins:
            return self.twins[value]
        return self.builder.cast(self.new(value), dtypes.int64, implicit=True)

    def _in_64_bits(self, op: Op) -> Sequence[Value]:
        builder = self.builder
        if op.name == "cast":
            return [self._extended(op.operands[0])]
        if op.name == "gather":
            return builder.create(op.name, (self._extended(op.operands[0]), self.new(op.operands[1])), op.attrs)
        operands = [self._extended(value) if value.dtype is dtypes.int32 else self.new(value) for value in op.operands]
        regions = []
        if op.regions and (name := combiner_of(op)):
            with builder.region([Type(dtypes.int64)] * 2) as combiner:
                combiner.yields = (builder.emit(name, *combiner.args),)
            regions.append(combiner)
        return builder.create(op.name, operands, op.attrs, regions)

    def _control_flow(self, op: Op) -> Sequence[Value]:
        builder = self.builder
        if op.name == "if":
            operands = list(self.all_new(op.operands))
        else:
            # The bounds of a `for` have the type of its index.
            indices = op.regions[0].args[:1] * 3 if op.name == "for" else ()
            operands = self._handed(op.operands, indices + op.results)
        regions = []
        for region in op.regions:
            is_test = op.name == "while" and region is op.regions[0]
            regions.append(self._region(region, region.yields if is_test else op.results))
        builder.location = op.location
        return self._received(op.results, builder.create(op.name, operands, op.attrs, regions))

    def _region(self, region: Block, receivers: Sequence[Value]) -> Block:
        types = [Type(dtypes.int64, arg.shape) if arg in self.wide else arg.type for arg in region.args]
        with self.builder.region(types) as block:
            self.inline(region, self._received(region.args, block.args))
            block.yields = tuple(self._handed(region.yields, receivers))
        return block

    def _handed(self, values: Sequence[Value], receivers: Sequence[Value]) -> list[Value]:
        pairs = zip(values, receivers)
        return [self._extended(value) if receiver in self.wide else self.new(value) for value, receiver in pairs]

    def _received(self, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
        self.twins.update((value, twin) for value, twin in zip(old, new) if value in self.wide)
        return [self.builder.cast(twin, value.dtype) for value, twin in zip(old, new)]
