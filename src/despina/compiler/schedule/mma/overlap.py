"""Lets each asynchronous dot run until its result is needed, across the back edge of its loop where that is safe.

    for k, carrying acc:                      running = acc_init(acc)
      slot = consumer_wait()                  for k, carrying running and previous = -1:
      acc = async_dot(acc, slot, slot)          slot = consumer_wait()
      consumer_release(slot)          becomes   running = async_dot(running, slot, slot)
                                                mma_wait() pending=1
                                                consumer_release(previous)
                                                previous = slot
                                              acc = mma_wait(running) pending=0
                                              consumer_release(previous)

Each `async_dot` is one group of instructions. Groups finish in the order they were issued, so waiting for one means
leaving at most so many later ones running (PTX ISA 9.7.15.7.3). The pass walks the function with the list of running
groups, and waits for one just before:

1. anything but another dot of the same chain uses its result;
2. a buffer that it reads is written again, by `shared_store` or `cp_async`;
3. a loop, or a branch that holds a dot, starts or ends.

The release of a slot is put off until the last group that reads it has finished.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from despina.compiler.schedule.mma.carried_dots import CarriedDots, carried_dots
from despina.compiler.schedule.mma.sink_scalars import is_scalar_work
from despina.core import dtypes
from despina.ir import CARRYING_LOOPS, Block, Function, Op, Value, buffers_of, constant_of, operand
from despina.ir.mma import MmaKind
from despina.ir.rewrite import Rewriter, inputs_of, users_of


def overlap_dots(function: Function) -> Function:
    dot = next((op for op in function.body.walk() if op.name == "async_dot"), None)
    return _Overlapper(function, dot.attrs["mma"]).run(function) if dot else function


@dataclass(eq=False)
class _Group:
    """A running dot. `stands_for` is its result in the old function, or None once another has taken that over."""

    source: Op
    stands_for: Value | None
    accumulator: Value | None
    from_last_iteration: bool = False
    releases: list[tuple[Value, dict[str, Any]]] = field(default_factory=list)


class _Overlapper(Rewriter):
    def __init__(self, function: Function, mma: MmaKind) -> None:
        super().__init__(self.builder_like(function))
        self.mma, self.users = mma, users_of(function.body)
        self.running: list[_Group] = []
        # Dots that add to an accumulator which their loop never reads out, as in a matmul. See `carried_dots.Chain`.
        self.closed: set[Op] = set()
        # Dots whose carried accumulator is read out and initialised again in each iteration, as attention rescales it.
        self.reopening: set[Op] = set()
        # Dots of either kind that are still running when the next iteration starts.
        self.staying: set[Op] = set()
        # Whether the running groups are a finished loop's, which only scalar work may overlap.
        self.after_loop = False

    def _wait_for(self, groups: Iterable[_Group]) -> None:
        """Waits for these groups, and so for all before them."""
        count = max((self.running.index(group) + 1 for group in groups), default=0)
        if not count:
            return
        # ptxas does not count groups around a back edge. It serialises every wgmma if a wait for only some
        # comes between an accumulator from the last iteration and its first reader (C7514).
        if any(group.from_last_iteration and group.stands_for for group in self.running[:count]):
            count = len(self.running)
        done, self.running = self.running[:count], self.running[count:]
        owned = [(group.stands_for, group.accumulator) for group in done if group.stands_for and group.accumulator]
        buffers = tuple(dict.fromkeys(buffer for group in done for buffer in buffers_of(group.source)))
        attrs = {"mma": self.mma, "pending": len(self.running), "buffers": buffers}
        plain = self.builder.create("mma_wait", [accumulator for _, accumulator in owned], attrs)
        self.mapping.update(zip((value for value, _ in owned), plain))
        for group in done:
            for slot, release in group.releases:
                self.builder.create("consumer_release", (slot,), release)

    def _wait_for_values(self, values: Sequence[Value]) -> None:
        self._wait_for([group for group in self.running if group.stands_for in values])

    def inline(self, block: Block, args: Sequence[Value]) -> tuple[Value, ...]:
        super().inline(block, args)
        self._wait_for(self.running)
        self.after_loop = False
        return self.all_new(block.yields)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.after_loop and not is_scalar_work(op):
            self._wait_for(self.running)
            self.after_loop = False
        if op.name == "async_dot":
            return self._issue(op)
        if op.name == "consumer_release":
            current = [group for group in self.running if not group.from_last_iteration]
            if readers := [group for group in current if op.operands[0] in group.source.operands[1:]]:
                if op.attrs["after_read"]:
                    # The threads have read all that they will, so their fence can run beside the dot.
                    self.builder.create("fence_reads")
                readers[-1].releases.append((self.new(op.operands[0]), op.attrs | {"after_read": False}))
                return ()
        self._wait_for(self._must_precede(op))
        self._wait_for_values(inputs_of(op))
        if op.name == "for" and (carried := carried_dots(op.regions[0], self.users)).chains:
            return self._loop(op, carried)
        # What holds no dot must not wait for those around it.
        running, self.running = self.running, []
        results = self.copy(op)
        self.running = running
        return results

    def _must_precede(self, op: Op) -> list[_Group]:
        names = {inner.name for inner in op.walk()}
        if not names.isdisjoint({*CARRYING_LOOPS, "async_dot"}):
            return self.running
        if op.name == "shared_store":
            # In a long chain of dots, this lets all but the last give up their buffers.
            return [group for group in self.running[:-1] if not group.stands_for and group.source not in self.staying]
        return [group for group in self.running if group.from_last_iteration and "cp_async" in names]

    def _issue(self, op: Op) -> Sequence[Value]:
        builder, acc = self.builder, operand(op, "acc")
        self._wait_for_values(op.operands[1:])
        if op in self.reopening or op in self.staying:
            # A loop keeps an accumulator in the same registers, so their last contents must be read out first.
            self._wait_for([group for group in self.running if group.from_last_iteration and group.stands_for])
        earlier = next((group for group in self.running if group.stands_for is acc), None)
        attrs = op.attrs
        if op in self.closed:
            accumulator = self.new(acc)
        elif earlier and earlier.accumulator and len(self.users[acc]) == 1 and not earlier.from_last_iteration:
            accumulator, earlier.stands_for = earlier.accumulator, None
        else:
            self._wait_for_values([acc])
            accumulator = builder.emit("acc_init", self.new(acc), mma=self.mma)
            attrs = attrs | {"fresh": True} if constant_of(acc) == 0 else attrs
        builder.location = op.location
        (result,) = builder.create("async_dot", (accumulator, *self.all_new(op.operands[1:])), attrs)
        self.running.append(_Group(op, None if op in self.closed else op.result, result))
        return [result]

    def _loop(self, loop: Op, carried: CarriedDots) -> Sequence[Value]:
        builder, body, (chains, staying, held) = self.builder, loop.regions[0], carried
        start, stop, step, *initial = self.all_new(loop.operands)
        self.staying.update(staying)
        for chain in chains:
            initial[chain.position] = builder.emit("acc_init", initial[chain.position], mma=self.mma)
            (self.closed if chain.closed else self.reopening).update(chain.links)
        # Each slot that is still being read is carried into the next iteration, and released there.
        initial += [builder.const(-1, dtypes.int32)] * len(held)

        def resume(ops: list[Op], old: dict[Op, Value], new: Sequence[Value]) -> None:
            self.running = [_Group(op, old.get(op), self.new(old[op]) if op in old else None, True) for op in ops]
            for (release, reader), slot in zip(held.items(), new[len(loop.results) :]):
                self.running[ops.index(reader)].releases.append((slot, release.attrs | {"optional": True}))

        with builder.region([start.type, *(value.type for value in initial)]) as block:
            self.mapping.update(zip(body.args, block.args))
            resume(staying, {c.links[-1]: body.args[1 + c.position] for c in chains if not c.closed}, block.args[1:])
            self.replay(body.ops)
            self._wait_for(
                [group for group in self.running if group.from_last_iteration or group.source not in staying]
            )
            self.after_loop = False
            block.yields = self.all_new((*body.yields, *(release.operands[0] for release in held)))
        builder.location = loop.location
        results = builder.create("for", (start, stop, step, *initial), loop.attrs, [block])
        self.mapping.update(zip(loop.results, results))
        ends = {chain.links[-1]: loop.results[chain.position] for chain in chains}
        resume(list(dict.fromkeys([*ends, *staying])), ends, results)
        self.after_loop = True
        return self.all_new(loop.results)
