"""The launch guard: what a compiled kernel needs of its arguments and its grid.

An analysis returns the conditions that an answer rests on, and the pass that acts on the answer commits them here. The
launcher tests them, and runs a variant that was compiled without any when one fails:

    if guard.require(ranges.at_least(step, 1)):     # commits "p3 >= 1", unless this is that variant
        ...
"""

from __future__ import annotations

from despina.compiler.analysis.host_expressions import Conditions
from despina.core.overlap import Separation


class Guard:
    """The conditions that one compilation has come to rely on.

    With `allowed` off none may be added. `separations` always may, since each that fails has a variant of its own.
    """

    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self.conditions: set[str] = set()
        self.separations: set[Separation] = set()

    def separate(self, separations: frozenset[Separation] | None) -> bool:
        self.separations.update(separations or ())
        return separations is not None

    def require(self, conditions: Conditions | None) -> bool:
        if conditions is None or (conditions and not self.allowed):
            return False
        self.conditions |= conditions
        return True
