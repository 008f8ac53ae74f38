"""What a rule for logs is made of."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from despina.doctor.findings import Fix
from despina.doctor.logs.errors import layer_of_traceback
from despina.doctor.logs.text import Log
from despina.doctor.remedies import Pip


class Case(NamedTuple):
    """`layer` is the one that raised the error, where that is known already."""

    log: Log
    match: re.Match[str]
    pip: Pip
    layer: str = ""

    def __call__(self, group: str) -> str:
        """A named group of the match. It is empty if the pattern that matched has none."""
        return self.match.groupdict().get(group) or ""

    @property
    def raiser(self) -> str:
        """The layer in which the traceback above the match ends, if there is one."""
        return self.layer or layer_of_traceback(self.log, self.match.start())


class Cause(NamedTuple):
    """`evidence` follows the line that matched, and `code` and `layer` replace the rule's."""

    title: str
    fixes: Sequence[Fix]
    explanation: str = ""
    evidence: Sequence[str] = ()
    code: str = ""
    layer: str = ""


class Rule(NamedTuple):
    """The rule is silent once a cause has been found whose code starts with one of `unless`.

    `explain` gives None for a match whose surroundings show that it is something else.
    """

    code: str
    layer: str
    patterns: tuple[str, ...]
    unless: tuple[str, ...]
    explain: Callable[[Case], Cause | None]


def rule(
    code: str, layer: str, *patterns: str, unless: tuple[str, ...] = ()
) -> Callable[[Callable[[Case], Cause | None]], Rule]:
    return lambda explain: Rule(code, layer, patterns, unless, explain)


def rules_in(namespace: dict[str, object]) -> tuple[Rule, ...]:
    return tuple(value for value in namespace.values() if isinstance(value, Rule))
