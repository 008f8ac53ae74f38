"""Inserts the barriers that memory accesses need, once every buffer has its bytes.

The state is the set of accesses since the last barrier, carried around back edges to a fixed point. An access that
conflicts with one of them gets a barrier first. Global memory counts too, where two accesses go through the same
argument, so that a program reads what it wrote whichever threads the layouts chose.
"""

from __future__ import annotations

from typing import NamedTuple

from despina.compiler.analysis.aliasing import Aliasing
from despina.compiler.schedule.layouts.assignment import Layouts
from despina.ir import LOOPS, POINTER_ACCESSES, SPECS, Block, Effect, Function, Op, buffers_of
from despina.ir.buffers import Buffer
from despina.ir.mma import TCGEN05
from despina.ir.rewrite import blocks_of
from despina.ir.schema import BufferUse


class _Access(NamedTuple):
    """Of a buffer, or of global memory by an operation."""

    place: Buffer | Op
    writes: bool
    # Whether a back edge has come since, after which the operation's pointers may be other addresses.
    moved: bool = False


State = frozenset[_Access]
_CLEAR: State = frozenset()


def insert_barriers(function: Function, body: Block, layouts: Layouts, arguments_apart: bool) -> None:
    """`body` is the function's, or its consumers'. Without `arguments_apart`, any two arguments may overlap."""
    _Inserter(function, layouts, arguments_apart).visit(body, _CLEAR)


def synchronizes(op: Op) -> bool:
    """Whether every warp must reach the operation before any leaves it."""
    if "scratch" in op.attrs:
        return not op.attrs["scratch"].within_warps
    return op.name in ("barrier", "cta_barrier") or _is_tcgen05_dot(op)


def _is_tcgen05_dot(op: Op) -> bool:
    return op.name == "async_dot" and op.attrs["mma"] is TCGEN05


def _around(loop: Op, state: State) -> State:
    """The state at the top of the next iteration. Separate programs promise each other no order."""
    if loop.name == "persistent_loop" or not any(isinstance(access.place, Op) for access in state):
        return state
    blocks = [block for region in loop.regions for block in blocks_of(region)]
    varying = {value for block in blocks for value in block.args}
    varying.update(value for block in blocks for op in block.ops for value in op.results)
    return frozenset(
        access._replace(moved=True) if isinstance(access.place, Op) and access.place.operands[0] in varying else access
        for access in state
    )


class _Inserter:
    def __init__(self, function: Function, layouts: Layouts, arguments_apart: bool) -> None:
        self.layouts, self.aliasing, self.arguments_apart = layouts, Aliasing(function), arguments_apart

    def visit(self, block: Block, state: State) -> State:
        pending, block.ops = block.ops, []

        def barrier(at: Op) -> State:
            if not block.ops or block.ops[-1].name != "barrier":
                block.ops.append(Op("barrier", (), {}, (), (), at.location))
            return _CLEAR

        for position, op in enumerate(pending):
            checked, left = self._accesses(op)
            order = op.attrs.get("order") if op.name in POINTER_ACCESSES else None
            # A release publishes the whole program's writes, and an acquire holds back the whole program's reads.
            releases = order in ("release", "acq_rel")
            if releases or any(self._conflict(earlier, access) for access in checked for earlier in state):
                state = barrier(op)
            if op.name == "barrier":
                state = barrier(op)
                continue
            block.ops.append(op)
            state = (_CLEAR if synchronizes(op) else self._visit_regions(op, state)) | frozenset(left)
            followed = position + 1 < len(pending) and pending[position + 1].name == "barrier"
            if order in ("acquire", "acq_rel") and not synchronizes(op) and not followed:
                state = barrier(op)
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

        An asynchronous access is checked where it starts and counts from where it is awaited. A ring's own slots need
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

    def _conflict(self, earlier: _Access, later: _Access) -> bool:
        first, second = earlier.place, later.place
        if not (earlier.writes or later.writes):
            return False
        if isinstance(first, Buffer) or isinstance(second, Buffer):
            return isinstance(first, Buffer) and isinstance(second, Buffer) and first.overlaps(second)
        apart = self.arguments_apart and self.aliasing.roots(first).isdisjoint(self.aliasing.roots(second))
        if apart or {first.name, second.name} <= {"atomic", "cas"}:
            return False
        layout = self.layouts.working(first)
        same_threads = layout == self.layouts.working(second) and (
            not layout.copy_mask or earlier.writes == later.writes
        )
        shifted = earlier.moved and earlier.writes != later.writes
        return shifted or not (same_threads and first.operands[0] is second.operands[0])
