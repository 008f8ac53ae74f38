"""From the front end's IR to PTX: simplify, schedule until the kernel fits the card, and emit."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from despina.compiler.analysis.emulation import note_emulations
from despina.compiler.analysis.guards import Guard
from despina.compiler.lowered import LedgerEntry, LoweredKernel, Note
from despina.compiler.notes import Notes
from despina.compiler.ptx.module import emit
from despina.compiler.schedule.context import Choices, Context
from despina.compiler.schedule.memory.allocation import footprint
from despina.compiler.schedule.mma.dots import is_asynchronous
from despina.compiler.schedule.plan import Schedule, schedule
from despina.compiler.transforms.carried_tiles import scalarize_carried_tiles
from despina.compiler.transforms.combine import combine
from despina.compiler.transforms.dead_code import remove_dead_code
from despina.compiler.transforms.interior_masks import skip_interior_masks
from despina.compiler.transforms.licm import hoist_invariants
from despina.compiler.transforms.short_loops import inline_short_loops
from despina.core.errors import OutOfResources
from despina.core.options import CompileOptions
from despina.core.targets import Target
from despina.ir import Function, Op
from despina.layout.tensor_memory import TENSOR_COLUMNS

_DEFAULT_STAGES = 3
_MAX_THREADS = 1024
# Two warpgroups can hide each other's waits. With fewer, occupancy is worth more than a producer.
_ENOUGH_WARPS = 8


@contextmanager
def _without_collections() -> Iterator[None]:
    """Nearly all that a compilation allocates lives to its end, so the cycle collector would only walk it again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def lower(function: Function, target: Target, options: CompileOptions) -> LoweredKernel:
    if 32 * options.num_warps > _MAX_THREADS:
        raise OutOfResources(32 * options.num_warps, _MAX_THREADS, "threads", remedy="use a num_warps of 32 or less")
    notes = Notes()
    function = simplify(function, target, options, notes)
    planned, context = fit(function, target, options, notes)
    module = emit(planned, target, options)
    return LoweredKernel(
        name=module.name,
        ptx=module.text,
        threads=module.threads,
        shared_bytes=planned.shared_bytes,
        tensor_maps=tuple(planned.maps),
        guard=" and ".join(sorted(context.guard.conditions)),
        assertions=module.assertions,
        ledger=_ledger(planned),
        notes=tuple(Note(*entry) for entry in notes.entries | context.notes.entries),
        disjoint=tuple(sorted(context.guard.disjoint)),
        resident=planned.producer.registers.blocks if planned.producer and planned.producer.persistent else 0,
        tensor_columns=planned.tensor_columns,
        blocks_per_sm=planned.resident_warps(target) // options.num_warps,
    )


def simplify(function: Function, target: Target, options: CompileOptions, notes: Notes) -> Function:
    def takes_fp8(dot: Op) -> bool:
        context = Context(target, options.num_warps, Choices(1, 1, False, False), Guard(allowed=False), notes)
        return target.has("fp8") and (target.has("fp8_mma") or is_asynchronous(dot, context))

    remove_dead_code(function.body)
    function = inline_short_loops(function)
    function = scalarize_carried_tiles(function)
    function = combine(function, takes_fp8, options.enable_fp_fusion, notes)
    remove_dead_code(function.body)
    function = skip_interior_masks(function, 32 * options.num_warps)
    hoist_invariants(function.body)
    note_emulations(function, target, notes)
    return function


def fit(function: Function, target: Target, options: CompileOptions, notes: Notes) -> tuple[Schedule, Context]:
    """The first schedule that fits. The compiler gives up its own choices before it lowers the caller's depth."""
    stages = _DEFAULT_STAGES if options.num_stages is None else max(1, options.num_stages)
    asked = [op.attrs["num_stages"] for op in function.body.walk() if "num_stages" in op.attrs]
    deepest, by_caller = max([stages, *asked]), options.num_stages is not None or bool(asked)
    refused: Schedule | None = None
    for ceiling in range(deepest, 0, -1):
        for planned, context in _attempts(function, target, options, stages, ceiling):
            if planned.shared_bytes > target.shared_limit:
                smallest = planned
            elif refused is None:
                return planned, context
            elif options.strict and by_caller:
                raise _out_of("shared", refused, target.shared_limit, f"num_stages={ceiling} would fit")
            else:
                text = (
                    f"num_stages={deepest} needs {refused.shared_bytes} bytes of shared memory and {target.name} has "
                    f"{target.shared_limit}, so `{function.name}` uses num_stages={ceiling}"
                )
                notes.add("fitted" if by_caller else "chosen", text)
                return planned, context
        refused = refused or smallest
    raise _out_of("shared", smallest, target.shared_limit, "use smaller tiles; num_stages is already 1")


def _attempts(
    function: Function, target: Target, options: CompileOptions, stages: int, ceiling: int
) -> Iterator[tuple[Schedule, Context]]:
    """Schedules of one depth, from the fastest to the smallest."""
    choices = Choices(stages, ceiling, warp_specialize=options.maxnreg is None, persistent=True)

    @functools.cache
    def attempt(**changes: Any) -> tuple[Schedule, Context]:
        context = Context(
            target, options.num_warps, choices._replace(**changes), Guard(options.guarded, options.noalias), Notes()
        )
        planned = schedule(function, context)
        if planned.tensor_columns <= TENSOR_COLUMNS:
            return planned, context
        if not context.choices.tensor_memory:
            raise _out_of("tensor", planned, TENSOR_COLUMNS, "use smaller tiles")
        planned, context = attempt(**changes, tensor_memory=False)
        context.notes.add("declined", "plain dots use mma.sync, because their accumulators do not fit in tensor memory")
        return planned, context

    def warps(**changes: Any) -> int:
        planned = attempt(**changes)[0]
        return planned.resident_warps(target) if planned.shared_bytes <= target.shared_limit else 0

    def without_producer(reason: str, **changes: Any) -> tuple[Schedule, Context]:
        planned, context = attempt(warp_specialize=False, **changes)
        context.notes.add("declined", f"neither TMA nor a producer warp is used: {reason}")
        return planned, context

    producer = attempt()[0].producer
    if not producer:
        yield attempt()
        yield attempt(minimize_smem=True)
        return
    # A persistent kernel cannot reuse its rings in its epilogue, and must not lose a block on each SM by that.
    crowded = producer.persistent and (producer.registers.limited_by_memory or not warps())
    best = {"persistent": False} if crowded and warps(persistent=False) > warps() else {}
    if warps(**best) < _ENOUGH_WARPS and not _walks_tiles(function) and warps(warp_specialize=False) > warps(**best):
        yield without_producer("their rings would leave room for fewer warps on an SM")
    yield attempt(**best)
    yield attempt(persistent=False, minimize_smem=True)
    yield without_producer("their rings would not fit beside the kernel's other shared memory", minimize_smem=True)


def _walks_tiles(function: Function) -> bool:
    """A kernel whose dot loop lies in another is usually launched with one program for each SM, whatever would fit."""
    loops = [op for op in function.body.walk() if op.name in ("for", "while")]
    inner = (op for loop in loops for op in loop.regions[-1].walk() if op.name == "for")
    return any(op.name == "dot" for loop in inner for op in loop.regions[0].ops)


def _ledger(planned: Schedule) -> tuple[LedgerEntry, ...]:
    return tuple(LedgerEntry(b.owner, b.offset, b.size, b.memory, b.stages) for b in planned.buffers)


def _out_of(memory: str, planned: Schedule, limit: int, remedy: str) -> OutOfResources:
    unit, entries = "bytes" if memory == "shared" else "columns", [e for e in _ledger(planned) if e.memory == memory]
    owners = "\n".join(f"  {entry.size:>8} {unit} at {entry.offset:<8} {entry.owner}" for entry in entries)
    return OutOfResources(footprint(planned.buffers, memory), limit, f"{memory} memory", owners, remedy)
