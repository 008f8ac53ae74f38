"""Reductions, as `layout.reduction` plans them."""

from __future__ import annotations

import math

from despina.compiler.analysis.ranges import limits_of
from despina.compiler.ptx import integers
from despina.compiler.ptx.casts import type_name
from despina.compiler.ptx.combining import Combine, Tiles, crossings_of, parts_of, reordered
from despina.compiler.ptx.elements import constant, kind_of
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.shared_memory import shuffled_to
from despina.compiler.ptx.writer import Writer
from despina.compiler.schedule.layouts.reductions import COMMUTATIVE, plan_of
from despina.ir import Op
from despina.ir.rewrite import produced_by
from despina.layout.bits import Bits, axis_bits, embedding_without, span
from despina.layout.exchange import stays_in_threads
from despina.layout.reduction import LaneStage
from despina.layout.registers import Layout

# A sum of products is made of chains of eight multiply-adds, which leaves enough of them independent.
_CHAIN_BITS = 3
_SIGN, _MAGNITUDE = "0x80000000", "0x7fffffff"
# Above the position of any element of a tile, and still positive when doubled.
_NOWHERE = 1 << 29


def _ordered(writer: Writer, word: str) -> str:
    """The integer that compares as an fp32 does, or the reverse: a negative one has its other bits flipped."""
    flips = writer.pure("r", "and.b32", writer.pure("r", "shr.s32", word, 31), _MAGNITUDE)
    return writer.pure("r", "xor.b32", word, flips)


class _Reduction(Combine):
    @property
    def commutes(self) -> bool:
        return self.single is not None and self.single.name in COMMUTATIVE

    def start(self, layout: Layout, bits: Bits) -> Tiles:
        """Combines the register bits `bits` of the operands."""
        emitter, op = self.emitter, self.op
        order, product = bits + layout.drop(bits).registers, produced_by(op.operands[0], "mul")
        tiles, chained = reordered(emitter.operands(op), layout.registers, order), 0
        fuses = op.attrs.get("fuses") and self.single
        if fuses and product and emitter.layouts.of.get(product.result, layout) == layout:
            factors = reordered([emitter.tile(factor, layout) for factor in product.operands], layout.registers, order)
            chained, dtype = min(len(bits), _CHAIN_BITS), product.result.dtype
            (sums,), opcode = parts_of(tiles, 1 << chained)[0], f"fma.rn.{type_name(dtype)}"
            for a, b in parts_of(factors, 1 << chained)[1:]:
                sums = [emitter.writer.pure(kind_of(dtype), opcode, *terms) for terms in zip(a, b, sums)]
            tiles = [sums]
        return self.along_registers(tiles, len(bits) - chained)

    def along_registers(self, tiles: Tiles, count: int) -> Tiles:
        """Combines the lowest `count` register bits."""
        for _ in range(count):
            tiles = self(*parts_of(tiles, 2))
        return tiles

    def along_lanes(self, tiles: Tiles, stage: LaneStage) -> Tiles:
        """Unless the combiner commutes, lanes that ought to hold copies may differ. The first of them counts."""
        if stage.redux:
            return self.by_redux(tiles)
        for position, scattered in stage.steps:
            kept = sent = tiles
            if scattered:
                middle, is_upper = len(tiles[0]) // 2, self.emitter.thread_bit(position)
                low, high = [tile[:middle] for tile in tiles], [tile[middle:] for tile in tiles]
                kept, sent = self.selected(is_upper, high, low), self.selected(is_upper, low, high)
            tiles = self(kept, self.shuffled("bfly", sent, 1 << position))
        return tiles

    def by_redux(self, tiles: Tiles) -> Tiles:
        assert self.single is not None
        writer, name, dtype = self.emitter.writer, self.single.name, self.dtypes[0]
        if dtype.integral:
            opcode = f"redux.sync.{name}.{type_name(dtype) if name in ('add', 'min', 'max') else 'b32'}"
            return [[writer.compute("r", opcode, element, -1) for element in tiles[0]]]
        # The least and the greatest integer both stand for a NaN, so one can be made to lose or to win.
        nan = _MAGNITUDE if (name == "max") == bool(self.single.attrs.get("propagate_nan")) else _SIGN
        results = []
        for element in tiles[0]:
            is_nan = writer.pure("p", "setp.nan.f32", element, element)
            key = writer.pure("r", "selp.b32", nan, _ordered(writer, element), is_nan)
            results.append(_ordered(writer, writer.compute("r", f"redux.sync.{name}.s32", key, -1)))
        return [results]

    def finish(self, tiles: Tiles) -> Tiles:
        return tiles


class _FirstExtreme(_Reduction):
    """`argmax` and `argmin`. Each thread starts from the worst number at no position, and so never holds a NaN.

    Zeros of either sign tie, and `redux.sync` cannot say which it picked. So where the number itself is wanted, a
    position carries its element's sign as an extra, lowest bit.
    """

    def __init__(self, emitter: Emitter, op: Op) -> None:
        super().__init__(emitter, op)
        self.writer, self.name, self.dtype = emitter.writer, op.attrs["extreme"], self.dtypes[0]
        self.is_float = self.dtype.kind == "float"
        self.keeps_sign = self.is_float and bool(emitter.users.get(op.results[0]))
        self.beats = "gt" if self.name == "max" else "lt"

    @property
    def commutes(self) -> bool:
        return True

    def _compare(self, relation: str, left: str, right: str) -> str:
        return self.writer.pure("p", f"setp.{relation}.{type_name(self.dtype)}", left, right)

    def start(self, layout: Layout, bits: Bits) -> Tiles:
        writer, op = self.writer, self.op
        tiles = reordered(self.emitter.operands(op), layout.registers, bits + layout.drop(bits).registers)
        parts, unit = parts_of(tiles, 1 << len(bits)), math.prod(op.operands[0].shape[op.attrs["axis"] + 1 :])
        ends = (-math.inf, math.inf) if self.is_float else limits_of(self.dtype)
        worst, relation = (ends[0], "ge") if self.name == "max" else (ends[1], "le")
        results = []
        for number, first in enumerate(parts[0][1]):
            best, offset = constant(writer, worst, self.dtype), writer.constant("r", _NOWHERE)
            # From the last to the first, so that a tie goes to the earlier. A comparison with a NaN is false.
            for (elements, _), index in reversed(list(zip(parts, span(bits)))):
                wins = self._compare(relation, elements[number], best)
                best = writer.pure("r", "selp.b32", elements[number], best, wins)
                offset = writer.pure("r", "selp.b32", index // unit, offset, wins)
            position = integers.add(writer, first, offset)
            if self.keeps_sign:
                sign = writer.pure("r", "shr.u32", best, 31)
                position = integers.add(writer, integers.multiply_constant(writer, position, 2), sign)
            results.append((best, position))
        return [list(tile) for tile in zip(*results)]

    def __call__(self, left: Tiles, right: Tiles) -> Tiles:
        writer, results = self.writer, []
        for a, a_at, b, b_at in zip(*left, *right):
            earlier = writer.pure(
                "p", "and.pred", self._compare("eq", a, b), writer.pure("p", "setp.lt.s32", a_at, b_at)
            )
            wins = writer.pure("p", "or.pred", self._compare(self.beats, a, b), earlier)
            results.append((writer.pure("r", "selp.b32", a, b, wins), writer.pure("r", "selp.b32", a_at, b_at, wins)))
        return [list(tile) for tile in zip(*results)]

    def by_redux(self, tiles: Tiles) -> Tiles:
        writer, results = self.writer, []
        for element, position in zip(*tiles):
            if self.is_float:
                key = writer.compute("r", f"redux.sync.{self.name}.s32", _ordered(writer, element), -1)
                best = _ordered(writer, key)
            else:
                best = writer.compute("r", f"redux.sync.{self.name}.{type_name(self.dtype)}", element, -1)
            contender = writer.pure("r", "selp.b32", position, _MAGNITUDE, self._compare("eq", element, best))
            results.append((best, writer.compute("r", "redux.sync.min.s32", contender, -1)))
        return [list(tile) for tile in zip(*results)]

    def finish(self, tiles: Tiles) -> Tiles:
        if not self.is_float:
            return tiles
        writer, results = self.writer, []
        for best, position in zip(*tiles):
            if self.keeps_sign:
                magnitude = writer.pure("r", "and.b32", best, _MAGNITUDE)
                best = writer.pure("r", "or.b32", magnitude, writer.pure("r", "shl.b32", position, 31))
                position = writer.pure("r", "shr.u32", position, 1)
                found = writer.pure("p", "setp.lt.s32", position, _NOWHERE)
                best = writer.pure("r", "selp.b32", best, constant(writer, math.nan, self.dtype), found)
            results.append((best, writer.pure("r", "and.b32", position, _NOWHERE - 1)))
        return [list(tile) for tile in zip(*results)]


def reduce(emitter: Emitter, op: Op) -> Tiles:
    reduction = (_FirstExtreme if "extreme" in op.attrs else _Reduction)(emitter, op)
    layout, result = emitter.layouts.working(op), emitter.layouts[op.results[0]]
    shape, axis = op.operands[0].shape, op.attrs["axis"]
    bits, plan = axis_bits(shape, axis), plan_of(op, layout, result)
    tiles = reduction.start(layout, tuple(bit for bit in bits if bit in layout.registers))
    tiles, last = reduction.along_lanes(tiles, plan.first), plan.second or plan.first
    if plan.exchanged:
        tiles = reduction.across_warps(crossings_of(op)[0], tiles)
        tiles = reduction.along_registers(tiles, len(set(bits) & set(plan.exchanged.registers)))
        tiles = reduction.along_lanes(tiles, last)
    held, wanted = last.result, result.push(embedding_without(shape, axis))
    copies_agree = reduction.commutes or all(step.scattered for step in last.steps)
    in_place = copies_agree and stays_in_threads(held, wanted)
    operands = zip(tiles, reduction.dtypes)
    if in_place:
        return reduction.finish([emitter.relabel(tile, dtype, held, wanted) for tile, dtype in operands])
    return reduction.finish([shuffled_to(emitter, tile, dtype, held, wanted) for tile, dtype in operands])


LOWERINGS = {"reduce": reduce}
