"""Loop rotation: delays the second of a loop's two dots by an iteration, so that it runs during the work between them.

This is FlashAttention-3's pipelining of the matmuls with the online softmax, within one warpgroup.

    for i: s = dot(q, k[i]); p = softmax(s); out = dot(p, v[i], out * row_scale)

becomes, between a peeled first iteration and a last dot,

    for i: s = dot(q, k[i]); out = dot(p, v[i - 1], acc); p = softmax(s); acc = out * row_scale

It needs a producer, whose pipelines let the consumers wait for a slot late. It declines unless the second dot's A comes
from the first, its result is only carried on, and some elementwise work, but nothing else, depends on that value.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from despina.compiler.notes import Notes
from despina.ir import LOOPS, THREAD_LOCAL, Block, Function, Op, Value, operand
from despina.ir.loops import LoopBounds
from despina.ir.rewrite import Rewriter, inputs_of, produced_by, users_of

_SLOT_HANDLING = ("consumer_wait", "fence_cp_async", "consumer_release")


class _Rotation(NamedTuple):
    """The body is `early` (through the first dot), `middle`, `late` and `delayed`, which reads `handed` from them."""

    position: int
    early: list[Op]
    middle: list[Op]
    late: list[Op]
    delayed: list[Op]
    handed: list[Value]


def rotate_loops(function: Function, notes: Notes) -> Function:
    rotations = {}
    for loop in (op for op in function.body.walk() if op.name == "for"):
        body = loop.regions[0]
        dots = [op for op in body.ops if op.name == "async_dot"]
        if len(dots) != 2 or dots[1] not in _dependents(body.ops, dots[0].result):
            continue
        if isinstance(found := _plan(body, *dots), str):
            notes.add("declined", f"this dot does not overlap the work before it, because {found}", dots[1])
        else:
            rotations[loop] = found
    return _Rotator(function, rotations).run(function) if rotations else function


def _dependents(ops: Iterable[Op], source: Value) -> list[Op]:
    values, found = {source}, []
    for op in ops:
        if not values.isdisjoint(inputs_of(op)):
            found.append(op)
            values.update(op.results)
    return found


def _plan(body: Block, first: Op, second: Op) -> _Rotation | str:
    nested = (inner for op in body.ops for region in op.regions for inner in region.walk())
    if any(op.name == "shared_store" or op.name in LOOPS for op in body.walk()):
        return "its loop stores an operand in shared memory, or holds a loop"
    if any(op.name == "async_dot" for op in nested):
        return "its loop holds a conditional dot"
    users, a, slot = users_of(body), operand(second, "a"), operand(second, "b")
    wait = produced_by(slot, "consumer_wait")
    delayed = [op for op in body.ops if op is wait or op in users[slot]]
    # A slot that also holds what the work between the dots reads, such as a bias, is waited for on time and held.
    reads = [op for op in delayed[: delayed.index(second)] if op.name == "shared_load"]
    is_alone = all(op is second or op in reads or op.name in _SLOT_HANDLING for op in delayed)
    if wait is None or wait not in body.ops or not is_alone:
        return "its B does not come from a producer, or another dot reads the same slot"
    delayed = delayed[delayed.index(second) :] if reads else delayed
    if wait.attrs["pipeline"].slots == 1:
        # The producer may have to refill the slot before it gets to the first dot's operands.
        return "its loop is not pipelined"
    if users[second.result] != [body] or a.op not in _dependents(body.ops, first.result):
        return "its A does not come from the other dot, or its result is used within the iteration"
    position, rest = body.yields.index(second.result), [op for op in body.ops if op not in delayed]
    late = _dependents(rest, body.args[1 + position])
    if not all(op.name in THREAD_LOCAL for op in late):
        return "more than elementwise work depends on its last result"
    if not late:
        # Nothing would wait for it before A is rewritten, and ptxas would then serialise every wgmma.
        return "the loop does nothing else with its accumulator"
    # The last dot may still be reading A's registers, so they are rewritten only after the wait for it.
    reshape = produced_by(a, "reshape")
    steps = [produced_by(reshape.operands[0], "cast"), reshape] if reshape else [produced_by(a, "cast")]
    if all(op and op not in late and len(users[op.result]) == 1 for op in steps):
        late += filter(None, steps)
    rest, own = [op for op in rest if op not in late], {*body.args, *(r for op in rest for r in op.results)}
    handed = list(dict.fromkeys(value for op in delayed for value in op.operands if value in own))
    return _Rotation(position, rest[: rest.index(first) + 1], rest[rest.index(first) + 1 :], late, delayed, handed)


class _Rotator(Rewriter):
    def __init__(self, function: Function, rotations: dict[Op, _Rotation]) -> None:
        super().__init__(self.builder_like(function))
        self.rotations = rotations

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op not in self.rotations:
            return self.copy(op)
        builder, (start, stop, step, *initial) = self.builder, self.all_new(op.operands)
        runs = LoopBounds(builder, start, stop, step, normalized=True).is_entered()
        return builder.either(runs, lambda: self._rotated(op, self.rotations[op]), lambda: initial)

    def _rotated(self, loop: Op, rotation: _Rotation) -> tuple[Value, ...]:
        builder, body, at = self.builder, loop.regions[0], rotation.position
        start, stop, step, *initial = self.all_new(loop.operands)
        other_args, other_yields = ([*values[:at], *values[at + 1 :]] for values in (body.args[1:], body.yields))

        def finish_last(state: Sequence[Value]) -> Value:
            last = Rewriter(builder, ChainMap(dict(zip(rotation.handed, state[len(other_args) :])), self.mapping))
            last.replay(rotation.delayed)
            return last.new(body.yields[at])

        self.mapping.update(zip(body.args, (start, *initial)))
        self.replay([*rotation.early, *rotation.middle, *rotation.late])
        state = self.all_new((*other_yields, *rotation.handed))
        with builder.region([value.type for value in (start, *state)]) as block:
            self.mapping.update(zip((body.args[0], *other_args), block.args))
            self.replay(rotation.early)
            self.mapping[body.args[1 + at]] = finish_last(block.args[1:])
            self.replay([*rotation.middle, *rotation.late])
            block.yields = self.all_new((*other_yields, *rotation.handed))
        builder.location = loop.location
        # Where there is no second index it may have wrapped around, so the loop is emptied by its stop.
        second = builder.emit("add", start, step)
        has_second = LoopBounds(builder, start, stop, step, normalized=True).continues_after(start)
        stop = builder.emit("select", has_second, stop, second)
        state = builder.create("for", (second, stop, step, *state), loop.attrs, [block])
        return (*state[:at], finish_last(state), *state[at : len(other_args)])
