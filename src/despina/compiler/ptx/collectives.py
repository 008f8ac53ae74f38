"""Scans, gathers and histograms: operations in which threads need each other's elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from despina.compiler.ptx import integers
from despina.compiler.ptx.combining import Combine, Tiles, crossings_of, parts_of, reordered
from despina.compiler.ptx.elements import Tile, both, extend, fresh_words, select, truncate, unpack
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.shared_memory import displaced, load_tile, store_tile, vector_suffix
from despina.compiler.schedule.memory.scratch import Run, scan_runs
from despina.core import dtypes
from despina.ir import Op
from despina.ir.buffers import SharedExchange
from despina.layout.bits import all_bits, axis_bits, span
from despina.layout.registers import LANE_BITS, Layout
from despina.layout.shared import packed


class _Scan:
    """Scans each run of the axis's bits, lowest first, and passes each run's totals on to the next."""

    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer, self.combine = emitter, emitter.writer, Combine(emitter, op)
        self.reverse = bool(op.attrs.get("reverse"))
        self.crossings: Iterator[SharedExchange] = iter(crossings_of(op))

    def inclusive(self, tiles: Tiles, layout: Layout, runs: Sequence[Run]) -> Tiles:
        if runs and runs[0].place == "registers":
            parts = self._along_registers(tiles, layout, runs[0])
            before = self._before(parts[-1], layout.drop(runs[0].bits), runs[1:])
            return self._merged([self._extended(*before, part) for part in parts], layout, runs[0])
        return self._extended(*self._before(tiles, layout, runs), tiles)

    def _in_order(self, tiles: Tiles, run: Run) -> list[Tiles]:
        return parts_of(tiles, 1 << len(run.bits))[:: -1 if self.reverse else 1]

    def _merged(self, parts: list[Tiles], layout: Layout, run: Run) -> Tiles:
        parts = parts[:: -1 if self.reverse else 1]
        tiles = [[element for group in zip(*operand) for element in group] for operand in zip(*parts)]
        return reordered(tiles, layout.in_registers(run.bits).registers, layout.registers)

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
        parts = self._in_order(reordered(tiles, layout.registers, layout.in_registers(run.bits).registers), run)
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


LOWERINGS = {"scan": scan, "gather": gather, "histogram": histogram}
