"""Pointer-origin (points-to) analysis: which of a kernel's parameters each pointer may derive from.

It is flow-insensitive, so a pointer that a loop or a branch chooses has the origins of every choice. Offsets never
change an origin: a kernel may step anywhere in an argument's storage, but not out of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from despina.ir.nodes import Function, Op, Value
from despina.ir.rewrite import carried_of, produced_by
from despina.ir.specs import CARRYING_LOOPS, DESCRIPTOR_ACCESSES, POINTER_ACCESSES, REARRANGEMENTS

# The operations that reach global memory through their first operand.
ACCESSES = POINTER_ACCESSES | DESCRIPTOR_ACCESSES
# These pass elements on without changing them.
MOVES = REARRANGEMENTS | {"hint", "join", "split"}
# Each pointer that these give is one of their operands' pointers, or is at an offset from one.
_DERIVING = MOVES | {"addptr", "select", "bitcast", "gather", "convert_layout"}


def handovers(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs of a value that control flow defines, and one that it may be a copy of."""
    if op.name == "if":
        for region in op.regions:
            yield from zip(op.results, region.yields)
    elif op.name in CARRYING_LOOPS:
        for initial, args, following, result in carried_of(op):
            for target in (*args, result):
                yield target, initial
                yield target, following


def reachable(starts: Iterable[Value], sources: Mapping[Value, Sequence[Value]]) -> set[Value]:
    """`starts`, their sources, the sources of those, and so on."""
    pending = list(starts)
    found = set(pending)
    while pending:
        for source in sources.get(pending.pop(), ()):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def makes_pointers(function: Function) -> bool:
    """Whether any pointer comes from memory or from an integer."""
    makers = (op for op in function.body.walk() if op.results and op.results[0].dtype.kind == "pointer")
    return not all(op.regions or _derives_pointer(op) for op in makers)


def _derives_pointer(op: Op) -> bool:
    return op.name in _DERIVING and any(value.dtype.kind == "pointer" for value in op.operands)


class PointerOrigins:
    def __init__(self, function: Function) -> None:
        self._parameters = {value: index for index, value in enumerate(function.body.args)}
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        self._origins: dict[Value, tuple[int, ...] | None] = {}
        for op in function.body.walk():
            pairs = handovers(op)
            if op.name in _DERIVING:
                pairs = ((result, operand) for result in op.results for operand in op.operands)
            for target, source in pairs:
                if target.dtype.kind == source.dtype.kind == "pointer":
                    self._sources[target].append(source)

    def of(self, pointer: Value) -> tuple[int, ...] | None:
        """The parameters' indices, or None if it may come from memory or from an integer, and so point anywhere."""
        if pointer not in self._origins:
            roots = [value for value in reachable([pointer], self._sources) if value not in self._sources]
            known = all(root in self._parameters for root in roots)
            self._origins[pointer] = tuple(sorted(self._parameters[root] for root in roots)) if known else None
        return self._origins[pointer]

    def is_unmoved(self, pointer: Value) -> bool:
        """Whether it is a parameter itself, with no offset, whichever the kernel chooses."""
        steps = (value for value in reachable([pointer], self._sources) if produced_by(value, "addptr"))
        return self.of(pointer) is not None and not any(steps)
