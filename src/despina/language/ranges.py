"""What a loop iterates over."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from typing import Any

from despina.language.constants import unwrap
from despina.language.context import MAX_STATEMENTS, current, require
from despina.language.values import static_int


class static_range:
    """A range of constants. A loop over it is unrolled, and its index is a constexpr."""

    is_primitive = True

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        self.start, self.end = unwrap((0, arg1) if arg2 is None else (arg1, arg2))
        self.step = 1 if step is None else unwrap(step)
        require(not isinstance(self.step, int) or self.step != 0, "the step of a range must not be zero")

    def constants(self) -> builtins.range:
        bounds = self.start, self.end, self.step
        indices = builtins.range(*(static_int(bound, "each bound of an unrolled range") for bound in bounds))
        # A long range is refused before any of it is unrolled.
        if indices[MAX_STATEMENTS:]:
            current().spend(MAX_STATEMENTS)
        return indices

    def __iter__(self) -> Iterator[int]:
        return iter(self.constants())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self.constants())

    def __len__(self) -> int:
        return len(self.constants())


class range(static_range):
    """A range for a loop that stays a loop. `num_stages` sets the depth of its software pipeline.

    `independent` promises that no iteration writes global memory that another reads or writes, as separate programs
    do not. It spares the barrier that orders them where the compiler cannot prove as much.

    The other options are advice to Triton's optimiser that cannot change results, and the compiler decides for itself.
    """

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
        *,
        independent: bool = False,
    ) -> None:
        super().__init__(arg1, arg2, step)
        self.num_stages = None if unwrap(num_stages) is None else static_int(unwrap(num_stages), "`num_stages`")
        self.independent = bool(static_int(unwrap(independent), "`independent`"))


def condition(arg1: Any, disable_licm: bool = False) -> Any:
    """The test of a `while` loop, with advice that the compiler does not need."""
    return arg1
