"""What is worked out before a kernel runs: what feeds an address or a loop's test."""

from __future__ import annotations

from collections import defaultdict

from despina.core import dtypes
from despina.ir import Effect, Function, Op, Value, effects_of
from despina.ir.pointers import ACCESSES, MOVES, handovers, reachable

# An offset built from these is linear in its parts, which is what address analysis relies on.
LINEAR = frozenset({"add", "sub", "mul", "neg", "shl"})


def _address_operands(op: Op) -> tuple[Value, ...]:
    if op.name in MOVES or op.name == "addptr":
        return op.operands
    if op.name == "select":
        return op.operands[1:]
    if op.name in LINEAR and op.result.dtype in (dtypes.int32, dtypes.int64):
        return op.operands[:1] if op.name == "shl" else op.operands
    if op.name == "cast" and op.attrs.get("implicit") and op.operands[0].dtype is dtypes.int32:
        return op.operands if op.result.dtype is dtypes.int64 else ()
    if op.name == "bitcast" and op.operands[0].dtype.kind == op.result.dtype.kind == "pointer":
        return op.operands
    return ()


class AddressFlow:
    """`on_the_way` holds the values that reach an address through arithmetic in which nothing is meant to wrap."""

    def __init__(self, function: Function) -> None:
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        addresses = []
        for op in function.body.walk():
            for target, source in handovers(op):
                self._sources[target].append(source)
            for source in _address_operands(op):
                for result in op.results:
                    self._sources[result].append(source)
            if op.name in ACCESSES:
                addresses.append(op.operands[0])
        self.on_the_way = {value for value in reachable(addresses, self._sources) if self._carries_offsets(value)}

    def _carries_offsets(self, value: Value) -> bool:
        signed = value.dtype.kind == "pointer" or value.dtype in (dtypes.int32, dtypes.int64)
        return signed and value in self._sources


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
