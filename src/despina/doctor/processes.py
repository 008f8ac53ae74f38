"""Running code that may crash, hang or litter: each job has a process, a time limit and a folder of its own."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import despina
from despina.core.workers import Process, describe_status
from despina.doctor.logs.text import plain
from despina.doctor.probes.interpreter import ANSWER_MARK, is_alias

_Key = TypeVar("_Key")
_POLL_SECONDS = 0.01
# The status that a shell gives a command which it cannot find.
_NOT_STARTED = 127
# Libraries make these folders as they are imported.
_SCRATCH_VARIABLES = (
    "TMPDIR",
    "XDG_CACHE_HOME",
    "CUDA_CACHE_PATH",
    "DESPINA_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
)
_QUIET = dict.fromkeys(("PYTHONDONTWRITEBYTECODE", "HF_HUB_OFFLINE", "DO_NOT_TRACK", "OMP_NUM_THREADS"), "1")
_SEARCH_PATHS = ("PYTHONPATH", "PATH", "LD_LIBRARY_PATH")


class Job(NamedTuple):
    command: Sequence[str]
    timeout: float
    variables: Mapping[str, str] = {}


class Outcome(NamedTuple):
    """`status` is None after a timeout. `answers` merges what the job said with `answer`, before any crash too."""

    status: int | None
    output: str
    answers: dict[str, Any]
    seconds: float

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"was stopped after {self.seconds:.0f} s"
        return describe_status(self.status)


def own_module(name: str, *arguments: str) -> list[str]:
    """The command that runs `main(*arguments)` of a module of this very Despina, installed or not."""
    root = os.path.dirname(despina.__path__[0])
    # A folder that is on the path keeps its place: site-packages must not come before PYTHONPATH or Python's library.
    program = f"import sys\nif {root!r} not in sys.path: sys.path.insert(0, {root!r})\nimport {name} as m"
    return [sys.executable, "-c", f"{program}; m.main(*sys.argv[1:])", *arguments]


def run(job: Job) -> Outcome:
    return dict(run_all({0: job}, 1))[0]


def run_all(jobs: Mapping[_Key, Job], at_once: int) -> Iterator[tuple[_Key, Outcome]]:
    """Each outcome as it arrives. However this ends, no process or file stays behind."""
    waiting = deque(jobs.items())
    running: dict[_Key, _Child] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                key, job = waiting.popleft()
                running[key] = _Child(job)
            time.sleep(_POLL_SECONDS)
            for key in [key for key, child in running.items() if child.is_over()]:
                yield key, running.pop(key).finish()
    finally:
        for child in running.values():
            child.finish()


class _Child:
    def __init__(self, job: Job) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="despina-doctor-", ignore_cleanup_errors=True)
        self.start, self.timeout = time.monotonic(), job.timeout
        self.process: Process | None = None
        self.refusal = ""
        try:
            self.process = Process(job.command, _variables(self.folder.name) | dict(job.variables), self.folder.name)
        except OSError as error:
            self.refusal = str(error)

    def status(self) -> int | None:
        return self.process.popen.poll() if self.process else _NOT_STARTED

    def is_over(self) -> bool:
        return self.status() is not None or time.monotonic() > self.start + self.timeout

    def finish(self) -> Outcome:
        status, seconds = self.status(), time.monotonic() - self.start
        with self.folder:
            lines = (self.process.stop() if self.process else self.refusal).splitlines()
        answers: dict[str, Any] = {}
        for line in lines:
            if line.startswith(ANSWER_MARK):
                with contextlib.suppress(ValueError):
                    answers |= json.loads(line.removeprefix(ANSWER_MARK))
        output = "\n".join(line for line in lines if line and not line.startswith(ANSWER_MARK))
        return Outcome(status, plain(output), answers, seconds)


def _variables(scratch: str) -> dict[str, str]:
    variables = dict(os.environ)
    for name in _SEARCH_PATHS:
        entries = [entry for entry in variables.pop(name, "").split(os.pathsep) if entry and not is_alias(entry)]
        if entries:
            variables[name] = os.pathsep.join(map(os.path.abspath, entries))
    return variables | _QUIET | dict.fromkeys(_SCRATCH_VARIABLES, scratch) | {"PYTHONIOENCODING": "utf-8"}
