"""Adds a conversion wherever a tile is needed in a layout that its threads cannot form alone.

It goes in the block that defines the tile, just before the first operation that needs it, so it is never inside a
loop that the tile is outside of. A tile that comes from a ring buffer or a small load is simply read again.
"""

from __future__ import annotations

from collections.abc import Iterable

from despina.compiler.schedule.layouts.assignment import Demand, Layouts
from despina.compiler.schedule.layouts.rematerialization import operand_layout
from despina.ir import CARRYING_LOOPS, Block, Op, Value
from despina.ir.rewrite import produced_by
from despina.layout.exchange import stays_in_threads
from despina.layout.registers import Layout


def insert_conversions(body: Block, layouts: Layouts, early: bool) -> None:
    """With `early` each follows the definition at once, where its scratch cannot meet a pipeline that fills later."""
    _Inserter(layouts, early).visit(body, ())


class _Inserter:
    def __init__(self, layouts: Layouts, early: bool) -> None:
        self.layouts, self.early = layouts, early
        self.met: set[Demand] = set()
        # The operations so far of the block that defines each value.
        self.home: dict[Value, list[Op]] = {}

    def visit(self, block: Block, results: tuple[Value, ...]) -> None:
        layouts, pending = self.layouts, block.ops
        block.ops = []
        self.home.update(dict.fromkeys(block.args, block.ops))
        for op in pending:
            if not (op.results and op.results[0] in layouts.rematerialized):
                self._meet(layouts.demands(op), op)
            for region in op.regions:
                carries = op.name == "if" or (op.name in CARRYING_LOOPS and region is op.regions[-1])
                self.visit(region, op.results if carries else ())
            block.ops.append(op)
            self.home.update(dict.fromkeys(op.results, block.ops))
        self._meet(((value, layouts[result]) for value, result in zip(block.yields, results)), None)

    def _reads_again(self, value: Value, layout: Layout) -> bool:
        if value.op is not None and value in self.layouts.repeatable:
            return self.layouts.patterns[value.op].suits(layout)
        return produced_by(value, "shared_load") is not None

    def _meet(self, demands: Iterable[Demand], user: Op | None) -> None:
        layouts, pending = self.layouts, list(demands)
        while pending:
            demand = value, layout = pending.pop()
            if not value.shape or demand in self.met:
                continue
            self.met.add(demand)
            if value.op is not None and value in layouts.rematerialized:
                pending += ((operand, operand_layout(value.op, layout)) for operand in value.op.operands)
            elif not any(stays_in_threads(layouts[copy], layout) for copy in (value, *layouts.copies[value])):
                ops, site = self.home[value], user or value.op
                if read := value.op if self._reads_again(value, layout) else None:
                    copy = Op(read.name, read.operands, read.attrs, (), [value.type], read.location)
                    ops.insert(ops.index(read) + 1, copy)
                    if read.name == "load":
                        layouts.at[copy] = layout
                        layouts.patterns[copy], layouts.addresses[copy] = (
                            layouts.patterns[read],
                            layouts.addresses[read],
                        )
                else:
                    copy = Op("convert_layout", (value,), {}, (), [value.type], site.location if site else None)
                    layouts.at[copy] = layouts[value]
                    ops.insert(ops.index(value.op) + 1 if self.early and value.op else len(ops), copy)
                layouts.of[copy.result] = layout
                layouts.copies[value].append(copy.result)
