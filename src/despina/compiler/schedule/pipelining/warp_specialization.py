"""Warp specialisation: a producer runs ahead and fills pipelines, while the caller's warps, the consumers, compute.

    for k:                        producer:                         consumers:
      a = load(p[k])                for k:                            for k:
      acc = dot(a, b, acc)            slot = producer_acquire()         slot = consumer_wait()
    store(out, acc)                   tma_load(slot, k)                 acc = dot(shared_load(slot), b, acc)
                                      producer_commit(slot)           tma_store(acc)

Both roles are copies of the whole kernel. In the producer only the chosen loads and what their addresses depend on
survive; in the consumers those loads wait for a slot instead. Both go through a pipeline's slots in the same order, so
it carries on from one loop, tile or program into the next.

The roles meet on either side of a barrier, an ordering atomic or a store that a later load may depend on. It declines
if one is inside a pipelined loop, or if the producer would have to repeat a dot or share data between its threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from despina.compiler.schedule.context import Context, Declined
from despina.compiler.schedule.mma.dots import feeding_loads, mma_kind
from despina.compiler.schedule.pipelining.routes import Router, stored_data
from despina.compiler.schedule.pipelining.tensor_maps import Transfers
from despina.compiler.transforms.dead_code import remove_dead_code
from despina.compiler.transforms.descriptors import expand_descriptors
from despina.compiler.transforms.short_loops import trip_count
from despina.compiler.transforms.spin_loops import may_wait
from despina.core import dtypes
from despina.ir import (
    THREAD_LOCAL,
    Block,
    Builder,
    Effect,
    Function,
    Op,
    Trait,
    Value,
    names_with,
    own_effects,
)
from despina.ir.rewrite import Rewriter, copy_function

# With a producer warpgroup beside more warps than this, too few registers are left for an accumulator.
_CONSUMER_WARPS = (4, 8)
_PRODUCING = names_with(Trait.PRODUCES)
_WHOLE_GROUP = ("cp_async", "cta_barrier")
# A loop that is known to be this short ends before a producer has paid for its start.
_MIN_TRIPS = 4
_TINY_DEPTH = 16
_REPEATABLE = ("for", "while", "if", "load", "const", "program_id", "num_programs")


def warp_specialize(function: Function, context: Context) -> Function:
    """The kernel as one `warp_specialize` operation, or else a copy of it."""
    wanted = context.choices.warp_specialize and context.guard.allowed and context.target.has("tma")
    if not wanted or not _pipelined_loops(function, context):
        return copy_function(function)
    return _split_into_roles(function, context)


def _pipelined_loops(function: Function, context: Context) -> list[Op]:
    loops = (op for op in function.body.walk() if op.name == "for" and context.choices.stages_of(op) > 1)
    loops = (op for op in loops if (trip_count(op) or _MIN_TRIPS + 1) > _MIN_TRIPS)
    fed = {loop: feeding_loads(loop.regions[0]).values() for loop in loops}
    return [loop for loop, dots in fed.items() if any(_gains_from_producer(dot, context) for dot in dots)]


def _gains_from_producer(dot: Op, context: Context) -> bool:
    """Not if it is too small for the fastest instruction. Nobody takes tiny steps along K unless K is short."""
    return mma_kind(dot, context) is context.mma and dot.operands[0].shape[-1] > _TINY_DEPTH


def _split_into_roles(function: Function, context: Context) -> Function:
    if context.warps not in _CONSUMER_WARPS or not context.target.has("setmaxnreg"):
        reason = "it needs num_warps of 4 or 8, and a target that can move registers between warps"
        raise Declined(reason, _pipelined_loops(function, context)[0])
    for op in function.body.walk():
        if reads_thread_ids(op):
            raise Declined("the kernel's assembly depends on which threads there are", op)
    if windows := [op for op in function.body.walk() if op.name == "descriptor_load"]:
        transfers = Transfers(function)
        function = expand_descriptors(function, {op for op in windows if isinstance(transfers.describe(op), str)})
    loops = _pipelined_loops(function, context)
    router = Router(function, loops, context)
    _check_producer(function, router)
    router.route_stores()
    # Programs are dealt to blocks in advance, which balances only if each runs the same loops, once.
    same_work = all(router.transfers.ranges.exact(bound) for loop in loops for bound in loop.operands[:3])
    run_once = set(loops) <= set(_outside_loops(function.body))
    persistent = context.choices.persistent and same_work and run_once
    # Programs that order or poll memory may wait for each other, and one that waits would hold up those behind it.
    persistent = persistent and not (router.ordering or router.fenced or may_wait(function))
    if persistent:
        context.guard.conditions.add(f"g0 * g1 * g2 < {1 << 31}")
    elif run_once:
        unequal = "programs differ in their work, order memory or may wait for each other"
        reason = unequal if context.choices.persistent else "its epilogue then needs the shared memory of its rings"
        context.notes.add("declined", f"the grid is not run persistently: {reason}", loops[0])
    builder = Rewriter.builder_like(function)
    regions = [role(builder, router).region(function, persistent) for role in (_Producer, _Consumer)]
    remove_dead_code(regions[0], lambda op: op.name in _PRODUCING)
    builder.location = function.location
    whole_warpgroup = any(op.name in _WHOLE_GROUP for op in regions[0].walk())
    builder.create(
        "warp_specialize",
        (),
        {"pipelines": tuple(router.pipelines.values()), "whole_warpgroup": whole_warpgroup},
        regions,
    )
    return builder.function


def _outside_loops(block: Block) -> Iterator[Op]:
    """With those that follow a test of the program's ids, which ends the few programs that only pad the grid."""
    for op in block.ops:
        yield op
        if op.name == "if" and _follows_from_ids(op.operands[0]):
            yield from (inner for region in op.regions for inner in _outside_loops(region))


def _follows_from_ids(value: Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        if (op := pending.pop().op) is not None:
            if op.name not in (*THREAD_LOCAL, "const", "program_id", "num_programs"):
                return False
            pending += set(op.operands) - seen
            seen.update(op.operands)
    return True


def reads_thread_ids(op: Op) -> bool:
    words = "%tid", "%ntid", "%warpid", "%ctaid", "%nctaid", "bar"
    return op.name == "asm" and any(word in op.attrs["text"] for word in words)


def _check_producer(function: Function, router: Router) -> None:
    """A new fence keeps more of the kernel's control flow in the producer, so this repeats until there is none."""
    fences = None
    while fences != len(router.fenced):
        fences, producer = len(router.fenced), _Producer(Rewriter.builder_like(function), router)
        body = producer.region(function, persistent=False)
        remove_dead_code(body, lambda op: op.name in _PRODUCING)
        kept = set(body.walk())
        whole_group = any(op.name in _WHOLE_GROUP for op in kept)
        for op in (op for op in router.ops if any(producer.new(result).op in kept for result in op.results)):
            has_tiles = not op.regions and any(value.shape for value in op.results + op.operands)
            repeatable = (op.name in THREAD_LOCAL or op.name in _REPEATABLE) and not own_effects(op) & Effect.ORDERS
            if not repeatable or (has_tiles and not whole_group):
                raise Declined("an address or a loop bound needs more than the producer can compute alone", op)
            if op.name == "load" and not router.keep_order(op, repeated=True):
                raise Declined("the loop may change an index that the producer would load", op)


class _Role(Rewriter):
    def __init__(self, builder: Builder, router: Router) -> None:
        super().__init__(builder)
        self.router, self.routes, self.fenced = router, router.routes, router.fenced
        self.slots: dict[Op, Value] = {}

    def region(self, function: Function, persistent: bool) -> Block:
        builder = self.builder
        with builder.region() as block:
            if persistent:
                builder.create("persistent_loop", regions=[self.region(function, persistent=False)])
            else:
                self.inline(function.body, builder.function.body.args)
        return block

    def copy(self, op: Op) -> Sequence[Value]:
        if op not in self.fenced:
            return super().copy(op)
        self.builder.create("cta_barrier")
        results = super().copy(op)
        self.builder.create("cta_barrier")
        return results

    def slot(self, load: Op, waiting: str) -> Value:
        route = self.routes[load]
        if load is route.group[0]:
            self.slots[load] = self.builder.emit(waiting, pipeline=route.pipeline)
        return self.slots[route.group[0]]


class _Producer(_Role):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if (route := self.routes.get(op)) and route.pipeline:
            builder, slot, transfer = self.builder, self.slot(op, "producer_acquire"), route.transfer
            attrs = {"pipeline": route.pipeline, "buffer": route.buffer}

            def by_tma() -> None:
                assert transfer is not None
                builder.create("tma_load", (slot, *transfer.coordinates(self)), attrs | {"boxes": route.boxes})

            def by_copies() -> None:
                assert route.copy is not None
                route.copy.create(self, slot, builder.const(True, dtypes.int1), attrs)

            if transfer is None or transfer.applies.trivial:
                (by_tma if transfer else by_copies)()
            else:
                builder.either(transfer.applies.build(self), by_tma, by_copies)
            if op is route.group[-1]:
                builder.create("producer_commit", (slot,), {"pipeline": route.pipeline})
        return self.copy(op)


class _Consumer(_Role):
    def rewrite(self, op: Op) -> Sequence[Value]:
        builder, route = self.builder, self.routes.get(op)
        if route is None:
            return self.copy(op)
        if route.pipeline is None:
            assert route.transfer is not None
            if self.router.overwrites_a_load(op):
                # Each warp sends its rows off alone, and another may not have read them yet.
                builder.create("barrier")
            operands = (self.new(stored_data(op)), *route.transfer.coordinates(self))
            attrs = {"buffer": route.buffer, "boxes": route.boxes, "layout": route.layout}
            order = {"adds": True} if op.name == "atomic" else {"meets_itself": self.router.meets_itself(op)}
            return builder.create("tma_store", operands, attrs | order)
        slot = self.slot(op, "consumer_wait")
        copied = [self.routes[load] for load in route.group if self.routes[load].copy]
        if copied and op is route.group[-1]:
            by_tma = builder.const(all(each.transfer for each in copied), dtypes.int1)
            for transfer in (each.transfer for each in copied if each.transfer):
                by_tma = builder.emit("and", by_tma, transfer.applies.build(self))
            builder.create("fence_cp_async", (slot, by_tma), {"copied": tuple(each.buffer for each in copied)})
        return [builder.emit("shared_load", slot, buffer=route.buffer)]
