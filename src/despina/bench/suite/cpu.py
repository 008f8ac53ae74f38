"""The suite at sizes for a CPU, beside eager PyTorch on as many threads."""

from __future__ import annotations

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import despina
from despina.bench.suite import cases
from despina.bench.suite.runner import Suite

_ROUNDS = 9


class CpuSuite(Suite):
    def __init__(self, small: bool) -> None:
        # Each kernel is compiled at its first launch, which is the one that is timed for that.
        despina.configure(cpu="native", target=None, interpret=False)
        self._small, self._builders = small, cases.cpu_builders(small)

    def describe(self) -> dict[str, Any]:
        from despina.native import llvm

        machine = f"{platform.machine()} CPU ({llvm.host().cpu}), threads: {torch.get_num_threads()}"
        versions = {"Despina": despina.__version__, "PyTorch": str(torch.__version__), "llvmlite": llvm.VERSION}
        return {"gpu": machine, "versions": versions, "names": list(self._builders)}

    def _synchronize(self) -> None:
        """A launch on the CPU has ended when it returns."""

    def _microseconds(self, calls: Sequence[Callable[[], object]]) -> list[float]:
        """The median time on the clock, taken in turns."""
        rounds = [list(map(_seconds, calls)) for _ in range(_ROUNDS)]
        return [1e6 * statistics.median(own) for own in zip(*rounds)]


def _seconds(call: Callable[[], object]) -> float:
    """The first call warms the caches, and lets the threads of the previous one fall idle."""
    call()
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
