"""Delays the second of a loop's two dots by an iteration, so that it runs during the work between them.

    for i: s = dot(q, k[i]); p = softmax(s); out = dot(p, v[i], out * decay)

becomes, between a peeled first iteration and a last dot,

    for i: s = dot(q, k[i]); out = dot(p, v[i - 1], total); p = softmax(s); total = out * decay

It needs a producer, whose rings let a slot be received late. It declines unless the second dot's A comes from the
first, its result is only carried on, and nothing but elementwise work depends on that carried value.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from despina.ir import Block, Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, inputs_of, produced_by, users_of
from despina.schedule.demand import is_local


class _Rotation(NamedTuple):
    """The body is `early` (through the first dot), `middle`, `late` and `delayed`, which reads `handed` from them."""

    position: int
    early: list[Op]
    middle: list[Op]
    late: list[Op]
    delayed: list[Op]
    handed: list[Value]


def rotate_loops(function: Function) -> Function:
    rotations = {op: found for op in function.body.walk() if op.name == "for" and (found := _plan(op.regions[0]))}
    return _Rotator(function, rotations).run(function) if rotations else function


def _dependents(ops: Iterable[Op], source: Value) -> list[Op]:
    values, found = {source}, []
    for op in ops:
        if not values.isdisjoint(inputs_of(op)):
            found.append(op)
            values.update(op.results)
    return found


def _plan(body: Block) -> _Rotation | None:
    dots = [op for op in body.walk() if op.name == "async_dot"]
    if (
        len(dots) != 2
        or not set(dots) <= set(body.ops)
        or any(op.name in ("stage", "for", "while") for op in body.walk())
    ):
        return None
    (first, second), users = dots, users_of(body)
    _, a, slot = second.operands
    receive = produced_by(slot, "receive")
    if users[second.result] != [body] or receive not in body.ops or a.op not in _dependents(body.ops, first.result):
        return None
    delayed = [op for op in body.ops if op is receive or op in users[slot]]
    if not all(op is second or op.name in ("receive", "fence_copies", "release") for op in delayed):
        return None
    position, rest = body.yields.index(second.result), [op for op in body.ops if op not in delayed]
    late = _dependents(rest, body.args[1 + position])
    if not all(map(is_local, late)):
        return None
    # The last dot may still be reading A's registers, so they are rewritten only after the wait for it.
    late += [a.op] if a.op and a.op.name == "cast" and a.op not in late and users[a] == [second] else []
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
        runs = builder.emit("cmp", start, stop, relation="gt" if (constant_of(step) or 0) < 0 else "lt")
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
        state = builder.create("for", (builder.emit("add", start, step), stop, step, *state), loop.attrs, [block])
        return (*state[:at], finish_last(state), *state[at : len(other_args)])
