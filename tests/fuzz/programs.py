"""Whole programs: a random sequence of statements with control flow, or one of the dot templates."""

import math
from typing import NamedTuple

import compute
import dots
import memory
import ordering
import quantized
from addresses import addresses
from choices import Choices
from draft import BOOL, INT32, INT64, WILD, Draft, tame
from memory import operand
from streams import stream

_DEEPEST = 3
# Beyond this a tile spills, and the assembler can take a minute.
_MAX_PER_WARP = 4096


class Program(NamedTuple):
    """`source` defines `kernel` and its helpers. `launch` is plain data, in the form that `harness.py` reads."""

    source: str
    launch: dict


def _statements(draft, most):
    """Some statements, then a store of each tile that nothing has used."""
    first = len(draft.tiles)
    table = SIMPLE + CONTROL * (draft.depth < _DEEPEST)
    for _ in range(most):
        with draft.choices.scope("statement"):
            if draft.chance("present", 0.7):
                draft.pick("what", table)(draft)
    return first


def _store_unused(draft, first):
    for tile in draft.tiles[first:]:
        with draft.choices.scope(f"keep{tile.origin}"):
            if tile.origin in draft.unused and draft.chance("present", 1):
                memory.store(draft, tile)


def _carry(draft):
    """Variables for a region to assign. Each has a bound that every assignment keeps to."""
    carried = []
    for _ in range(3):
        with draft.choices.scope("carry"):
            if draft.chance("present", 0.55):
                tile = operand(draft)
                bound = min(tile.kind.exact, 1000) if tile.kind.is_float else tile.kind.largest
                carried.append(draft.define(tame(tile, bound).text, tile.kind, tile.shape, bound))
    return carried


def _body(draft, carried, most=4):
    first = _statements(draft, most)
    for tile in carried:
        with draft.choices.scope("assign"):
            if draft.chance("present", 0.9):
                new = operand(draft, [tile.kind], tile.shape)
                if tile.kind is not BOOL and not tile.kind.is_fp8 and draft.chance("accumulates", 0.6):
                    bound = WILD if tile.kind.is_float else tile.bound
                    new = new._replace(text=f"({tile} + {new})", bound=bound)
                draft.write(f"{tile} = {tame(new, tile.bound)}")
    _store_unused(draft, first)
    draft.unused.update(tile.origin for tile in carried)


def _condition(draft):
    names = ["tl.program_id(0)", *(name for name, _, _ in draft.counters)]
    if draft.chance("from data", 0.4):
        return operand(draft, [BOOL], ()).text
    test = draft.pick("test", ["== 0", "> 0", "% 2 == 1", "< 2", ">= 0", "< 0"])
    return f"{draft.pick('subject', names[::-1])} {test}"


def branch(draft):
    carried = _carry(draft)
    with draft.block(f"if {_condition(draft)}:"):
        _body(draft, carried)
    if draft.chance("else", 0.5):
        with draft.block("else:"):
            _body(draft, carried)


def _loop_body(draft, carried, advance):
    if advance:
        advance()
    first = len(draft.tiles) - bool(advance)
    if draft.chance("leaves", 0.25):
        _body(draft, carried, 2)
        with draft.block(f"if {_condition(draft)}:"):
            draft.write(draft.pick("how", ["break", "continue"]))
    _body(draft, carried)
    _store_unused(draft, first)


def _loop_start(draft):
    trips = draft.pick("trips", [1, 2, 0, 3, 5])
    carried = _carry(draft)
    with draft.choices.scope("cursor"):
        return trips, carried, memory.cursor(draft, trips) if draft.chance("present", 0.5) else None


def counted_loop(draft):
    trips, carried, advance = _loop_start(draft)
    start, step = draft.pick("start", [0, 0, 3, -2]), draft.pick("step", [1, 1, 2, -1, -3])
    stop = draft.number(start + trips * step - draft.chance("ragged", 0.3) * (step - 1 if step > 0 else step + 1), 0.8)
    bounds = f"{draft.number(start)}, {stop}, {draft.number(step) if step > 0 else step}"
    stages = f", num_stages={draft.between('stages', 1, 4)}" if draft.chance("staged", 0.3) else ""
    counter = draft.name("k")
    with draft.block(f"for {counter} in {'tl.range' if stages else 'range'}({bounds}{stages}):"):
        draft.counters.append((counter, *sorted([start, start + max(trips - 1, 0) * step])))
        _loop_body(draft, carried, advance)


def open_loop(draft):
    trips, carried, advance = _loop_start(draft)
    counter = draft.let("k", f"tl.full((), 0, {draft.pick('counter', [INT32, INT32, INT64])})")
    limit = draft.number(trips, 0.8)
    if draft.chance("from data", 0.3):
        limit = draft.let("limit", f"{operand(draft, [INT32], ())} % {trips + 1}")
    with draft.block(f"while {counter} < {limit}:"):
        draft.write(f"{counter} += 1")
        draft.counters.append((counter, 1, max(trips, 1)))
        _loop_body(draft, carried, advance)


def early_return(draft):
    if not draft.counters and draft.chance("returns", 0.4):
        with draft.block(f"if {_condition(draft)}:"):
            draft.write("return")


SIMPLE = [
    *[memory.load] * 4,
    *[compute.integer_arithmetic, compute.float_arithmetic, compute.reduction] * 3,
    *[compute.cast, compute.reshape, compute.permute, compute.index, compute.scan, compute.dot] * 2,
    *(compute.scalar, compute.constant, compute.rounded_function, compute.unary, compute.extremum),
    *(compute.comparison, compute.logic, compute.selection, compute.bitcast, compute.broadcast),
    *(compute.join, compute.split, compute.gather, compute.histogram, compute.reorder),
    *(compute.special_function, compute.decode, compute.butterflies),
    *(memory.store, memory.update_in_place, memory.round_trip, memory.window),
    *(memory.shared_atomic, memory.private_atomic),
]
CONTROL = [branch, branch, counted_loop, counted_loop, counted_loop, open_loop, early_return]


def tiles(draft):
    draft.grid = (draft.between("programs", 1, 3),)
    _store_unused(draft, _statements(draft, draft.pick("length", [4, 8, 8, 14])))


KINDS = {
    "tiles": [tiles],
    "addresses": [addresses],
    "streams": [stream],
    "dots": [*[dots.matmul, dots.attention, dots.phases] * 2, dots.matmul, dots.recurrence, dots.scaled],
    "scaled": [dots.scaled],
    "quantized": [*[quantized.dequantised_tile, quantized.weight_only_matmul] * 2, quantized.block_scaled_matmul],
    "attention": [dots.tuned_attention],
    "gradients": [dots.attention_gradients],
    "ordering": [*[ordering.own_accesses] * 5, ordering.sliding_results, ordering.sliding_results, ordering.waiting],
}
_MIX = ["tiles", "dots", "ordering", "tiles", "dots", "addresses", "ordering", "attention", "quantized"]


def generate(choices: Choices, kind: str) -> Program:
    """`kind` is a key of `KINDS`, or "all", which mixes them."""
    draft = Draft(choices)
    if kind == "all":
        kind = _MIX[choices.seed % len(_MIX)]
    multiplies = kind in ("dots", "scaled")
    draft.tidy = draft.chance("tidy", 0.65 if multiplies else 0.3)
    draft.tuned = draft.tidy and multiplies and draft.chance("tuned", 0.6)
    draft.gathers = multiplies and draft.chance("gathers", 0.06)
    draft.pick("template", KINDS[kind])(draft)
    fewest = math.prod(sorted(draft.blocks)[-2:]) // _MAX_PER_WARP
    options = {
        "num_warps": max(fewest, draft.warps or draft.pick("warps", [4, 8, 4, 8] if draft.tidy else [4, 1, 2, 8]))
    }
    if draft.chance("unfused", 0.1):
        options["enable_fp_fusion"] = False
    if draft.chance("stages given", 0.6):
        options["num_stages"] = draft.between("stages", 1 + draft.tuned, 4)
    if not multiplies and draft.chance("exact warps", 0.5):
        options["exact_warps"] = True
    if kind in ("tiles", "streams") and draft.chance("few registers", 0.3):
        options["maxnreg"] = 24
    kernel = draft.source()
    helpers = [text.lstrip() for name, text in compute.HELPERS.items() if name in kernel]
    source = "\n\n".join(f"@despina.jit\n{text}" for text in [*helpers, kernel])
    return Program(source, {"grid": draft.grid, "options": options, "arguments": draft.arguments})
