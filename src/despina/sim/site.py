"""Where execution stands, and error messages that say so."""

from __future__ import annotations

from collections.abc import Sequence

from despina.sim.errors import SimulatorError
from despina.sim.parser import Kernel
from despina.sim.scalars import WARP


def name_thread(thread: int) -> str:
    return f"thread {thread} (warp {thread // WARP}, lane {thread % WARP})"


class Site:
    """A block, and the index of the statement that it is executing."""

    def __init__(self, kernel: Kernel, block: tuple[int, int, int]) -> None:
        self.kernel, self.block, self.pc = kernel, block, 0

    def party(self, who: str, pc: int) -> str:
        return f"  {who}\n    {self.kernel.describe(pc)}"

    def report(self, kind: type[SimulatorError], problem: str, remedy: str, parties: Sequence[str]) -> SimulatorError:
        lines = [problem, f"  in block {self.block} of `{self.kernel.name}`", *parties]
        return kind("\n".join([*lines, f"  Fix: {remedy}"] if remedy else lines))

    def error(self, kind: type[SimulatorError], problem: str, remedy: str, thread: int, *others: str) -> SimulatorError:
        """An objection to what `thread` is executing now. `others` are the other parties to it."""
        return self.report(kind, problem, remedy, [self.party(name_thread(int(thread)), self.pc), *others])
