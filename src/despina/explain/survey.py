"""Runs the program once for each target, each time in a process of its own that sees no GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from despina.core.workers import Worker, WorkerError, cores
from despina.explain.findings import TargetFindings
from despina.explain.worker import Request

# Each process holds all of the program's tensors.
_MAX_PROCESSES = 4


class Visit(NamedTuple):
    """`output` is all that the program printed."""

    findings: TargetFindings
    output: str


def survey(function: str, request: Request, targets: Sequence[str]) -> Iterator[Visit]:
    """In the order of `targets`. `function` is named as `Worker.call` wants, and passes `request` to `worker.serve`."""
    # Matplotlib must open no window, as nobody would be there to close it.
    workers = [
        Worker({"DESPINA_TARGET": target, "CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "Agg"}) for target in targets
    ]

    def visit(worker: Worker, target: str) -> Visit:
        try:
            return Visit(worker.call(function, request), worker.finish())
        except WorkerError as error:
            return Visit(TargetFindings(target, stopped=str(error)), worker.stop() + error.log)

    executor = ThreadPoolExecutor(min(cores(), _MAX_PROCESSES))
    try:
        yield from executor.map(visit, workers, targets)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
