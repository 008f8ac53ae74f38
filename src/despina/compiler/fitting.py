"""Fits a kernel to the card, by scheduling it again with other choices until its memory suffices.

A program whose tiles would overflow the registers gets more warps.

For shared memory, the compiler gives up its own choices first: a persistent grid, roomy scratch, then the producer
warp. Only then does it lower the caller's `num_stages`, and last of all it leaves the asynchronous matrix instructions,
whose operands must lie whole in shared memory, for `mma.sync`. Block sizes are never changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from despina.compiler.lowered import LedgerEntry
from despina.compiler.schedule.context import Choices, Context, Declined
from despina.compiler.schedule.memory.allocation import footprint
from despina.compiler.schedule.memory.registers import MAX_TILE_REGISTERS
from despina.compiler.schedule.pipelining.depth import stage_cost
from despina.compiler.schedule.pipelining.warp_specialization import reads_thread_ids
from despina.compiler.schedule.placement import Schedule
from despina.compiler.transforms.spin_loops import may_wait
from despina.core.errors import OutOfResources
from despina.core.occupancy import shared_budget
from despina.core.targets import FULL_REGISTER_WARPS, TENSOR_COLUMNS
from despina.ir import CARRYING_LOOPS, Function

_DEFAULT_STAGES = 3
# Two warpgroups can hide each other's waits. With fewer, occupancy is worth more than a producer.
_ENOUGH_WARPS = 8
# Operands that go through registers may well spill. Past this much of one in a thread, ptxas takes minutes.
_MAX_TILE_BYTES = 8192
# More warps must leave each thread at most this share of what it held.
_WORTHWHILE_SHARE = 0.8

_NO_MORE_WARPS = "the tiles may overflow the registers, but no warps are added"
_WITHOUT = {
    "warp_specialize": "no producer warp is used",
    "register_prefetch": "small loads are not made an iteration early",
}

Scheduler = Callable[[Function, Context], Schedule]


class Attempt(NamedTuple):
    schedule: Schedule
    context: Context

    @property
    def fits(self) -> bool:
        return self.schedule.shared_bytes <= self.context.target.shared_limit

    @property
    def resident_warps(self) -> int:
        """About how many of the caller's warps an SM holds at once."""
        return self.schedule.blocks_per_sm * self.context.warps if self.fits else 0

    def noting(self, text: str) -> Attempt:
        self.context.notes.add("declined", text)
        return self


def fit(function: Function, common: Context, schedule: Scheduler) -> Attempt:
    """The first schedule that fits."""
    options, target = common.options, common.target
    search = _Search(function, common, schedule)
    stages = _DEFAULT_STAGES if options.num_stages is None else max(1, options.num_stages)
    asked = [op.attrs["num_stages"] for op in function.body.walk() if "num_stages" in op.attrs]
    deepest, by_caller = max([stages, *asked]), options.num_stages is not None or bool(asked)
    choices = Choices(stages, deepest, warp_specialize=search.may_specialize, persistent=True)

    choices = search.with_enough_warps(choices)
    refused = search.best(choices)
    if refused.fits:
        return refused if options.exact_stages else search.deepened(refused)
    smallest = refused
    for ceiling in range(deepest - 1, 0, -1):
        smallest = search.best(choices._replace(stage_ceiling=ceiling))
        if smallest.fits:
            break
    if not smallest.fits:
        in_registers = search.without_asynchronous_mma(smallest)
        if in_registers is None:
            raise _out_of(
                "shared", smallest.schedule, target.shared_limit, "use smaller tiles; num_stages is already 1"
            )
        smallest = in_registers
    if (ceiling := smallest.context.choices.stage_ceiling) == deepest or not _has_loop(function):
        return smallest
    if options.strict and by_caller:
        raise _out_of("shared", refused.schedule, target.shared_limit, f"num_stages={ceiling} would fit")
    smallest.context.notes.add(
        "fitted" if by_caller else "chosen",
        f"num_stages={deepest} needs {refused.schedule.shared_bytes} bytes of shared memory and {target.name} has "
        f"{target.shared_limit}, so `{function.name}` uses num_stages={ceiling}",
    )
    return smallest


class _Search:
    def __init__(self, function: Function, common: Context, schedule: Scheduler) -> None:
        self.function, self.common, self.schedule = function, common, schedule
        self.attempt = functools.cache(self._attempt)
        self.may_specialize = common.options.maxnreg is None

    def _attempt(self, choices: Choices) -> Attempt:
        context = self.common.choosing(choices)
        try:
            planned = self.schedule(self.function, context)
        except Declined as declined:
            again = self._attempt(choices._replace(**dict.fromkeys([declined.choice], False)))
            again.context.notes.add("declined", f"{_WITHOUT[declined.choice]}: {declined.reason}", declined.op)
            return again
        if planned.tensor_columns <= TENSOR_COLUMNS:
            return Attempt(planned, context)
        if not choices.asynchronous_mma:
            raise _out_of("tensor", planned, TENSOR_COLUMNS, "use smaller tiles")
        again = self._attempt(choices._replace(asynchronous_mma=False))
        return again.noting("plain dots use mma.sync, because their accumulators do not fit in tensor memory")

    def with_enough_warps(self, choices: Choices) -> Choices:
        """Doubles the warps while the tiles overflow a thread's registers, which halves each thread's part."""
        options, asked = self.common.options, self.attempt(choices)
        if options.exact_warps or options.maxnreg or not (_is_crowded(asked) or options.spilled):
            return choices
        if asm := next((op for op in self.function.body.walk() if reads_thread_ids(op)), None):
            self.common.notes.add("declined", f"{_NO_MORE_WARPS}: its assembly depends on which threads there are", asm)
            return choices
        if may_wait(self.function):
            # Fewer programs would be on the card at once, and one might wait for another that cannot start.
            self.common.notes.add("declined", f"{_NO_MORE_WARPS}: its programs may wait for each other")
            return choices
        best = asked
        while _is_crowded(best):
            wider = self.attempt(choices._replace(warps=2 * best.context.warps))
            if wider.schedule.tile_registers > _WORTHWHILE_SHARE * best.schedule.tile_registers:
                self.common.notes.add("declined", f"{_NO_MORE_WARPS}: they would hold copies of the same tiles")
                break
            best = wider
        warps, needed = best.context.warps, asked.schedule.tile_registers
        reason = f"with num_warps={options.num_warps} its tiles would take {needed} of a thread's 255 registers"
        if options.spilled and warps < FULL_REGISTER_WARPS:
            warps, reason = 2 * warps, f"ptxas spilled with {warps}"
        elif options.spilled and best.schedule.producer:
            self.common.notes.add("declined", "no producer warp is used, since ptxas spilled with what that left over")
            choices, self.may_specialize = choices._replace(warp_specialize=False), False
        if warps == options.num_warps:
            return choices
        self.common.notes.add("chosen", f"{warps} warps run each program, since {reason}")
        return choices._replace(warps=warps)

    def best(self, choices: Choices) -> Attempt:
        """The fastest schedule of one pipeline depth that fits, or else the smallest."""
        for attempt in self._fastest_first(choices):
            if attempt.fits:
                break
        return attempt

    def _fastest_first(self, choices: Choices) -> Iterator[Attempt]:
        first = self.attempt(choices)
        if first.schedule.producer is None:
            yield first
            yield self.attempt(choices._replace(minimize_smem=True))
            return
        # A persistent kernel cannot reuse its ring buffers in its epilogue, which must not cost it occupancy.
        if first.schedule.persistent and (first.schedule.limited_by_memory or not first.fits):
            one_program_each = self.attempt(choices._replace(persistent=False))
            if one_program_each.resident_warps > first.resident_warps:
                first = one_program_each
        unspecialized = choices._replace(warp_specialize=False)
        prefix = "neither TMA nor a producer warp is used: their ring buffers would"
        if first.resident_warps < _ENOUGH_WARPS and not _walks_tiles(self.function):
            roomier = self.attempt(unspecialized)
            if roomier.resident_warps > first.resident_warps:
                yield roomier.noting(f"{prefix} leave room for fewer warps on an SM")
        yield first
        yield self.attempt(choices._replace(persistent=False, minimize_smem=True))
        smallest = self.attempt(unspecialized._replace(minimize_smem=True))
        yield smallest.noting(f"{prefix} not fit beside the kernel's other shared memory")

    def deepened(self, asked: Attempt) -> Attempt:
        """The same with more stages, where they pay."""
        cost, choices = stage_cost(self.function), asked.context.choices
        if cost is None or may_wait(self.function):
            return asked
        current = min(choices.stages_of(op) for op in self.function.body.walk() if op.name == "for")
        free = shared_budget(self.common.target, max(1, asked.schedule.blocks_per_sm)) - asked.schedule.shared_bytes
        if (stages := cost.useful_stages(current, free)) <= current:
            return asked
        wanted = choices._replace(stage_floor=stages, persistent=True, minimize_smem=False)
        deeper = self.best(wanted._replace(warp_specialize=self.may_specialize))
        enough = min(asked.resident_warps, _ENOUGH_WARPS) if cost.decodes else asked.resident_warps
        if not deeper.fits or deeper.resident_warps < enough:
            return asked
        deeper.context.notes.add("chosen", f"loads run {stages} stages ahead, since there is room for that many")
        return deeper

    def without_asynchronous_mma(self, refused: Attempt) -> Attempt | None:
        if not any(op.name == "async_dot" for op in refused.schedule.function.body.walk()):
            return None
        attempt = self.best(refused.context.choices._replace(asynchronous_mma=False, warp_specialize=False))
        text = (
            f"dots use mma.sync from registers, because the operands of {self.common.mma} would need "
            f"{refused.schedule.shared_bytes} bytes of shared memory; smaller tiles would be faster"
        )
        tiles = attempt.schedule.consumers.layouts.of.items()
        largest = max(layout.per_thread * tile.dtype.bytes for tile, layout in tiles)
        return attempt.noting(text) if attempt.fits and largest <= _MAX_TILE_BYTES else None


def _is_crowded(attempt: Attempt) -> bool:
    """In straight code ptxas can mostly delay loads until they fit, so that is left to show whether it spills."""
    overflows = attempt.schedule.tile_registers > MAX_TILE_REGISTERS
    return overflows and attempt.context.warps < FULL_REGISTER_WARPS and _has_loop(attempt.schedule.function)


def _has_loop(function: Function) -> bool:
    return any(op.name == "for" for op in function.body.walk())


def _walks_tiles(function: Function) -> bool:
    """A kernel whose dot loop lies in another is usually launched with one program for each SM, whatever would fit."""
    loops = [op for op in function.body.walk() if op.name in CARRYING_LOOPS]
    inner = (op for loop in loops for op in loop.regions[-1].walk() if op.name == "for")
    return any(op.name == "dot" for loop in inner for op in loop.regions[0].ops)


def ledger_of(planned: Schedule) -> tuple[LedgerEntry, ...]:
    return tuple(LedgerEntry(b.owner, b.offset, b.size, b.memory, b.stages) for b in planned.buffers)


def _out_of(memory: str, planned: Schedule, limit: int, remedy: str) -> OutOfResources:
    unit = "bytes" if memory == "shared" else "columns"
    entries = [entry for entry in ledger_of(planned) if entry.memory == memory]
    owners = "\n".join(f"  {entry.size:>8} {unit} at {entry.offset:<8} {entry.owner}" for entry in entries)
    return OutOfResources(footprint(planned.buffers, memory), limit, f"{memory} memory", owners, remedy)
