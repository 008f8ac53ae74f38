"""Which results are computed. A program may need them to reach its next launch, but a CPU cannot afford large ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

LARGEST_BYTES = 4 << 20
_MAX_PROGRAMS = 4096


class Results:
    """`not_computed` names the first piece of work that was left out. After it nothing runs, as inputs are undefined.

    The limits count bytes and programs and not seconds, so that every machine gives the same findings.
    """

    def __init__(self, compute_all: bool) -> None:
        self.not_computed: str | None = None
        self._compute_all = compute_all
        self._programs = 0

    def admit(self, work: str, nbytes: int, programs: int = 0) -> bool:
        self._programs += programs
        if not self._compute_all and nbytes > LARGEST_BYTES:
            self.abandon(f"{work} on {nbytes / 2**20:,.0f} MiB is too large for the CPU")
        elif not self._compute_all and self._programs > _MAX_PROGRAMS:
            self.abandon(f"{work} brings the launches to {self._programs:,} programs, too many for the CPU")
        return self.not_computed is None

    def abandon(self, reason: str) -> None:
        self.not_computed = self.not_computed or reason

    def stub(self, owner: Any, name: str, verdict: Any) -> None:
        """Once results are undefined, `owner.name` only gives `verdict`: a comparison passes, and nothing is saved."""
        original: Callable[..., Any] = getattr(owner, name)

        @functools.wraps(original)
        def stubbed(*args: Any, **kwargs: Any) -> Any:
            return verdict if self.not_computed else original(*args, **kwargs)

        setattr(owner, name, stubbed)
