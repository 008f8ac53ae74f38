"""Watching a compilation: the verifier after each pass, and each pass's IR as text."""

from __future__ import annotations

from collections.abc import Callable

from despina.core import settings
from despina.core.errors import InternalError
from despina.ir import Function, Value, format_function, verify
from despina.layout.registers import Layout

LAYOUT_LEGEND = """\
# A layout is {registers | lanes | warps}. For each bit of the register number, the lane and the warp, lowest first,
# it gives the bit of the element's row-major index, or - where those threads hold copies. A tile with none is
# rematerialised: evaluated at each use, in the layout wanted there.
"""


class Trace:
    """With `keeps_text`, `steps` gets the name of each pass and the IR that it left."""

    def __init__(self, keeps_text: bool = False, verifies: bool | None = None) -> None:
        self.keeps_text = keeps_text
        self.verifies = settings.current().verify if verifies is None else verifies
        self.steps: list[tuple[str, str]] = []

    def record(self, name: str, function: Function, layout_of: Callable[[Value], Layout | None] | None = None) -> None:
        if self.keeps_text:
            self.steps.append((name, _text(function, layout_of)))
        if self.verifies:
            try:
                verify(function)
            except InternalError as broken:
                raise InternalError(f"after the pass `{name}`, {broken}") from None

    def attempt(self) -> Trace:
        """A trace for passes whose result may be thrown away."""
        return Trace(self.keeps_text, self.verifies)

    def adopt(self, attempt: Trace) -> None:
        self.steps += attempt.steps


def _text(function: Function, layout_of: Callable[[Value], Layout | None] | None) -> str:
    if layout_of is None:
        return format_function(function)
    return LAYOUT_LEGEND + format_function(function, lambda value: f" {layout}" if (layout := layout_of(value)) else "")
