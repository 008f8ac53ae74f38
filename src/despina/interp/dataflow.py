"""What is worked out before a kernel runs: what feeds a loop's test."""

from __future__ import annotations

from collections import defaultdict

from despina.ir import Effect, Op, Value, effects_of
from despina.ir.pointers import reachable


def deciding_carries(loop: Op) -> list[int]:
    """Which carried values of a `while` can influence whether it ends. A mere count of attempts cannot."""
    test, body = loop.regions
    sources: dict[Value, list[Value]] = defaultdict(list)
    deciding = list(test.yields)
    for op in (*test.ops, *body.ops):
        inner = [nested for region in op.regions for nested in region.walk()]
        used = [operand for user in (op, *inner) for operand in user.operands]
        used += [value for user in (op, *inner) for region in user.regions for value in region.yields]
        for result in op.results:
            sources[result] += used
        if effects_of(op) & (Effect.WRITES | Effect.REPORTS):
            deciding += used
    for tested, carried, following in zip(test.args, body.args, body.yields):
        sources[tested] = sources[carried] = [following]
    found = reachable(deciding, sources)
    return [index for index, pair in enumerate(zip(test.args, body.args)) if found.intersection(pair)]
