"""When a load may run before its turn. Every kind of pipelining asks here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from despina.compiler.analysis.dependence import Dependences, Separations, writes_among
from despina.ir import Effect, Op, own_effects


class Hazards(NamedTuple):
    """The operations that some loads must stay behind, and the separations under which they may pass the others."""

    ordering: list[Op]
    writes: list[Op]
    separations: Separations

    @property
    def reason(self) -> str:
        if self.ordering:
            return "it would pass a barrier, an atomic, a volatile load or impure assembly"
        return "it would pass a store that may write what it reads" if self.writes else ""


def hazards(loads: list[Op], passed: Iterable[Op], dependences: Dependences) -> Hazards:
    """Whoever then moves the loads gives the separations to the launch guard."""
    passed = list(passed)
    ordering = [op for op in (*loads, *passed) if own_effects(op) & Effect.ORDERS]
    writes, separations = [], Separations()
    for write in writes_among(passed):
        if (apart := dependences.separate_storage(loads, [write])) is None:
            writes.append(write)
        else:
            separations |= apart
    return Hazards(ordering, writes, separations)
