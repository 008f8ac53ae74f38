"""What reductions and scans share: applying their combiner to whole tiles of registers."""

from __future__ import annotations

from despina.compiler.ptx.arithmetic import elementwise
from despina.compiler.ptx.elements import Tile, select, shuffle
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.shared_memory import travel
from despina.compiler.schedule.layouts.reductions import single_operation
from despina.ir import Op
from despina.ir.buffers import SharedExchange
from despina.layout.bits import Bits
from despina.layout.registers import register_numbers

# The operands of a reduction or a scan, which move together: one tile for each.
Tiles = list[Tile]


class Combine:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.op, self.region = emitter, op, op.regions[0]
        self.dtypes = [operand.dtype for operand in op.operands]
        self.single = single_operation(op)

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


def crossings_of(op: Op) -> tuple[SharedExchange, ...]:
    return op.attrs["scratch"].crossings if "scratch" in op.attrs else ()


def reordered(tiles: Tiles, held: Bits, wanted: Bits) -> Tiles:
    return [[tile[number] for number in register_numbers(held, wanted)] for tile in tiles]


def parts_of(tiles: Tiles, count: int) -> list[Tiles]:
    """Splits along the lowest register bits."""
    return [[tile[start::count] for tile in tiles] for start in range(count)]
