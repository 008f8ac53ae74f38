"""The device time of each Triton-language launch, taken through the launch hooks that both compilers have."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

ON_GPU = torch.cuda.is_available()
# The GPU spins for about half a millisecond before each launch. The host queues both events and the kernel meanwhile,
# so none of its time falls between the events.
HEAD_START_CYCLES = 1_000_000
FLUSH_BYTES = 256 << 20


@dataclass
class Launch:
    kernel: Any
    grid: list[int]
    start: Any
    end: Any = None

    def microseconds(self) -> float:
        if not ON_GPU:
            return 1e6 * (self.end - self.start)
        self.end.synchronize()
        return 1e3 * self.start.elapsed_time(self.end)


def mark() -> Any:
    if not ON_GPU:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Stopwatch:
    def __init__(self) -> None:
        self._launches: list[Launch] | None = None
        self._next: tuple[Any, list[int]] = (None, [])
        self._flush = torch.zeros(FLUSH_BYTES // 4, device="cuda") if ON_GPU else None
        describe = CompiledKernel.launch_metadata

        # The hooks are told a kernel's name only. This is called just before them, and knows the kernel itself.
        def remember_and_describe(kernel: Any, grid: Any, *rest: Any) -> Any:
            self._next = kernel, [int(size) for size in grid]
            return describe(kernel, grid, *rest)

        CompiledKernel.launch_metadata = remember_and_describe
        triton.knobs.runtime.launch_enter_hook.add(self._enter)
        triton.knobs.runtime.launch_exit_hook.add(self._exit)

    @contextlib.contextmanager
    def recording(self, launches: list[Launch]) -> Iterator[None]:
        """Append the launches made inside to `launches`. The first of them finds a cold L2 cache."""
        if self._flush is not None:
            self._flush.sum()
        outer, self._launches = self._launches, launches
        try:
            yield
        finally:
            self._launches = outer

    def _enter(self, metadata: object) -> None:
        if self._launches is not None:
            if ON_GPU:
                torch.cuda._sleep(HEAD_START_CYCLES)
            self._launches.append(Launch(*self._next, mark()))

    def _exit(self, metadata: object) -> None:
        if self._launches is not None:
            self._launches[-1].end = mark()
