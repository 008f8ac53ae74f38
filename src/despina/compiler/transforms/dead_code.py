"""Removes operations, and carried values, that nothing visible depends on."""

from __future__ import annotations

from collections.abc import Callable

from despina.ir import Block, Effect, Op, Trait, Value, names_with, own_effects
from despina.ir.rewrite import carried_of

_CONTROL = names_with(Trait.FORWARDS_YIELDS)


def _has_own_effect(op: Op) -> bool:
    # A `while` that nothing reads may still be waiting for another program.
    return op.name == "while" or bool(own_effects(op) & ~(Effect.READS | Effect.READS_ON_CHIP))


def remove_dead_code(body: Block, is_root: Callable[[Op], bool] = _has_own_effect) -> None:
    """Keeps, in place, what the operations chosen by `is_root` need."""
    parent: dict[Op, Op] = {}
    feeds: dict[Value, tuple[Value, ...]] = {}
    for op in body.walk():
        for region in op.regions:
            parent.update(dict.fromkeys(region.ops, op))
        if op.name == "if":
            feeds.update((result, tuple(sides)) for result, *sides in zip(op.results, *(r.yields for r in op.regions)))
        elif op.name in _CONTROL:
            for initial, args, following, result in carried_of(op):
                # They live or die together, so that the loop stays well typed.
                feeds.update(dict.fromkeys((*args, result), (initial, following, *args, result)))

    live: set[Op | Value] = set()
    pending: list[Op | Value] = [op for op in body.walk() if is_root(op)]
    while pending:
        node = pending.pop()
        if node in live:
            continue
        live.add(node)
        if isinstance(node, Value):
            pending += feeds.get(node, ())
            pending += [node.op] if node.op else []
        else:
            pending += _always_needs(node)
            pending += [parent[node]] if node in parent else []
    _sweep(body, live)


def _always_needs(op: Op) -> tuple[Value, ...]:
    if op.name == "for":
        return op.operands[:3]
    if op.name == "while":
        return op.regions[0].yields
    if op.name == "if":
        return op.operands
    return op.operands + tuple(value for region in op.regions for value in region.yields)


def _sweep(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.name in _CONTROL:
            _drop_results(op, [result in live for result in op.results])
        for region in op.regions:
            _sweep(region, live)


def _drop_results(op: Op, kept: list[bool]) -> None:
    def trimmed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        fixed = len(values) - len(kept)
        return values[:fixed] + tuple(value for value, keep in zip(values[fixed:], kept) if keep)

    op.results = trimmed(op.results)
    for region in op.regions if op.name == "if" else op.regions[-1:]:
        region.yields = trimmed(region.yields)
    if op.name != "if":
        op.operands = trimmed(op.operands)
        for region in op.regions:
            region.args = trimmed(region.args)
