"""The limit on a kernel's size in PTX, which has an instruction for each element that a thread holds."""

from __future__ import annotations

import collections

from despina.core.errors import CompilationError, Location
from despina.ir import ELEMENTWISE, Function

MAX_INSTRUCTIONS = 1_000_000


def check_code_size(function: Function, threads: int) -> None:
    """Refuses, before any is emitted, code that would take minutes to emit and hours to assemble."""
    by_location: collections.Counter[Location | None] = collections.Counter()
    for op in function.body.walk():
        if op.name in ELEMENTWISE or op.name in ("load", "store"):
            by_location[op.location] += max((value.type.size for value in op.operands), default=0) // threads
    if by_location.total() > MAX_INSTRUCTIONS:
        ((location, most),) = by_location.most_common(1)
        raise CompilationError(
            f"each thread of this kernel would have about {by_location.total():,} instructions, {most:,} of them from "
            f"here, and the limit is {MAX_INSTRUCTIONS:,}",
            "use smaller blocks or more warps, or `range` in place of `tl.static_range`",
            location,
        )
