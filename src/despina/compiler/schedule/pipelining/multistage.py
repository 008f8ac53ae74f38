"""Multistage pipelining with `cp.async`, as on Ampere: a loop's loads run some iterations ahead, into ring buffers.

    for k:                                    cp_async(p[0]) into slot 0; cp_async(p[1]) into slot 1
      a = load(p[k])              becomes,    for k:
      acc = dot(a, b, acc)        with three    cp_async_wait() pending=1
                                  stages,       cp_async(p[k + 2]) into slot (k + 2) % 3
                                                acc = dot(shared_load(k % 3), b, acc)

The loop carries a second copy of whatever their addresses and masks depend on. A load is left alone if that includes
a dot, or if running it early could change what it reads.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import NamedTuple

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.dependence import Dependences, writes_among
from despina.compiler.analysis.linear_forms import LinearForms
from despina.compiler.schedule.context import Context, describe
from despina.compiler.schedule.mma.dots import feeding_loads, is_asynchronous
from despina.compiler.schedule.pipelining.async_copies import Copy, plan_copy
from despina.core import dtypes
from despina.ir import CARRYING_LOOPS, Block, Builder, Effect, Function, Op, Value, effects_of
from despina.ir.buffers import TileBuffer
from despina.ir.loops import LoopBounds
from despina.ir.rewrite import Rewriter, inputs_of


class _Slice(NamedTuple):
    """The operations of a loop body, and the positions of its carried values, that some addresses depend on."""

    ops: set[Op]
    carried: set[int]


def prefetch_loads(function: Function, context: Context) -> Function:
    loops = [op for op in function.body.walk() if op.name == "for"]
    for loop in loops:
        if loop.attrs.get("num_stages", 1) > 1 and not any(
            op.name in ("dot", "producer_acquire") for op in loop.regions[0].walk()
        ):
            context.notes.add("declined", "num_stages has no effect on a loop without a dot", loop)
    return (
        _Prefetcher(function, context).run(function) if any(feeding_loads(op.regions[0]) for op in loops) else function
    )


def _slice_of(body: Block, loads: Sequence[Op]) -> _Slice:
    own, found = set(body.ops), _Slice(set(), set())
    position = {arg: at for at, arg in enumerate(body.args[1:])}
    pending = [value for load in loads for value in load.operands[:2]]
    while pending:
        value = pending.pop()
        if value in position and position[value] not in found.carried:
            found.carried.add(position[value])
            pending.append(body.yields[position[value]])
        elif value.op in own and value.op not in found.ops:
            found.ops.add(value.op)
            pending += inputs_of(value.op)
    return found


class _Lookahead(Rewriter):
    """Replays a slice for an iteration that may not exist, so its loads are masked by `exists`."""

    def __init__(self, builder: Builder, mapping: MutableMapping[Value, Value], exists: Value) -> None:
        super().__init__(builder, mapping)
        self.exists = exists

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "load":
            return self.copy(op)
        pointers, mask, other = self.all_new(op.operands)
        mask = self.builder.emit("and", mask, self.builder.broadcast(self.exists, mask.shape))
        return self.builder.create("load", (pointers, mask, other), op.attrs)


class _Prefetcher(Rewriter):
    def __init__(self, function: Function, context: Context) -> None:
        super().__init__(self.builder_like(function))
        self.context = context
        self.forms = LinearForms(AxisInfoAnalysis(function, context.guard.allowed))
        self.dependences = Dependences(function, self.forms.axis_info, context.options.overlaps)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "for":
            return self.copy(op)
        if (stages := self.context.choices.stages_of(op)) < 2:
            for load in feeding_loads(op.regions[0]):
                self.context.notes.add("declined", "the load is not prefetched: its loop has one stage", load)
            return self.copy(op)
        copies = {}
        for load in feeding_loads(op.regions[0]):
            copy = plan_copy(load, self.forms)
            if reason := copy.obstacle or self._obstacle(op, load):
                self.context.notes.add("declined", f"the load is not prefetched: {reason}", load)
            else:
                copies[load] = copy
        return self._pipeline(op, copies, stages) if copies else self.copy(op)

    def _obstacle(self, loop: Op, load: Op) -> str:
        body = loop.regions[0]
        if effects_of(loop) & Effect.ORDERS:
            return "its loop holds a barrier, an atomic, a volatile load or impure assembly"
        inner_loops = [op for op in body.walk() if op.name in CARRYING_LOOPS]
        if any(op.name == "dot" for inner in inner_loops for op in inner.regions[-1].walk()):
            return "an inner loop has the pipeline"
        needed = _slice_of(body, [load]).ops
        if any(op.name in ("dot", "for", "while", "asm") or (op.regions and effects_of(op)) for op in needed):
            return "its address depends on a dot, a loop, assembly or a conditional load"
        loads = [op for op in (load, *needed) if op.name == "load"]
        if not self.context.guard.separate(self.dependences.separate_storage(loads, writes_among(body.walk()))):
            return "a store in the loop may write what it reads"
        return ""

    def _pipeline(self, loop: Op, copies: dict[Op, Copy], stages: int) -> Sequence[Value]:
        builder, body, what = self.builder, loop.regions[0], f"ring of {stages} tiles"
        buffers = {
            op: TileBuffer(describe(op, what), op.result.type, c.pattern.axis, stages) for op, c in copies.items()
        }
        start, stop, step, *initial = self.all_new(loop.operands)
        needed = _slice_of(body, list(buffers))
        positions = sorted(needed.carried)
        bounds = LoopBounds(builder, start, stop, step, normalized=True)

        def number(value: int) -> Value:
            return builder.const(value, dtypes.int32)

        def fill(state: Sequence[Value], slot: Value) -> list[Value]:
            """`state` is whether the iteration exists, its index, and the slice's carried values."""
            exists, index, *carried = state
            own = dict(zip((body.args[0], *(body.args[1 + at] for at in positions)), (index, *carried)))
            ahead = _Lookahead(builder, ChainMap(own, self.mapping), exists)
            ahead.replay(op for op in body.ops if op in needed.ops)
            for load, buffer in buffers.items():
                builder.location = load.location
                copies[load].create(ahead, slot, exists, {"buffer": buffer})
            builder.create("cp_async_commit")
            # An index that has run past the end may wrap around, so the test is sticky.
            continues = builder.emit("and", exists, bounds.continues_after(index))
            return [continues, builder.emit("add", index, step), *ahead.all_new(body.yields[at] for at in positions)]

        state = [bounds.is_entered(), start, *(initial[at] for at in positions)]
        for slot in range(stages - 1):
            state = fill(state, number(slot))
        # The slot that the last iteration read is refilled. wgmma is started first, so that it runs meanwhile.
        first_dot = next((op for op in body.ops if is_asynchronous(op, self.context)), None)
        operands = (start, stop, step, *initial, number(0), number(stages - 1), *state)
        with builder.region([value.type for value in operands[2:]]) as block:
            self.mapping.update(zip(body.args, block.args))
            current, previous, *state = block.args[len(body.args) :]
            builder.create("cp_async_wait", (), {"pending": stages - 2, "buffers": tuple(buffers.values())})
            if first_dot is None:
                state = fill(state, previous)
            for op in body.ops:
                if op in buffers:
                    builder.location = op.location
                    self.mapping[op.result] = builder.emit("shared_load", current, buffer=buffers[op])
                else:
                    self.replay([op])
                if op is first_dot:
                    state = fill(state, previous)
            last = builder.emit("cmp", current, number(stages - 1), relation="eq")
            following = builder.emit("select", last, number(0), builder.emit("add", current, number(1)))
            block.yields = (*self.all_new(body.yields), following, current, *state)
        builder.location = loop.location
        results = builder.create("for", operands, loop.attrs, [block])
        builder.create("cp_async_wait", (), {"pending": 0, "buffers": tuple(buffers.values()), "drains": True})
        return results[: len(loop.results)]
