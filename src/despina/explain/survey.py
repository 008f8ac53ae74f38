"""Runs the program once for each target, each time in a process of its own that sees no GPU."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from despina.explain.findings import TargetFindings
from despina.explain.worker import Request

# Each process holds all of the program's tensors.
_MAX_PROCESSES = 4


class Visit(NamedTuple):
    """`output` is all that the program printed."""

    findings: TargetFindings
    output: str


def survey(worker_module: str, request: Request, targets: Sequence[str]) -> Iterator[Visit]:
    """In the order of `targets`. `worker_module` passes its one argument to `worker.serve`."""
    executor = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_PROCESSES))
    try:
        yield from executor.map(lambda target: _visit(worker_module, request, target), targets)
    finally:
        executor.shutdown(cancel_futures=True)


def _visit(worker_module: str, request: Request, target: str) -> Visit:
    # Matplotlib must open no window, as nobody would be there to close it.
    environment = {**os.environ, "DESPINA_TARGET": target, "CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "Agg"}
    with tempfile.TemporaryDirectory(prefix="despina-") as folder:
        Path(folder, "request").write_bytes(pickle.dumps(request))
        done = subprocess.run(
            [sys.executable, "-u", "-m", worker_module, folder],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        try:
            return Visit(pickle.loads(Path(folder, "findings").read_bytes()), done.stdout)
        except (OSError, EOFError):
            stopped = f"its process ended with status {done.returncode}"
            return Visit(TargetFindings(target, stopped=stopped), done.stdout)
