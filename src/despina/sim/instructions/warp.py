"""Exchanges between the lanes of a warp. None of them orders memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from despina.sim.block import Block
from despina.sim.convergence import ballot, members_of, require
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.errors import UndefinedBehavior
from despina.sim.instructions.bits import LOGIC
from despina.sim.instructions.floating import extreme
from despina.sim.operands import Operands
from despina.sim.rounding import FORMATS
from despina.sim.scalars import B32, F32, PRED, WARP, Array, Mask, poison
from despina.sim.signals import Step

_LANES = np.arange(1024, dtype=np.int32) % WARP
_LANE_BITS = np.uint32(1) << _LANES.astype(np.uint32)
_EVERY_LANE = 0xFFFF_FFFF


def participants(operands: Operands, text: str) -> Callable[[Block, Mask], Array]:
    """Read a `membermask` operand. The result gives, for each thread, the lanes that take part with it."""
    slot = operands.source(text, B32)
    operands.convergence = convergence = members_of(slot)
    everyone = operands.symbols.constants.get(slot) == _EVERY_LANE

    def members(block: Block, mask: Mask) -> Array:
        named = block.values[slot]
        if everyone and mask is None:
            return named
        flags = block.flags(mask)
        for thread in (flags & (named & _LANE_BITS[: block.size] == 0)).nonzero()[0]:
            problem = f"The member mask {named[thread]:#010x} leaves out the thread that executes the instruction."
            raise block.site.error(UndefinedBehavior, problem, "name every executing lane in the mask", thread)
        require(block, mask, convergence)
        return named & ballot(flags)

    return members


def _by_lane(values: Array, members: Array) -> tuple[Array, Array]:
    """For each thread, the values of its warp's lanes, and which of those lanes take part with it."""
    return values.reshape(-1, WARP).repeat(WARP, axis=0), members[:, None] & _LANE_BITS[:WARP] != 0


def _write_pair(block: Block, slots: tuple[int, int | None], value: Array, flag: Array, mask: Mask) -> None:
    block.write(slots[0], value, mask)
    if slots[1] is not None:
        block.write(slots[1], flag, mask)


@decodes("shfl.sync")
def _shuffle(opcode: Opcode) -> Builder:
    mode = opcode.require("up", "down", "bfly", "idx")
    opcode.require("b32")

    def route(block: Block, choice: Array, limits: Array) -> tuple[Array, Array]:
        """The thread that each reads from, and whether that was within its segment."""
        lane, choice, limits = _LANES[: block.size], choice.view(np.int32) & 31, limits.view(np.int32)
        segment = limits >> 8 & 31
        bound = lane & segment | limits & 31 & ~segment
        if mode == "idx":
            other = lane & segment | choice & ~segment
        else:
            other = lane ^ choice if mode == "bfly" else lane - choice if mode == "up" else lane + choice
        inside = other >= bound if mode == "up" else other <= bound
        return block.threads + (other - lane) * inside, inside

    known_routes: dict[tuple[int, int, int], tuple[Array, Array]] = {}

    def build(operands: Operands) -> Step:
        texts = operands.exactly(5)
        source, choice, limits = (operands.source(text, B32) for text in texts[1:4])
        members_in, destinations = participants(operands, texts[4]), operands.destination_pair(texts[0], B32)
        constants = operands.symbols.constants
        fixed = (constants[choice], constants[limits]) if choice in constants and limits in constants else None
        everyone = constants.get(operands.source(texts[4], B32)) == _EVERY_LANE

        def step(block: Block, mask: Mask) -> None:
            members, found = members_in(block, mask), known_routes.get((block.size, *fixed)) if fixed else None
            others, inside = found or route(block, block.values[choice], block.values[limits])
            if fixed and not found:
                known_routes[block.size, fixed[0], fixed[1]] = others, inside
            value = block.values[source].take(others)
            if mask is not None or not everyone:
                value[members & _LANE_BITS.take(others) == 0] = poison(32)
            _write_pair(block, destinations, value, inside, mask)

        return step

    return build


@decodes("vote.sync")
def _vote(opcode: Opcode) -> Builder:
    mode = opcode.require("all", "any", "uni", "ballot")
    result = opcode.scalar("b32" if mode == "ballot" else "pred")

    def build(operands: Operands) -> Step:
        first, second, third = operands.exactly(3)
        condition, members_in = operands.condition(second), participants(operands, third)
        destination = operands.destination(first, result)

        def step(block: Block, mask: Mask) -> None:
            members = members_in(block, mask)
            votes = ballot(condition(block)) & members
            unanimous, some = votes == members, votes != 0
            outcomes = {"ballot": votes, "all": unanimous, "any": some, "uni": unanimous | ~some}
            block.write(destination, outcomes[mode], mask)

        return step

    return build


@decodes("redux.sync", types=("f32",))
def _reduce_floats(opcode: Opcode) -> Builder:
    opcode.require("f32")
    form = FORMATS["f32"]
    pairwise = extreme(opcode.require("min", "max"), form, bool(opcode.take("NaN")))
    kept = ~form.sign_bit if opcode.take("abs") else ~np.uint32(0)

    def build(operands: Operands) -> Step:
        first, second, third = operands.exactly(3)
        source, members_in = operands.source(second, F32), participants(operands, third)
        destination = operands.destination(first, F32)

        def step(block: Block, mask: Mask) -> None:
            mine = block.values[source] & kept
            lanes, included = _by_lane(mine, members_in(block, mask))
            # A thread's own value stands in for the lanes that are left out, and changes no extreme.
            lanes = np.where(included, lanes, mine[:, None])
            while lanes.shape[1] > 1:
                lanes = pairwise(lanes[:, 0::2], lanes[:, 1::2])
            block.write(destination, lanes.ravel(), mask)

        return step

    return build


@decodes("redux.sync")
def _reduce(opcode: Opcode) -> Builder:
    name = opcode.require("add", "min", "max", *LOGIC)
    scalar = opcode.scalar("b32") if name in LOGIC else opcode.scalar("u32", "s32")
    operation = (LOGIC | {"add": np.add, "min": np.minimum, "max": np.maximum})[name]
    limits = np.iinfo(scalar.dtype)
    neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)

    def build(operands: Operands) -> Step:
        first, second, third = operands.exactly(3)
        source, members_in = operands.source(second, scalar), participants(operands, third)
        destination = operands.destination(first, scalar)

        def step(block: Block, mask: Mask) -> None:
            lanes, included = _by_lane(block.values[source].view(scalar.dtype), members_in(block, mask))
            total = operation.reduce(lanes, axis=1, dtype=scalar.dtype, where=included, initial=neutral)
            block.write(destination, total.view(np.uint32), mask)

        return step

    return build


@decodes("match.any.sync", "match.all.sync")
def _match(opcode: Opcode) -> Builder:
    scalar, needs_all = opcode.scalar("b32", "b64"), "all" in opcode.name

    def build(operands: Operands) -> Step:
        first, second, third = operands.exactly(3)
        source, members_in = operands.source(second, scalar), participants(operands, third)
        destinations = operands.destination_pair(first, B32)

        def step(block: Block, mask: Mask) -> None:
            members, mine = members_in(block, mask), block.values[source]
            lanes, included = _by_lane(mine, members)
            equal = np.packbits(included & (lanes == mine[:, None]), bitorder="little").view(np.uint32)
            unanimous = equal == members
            _write_pair(block, destinations, equal * unanimous if needs_all else equal, unanimous, mask)

        return step

    return build


@decodes("elect.sync")
def _elect(opcode: Opcode) -> Builder:
    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        members_in = participants(operands, second)
        lane, _, chosen = first.partition("|")
        destinations = operands.destination(lane, B32), operands.destination(chosen, PRED)

        def step(block: Block, mask: Mask) -> None:
            members = members_in(block, mask)
            lowest = members & -members
            leader = (np.frexp(lowest)[1] - 1).astype(np.uint32)
            _write_pair(block, destinations, leader, lowest == _LANE_BITS[: block.size], mask)

        return step

    return build


@decodes("activemask")
def _active_mask(opcode: Opcode) -> Builder:
    opcode.require("b32")

    def build(operands: Operands) -> Step:
        destination = operands.destination(operands.exactly(1)[0], B32)
        return lambda block, mask: block.write(destination, ballot(block.flags(mask)), mask)

    return build
