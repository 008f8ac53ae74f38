"""How the threads of a block share a reduction: within each thread, then across lanes, then across warps.

A butterfly step combines each register with that of another lane, and leaves both lanes with the same results. Where a
thread has several results in the making, the two lanes can divide them instead. Each sends the half that the other
keeps, so that the next step has half as many registers to shuffle:

    butterfly       lane 0: a0 b0  ->  a0+a1 b0+b1          scattering      lane 0: a0 b0  ->  a0+a1
                    lane 1: a1 b1  ->  a0+a1 b0+b1                          lane 1: a1 b1  ->  b0+b1

Eight sums over a warp then take 9 shuffles and not 40, and 8 more if every lane needs every sum.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from despina.layout.bits import Bits, without
from despina.layout.registers import LANE_BITS, VECTOR_BYTES, Layout

# Costs are in arithmetic instructions. A step across lanes also waits for its shuffle, which nothing else may hide.
_SHUFFLE, _STEP_LATENCY = 2, 4
_WORD_BYTES = 4


class Combiner(NamedTuple):
    """What combining two elements takes."""

    instructions: int
    words: int
    # What it takes to combine one element from each lane of a warp with `redux.sync`, where that can be done.
    by_redux: int | None = None


class LaneStep(NamedTuple):
    """Combines the lanes that differ at `position`. They divide the register bit `scattered`, if that is not zero."""

    position: int
    scattered: int = 0


class LaneStage(NamedTuple):
    """With `redux` one instruction takes the place of all steps. `result` is how the threads hold what comes out."""

    steps: tuple[LaneStep, ...]
    result: Layout
    redux: bool = False


class ReductionPlan(NamedTuple):
    """All layouts are over the operand's index.

    `exchanged`, where the axis spans warps, is the layout in which the warps' partial results are read back. The bits
    that remain of the axis then lie in registers, and in the lanes that `second` combines.
    """

    first: LaneStage
    exchanged: Layout | None = None
    second: LaneStage | None = None


def _butterflies(layout: Layout, bits: Bits) -> LaneStage:
    steps = tuple(LaneStep(layout.lanes.index(bit)) for bit in bits if bit in layout.lanes)
    return LaneStage(steps, layout.drop(bit for bit in bits if bit in layout.lanes))


def scattering(layout: Layout, bits: Bits) -> LaneStage:
    """The highest register bits go first, so that neighbours stay together for as long as they can."""
    registers, lanes, steps = list(layout.registers), list(layout.lanes), []
    for position in reversed([at for at, bit in enumerate(lanes) if bit in bits]):
        lanes[position] = registers.pop() if registers else 0
        steps.append(LaneStep(position, lanes[position]))
    return LaneStage(tuple(steps), Layout(tuple(registers), tuple(lanes), layout.warps))


def _cost(stage: LaneStage, count: int, combiner: Combiner) -> int:
    """For threads that start with `count` elements."""
    if stage.redux:
        return count * (combiner.by_redux or 0) + _STEP_LATENCY
    total = 0
    for step in stage.steps:
        count //= 2 if step.scattered else 1
        selects = 2 * combiner.words if step.scattered else 0
        total += count * (combiner.instructions + _SHUFFLE * combiner.words + selects) + _STEP_LATENCY
    return total


def _lane_stage(layout: Layout, bits: Bits, combiner: Combiner, wanted: Layout | None) -> tuple[int, LaneStage]:
    """The cheapest, with its cost. That includes the shuffles which lead on to `wanted`, if there is such a layout."""
    plain = _butterflies(layout, bits)
    choices = [plain, scattering(layout, bits)]
    if combiner.by_redux is not None and len(plain.steps) == LANE_BITS:
        choices.append(plain._replace(redux=True))

    def cost(stage: LaneStage) -> int:
        in_place = wanted is None or stage.result.lanes == wanted.lanes
        fetching = 0 if in_place or wanted is None else wanted.per_thread * combiner.words * _SHUFFLE + _STEP_LATENCY
        return _cost(stage, layout.per_thread, combiner) + fetching

    return min(((cost(stage), stage) for stage in choices), key=lambda entry: entry[0])


@lru_cache(maxsize=1024)
def plan_reduction(layout: Layout, bits: Bits, result: Layout, combiner: Combiner) -> ReductionPlan:
    """Of the axis `bits` of a tile in `layout`. Unless the axis spans warps, `result` must have the warps of that."""
    own = layout.drop(bit for bit in bits if bit in layout.registers)
    across = tuple(bit for bit in bits if bit in layout.warps)
    if not across:
        return ReductionPlan(_lane_stage(own, bits, combiner, result)[1])
    first = _lane_stage(own, bits, combiner, None)[1]
    # Lanes that are to hold copies of the result can share the reading, and combine what they read by shuffles.
    idle = [position for position, bit in enumerate(result.lanes) if not bit]
    plans = []
    for shared in range(min(len(idle), len(across)) + 1):
        lanes = tuple(dict(zip(idle, across[::-1][:shared])).get(at, bit) for at, bit in enumerate(result.lanes))
        exchanged = Layout(without(across, lanes) + result.registers, lanes, result.warps)
        cost, second = _lane_stage(result._replace(lanes=lanes), bits, combiner, result)
        cost += exchanged.per_thread * combiner.words * _WORD_BYTES * _SHUFFLE // VECTOR_BYTES
        cost += (exchanged.per_thread - result.per_thread) * combiner.instructions
        plans.append((cost, ReductionPlan(first, exchanged, second)))
    return min(plans, key=lambda entry: entry[0])[1]
