"""Reductions, scans, gathers and histograms: operations in which threads need each other's elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from despina.compiler.ptx import integers
from despina.compiler.ptx.arithmetic import elementwise
from despina.compiler.ptx.casts import type_name
from despina.compiler.ptx.elements import Tile, both, extend, fresh_words, kind_of, select, shuffle, truncate, unpack
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.shared_memory import displaced, load_tile, store_tile, travel, vector_suffix
from despina.compiler.schedule.memory.scratch import Run, scan_runs
from despina.core import dtypes
from despina.ir import ELEMENTWISE, Op
from despina.ir.buffers import SharedExchange
from despina.ir.rewrite import produced_by
from despina.layout.bits import Bits, all_bits, axis_bits, span
from despina.layout.registers import LANE_BITS, Layout, register_numbers
from despina.layout.shared import packed

# The operands of a reduction or a scan, which move together: one tile for each.
Tiles = list[Tile]
_WARP_REDUCIBLE = ("add", "min", "max", "and", "or", "xor")
# A sum of products is made of chains of eight multiply-adds, which leaves enough of them independent.
_CHAIN_BITS = 3


class _Combiner:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.op, self.region = emitter, op, op.regions[0]
        self.dtypes = [operand.dtype for operand in op.operands]
        only = self.region.ops[0] if len(self.region.ops) == 1 else None
        plain = only and only.operands == self.region.args and only.results == self.region.yields
        self.single = only if only and plain and only.name in ELEMENTWISE else None

    def __call__(self, left: Tiles, right: Tiles) -> Tiles:
        emitter, region = self.emitter, self.region
        if self.single:
            return [elementwise(emitter.writer, emitter.target, self.single, left + right)]
        combined = []
        for elements in zip(*left, *right):
            emitter.tiles.update(zip(region.args, ([element] for element in elements)))
            emitter.run(region)
            combined.append([emitter.scalar(value) for value in region.yields])
        return [list(tile) for tile in zip(*combined)]

    def shuffled(self, mode: str, tiles: Tiles, lane: str | int) -> Tiles:
        return [shuffle(self.emitter.writer, mode, tile, dtype, lane) for tile, dtype in zip(tiles, self.dtypes)]

    def selected(self, condition: str, chosen: Tiles, other: Tiles) -> Tiles:
        writer, sides = self.emitter.writer, zip(chosen, other, self.dtypes)
        return [[select(writer, condition, a, b, dtype) for a, b in zip(left, right)] for left, right, dtype in sides]

    def across_warps(self, crossing: SharedExchange, tiles: Tiles) -> Tiles:
        return travel(self.emitter, crossing, self.op.attrs["scratch"], tiles, self.dtypes)


def _crossings(op: Op) -> tuple[SharedExchange, ...]:
    return op.attrs["scratch"].crossings if "scratch" in op.attrs else ()


def _reordered(tiles: Tiles, held: Bits, wanted: Bits) -> Tiles:
    return [[tile[number] for number in register_numbers(held, wanted)] for tile in tiles]


def _parts(tiles: Tiles, count: int) -> list[Tiles]:
    """Splits along the lowest register bits."""
    return [[tile[start::count] for tile in tiles] for start in range(count)]


def reduce(emitter: Emitter, op: Op) -> Tiles:
    combine, layout = _Combiner(emitter, op), emitter.layouts.working(op)
    bits = axis_bits(op.operands[0].shape, op.attrs["axis"])
    in_registers = tuple(bit for bit in bits if bit in layout.registers)
    order, product = in_registers + layout.drop(bits).registers, produced_by(op.operands[0], "mul")
    tiles, chained = _reordered(emitter.operands(op), layout.registers, order), 0
    if (
        op.attrs.get("fuses")
        and combine.single
        and product
        and emitter.layouts.of.get(product.result, layout) == layout
    ):
        factors = _reordered([emitter.tile(factor, layout) for factor in product.operands], layout.registers, order)
        chained, dtype = min(len(in_registers), _CHAIN_BITS), product.result.dtype
        tiles = _parts(tiles, 1 << chained)[0]
        for a, b in _parts(factors, 1 << chained)[1:]:
            tiles = [
                [
                    emitter.writer.pure(kind_of(dtype), f"fma.rn.{type_name(dtype)}", *terms)
                    for terms in zip(a, b, *tiles)
                ]
            ]
    for _ in in_registers[chained:]:
        tiles = combine(*_parts(tiles, 2))
    in_lanes, dtype = [bit for bit in bits if bit in layout.lanes], op.operands[0].dtype
    name = combine.single.name if combine.single else ""
    if len(in_lanes) == LANE_BITS and dtype.integral and dtype.bits == 32 and name in _WARP_REDUCIBLE:
        opcode = f"redux.sync.{name}.{type_name(dtype) if name in ('add', 'min', 'max') else 'b32'}"
        tiles, in_lanes = [[emitter.writer.compute("r", opcode, element, -1) for element in tiles[0]]], []
    for bit in in_lanes:
        position = layout.lanes.index(bit)
        left, right = tiles, combine.shuffled("bfly", tiles, 1 << position)
        if name not in _WARP_REDUCIBLE:
            # Both lanes must reach the same result, even if the combiner does not commute.
            upper = emitter.thread_bit(position)
            left, right = combine.selected(upper, right, left), combine.selected(upper, left, right)
        tiles = combine(left, right)
    for crossing in _crossings(op):
        tiles = combine.across_warps(crossing, tiles)
        for _ in set(bits) & set(layout.warps):
            tiles = combine(*_parts(tiles, 2))
    return tiles


class _Scan:
    """Scans each run of the axis's bits, lowest first, and passes each run's totals on to the next."""

    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.combine = emitter, emitter.writer, _Combiner(emitter, op)
        self.reverse = bool(op.attrs.get("reverse"))
        self.crossings: Iterator[SharedExchange] = iter(_crossings(op))

    def inclusive(self, tiles: Tiles, layout: Layout, runs: Sequence[Run]) -> Tiles:
        if runs and runs[0].place == "registers":
            parts = self._along_registers(tiles, layout, runs[0])
            before = self._before(parts[-1], layout.drop(runs[0].bits), runs[1:])
            return self._merged([self._extended(*before, part) for part in parts], layout, runs[0])
        return self._extended(*self._before(tiles, layout, runs), tiles)

    def _in_order(self, tiles: Tiles, run: Run) -> list[Tiles]:
        return _parts(tiles, 1 << len(run.bits))[:: -1 if self.reverse else 1]

    def _merged(self, parts: list[Tiles], layout: Layout, run: Run) -> Tiles:
        parts = parts[:: -1 if self.reverse else 1]
        tiles = [[element for group in zip(*operand) for element in group] for operand in zip(*parts)]
        return _reordered(tiles, layout.in_registers(run.bits).registers, layout.registers)

    def _extended(self, prefix: Tiles, present: Tile, tiles: Tiles) -> Tiles:
        """Puts `prefix` before `tiles`, in the registers and threads where there is one."""
        writer = self.writer
        if all(writer.constants.get(flag) == 0 for flag in present):
            return tiles
        operands = zip(self.combine(prefix, tiles), tiles, self.combine.dtypes)
        return [[select(writer, *entry, dtype) for entry in zip(present, new, old)] for new, old, dtype in operands]

    def _before(self, totals: Tiles, layout: Layout, runs: Sequence[Run]) -> tuple[Tiles, Tile]:
        """What precedes each of `totals`, and whether anything does."""
        writer, count = self.writer, len(totals[0])
        if not runs:
            return totals, [writer.constant("p", 0)] * count
        run, rest = runs[0], layout.drop(runs[0].bits)
        if run.place == "registers":
            parts = self._along_registers(totals, layout, run)
            outer, present = self._before(parts[-1], rest, runs[1:])
            prefixes = [outer] + [self._extended(outer, present, part) for part in parts[:-1]]
            flags = [[present]] + [[[writer.constant("p", 1)] * len(present)]] * (len(parts) - 1)
            return self._merged(prefixes, layout, run), self._merged(flags, layout, run)[0]
        size = 1 << len(run.bits)
        place = self.emitter.by_thread(tuple(1 << run.bits.index(b) if b in run.bits else 0 for b in layout.threads))
        place = writer.pure("r", "xor.b32", place, size - 1) if self.reverse else place
        scan_run = self._along_lanes if run.place == "lanes" else self._along_warps
        inner, whole = scan_run(totals, layout, run, place)
        outer, present = self._before(whole, rest, runs[1:])
        follows = writer.pure("p", "setp.ne.b32", place, 0)
        flags_now = [
            follows if writer.constants.get(flag) == 0 else writer.pure("p", "or.pred", flag, follows)
            for flag in present
        ]
        return self.combine.selected(follows, self._extended(outer, present, inner), outer), flags_now

    def _along_registers(self, tiles: Tiles, layout: Layout, run: Run) -> list[Tiles]:
        """The inclusive scan within the run, one place at a time."""
        parts = self._in_order(_reordered(tiles, layout.registers, layout.in_registers(run.bits).registers), run)
        return list(accumulate(parts, self.combine))

    def _along_lanes(self, totals: Tiles, layout: Layout, run: Run, place: str) -> tuple[Tiles, Tiles]:
        """What precedes this thread within the run (anything, in the first), and the whole run."""
        writer, combine, mode = self.writer, self.combine, "down" if self.reverse else "up"
        unit = 1 << layout.lanes.index(run.bits[0])
        for distance in all_bits(1 << len(run.bits)):
            reaches = writer.pure("p", "setp.ge.u32", place, distance)
            totals = combine.selected(reaches, combine(combine.shuffled(mode, totals, distance * unit), totals), totals)
        mask, lane = (unit << len(run.bits)) - unit, self.emitter.by_thread(all_bits(1 << LANE_BITS))
        last = writer.pure("r", "and.b32", lane, 31 ^ mask) if self.reverse else writer.pure("r", "or.b32", lane, mask)
        return combine.shuffled(mode, totals, unit), combine.shuffled("idx", totals, last)

    def _along_warps(self, totals: Tiles, layout: Layout, run: Run, place: str) -> tuple[Tiles, Tiles]:
        parts = self._in_order(self.combine.across_warps(next(self.crossings), totals), run)
        inner = whole = parts[0]
        for at in range(1, len(parts)):
            inner = self.combine.selected(self.writer.pure("p", "setp.ge.u32", place, at), whole, inner)
            whole = self.combine(whole, parts[at])
        return inner, whole


def scan(emitter: Emitter, op: Op) -> Tiles:
    layout = emitter.layouts.working(op)
    runs = scan_runs(layout, axis_bits(op.operands[0].shape, op.attrs["axis"]))
    return _Scan(emitter, op).inclusive(emitter.operands(op), layout, runs)


def gather(emitter: Emitter, op: Op) -> Tiles:
    writer, (source, index), axis = emitter.writer, op.operands, op.attrs["axis"]
    (_, held), (_, layout) = emitter.layouts.demands(op)
    stored = dtypes.uint8 if source.dtype.bits == 1 else source.dtype
    shared, base = packed(all_bits(source.type.size), stored.bytes), emitter.shared_address(op.attrs["scratch"])
    store_tile(emitter, emitter.tile(source, held), source.dtype, held, shared, base, held.copy_mask)
    emitter.barrier()
    offset_of = {
        bit: shared.offset(source_bit)
        for other in range(len(source.shape))
        for bit, source_bit in zip(axis_bits(index.shape, other), axis_bits(source.shape, other))
        if other != axis
    }
    own = integers.add(writer, base, emitter.by_thread(tuple(offset_of.get(bit, 0) for bit in layout.threads)))
    stride = shared.offset(next(iter(axis_bits(source.shape, axis)), 0))
    gathered: Tile = []
    for position, offset in zip(
        emitter.tile(index, layout), span(tuple(offset_of.get(b, 0) for b in layout.registers))
    ):
        # An index out of range gives some other element, and not a fault.
        position = writer.pure("r", "and.b32", position, source.shape[axis] - 1)
        address = integers.add(writer, own, integers.multiply_constant(writer, position, stride))
        words = fresh_words(writer, stored, 1)
        writer.statement(
            f"ld.shared.{vector_suffix(words, stored.bytes, True)}", *words, displaced(writer, address, offset)
        )
        gathered += [truncate(writer, words[0], source.dtype)] if source.dtype.bits == 1 else unpack(words, stored, 1)
    return [gathered]


def histogram(emitter: Emitter, op: Op) -> Tiles:
    writer, bins, result = emitter.writer, op.attrs["bins"], emitter.layouts[op.result]
    shared, base = packed(all_bits(bins), 4), emitter.shared_address(op.attrs["scratch"])
    store_tile(
        emitter, [writer.constant("r", 0)] * result.per_thread, dtypes.int32, result, shared, base, result.copy_mask
    )
    emitter.barrier()
    owner = emitter.first_among(emitter.layouts.working(op).copy_mask)
    for value, mask in zip(*emitter.operands(op)):
        counted = both(writer, both(writer, mask, writer.pure("p", "setp.lt.u32", value, bins)), owner)
        address = integers.add(writer, base, integers.multiply_constant(writer, extend(writer, value, dtypes.int32), 4))
        writer.statement("red.shared.add.u32", displaced(writer, address), 1, guard=counted)
    emitter.barrier()
    return [load_tile(emitter, dtypes.int32, result, shared, base)]


LOWERINGS = {"reduce": reduce, "scan": scan, "gather": gather, "histogram": histogram}
