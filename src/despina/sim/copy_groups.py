"""The groups that `commit_group` and `wait_group` count. Each thread has its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from despina.sim.scalars import Array

Copy = TypeVar("Copy")


@dataclass(eq=False)
class Issue(Generic[Copy]):
    """One instruction's copies: the threads that issued them, each one's group, and which are still in flight."""

    copy: Copy
    threads: Array
    groups: Array
    in_flight: Array


class CopyGroups(Generic[Copy]):
    def __init__(self, threads: int) -> None:
        self.issues: list[Issue[Copy]] = []
        self._committed = np.zeros(threads, np.int64)

    def add(self, copy: Copy, threads: Array) -> None:
        self.issues.append(Issue(copy, threads, self._committed[threads], np.ones(len(threads), bool)))

    def commit(self, flags: Array) -> None:
        self._committed += flags

    def due(self, flags: Array, allowed: int) -> Iterator[tuple[Issue[Copy], Array]]:
        """The copies that must complete if the flagged threads are to have at most `allowed` groups in flight."""
        limit = np.where(flags, self._committed - allowed, 0)
        for issue in self.issues:
            chosen = issue.in_flight & (issue.groups < limit[issue.threads])
            if np.count_nonzero(chosen):
                yield issue, chosen

    def drop_completed(self) -> None:
        self.issues = [issue for issue in self.issues if np.count_nonzero(issue.in_flight)]
