"""Which accumulators a loop can leave with the tensor cores from one iteration to the next.

acc = dot(a, b, acc)                a closed chain: nothing else reads `acc`
out = dot(p, v, out * row_scale)    an open chain: each iteration reads `out`, but need not wait for it at once
acc += dot(a, b) * scale            no chain: what the loop carries is not the dot's result
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from despina.ir import CARRYING_LOOPS, Block, Op, Value, buffers_of, operand
from despina.ir.rewrite import produced_by

Users = Mapping[Value, list[Op | Block]]


class Chain(NamedTuple):
    """Dots that each add to the one before, the last of which the loop carries at `position`.

    It is `closed` if the first adds to that carried value and nothing else reads it, so that it is never read out.
    """

    position: int
    links: list[Op]
    closed: bool


class CarriedDots(NamedTuple):
    """`staying` may run on into the next iteration. `held` has the last of them to read each released slot."""

    chains: list[Chain]
    staying: list[Op]
    held: dict[Op, Op]


def carried_dots(body: Block, users: Users) -> CarriedDots:
    chains = [chain for position in range(len(body.yields)) if (chain := _chain(body, position, users))]
    staying = _staying(body, chains)
    held: dict[Op, Op] = {}
    for release in (op for op in body.ops if op.name == "consumer_release"):
        held.update((release, op) for op in staying if release.operands[0] in op.operands[1:])
    return CarriedDots([chain for chain in chains if chain.closed or chain.links[-1] in staying], staying, held)


def _chain(body: Block, position: int, users: Users) -> Chain | None:
    links: list[Op] = []
    value, user = body.yields[position], list[Op | Block]([body])
    while (link := produced_by(value, "async_dot")) and link in body.ops and users[value] == user:
        links.insert(0, link)
        value, user = operand(link, "acc"), [link]
    return Chain(position, links, value is body.args[1 + position] and users[value] == user) if links else None


def _staying(body: Block, chains: list[Chain]) -> list[Op]:
    # A refill must wait for the last iteration. Unless that can leave this one's dots running, it gains nothing.
    refills = any(op.name == "cp_async" for op in body.walk())
    carried = {link for chain in chains if chain.closed or not refills for link in chain.links}
    rewritten = {op.attrs["buffer"] for op in body.walk() if op.name == "shared_store"}
    # The next iteration cannot wait for a pipeline's only slot until this one has released it.
    pipelines = (op.attrs["pipeline"] for op in body.ops if op.name == "consumer_release")
    rewritten.update(buffer for pipeline in pipelines if pipeline.slots == 1 for buffer in pipeline.buffers)
    staying: list[Op] = []
    for op in reversed(body.ops):
        if op.name == "async_dot" and op in carried and rewritten.isdisjoint(buffers_of(op)) and _a_survives(op, body):
            staying.insert(0, op)
        elif any(inner.name in CARRYING_LOOPS or inner.name == "async_dot" for inner in op.walk()):
            break
    return staying


def _a_survives(wgmma: Op, body: Block) -> bool:
    """The next iteration overwrites an A in registers, so it must first have had to wait for a later group."""
    if "a" in wgmma.attrs:
        return True
    own, pending, seen = set(body.ops), [operand(wgmma, "a")], set()
    while pending:
        op = pending.pop().op
        if op is not None and op in own and op not in seen:
            if op.name == "async_dot":
                return True
            seen.add(op)
            pending += op.operands
    return False
