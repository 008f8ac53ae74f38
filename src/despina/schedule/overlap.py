"""Lets each wgmma run until its result is needed, across the back edge of its loop where that is safe.

Groups finish in the order they were issued, so waiting for one means leaving at most so many later ones running.
A ring slot is released, and a buffer may be rewritten, only once the groups that read it have finished.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from despina.core import dtypes
from despina.ir import Block, Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, inputs_of, produced_by, users_of
from despina.ir.scheduled import TileBuffer
from despina.schedule.epilogue import is_scalar_work


def overlap_wgmma(function: Function) -> Function:
    if not any(op.name == "wgmma" for op in function.body.walk()):
        return function
    return _Overlapper(function).run(function)


def _buffers_of(wgmma: Op) -> list[TileBuffer]:
    return [wgmma.attrs[side].buffer for side in "ab" if side in wgmma.attrs]


@dataclass(eq=False)
class _Group:
    """A running wgmma. `stands_for` is its result in the old function, or None once another has taken that over."""

    source: Op
    stands_for: Value | None
    accumulator: Value | None
    from_last_iteration: bool = False
    releases: list[tuple[Value, dict[str, Any]]] = field(default_factory=list)


class _Overlapper(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(self.builder_like(function))
        self.users = users_of(function.body)
        self.running: list[_Group] = []
        # The wgmmas that lead to a carried accumulator, and the carried ones that only such a chain goes on adding to.
        self.ending: set[Op] = set()
        self.continued: set[Value] = set()
        # Whether the running groups are a finished loop's, which only scalar work may overlap.
        self.after_loop = False

    def _settle(self, groups: Iterable[_Group]) -> None:
        """Waits for these groups, and so for all before them."""
        count = max((self.running.index(group) + 1 for group in groups), default=0)
        if not count:
            return
        # The assembler does not count groups around a back edge. It serialises every wgmma if a wait for only some
        # comes between an accumulator from the last iteration and its first reader.
        if any(group.from_last_iteration and group.stands_for for group in self.running[:count]):
            count = len(self.running)
        done, self.running = self.running[:count], self.running[count:]
        owned = [(group.stands_for, group.accumulator) for group in done if group.stands_for and group.accumulator]
        buffers = tuple(dict.fromkeys(buffer for group in done for buffer in _buffers_of(group.source)))
        attrs = {"pending": len(self.running), "buffers": buffers}
        settled = self.builder.create("settle", [accumulator for _, accumulator in owned], attrs)
        self.mapping.update(zip((value for value, _ in owned), settled))
        for group in done:
            for slot, release in group.releases:
                self.builder.create("release", (slot,), release)

    def _settle_values(self, values: Sequence[Value]) -> None:
        self._settle([group for group in self.running if group.stands_for in values])

    def inline(self, block: Block, args: Sequence[Value]) -> tuple[Value, ...]:
        super().inline(block, args)
        self._settle(self.running)
        self.after_loop = False
        return self.all_new(block.yields)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.after_loop and not is_scalar_work(op):
            self._settle(self.running)
            self.after_loop = False
        if op.name == "wgmma":
            return self._issue(op)
        if op.name == "release" and (
            readers := [
                g for g in self.running if op.operands[0] in g.source.operands[1:] and not g.from_last_iteration
            ]
        ):
            readers[-1].releases.append((self.new(op.operands[0]), op.attrs))
            return ()
        if op.name in ("for", "while") or any(
            inner.name == "wgmma" for region in op.regions for inner in region.walk()
        ):
            self._settle(self.running)
        elif op.name == "stage":
            # In a long chain of dots, this lets all but the last give up their buffers.
            self._settle([g for g in self.running[:-1] if not g.stands_for and g.source not in self.ending])
        elif op.name == "copy_async":
            self._settle([group for group in self.running if group.from_last_iteration])
        self._settle_values(inputs_of(op))
        if op.name == "for" and (staying := self._staying(op.regions[0])):
            return self._loop(op, staying)
        # What holds no wgmma must not wait for those around it.
        running, self.running = self.running, []
        results = self.copy(op)
        self.running = running
        return results

    def _issue(self, op: Op) -> Sequence[Value]:
        builder, total = self.builder, op.operands[0]
        self._settle_values(op.operands[1:])
        if op in self.ending:
            # A loop keeps an accumulator in the same registers, so their last contents must be read out first.
            self._settle([group for group in self.running if group.from_last_iteration and group.stands_for])
        earlier = next((group for group in self.running if group.stands_for is total), None)
        attrs = op.attrs
        if total in self.continued:
            accumulator = self.new(total)
        elif earlier and earlier.accumulator and len(self.users[total]) == 1 and not earlier.from_last_iteration:
            accumulator, earlier.stands_for = earlier.accumulator, None
        else:
            self._settle_values([total])
            accumulator = builder.emit("launch", self.new(total))
            attrs = attrs | {"fresh": True} if constant_of(total) == 0 else attrs
        builder.location = op.location
        (result,) = builder.create("wgmma", (accumulator, *self.all_new(op.operands[1:])), attrs)
        self.running.append(_Group(op, op.result, result))
        return [result]

    def _staying(self, body: Block) -> list[Op]:
        """The last wgmmas of a loop body, as far as they may still run when the next iteration starts."""
        staying: list[Op] = []
        rewritten = {op.attrs["buffer"] for op in body.walk() if op.name == "stage"}
        for op in reversed(body.ops):
            if op.name in ("for", "while", "if"):
                break
            if op.name == "wgmma":
                uses = self.users[op.result]
                passed_on = uses == [body] or (
                    len(uses) == 1 and any(later.operands[0] is op.result for later in staying)
                )
                if not passed_on or rewritten & set(_buffers_of(op)) or not self._a_survives(op, body):
                    break
                staying.insert(0, op)
        # A refill must wait for the last iteration. Unless that can leave this one's dots running, it gains nothing.
        refills = any(op.name == "copy_async" for op in body.ops)
        totals = {op.result for op in staying} | {arg for arg in body.args if len(self.users[arg]) == 1}
        return [] if refills and not totals.issuperset(op.operands[0] for op in staying) else staying

    def _a_survives(self, wgmma: Op, body: Block) -> bool:
        """The next iteration overwrites an A in registers, so it must first have had to wait for a later group."""
        if "a" in wgmma.attrs:
            return True
        own, pending, seen = set(body.ops), [wgmma.operands[1]], set()
        while pending:
            op = pending.pop().op
            if op is not None and op in own and op not in seen:
                if op.name == "wgmma":
                    return True
                seen.add(op)
                pending += op.operands
        return False

    def _loop(self, loop: Op, staying: list[Op]) -> Sequence[Value]:
        builder, body = self.builder, loop.regions[0]
        start, stop, step, *initial = self.all_new(loop.operands)
        position = {op: body.yields.index(op.result) for op in staying if op.result in body.yields}
        for op, at in position.items():
            initial[at] = builder.emit("launch", initial[at])
            link, arg = op, body.args[1 + at]
            self.ending.add(link)
            while (before := produced_by(link.operands[0], "wgmma")) in body.ops and self.users[before.result] == [
                link
            ]:
                self.ending.add(link := before)
            if link.operands[0] is arg and self.users[arg] == [link]:
                self.continued.add(arg)
        # Each slot that they still read is carried into the next iteration, and released there.
        held = {
            release: readers[-1]
            for release in body.ops
            if release.name == "release"
            and (readers := [op for op in staying if release.operands[0] in op.operands[1:]])
        }
        initial += [builder.const(-1, dtypes.int32)] * len(held)

        def resume(old: Sequence[Value], carried: Sequence[Value]) -> None:
            slots = dict(zip(held, carried[len(old) :]))
            self.running = [
                _Group(
                    op,
                    old[position[op]] if op in position and old[position[op]] not in self.continued else None,
                    carried[position[op]] if op in position else None,
                    True,
                    [(slots[release], release.attrs | {"optional": True}) for release in held if held[release] is op],
                )
                for op in staying
            ]

        with builder.region([start.type, *(value.type for value in initial)]) as block:
            self.mapping.update(zip(body.args, block.args))
            resume(body.args[1:], block.args[1:])
            self.replay(body.ops)
            self._settle([group for group in self.running if group.from_last_iteration or group.source not in staying])
            block.yields = self.all_new((*body.yields, *(release.operands[0] for release in held)))
        builder.location = loop.location
        results = builder.create("for", (start, stop, step, *initial), loop.attrs, [block])
        self.mapping.update(zip(loop.results, results))
        resume(loop.results, results)
        self.after_loop = True
        return self.all_new(loop.results)
