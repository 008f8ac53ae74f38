"""Which argument each memory access goes through, and whether two accesses can be kept apart."""

from __future__ import annotations

from collections.abc import Iterable

from despina.compiler.analysis.guards import Guard
from despina.ir import CARRYING_LOOPS, Effect, Function, Op, Value, own_effects
from despina.ir.rewrite import carried_of

ACCESSES = ("load", "store", "atomic", "cas", "descriptor_load", "descriptor_store", "cp_async")


class Aliasing:
    def __init__(self, function: Function) -> None:
        self._position = {value: position for position, value in enumerate(function.body.args)}
        self._merges: dict[Value, tuple[Value, ...]] = {}
        self._roots: dict[Op, frozenset[Value]] = {}
        for op in function.body.walk():
            if op.name == "if":
                self._merges.update(zip(op.results, zip(*(region.yields for region in op.regions))))
            elif op.name in CARRYING_LOOPS:
                for initial, args, following, result in carried_of(op):
                    self._merges.update(dict.fromkeys((*args, result), (initial, following)))

    def roots(self, access: Op) -> frozenset[Value]:
        """The parameters, or the pointers made from integers, that its addresses derive from."""
        if access not in self._roots:
            roots, seen, pending = set(), set(), [access.operands[0]]
            while pending:
                value = pending.pop()
                if value not in seen:
                    seen.add(value)
                    operands = value.op.operands if value.op and value.op.name not in (*ACCESSES, "asm") else ()
                    sources = self._merges.get(value) or [o for o in operands if o.dtype.kind == "pointer"]
                    pending += sources
                    roots |= set() if sources else {value}
            self._roots[access] = frozenset(roots)
        return self._roots[access]

    def separate(self, access: Op, others: Iterable[Op], guard: Guard) -> bool:
        """Whether `access` can be moved past `others`. If so, the guard now requires their tensors not to overlap."""
        pairs = set()
        for other in others:
            for root in self.roots(access):
                for other_root in self.roots(other):
                    if root is other_root or not {root, other_root} <= self._position.keys() or not guard.may_separate:
                        return False
                    first, second = sorted((self._position[root], self._position[other_root]))
                    pairs.add((first, second))
        guard.disjoint |= pairs
        return True


def writes_among(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.name in ACCESSES and own_effects(op) & Effect.WRITES]
