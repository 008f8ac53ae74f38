"""The errors and warnings that users see, and the source locations that they point at."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable
from typing import Any, NamedTuple

_CALLS_AT_EACH_END = 4


class Location(NamedTuple):
    """A span on one line of a kernel. `caller` is the call that this function was inlined at."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    function: str = ""
    caller: Location | None = None

    def excerpt(self) -> str:
        """The line with a caret under the span, preceded by the calls that led to it."""
        calls = [self]
        while caller := calls[0].caller:
            calls.insert(0, caller)
        parts = [call._own_line() for call in calls]
        if (hidden := len(parts) - 2 * _CALLS_AT_EACH_END) > 1:
            parts[_CALLS_AT_EACH_END:-_CALLS_AT_EACH_END] = [f"  [{hidden} more calls]"]
        return "\n".join(parts)

    def _own_line(self) -> str:
        text = linecache.getline(self.file, self.line).rstrip()
        lines = [f'  File "{self.file}", line {self.line}, in {self.function}']
        if text:
            indent = len(text) - len(text.lstrip())
            width = max(1, min(self.end_column or len(text), len(text)) - self.column)
            lines += ["    " + text[indent:], "    " + " " * (self.column - indent) + "^" * width]
        return "\n".join(lines)


class DespinaError(Exception):
    """The base of every error that Despina raises on purpose."""


class KernelError(DespinaError):
    """A fault in a kernel: `message` gives the rule and the values seen, `remedy` a change that would work."""

    def __init__(self, message: str, remedy: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.message, self.remedy, self.location = message, remedy, location

    def __str__(self) -> str:
        lines = [self.message]
        if self.location:
            lines.append(self.location.excerpt())
        if self.remedy:
            lines.append(f"  Fix: {self.remedy}")
        return "\n".join(lines)


class CompilationError(KernelError):
    """The kernel breaks a rule of the language."""


class CompileTimeAssertionFailure(CompilationError):
    """A `tl.static_assert` was false."""


class OutOfResources(KernelError):
    """The kernel needs more of something than the GPU has, and the compiler may not change what decides it.

    `detail` lists the owners. `search` finds what would fit. It lowers the kernel again and autotuners discard many of
    these errors, so it runs only once `suggestion`, `remedy` or the message is read.
    """

    def __init__(self, required: int, limit: int, name: str, detail: str = "", remedy: str = "") -> None:
        message = f"out of resource: {name}, Required: {required}, Hardware limit: {limit}"
        super().__init__(f"{message}\n{detail}".rstrip(), remedy)
        self.required, self.limit, self.name, self.detail = required, limit, name, detail
        self.search: Callable[[], dict[str, Any] | None] | None = None

    @functools.cached_property
    def suggestion(self) -> dict[str, Any] | None:
        """New values of constexprs, launch options or "descriptor.block_shape" with which it was seen to fit."""
        return self.search() if self.search else None

    @property
    def remedy(self) -> str:
        if not self.suggestion:
            return self._unverified_remedy
        return ", ".join(f"{name}={value}" for name, value in self.suggestion.items()) + " would fit"

    @remedy.setter
    def remedy(self, text: str) -> None:
        self._unverified_remedy = text

    def __reduce__(self) -> tuple[object, ...]:
        state = vars(self) | {"suggestion": self.suggestion, "search": None}
        return type(self), (self.required, self.limit, self.name, self.detail), state


class TargetError(DespinaError):
    """The GPU, or the target that was asked for, cannot be used."""


class InternalError(DespinaError):
    """A fault in Despina itself."""


class DespinaWarning(UserWarning):
    """Despina changed or emulated something that the caller asked for."""
