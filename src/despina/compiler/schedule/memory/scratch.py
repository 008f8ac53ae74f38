"""Plans the shared memory that an operation needs only while it runs, and attaches it as `scratch`.

Most such needs are exchanges. A reduction or a scan across warps is one too: it moves the warp bits of its axis into
registers or lanes, after which each warp can finish alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from despina.compiler.schedule.context import Context, describe
from despina.compiler.schedule.layouts.assignment import Layouts
from despina.compiler.schedule.layouts.reductions import plan_of
from despina.ir import Block, Op, Value
from despina.ir.buffers import Scratch, SharedExchange
from despina.ir.rewrite import users_of
from despina.layout.bits import Bits, axis_bits
from despina.layout.exchange import can_shuffle, plan_exchange
from despina.layout.registers import VECTOR_BYTES, Layout

_UNLIMITED = 1 << 30
# The shared memory that one change of layout should stay within, as a rule and with `minimize_smem`.
_BUDGETS = (32 * 1024, 4096)
_PURPOSES = {"convert_layout": "change of layout", "reduce": "reduction across warps", "scan": "scan across warps"}


class Run(NamedTuple):
    """Consecutive bits of a scanned axis that are all in "registers", in adjacent "lanes", or in "warps"."""

    place: str
    bits: Bits


def scan_runs(layout: Layout, bits: Bits) -> list[Run]:
    def place(numbered: tuple[int, int]) -> tuple[str, int]:
        position, bit = numbered
        if bit in layout.lanes:
            return "lanes", layout.lanes.index(bit) - position
        return ("registers" if bit in layout.registers else "warps"), 0

    return [Run(key[0], tuple(bit for _, bit in run)) for key, run in groupby(enumerate(bits), place)]


def returns_to_copies(op: Op) -> bool:
    """Only an element's owner performs an atomic or an ordered load."""
    return op.name in ("atomic", "cas") or (op.name == "load" and bool(op.attrs.get("order")))


def attach_scratch(body: Block, layouts: Layouts, context: Context) -> None:
    used = set(users_of(body))
    for op in body.walk():
        size = 0
        if op.name in ("gather", "histogram"):
            stored = op.operands[0] if op.name == "gather" else op.result
            size = stored.type.size * stored.dtype.bytes
        crossings = []
        for tiles, source, result in _moves(op, layouts, used):
            budget = _BUDGETS[context.choices.minimize_smem] if op.name == "convert_layout" else _UNLIMITED
            stmatrix = context.target.has("stmatrix") and all(source.lanes)
            exchanges = tuple(plan_exchange(source, result, tile.dtype.bytes, stmatrix, budget) for tile in tiles)
            offsets = []
            for exchange in exchanges:
                offsets.append(size)
                size += max(exchange.shared.size, VECTOR_BYTES)
            crossings.append(SharedExchange(exchanges, tuple(offsets)))
        if size:
            owner = describe(op, _PURPOSES.get(op.name, op.name))
            op.attrs = op.attrs | {"scratch": Scratch(owner, size, crossings)}


def _moves(op: Op, layouts: Layouts, used: set[Value]) -> Iterator[tuple[Sequence[Value], Layout, Layout]]:
    layout = layouts.working(op)
    if op.name == "convert_layout" and not can_shuffle(layout, layouts[op.result]):
        yield op.results, layout, layouts[op.result]
    elif op.name == "reduce":
        plan = plan_of(op, layout, layouts[op.results[0]])
        if plan.exchanged:
            yield op.operands, plan.first.result, plan.exchanged
    elif op.name == "scan":
        for run in scan_runs(layout, axis_bits(op.operands[0].shape, op.attrs["axis"])):
            if run.place == "warps":
                yield op.operands, layout, layout.in_registers(run.bits)
            layout = layout.drop(run.bits)
    elif returns_to_copies(op) and op.result in used and not all(layout.warps):
        yield op.results, layout, layout
