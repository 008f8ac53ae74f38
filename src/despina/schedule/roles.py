"""Warp specialisation: a producer runs ahead and fills rings by TMA, while the caller's warps compute.

Both roles are copies of the whole kernel. In the producer only the chosen loads and what their addresses depend on
survive; in the consumers those loads wait for a slot instead. Both go through a ring's slots in the same order, so a
ring carries on from one loop, tile or program into the next.

It declines unless every load that wgmma reads in a loop can use TMA, and nothing in the kernel orders memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from despina.ir import SPECS, Block, Builder, Effect, Function, Op, Value, own_effects
from despina.ir.rewrite import Rewriter, blocks_of, carried_of, inputs_of
from despina.ir.scheduled import Boxes, Ring, TileBuffer
from despina.layout.bits import Shape, axis_bits
from despina.layout.fragments import wgmma_accumulator
from despina.layout.registers import leading
from despina.layout.shared import BANK_ROW_BYTES, panel_bytes, swizzle_bytes
from despina.passes.aliasing import ACCESSES, Aliasing, writes_among
from despina.passes.dead_code import remove_dead_code
from despina.passes.host import Guard
from despina.schedule.context import Context, describe
from despina.schedule.dots import feeding_loads, loaded_operands, uses_wgmma
from despina.schedule.tensor_maps import MOST_BOX_EXTENT, MapSpec, Transfer, Transfers

# With a producer warpgroup beside more warps than this, too few registers are left for an accumulator.
_CONSUMER_WARPS = (4, 8)
# A warp holds this many consecutive rows of an accumulator, and stages one box of them while the last is sent.
_STORE_ROWS = 16
_STORE_SLOTS = 2


class _Declined(Exception):
    def __init__(self, reason: str, op: Op | None = None) -> None:
        self.reason, self.op = reason, op


class _Route(NamedTuple):
    """How one access goes through shared memory. The loads of a `group` share a slot; a store has no ring."""

    transfer: Transfer
    boxes: Boxes
    buffer: TileBuffer
    ring: Ring | None = None
    group: tuple[Op, ...] = ()


def specialise(function: Function, context: Context) -> tuple[Function, list[MapSpec]] | None:
    """The kernel as a `roles` operation, with the tensor maps that it needs."""
    if not (context.choices.roles and context.guard.allowed and context.target.has("tma")):
        return None
    planner = _Planner(function, context)
    if not planner.loops:
        return None
    try:
        specialised = planner.build()
    except _Declined as declined:
        context.notes.add("declined", f"no producer warp is used: {declined.reason}", declined.op or planner.loops[0])
        return None
    context.guard.conditions |= planner.guard.conditions
    context.guard.disjoint |= planner.guard.disjoint
    return specialised, planner.maps


class _Planner:
    def __init__(self, function: Function, context: Context) -> None:
        self.function, self.context = function, context
        self.ops = list(function.body.walk())
        self.loops = [op for op in self.ops if op.name == "for" and self._has_work(op)]
        self.guard = Guard(allowed=True)
        self.maps: list[MapSpec] = []
        self.routes: dict[Op, _Route] = {}
        self.rings: dict[object, Ring] = {}

    def _has_work(self, loop: Op) -> bool:
        dots = feeding_loads(loop.regions[0]).values()
        return self.context.choices.stages_of(loop) > 1 and any(uses_wgmma(dot, self.context) for dot in dots)

    def build(self) -> Function:
        if self.context.warps not in _CONSUMER_WARPS or not self.context.target.has("setmaxnreg"):
            raise _Declined("it needs num_warps of 4 or 8, and a target that can move registers between warps")
        for op in self.ops:
            if own_effects(op) & Effect.ORDERS or (op.name == "asm" and _reads_thread_ids(op)):
                raise _Declined("the kernel holds a barrier, an atomic, a volatile load or thread-level assembly", op)
        self.transfers, self.aliasing = Transfers(self.function, self.guard), Aliasing(self.function)
        self.position = {op: at for at, op in enumerate(self.ops)}
        self.outermost_loop: dict[Op, Op] = {}
        for loop in (op for op in reversed(self.ops) if op.name in ("for", "while")):
            self.outermost_loop.update((inner, loop) for region in loop.regions for inner in region.walk())
        self._route_loads()
        self._route_stores()
        self._check_producer(self._trial_producer())
        builder = Rewriter.builder_like(self.function)
        regions = [self._role(role(builder, self.routes), self._persistent()) for role in (_Producer, _Consumer)]
        remove_dead_code(regions[0], lambda op: op.name in ("acquire", "tma_load"))
        builder.location = self.function.location
        builder.create("roles", (), {"rings": tuple(self.rings.values())}, regions)
        for route in self.routes.values():
            self.guard.conditions |= route.transfer.conditions
        return builder.function

    def _role(self, rewriter: Rewriter, persistent: bool) -> Block:
        builder = rewriter.builder
        with builder.region() as block:
            if persistent:
                with builder.region() as program:
                    rewriter.inline(self.function.body, builder.function.body.args)
                builder.create("each_program", regions=[program])
            else:
                rewriter.inline(self.function.body, builder.function.body.args)
        return block

    def _persistent(self) -> bool:
        """Programs are dealt to blocks in advance, which balances only if each runs the same loops, once."""
        same_work = all(self.transfers.host.exact(bound) for loop in self.loops for bound in loop.operands[:3])
        return self.context.choices.persistent and same_work and set(self.loops) <= set(self.function.body.ops)

    def _may_follow(self, later: Op, earlier: Op) -> bool:
        loop = self.outermost_loop.get(later)
        return self.position[later] > self.position[earlier] or (
            loop is not None and loop is self.outermost_loop.get(earlier)
        )

    def _runs_ahead(self, load: Op) -> bool:
        earlier = [write for write in writes_among(self.ops) if self._may_follow(load, write)]
        return self.aliasing.separate(load, earlier, self.guard)

    def _route_loads(self) -> None:
        dots = [op for op in self.ops if uses_wgmma(op, self.context)]
        direct = {load: dot for dot in reversed(dots) for load in loaded_operands(dot)}
        stages = {loop.regions[0]: self.context.choices.stages_of(loop) for loop in self.loops}
        # A ring's slots are taken in order, so only loops that lie side by side can share one.
        parent = {region: block for block in blocks_of(self.function.body) for op in block.ops for region in op.regions}
        for block in blocks_of(self.function.body):
            candidates = (
                feeding_loads(block) if block in stages else {op: direct[op] for op in block.ops if op in direct}
            )
            groups: dict[Op, dict[Op, Transfer]] = {}
            for load, dot in candidates.items():
                transfer = self.transfers.describe(load)
                if not isinstance(transfer, str) and not self._runs_ahead(load):
                    transfer = "an earlier store may write what it reads"
                if not isinstance(transfer, str):
                    groups.setdefault(dot, {})[load] = transfer
                elif block in stages and (load in direct or load.result.type.size >= dot.result.type.size // 8):
                    raise _Declined(f"a load cannot use TMA, because {transfer}", load)
            for number, group in enumerate(groups.values()):
                innermost = not any(op.name in ("for", "while") for op in block.walk())
                self._route_group(
                    group,
                    stages.get(block, 1),
                    (parent[block] if block in stages and innermost else block, block in stages, number),
                )
        if not any(load in self.routes for body in stages for load in body.ops):
            raise _Declined("no load in the loop can use TMA")

    def _route_group(self, group: dict[Op, Transfer], slots: int, place: object) -> None:
        key = place, slots, tuple((load.result.type, transfer.inner_axis) for load, transfer in group.items())
        if key not in self.rings:
            what = f"ring of {slots} tiles" if slots > 1 else "dot operand"
            buffers = [TileBuffer(describe(op, what), op.result.type, t.inner_axis, slots) for op, t in group.items()]
            self.rings[key] = Ring(describe(next(iter(group)), "mbarriers"), buffers)
        ring = self.rings[key]
        for (load, transfer), buffer in zip(group.items(), ring.buffers):
            geometry = transfer.shape, transfer.inner_axis, transfer.element_bytes
            extents = [min(extent, MOST_BOX_EXTENT) for extent in transfer.shape]
            extents[transfer.inner_axis] = panel_bytes(*geometry) // transfer.element_bytes
            boxes = transfer.boxes(tuple(extents), swizzle_bytes(*geometry), self.maps)
            self.routes[load] = _Route(transfer, boxes, buffer, ring, tuple(group))

    def _route_stores(self) -> None:
        accumulated = self._accumulated()
        accesses = [op for op in self.ops if op.name in ACCESSES]
        for store in (op for op in accesses if op.name in ("store", "store_window")):
            data = _data_of(store)
            transfer = self.transfers.describe(store) if data in accumulated else ""
            if isinstance(transfer, str) or not (box := self._store_box(transfer)):
                continue
            # It finishes at some later time, so nothing else may depend on it, or write the same memory.
            related = [op for op in accesses if op is not store and (self._may_follow(op, store) or writes_among([op]))]
            if self.aliasing.separate(store, related, self.guard):
                slots = _STORE_SLOTS * self.context.warps
                buffer = TileBuffer(describe(store, "staging for the store"), data.type._replace(shape=box), 1, slots)
                boxes = transfer.boxes(box, swizzle_bytes(box, 1, transfer.element_bytes), self.maps)
                self.routes[store] = _Route(transfer, boxes, buffer)

    def _store_box(self, transfer: Transfer) -> Shape | None:
        if len(transfer.shape) != 2 or transfer.inner_axis != 1:
            return None
        layout = wgmma_accumulator(transfer.shape, self.context.warps)
        own_columns = 1 << len(leading(axis_bits(transfer.shape, 1), layout.registers + layout.lanes))
        columns = min(own_columns, BANK_ROW_BYTES // transfer.element_bytes)
        return (_STORE_ROWS, columns) if all(layout.warps) and columns * transfer.element_bytes >= 32 else None

    def _accumulated(self) -> set[Value]:
        """The tiles that follow elementwise from a wgmma result, and so will be in its layout."""
        found: set[Value] = set()

        def visit(block: Block) -> None:
            for op in block.ops:
                for region in op.regions:
                    visit(region)
                if uses_wgmma(op, self.context) or (SPECS[op.name].elementwise and not found.isdisjoint(op.operands)):
                    found.update(op.results)
                elif op.name in ("for", "while"):
                    found.update(result for _, _, following, result in carried_of(op) if following in found)

        visit(self.function.body)
        return found

    def _trial_producer(self) -> list[Op]:
        """The kernel's own operations that the producer would have to repeat."""
        producer = _Producer(Rewriter.builder_like(self.function), self.routes)
        body = self._role(producer, persistent=False)
        remove_dead_code(body, lambda op: op.name in ("acquire", "tma_load"))
        kept = set(body.walk())
        return [op for op in self.ops if any(producer.new(result).op in kept for result in op.results)]

    def _check_producer(self, repeated: list[Op]) -> None:
        for op in repeated:
            if op.name not in ("for", "while", "if") and any(value.shape for value in (*op.operands, *op.results)):
                raise _Declined("an address or a loop bound is computed from a tile", op)
            if op.name == "load" and not self.aliasing.separate(op, writes_among(self.ops), self.guard):
                raise _Declined("a store may change a scalar that both roles would load", op)


def _reads_thread_ids(asm: Op) -> bool:
    return any(word in asm.attrs["text"] for word in ("%tid", "%ntid", "%warpid", "%ctaid", "%nctaid", "bar"))


def _data_of(store: Op) -> Value:
    return store.operands[1 if store.name == "store" else -1]


class _Role(Rewriter):
    def __init__(self, builder: Builder, routes: dict[Op, _Route]) -> None:
        super().__init__(builder)
        self.routes = routes
        self.slots: dict[Op, Value] = {}

    def slot(self, load: Op, waiting: str) -> Value:
        route = self.routes[load]
        if load is route.group[0]:
            self.slots[load] = self.builder.emit(waiting, ring=route.ring)
        return self.slots[route.group[0]]


class _Producer(_Role):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if (route := self.routes.get(op)) and route.ring:
            coordinates = route.transfer.coordinates(self)
            attrs = {"ring": route.ring, "buffer": route.buffer, "boxes": route.boxes}
            self.builder.create("tma_load", (self.slot(op, "acquire"), *coordinates), attrs)
        return self.copy(op)


class _Consumer(_Role):
    def rewrite(self, op: Op) -> Sequence[Value]:
        route = self.routes.get(op)
        if route is None:
            return self.copy(op)
        if route.ring:
            return [self.builder.emit("read", self.slot(op, "receive"), buffer=route.buffer)]
        operands = (self.new(_data_of(op)), *route.transfer.coordinates(self))
        return self.builder.create("tma_store", operands, {"buffer": route.buffer, "boxes": route.boxes})


def hold_slots_briefly(body: Block) -> None:
    """Moves each `receive` down to the first use of its slot, and releases the slot after the last."""
    for block in list(blocks_of(body)):
        for receive in [op for op in block.ops if op.name == "receive"]:
            uses = [op for op in block.ops if receive.result in inputs_of(op)] or [receive]
            attrs = {"ring": receive.attrs["ring"], "after_read": any(op.name == "read" for op in uses)}
            release = Op("release", receive.results, attrs, (), (), receive.location)
            block.ops.insert(block.ops.index(uses[-1]) + 1, release)
            if uses[0] is not receive:
                block.ops.remove(receive)
                block.ops.insert(block.ops.index(uses[0]), receive)
