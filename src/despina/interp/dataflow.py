"""What is worked out before a kernel runs: where pointers come from, and what feeds an address or a loop's test."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from despina.core import dtypes
from despina.ir import Effect, Function, Op, Value, effects_of

Sources = Mapping[Value, list[Value]]

ACCESSES = frozenset({"load", "store", "atomic", "cas", "descriptor_load", "descriptor_store"})
# These pass elements on without changing them.
MOVES = frozenset({"hint", "broadcast", "reshape", "permute", "join", "split"})
# An offset built from these is linear in its parts, which is what address analysis relies on.
LINEAR = frozenset({"add", "sub", "mul", "neg", "shl"})


def _handovers(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs of a value that control flow defines, and one that it may be a copy of."""
    if op.name == "if":
        for region in op.regions:
            yield from zip(op.results, region.yields)
    elif op.name in ("for", "while"):
        count = len(op.results)
        initial = op.operands[len(op.operands) - count :]
        for targets in (op.results, *(region.args[len(region.args) - count :] for region in op.regions)):
            yield from zip(targets, initial)
            yield from zip(targets, op.regions[-1].yields)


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


def _reachable(starts: Iterable[Value], sources: Sources) -> set[Value]:
    pending = list(starts)
    found = set(pending)
    while pending:
        for source in sources.get(pending.pop(), ()):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


class AddressFlow:
    """`on_the_way` holds the values that reach an address through arithmetic in which nothing is meant to wrap."""

    def __init__(self, function: Function) -> None:
        self._parameters = {value: index for index, value in enumerate(function.body.args)}
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        addresses = []
        for op in function.body.walk():
            for target, source in _handovers(op):
                self._sources[target].append(source)
            for source in _address_operands(op):
                for result in op.results:
                    self._sources[result].append(source)
            if op.name in ACCESSES:
                addresses.append(op.operands[0])
        self.on_the_way = {value for value in _reachable(addresses, self._sources) if self._carries_offsets(value)}
        self._pointer_sources = {
            target: [source for source in sources if source.dtype.kind == "pointer"]
            for target, sources in self._sources.items()
        }

    def _carries_offsets(self, value: Value) -> bool:
        signed = value.dtype.kind == "pointer" or value.dtype in (dtypes.int32, dtypes.int64)
        return signed and value in self._sources

    def origins(self, pointer: Value) -> tuple[int, ...] | None:
        """The parameters that `pointer` may derive from, or None if it may come from memory or from an integer."""
        roots = [value for value in _reachable([pointer], self._pointer_sources) if value not in self._sources]
        if all(root in self._parameters for root in roots):
            return tuple(sorted(self._parameters[root] for root in roots))
        return None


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
    found = _reachable(deciding, sources)
    return [index for index, pair in enumerate(zip(test.args, body.args)) if found.intersection(pair)]
