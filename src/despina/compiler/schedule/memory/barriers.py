"""Inserts the barriers that memory accesses need, once every buffer has its bytes.

The state is the set of accesses since the last barrier, carried around back edges to a fixed point. An access that
conflicts with one of them gets a barrier first. Global memory counts too, so that a program sees its own accesses in
order whichever threads the layouts chose, unless dependence analysis shows that two threads never meet there.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from despina.compiler.analysis.dependence import Dependences, Separations
from despina.compiler.schedule.layouts.assignment import Layouts
from despina.ir import LOOPS, POINTER_ACCESSES, SPECS, Block, Effect, Op, buffers_of
from despina.ir.buffers import Buffer
from despina.ir.mma import TCGEN05
from despina.ir.rewrite import users_of
from despina.ir.schema import BufferUse
from despina.layout.bits import Bits

# Accesses through one argument are compared in pairs, so past this many since the last barrier another is cheaper.
_MAX_COMPARED = 32


class _Access(NamedTuple):
    """Of a buffer, or of global memory by an operation."""

    place: Buffer | Op
    writes: bool
    # The outermost loop round the operation whose back edge has come since.
    loop: Op | None = None


State = frozenset[_Access]
_CLEAR: State = frozenset()


def insert_barriers(body: Block, layouts: Layouts, dependences: Dependences) -> Separations:
    """`body` is the function's, or its consumers'. Gives the separations under which no more barriers are needed."""
    inserter = _Inserter(body, layouts, dependences)
    inserter.visit(body, _CLEAR)
    return Separations().union(*inserter.assumed.values())


def synchronizes(op: Op) -> bool:
    """Whether every warp must reach the operation before any leaves it."""
    if "scratch" in op.attrs:
        return not op.attrs["scratch"].within_warps
    return op.name in ("barrier", "cta_barrier") or _is_tcgen05_dot(op) or bool(op.attrs.get("meets_itself"))


def _is_tcgen05_dot(op: Op) -> bool:
    return op.name == "async_dot" and op.attrs["mma"] is TCGEN05


def _around(loop: Op, state: State) -> State:
    """The state at the top of the next iteration."""
    inside = set(loop.walk())
    crossing = {access for access in state if access.place in inside}
    return state - crossing | {access._replace(loop=loop) for access in crossing}


class _Inserter:
    def __init__(self, body: Block, layouts: Layouts, dependences: Dependences) -> None:
        self.layouts, self.dependences, self.used = layouts, dependences, set(users_of(body))
        # What each operation without a barrier before it relies on. The last visit to it has the whole state.
        self.assumed: dict[Op, Separations] = {}

    def visit(self, block: Block, state: State) -> State:
        # The block stays whole until the end, as the analyses walk it meanwhile.
        pending = block.ops
        ops: list[Op] = []

        def barrier(at: Op) -> State:
            if not ops or ops[-1].name != "barrier":
                ops.append(Op("barrier", (), {}, (), (), at.location))
            return _CLEAR

        for position, op in enumerate(pending):
            checked, left = self._accesses(op)
            order = op.attrs.get("order") if op.name in POINTER_ACCESSES else None
            # A release publishes the whole program's writes, and an acquire holds back the whole program's reads.
            releases = order in ("release", "acq_rel")
            separations = None if releases else self._independent(state, checked)
            self.assumed[op] = separations or Separations()
            if separations is None:
                state = barrier(op)
            if op.name == "barrier":
                state = barrier(op)
                continue
            ops.append(op)
            state = (_CLEAR if synchronizes(op) else self._visit_regions(op, state)) | frozenset(left)
            followed = position + 1 < len(pending) and pending[position + 1].name == "barrier"
            if order in ("acquire", "acq_rel") and not synchronizes(op) and not followed:
                state = barrier(op)
        block.ops = ops
        return state

    def _visit_regions(self, op: Op, state: State) -> State:
        if op.name == "if":
            return self.visit(op.regions[0], state) | self.visit(op.regions[1], state)
        while op.name in LOOPS:
            tested = self.visit(op.regions[0], state) if op.name == "while" else state
            after = _around(op, self.visit(op.regions[-1], tested))
            if after <= state:
                return tested
            state |= after
        return state

    def _accesses(self, op: Op) -> tuple[list[_Access], list[_Access]]:
        """What must not conflict with earlier accesses, and what later ones must not conflict with.

        An asynchronous access is checked where it starts and counts from where it is awaited. A pipeline's slots need
        no more: its schedule keeps them apart.
        """
        if _is_tcgen05_dot(op):
            # It has a barrier of its own, before which it writes only its scales.
            return [_Access(buffer, True) for buffer in op.attrs["tensors"][1:]], []
        use = SPECS[op.name].buffers or BufferUse(Effect.NONE, Effect.NONE)
        checked, left = (
            [_Access(buffer, effect == Effect.WRITES_ON_CHIP) for buffer in buffers_of(op) if effect] for effect in use
        )
        if op.name in POINTER_ACCESSES:
            access = _Access(op, op.name not in ("load", "cp_async"))
            return [*checked, access], [*left, access]
        return checked, left

    def _independent(self, state: State, accesses: list[_Access]) -> Separations | None:
        """Under which the accesses may follow those in `state` with no barrier."""
        pairs = []
        for later, earlier in itertools.product(accesses, state):
            first, second = earlier.place, later.place
            if not (earlier.writes or later.writes):
                continue
            if isinstance(first, Buffer) and isinstance(second, Buffer) and first.overlaps(second):
                return None
            if isinstance(first, Op) and isinstance(second, Op) and not self._is_harmless(first, second):
                pairs.append((first, second, earlier.loop))
        if (
            sum(self.dependences.separate_storage([first], [second]) is None for first, second, _ in pairs)
            > _MAX_COMPARED
        ):
            return None
        found = Separations()
        for first, second, loop in pairs:
            separations = self.dependences.independent(first, second, loop, self._owner_bits(first, second))
            if separations is None:
                return None
            found |= separations
        return found

    def _is_harmless(self, first: Op, second: Op) -> bool:
        """Whether one thread makes both accesses, or they are atomics whose order cannot be seen."""
        if all(_only_owners_access(op) and not any(self.layouts.working(op).threads) for op in (first, second)):
            return True
        if not first.name == second.name == "atomic" or not self.used.isdisjoint(first.results + second.results):
            return False
        return first.attrs["kind"] == second.attrs["kind"] != "exch"

    def _owner_bits(self, first: Op, second: Op) -> Bits | None:
        """The index bits that choose an element's thread, if it has just one and the same in both accesses."""
        layout = self.layouts.working(first)
        alone = not layout.copy_mask or (_only_owners_access(first) and _only_owners_access(second))
        same = layout.threads == self.layouts.working(second).threads
        return tuple(bit for bit in layout.threads if bit) if alone and same else None


def _only_owners_access(access: Op) -> bool:
    """Of the threads that hold copies of an element, all make a plain load, and only the first any other access."""
    return access.name != "load" or bool(access.attrs.get("order"))
