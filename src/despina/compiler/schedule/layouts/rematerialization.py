"""Rematerialisation: which values have no layout of their own, and what an operation needs of its operands' layouts.

Ranges, broadcasts, addresses and whatever is computed from them alone hold no registers. They are evaluated at each
use, in the layout wanted there, so most changes of layout never exist:

    rows = pid * 64 + tl.arange(0, 64)
    x = tl.load(p + rows[:, None] * n + columns)      # `rows` as the coalesced load holds it
    y = tl.where(rows[:, None] < m, tl.dot(x, w), 0)  # `rows` again, as the accumulator holds it

A small load counts as such a source too, because it can be repeated in each layout. A long computation, such as that of
random numbers, is cheaper to convert than to repeat.

The side of a `select` that is rarely chosen is evaluated on demand too, and so only by the warps that choose it.
"""

from __future__ import annotations

from despina.compiler.analysis.movement import embedding_of
from despina.ir import ELEMENTWISE, REARRANGEMENTS, THREAD_LOCAL, Block, Effect, Op, Value, own_effects
from despina.ir.rewrite import users_of
from despina.layout.bits import all_bits
from despina.layout.registers import Layout

# The longest chain of arithmetic that is repeated. Addresses with several divisions are shorter.
_MAX_STEPS = 24


def rematerialized_values(body: Block, threads: int) -> tuple[set[Value], set[Value]]:
    """The rematerialised values, and the results of the loads that may be repeated."""
    rematerialized: set[Value] = set()
    repeatable: set[Value] = set()
    # The rematerialised values that do not depend on any tile in registers.
    indices: set[Value] = set()
    steps: dict[Value, int] = {}
    for op in body.walk():
        tiles = [operand for operand in op.operands if operand.shape]
        if op.name in THREAD_LOCAL and op.results[0].shape:
            depth = max((steps.get(tile, 0) for tile in tiles), default=0) + (op.name in ELEMENTWISE)
            is_free = all(tile in rematerialized or tile in repeatable for tile in tiles) and depth <= _MAX_STEPS
            if is_free or op.name in ("broadcast", "addptr"):
                rematerialized.update(op.results)
                steps.update(dict.fromkeys(op.results, depth))
            if is_free and indices.issuperset(tiles):
                indices.update(op.results)
        elif op.name == "load" and tiles and own_effects(op) == Effect.READS:
            is_vector = max(op.result.shape) == op.result.type.size <= threads
            repeatable.update(op.results if is_vector and indices.issuperset(tiles) else ())
    return rematerialized | _rarely_needed(body), repeatable


def _rarely_needed(body: Block) -> set[Value]:
    """The tiles that lead only to the rare side of a `select`."""
    ops, found = list(body.walk()), set[Value]()
    if not any(op.attrs.get("rare") for op in ops):
        return found
    users = users_of(body)

    def is_rare_use(value: Value, user: Op | Block) -> bool:
        if isinstance(user, Op) and user.attrs.get("rare"):
            return value is user.operands[1] and value is not user.operands[2]
        return isinstance(user, Op) and user.name in ELEMENTWISE and user.result in found

    for op in (op for op in reversed(ops) if op.name in ELEMENTWISE and op.result.shape):
        if all(is_rare_use(op.result, user) for user in users[op.result]):
            found.add(op.result)
    return found


def pair_embedding(single: Value) -> tuple[int, ...]:
    """Embeds a tile in the join of two such, whose bit 1 tells them apart."""
    return all_bits(2 * single.type.size)[1:]


def operand_layout(op: Op, layout: Layout) -> Layout:
    """The layout in which a local operation needs all its operands, to give its results in `layout`."""
    if op.name in REARRANGEMENTS:
        return layout.pull(embedding_of(op))
    if op.name == "join":
        return layout.pull(pair_embedding(op.operands[0]))
    if op.name == "split":
        return layout.push(pair_embedding(op.results[0])).in_registers((1,))
    return layout


def result_layout(op: Op, layout: Layout) -> Layout:
    """The layout in which a local operation most cheaply gives its results, from operands in `layout`."""
    if op.name in REARRANGEMENTS:
        return layout.push(embedding_of(op))
    if op.name == "join":
        return layout.push(pair_embedding(op.operands[0])).in_registers((1,))
    if op.name == "split":
        return layout.pull(pair_embedding(op.results[0]))
    return layout
