"""The launch guard: what a compiled kernel needs of its arguments and its grid.

An analysis returns the conditions that an answer rests on, and the pass that acts on the answer commits them here. The
launcher tests them, and runs a variant that was compiled without any when one fails:

    if guard.require(ranges.at_least(step, 1)):     # commits "p3 >= 1", unless this is that variant
        ...
"""

from __future__ import annotations

from despina.compiler.analysis.host_expressions import Conditions


class Guard:
    """The conditions that one compilation has come to rely on.

    With `allowed` off none may be added, and with `may_separate` off no pair to `disjoint`.
    """

    def __init__(self, allowed: bool, may_separate: bool = False) -> None:
        self.allowed, self.may_separate = allowed, allowed and may_separate
        self.conditions: set[str] = set()
        # Pairs of pointer parameters whose tensors must not overlap.
        self.disjoint: set[tuple[int, int]] = set()

    def require(self, conditions: Conditions | None) -> bool:
        if conditions is None or (conditions and not self.allowed):
            return False
        self.conditions |= conditions
        return True
