"""Finds the loops in which a program may wait for another, and makes their polling loads volatile.

    while load(flag) == 0: pass        becomes        while load(flag, volatile) == 0: pass

Otherwise the load could be served from L1 for ever, or hoisted by ptxas, and later loads could start before
the loop had ended. A load polls if the loop's exit depends on it and it asks to bypass the cache, or its address never
changes. So a binary search keeps its plain loads. So does an iterative method, which is told from a wait for several
flags by its tile feeding a value that also depends on itself.
"""

from __future__ import annotations

from despina.ir import Effect, Function, Op, Value, own_effects
from despina.ir.pointers import reachable
from despina.ir.rewrite import carried_of, inputs_of

_UNCACHED = (".cv", ".cg")


def may_wait(function: Function) -> bool:
    """Whether the exit of some loop depends on memory that the loop reads."""
    return any(_deciding_reads(op, _sources_within(op)) for op in function.body.walk() if op.name == "while")


def make_polls_volatile(function: Function) -> None:
    for loop in [op for op in function.body.walk() if op.name == "while"]:
        sources = _sources_within(loop)
        carried = {arg for region in loop.regions for arg in region.args}
        recurrences = [arg for arg in carried if arg in reachable(sources[arg], sources)]
        refined = reachable(recurrences, sources)
        for read in _deciding_reads(loop, sources):
            if read.name != "load" or own_effects(read) & Effect.ORDERS:
                continue
            moves = not carried.isdisjoint(reachable(read.operands[:1], sources))
            is_data = moves or (read.result.shape and read.result in refined)
            if not is_data or read.attrs.get("cache") in _UNCACHED:
                read.attrs = read.attrs | {"volatile": True}


def _deciding_reads(loop: Op, sources: dict[Value, list[Value]]) -> list[Op]:
    """Assembly may read memory even if it calls itself pure."""
    deciding = reachable(loop.regions[0].yields, sources)
    reads = (op for op in loop.walk() if op.name == "asm" or own_effects(op) & Effect.READS)
    return [op for op in reads if not deciding.isdisjoint(op.results)]


def _sources_within(loop: Op) -> dict[Value, list[Value]]:
    """What each value that the loop defines depends on, by data or by control."""
    sources: dict[Value, list[Value]] = {}
    for op in loop.walk():
        if op is loop:
            sources.update((arg, [following]) for _, args, following, _ in carried_of(loop) for arg in args)
        elif op.name == "if":
            for result, *yielded in zip(op.results, *(region.yields for region in op.regions)):
                sources[result] = [*op.operands, *yielded]
        else:
            defined = [*op.results, *(arg for region in op.regions for arg in region.args)]
            sources.update(dict.fromkeys(defined, inputs_of(op)))
    return sources
