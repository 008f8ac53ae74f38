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

from collections.abc import Sequence

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.dependence import Dependences
from despina.compiler.analysis.linear_forms import LinearForms
from despina.compiler.schedule.context import Context, describe
from despina.compiler.schedule.mma.dots import feeding_loads, is_asynchronous
from despina.compiler.schedule.pipelining.async_copies import Copy, plan_copy
from despina.compiler.schedule.pipelining.lookahead import Lookahead, obstacle_to_running_ahead, slice_of
from despina.compiler.schedule.pipelining.register_prefetch import moves_with_loop, words_of
from despina.core import dtypes
from despina.ir import CARRYING_LOOPS, DOTS, LOOPS, Function, Op, Value, operand
from despina.ir.buffers import TileBuffer
from despina.ir.loops import LoopBounds
from despina.ir.rewrite import Rewriter

_VECTOR_WORDS = 4
# A few more registers in each thread, or any number in a few warps, seldom cost an SM one of its blocks.
_FEW_WORDS, _MANY_WARPS = 16, 4
_DEEP_STAGES = 4


def prefetch_loads(function: Function, context: Context) -> Function:
    if any(
        feeding_loads(op.regions[0]) or _streamed_loads(op, context) for op in function.body.walk() if op.name == "for"
    ):
        return _Prefetcher(function, context).run(function)
    return function


def _streamed_loads(loop: Op, context: Context) -> list[Op]:
    """Of a loop without a dot that asks for stages, the loads that are too large or too early for registers."""
    body = loop.regions[0]
    if loop.attrs.get("num_stages", 1) < 2 or any(op.name in (*DOTS, *LOOPS) for op in body.walk()):
        return []
    loads = [op for op in body.ops if op.name == "load" and moves_with_loop(op, body)]
    addressing = slice_of(body, (value for load in loads for value in load.operands)).ops
    tiles = [load for load in loads if load not in addressing and load.result.type.size >= context.threads]
    if loop.attrs["num_stages"] >= _DEEP_STAGES:
        # Registers hold a load only one iteration ahead.
        return tiles
    large = [load for load in tiles if words_of(load, context) >= _VECTOR_WORDS]
    words = sum(words_of(load, context) for load in large)
    return large if words > _FEW_WORDS and context.warps >= _MANY_WARPS else []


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
        if streamed := _streamed_loads(op, self.context):
            planned = (plan_copy(load, self.forms) for load in streamed)
            copies = {copy.load: copy for copy in planned if not (copy.obstacle or self._obstacle(op, copy.load))}
            if sum(words_of(load, self.context) for load in streamed) > _FEW_WORDS:
                # The registers that a large slot is read into count as a stage.
                stages = max(2, stages - 1)
        return self._pipeline(op, copies, stages) if copies else self.copy(op)

    def _obstacle(self, loop: Op, load: Op) -> str:
        inner_loops = [op for op in loop.regions[0].walk() if op.name in CARRYING_LOOPS]
        if any(op.name == "dot" for inner in inner_loops for op in inner.regions[-1].walk()):
            return "an inner loop has the pipeline"
        return obstacle_to_running_ahead(loop, load, self.dependences, self.context.guard)

    def _pipeline(self, loop: Op, copies: dict[Op, Copy], stages: int) -> Sequence[Value]:
        builder, body, what = self.builder, loop.regions[0], f"ring of {stages} tiles"
        buffers = {
            op: TileBuffer(describe(op, what), op.result.type, c.pattern.axis, stages) for op, c in copies.items()
        }
        start, stop, step, *initial = self.all_new(loop.operands)
        needed = slice_of(body, (operand(load, name) for load in buffers for name in ("pointers", "mask")))
        positions = needed.carried
        bounds = LoopBounds(builder, start, stop, step, normalized=True)

        def number(value: int) -> Value:
            return builder.const(value, dtypes.int32)

        def fill(state: Sequence[Value], slot: Value) -> list[Value]:
            """`state` is whether the iteration exists, its index, and the slice's carried values."""
            exists, index, *carried = state
            ahead = Lookahead(self, body, needed, exists, index, carried)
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
