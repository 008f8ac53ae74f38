"""Software pipelining in registers: a loop makes its small loads one iteration early.

    for k:                              x = load(p[0])
      x = load(p[k])        becomes     for k, carrying x:
      use(x)                              following = load(p[k + 1])
                                          use(x); x = following

It takes what no ring buffer does: scales, page numbers, and the loads of a loop without a dot, such as a recurrence.
A load that addresses another gets a second round, and so runs two iterations ahead.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.dependence import Dependences
from despina.compiler.schedule.context import Context, Declined
from despina.compiler.schedule.layouts.assignment import Layouts
from despina.compiler.schedule.mma.dots import factors_of
from despina.compiler.schedule.pipelining.lookahead import Lookahead, obstacle_to_running_ahead, slice_of
from despina.compiler.transforms.dead_code import remove_dead_code
from despina.compiler.transforms.short_loops import trip_count
from despina.ir import DOTS, LOOPS, POINTER_ACCESSES, Block, Function, Op, Value, variadic
from despina.ir.loops import LoopBounds
from despina.ir.rewrite import Rewriter, inputs_of, produced_by

# The registers that a thread may spend on it: as a rule, and where a loop without a dot asks for stages.
_BUDGET_WORDS, _ASKED_BUDGET_WORDS = 16, 64
_ROUNDS = 2
_MIN_TRIPS = 3
_MANY_WARPS = 16


def prefetch_into_registers(function: Function, context: Context) -> Function:
    for _ in range(_ROUNDS if context.choices.register_prefetch else 0):
        loops = [op for op in function.body.walk() if op.name == "for" and _candidates(op) and _pays(op, context)]
        if not loops:
            break
        dependences = Dependences(function, AxisInfoAnalysis(function, False), context.options.overlaps)
        chosen = {loop: loads for loop in loops if (loads := _choose(loop, dependences, context))}
        if not chosen:
            break
        function = _Prefetcher(function, chosen).run(function)
        remove_dead_code(function.body)
    return function


def _budget(loop: Op) -> int:
    if any(op.name in DOTS for op in loop.regions[0].ops):
        return _BUDGET_WORDS
    if loop.attrs.get("num_stages", 1) > 1:
        return _ASKED_BUDGET_WORDS
    # A loop that accumulates no tile leaves room for many blocks, which hide each other's waits if they keep it.
    following = zip(loop.results, loop.regions[0].yields)
    accumulates = any(result.shape and not _is_prefetched(last) for result, last in following)
    return _BUDGET_WORDS if accumulates else _BUDGET_WORDS // 2


def _candidates(loop: Op) -> list[Op]:
    body = loop.regions[0]
    if any(op.name in LOOPS for op in body.walk()) or (trip_count(loop) or _MIN_TRIPS) < _MIN_TRIPS:
        return []
    return [op for op in body.ops if op.name == "load" and op.attrs.keys().isdisjoint(("prefetched", "batched"))]


def _pays(loop: Op, context: Context) -> bool:
    """A grid-stride loop often runs only once, and an SM holds half as many large blocks for a few registers more."""
    return loop.attrs.get("num_stages", 1) > 1 or not (_is_grid_stride(loop) or context.warps >= _MANY_WARPS)


def _is_grid_stride(loop: Op) -> bool:
    """Whether the size of the grid is the step, or multiplies the index as in `pid + turn * num_programs`.

    A step that was cast does not count. A loop over rows with such a step is a third slower without prefetching.
    """
    index = loop.regions[0].args[0]
    products = [op.operands for op in loop.regions[0].ops if op.name == "mul"]
    factors = [other for a, b in products for one, other in ((a, b), (b, a)) if _uncast(one) is index]
    return any(produced_by(value, "num_programs") for value in (loop.operands[2], *map(_uncast, factors)))


def _uncast(value: Value) -> Value:
    cast = produced_by(value, "cast")
    return value if cast is None else _uncast(cast.operands[0])


def _awaited(loads: list[Op], body: Block) -> list[Op]:
    """Without the loads that only a dot's result meets, such as block scales. They arrive while the dot runs."""
    dots = [op for op in body.walk() if op.name == "dot"]
    factors = [factor for dot in dots for factor in (*factors_of(dot), *variadic(dot, "scales"))]
    if not factors:
        return loads
    addresses = [op.operands[0] for op in body.walk() if op.name in POINTER_ACCESSES]
    needed = slice_of(body, factors + addresses).ops
    return [load for load in loads if load in needed]


def _choose(loop: Op, dependences: Dependences, context: Context) -> list[Op]:
    """The smallest loads first, as far as the budget goes."""
    body, chosen = loop.regions[0], []
    candidates = _awaited(_candidates(loop), body)
    addressing = slice_of(body, (value for load in candidates for value in load.operands)).ops
    taken = [op for op in body.ops if op.name == "load" and "prefetched" in op.attrs]
    spare = _budget(loop) - sum(words_of(load, context) for load in taken)
    # What every iteration reads again is in the L1 cache.
    moving = [op for op in candidates if op not in addressing and moves_with_loop(op, body)]
    for load in sorted(moving, key=lambda op: words_of(op, context)):
        if words_of(load, context) > spare:
            reason = "it is too large to hold in registers meanwhile"
        else:
            reason = obstacle_to_running_ahead(loop, load, dependences, context.guard)
        if not reason:
            chosen.append(load)
            spare -= words_of(load, context)
        elif not any(op.name in DOTS for op in body.ops):
            context.notes.add("declined", f"the load is not prefetched: {reason}", load)
    return chosen


def moves_with_loop(load: Op, body: Block) -> bool:
    pointers = load.operands[0]
    inputs = {pointers, *(value for op in slice_of(body, [pointers]).ops for value in inputs_of(op))}
    return not inputs.isdisjoint(body.args)


def words_of(load: Op, context: Context) -> int:
    """In each thread, if no two hold the same element."""
    return max(1, load.result.type.size * load.result.dtype.bytes // (4 * context.threads))


class _Prefetcher(Rewriter):
    def __init__(self, function: Function, chosen: dict[Op, list[Op]]) -> None:
        super().__init__(self.builder_like(function))
        self.chosen = chosen

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self._pipelined(op, self.chosen[op]) if op in self.chosen else self.copy(op)

    def _pipelined(self, loop: Op, loads: list[Op]) -> Sequence[Value]:
        builder, body = self.builder, loop.regions[0]
        start, stop, step, *initial = self.all_new(loop.operands)
        bounds = LoopBounds(builder, start, stop, step, normalized=True)
        needed = slice_of(body, (load.result for load in loads))
        updates = slice_of(body, (body.yields[at] for at in needed.carried)).ops

        def issue(exists: Value, index: Value, carried: Sequence[Value]) -> tuple[Value, ...]:
            ahead = Lookahead(self, body, needed, exists, index, [carried[at] for at in needed.carried])
            results = ahead.all_new(load.result for load in loads)
            for result in results:
                assert result.op is not None
                result.op.attrs = result.op.attrs | {"prefetched": True}
            return results

        operands = (start, stop, step, *initial, *issue(bounds.is_entered(), start, initial))
        with builder.region([value.type for value in operands[2:]]) as block:
            index = block.args[0]
            self.mapping.update(zip((*body.args, *(load.result for load in loads)), block.args))
            self.replay(op for op in body.ops if op in updates)
            following = issue(
                bounds.continues_after(index), builder.emit("add", index, step), self.all_new(body.yields)
            )
            self.replay(op for op in body.ops if op not in updates and op not in loads)
            block.yields = (*self.all_new(body.yields), *following)
        builder.location = loop.location
        return builder.create("for", operands, loop.attrs, [block])[: len(loop.results)]


def check_prefetched_layouts(body: Block, layouts: Layouts) -> None:
    """Only layouts tell what prefetching costs. A small load that is not carried can be repeated in each layout."""
    for loop in (op for op in body.walk() if op.name == "for"):
        region = loop.regions[0]
        carried = [arg for arg, last in zip(region.args[1:], region.yields) if arg.shape and _is_prefetched(last)]
        tiles = [tile for tile in (*carried, *filter(_is_prefetched, region.yields)) if tile.shape]
        if any(copy.op and "scratch" in copy.op.attrs for tile in tiles for copy in layouts.copies[tile]):
            raise Declined("they would change layout through shared memory", loop, "register_prefetch")
        if sum(layouts[arg].per_thread * arg.dtype.bytes for arg in carried) > 4 * _budget(loop):
            raise Declined("their layouts would take too many registers", loop, "register_prefetch")


def _is_prefetched(value: Value) -> bool:
    """An access at an edge lies in a branch."""
    return value.op is not None and any("prefetched" in op.attrs for op in value.op.walk())
