"""The calls that kernels have made of a constexpr function, for one that reads what no walk over objects can see.

A function may read a file or a library's settings. The only test that its results still hold is to call it again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: str


class CallLog:
    """`describe` gives a text that identifies a constant."""

    def __init__(self, function: Callable[..., Any], describe: Callable[[object], str]) -> None:
        self._function, self._describe = function, describe
        self._calls: dict[str, _Call] = {}
        self._changes = 0

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
        # The first result stays, so that a change is found even if another kernel has been compiled since.
        self._calls.setdefault(self._describe((args, kwargs)), _Call(args, kwargs, self._describe(result)))

    def changes(self) -> int:
        """Repeats the calls, and gives how often that has shown a change."""
        if not all(map(self._repeats, list(self._calls.values()))):
            self._calls.clear()
            self._changes += 1
        return self._changes

    def _repeats(self, call: _Call) -> bool:
        try:
            return self._describe(self._function(*call.args, **call.kwargs)) == call.result
        except Exception:
            # Compiling again reports the error at its line of the kernel.
            return False
