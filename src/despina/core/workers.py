"""Running code that may crash, hang or litter in a process of its own.

This file is also the program that a `Worker` runs. It imports nothing of Despina, so a worker's environment is free to
hold another version of Despina, or Triton.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import IO, Any

_KEPT_OUTPUT_BYTES = 16 << 20
_SECONDS_TO_EXIT = 5
# What comes before this on a pipe was printed while Python started.
_GREETING = b"despina-worker\n"


def cores() -> int:
    """How many processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_status(status: int) -> str:
    """How a process ended, in words that follow its name."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}"


class Process:
    """A child whose output is kept. With `piped`, only its standard error is, and the other two streams are pipes."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        folder: str | None = None,
        piped: bool = False,
    ) -> None:
        # Not a pipe, which a grandchild could hold open for ever.
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        try:
            self.popen = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else self._output,
                stderr=self._output,
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
        except OSError:
            self._output.close()
            raise

    def stop(self) -> str:
        """Kill it with whatever it started, and give its output. One that is stuck in the GPU's driver is left."""
        with contextlib.suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self.popen.pid, signal.SIGKILL)
            else:
                self.popen.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_SECONDS_TO_EXIT)
        with self._output as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _KEPT_OUTPUT_BYTES))
            return output.read().decode(errors="replace").replace("\r\n", "\n")


class WorkerError(Exception):
    """A call gave no result. `log` is the traceback of its exception, or all that the lost process printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class WorkerDied(WorkerError):
    """The process ended during a call."""


class WorkerTimeout(WorkerError):
    """A call outlasted its time limit, and the process was stopped."""


class Worker:
    """Calls functions in another process, which keeps its state between calls, and is started again if it is lost.

    `variables` are added to the environment, and `folder` is where it runs. Arguments and results are pickled. One
    thread may call at a time, and any may stop it.
    """

    def __init__(self, variables: Mapping[str, str] | None = None, folder: str | None = None) -> None:
        self._variables, self._folder = {"PYTHONIOENCODING": "utf-8", **(variables or {})}, folder
        self._process: Process | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        """`function` is written "package.module:name". An exception in it leaves the process running."""
        popen = (self._process or self._start()).popen
        assert popen.stdin is not None
        # A process that has died shows as the end of its replies.
        with contextlib.suppress(OSError, ValueError):
            _send(popen.stdin, (function, arguments))
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            raise WorkerTimeout(f"no answer in {timeout:g} s", self.stop()) from None
        if reply is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                popen.wait(_SECONDS_TO_EXIT)
            log = self.stop()
            raise WorkerDied(f"its process {describe_status(popen.returncode or 0)}", log)
        result, failure = pickle.loads(reply)
        if failure:
            raise WorkerError(*failure)
        return result

    def finish(self) -> str:
        """As `stop`, but an idle process first has a moment to run its exit handlers."""
        if self._process is not None and (popen := self._process.popen).stdin is not None:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                popen.stdin.close()
                popen.wait(_SECONDS_TO_EXIT)
        return self.stop()

    def stop(self) -> str:
        """Kill the process, and give all that it printed."""
        process, self._process = self._process, None
        if process is None:
            return ""
        output = process.stop()
        assert process.popen.stdin is not None
        with contextlib.suppress(OSError):
            process.popen.stdin.close()
        return output

    def _start(self) -> Process:
        # Run as a script, this file would put its folder first on the path, where its neighbours hide other modules.
        command = [sys.executable, "-u", "-c", f"import runpy; runpy.run_path({__file__!r})['serve']()"]
        self._process = Process(command, {**os.environ, **self._variables}, self._folder, piped=True)
        self._replies: queue.Queue[bytes | None] = queue.Queue()
        threading.Thread(
            target=_receive, args=(self._process.popen.stdout, self._replies, _GREETING), daemon=True
        ).start()
        return self._process


def _send(stream: IO[bytes], message: object) -> None:
    """Pickled twice, so that the thread that reads it imports nothing."""
    stream.write(pickle.dumps(pickle.dumps(message)))
    stream.flush()


def _receive(stream: IO[bytes], messages: queue.Queue[bytes | None], greeting: bytes = b"") -> None:
    """None marks the end."""
    with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while greeting and (line := stream.readline()) and not line.endswith(greeting):
            pass
        while True:
            messages.put(pickle.load(stream))
    messages.put(None)


def serve() -> None:
    """The worker's side of `Worker.call`."""
    # What the called code reads and prints must not mix with the messages.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(_GREETING)
    requests: queue.Queue[bytes | None] = queue.Queue()

    def listen() -> None:
        _receive(incoming, requests)
        # If the parent is gone, nobody else would stop a call that hangs.
        time.sleep(_SECONDS_TO_EXIT)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while request := requests.get():
        try:
            function, arguments = pickle.loads(request)
            module, _, name = function.partition(":")
            _send(replies, (getattr(importlib.import_module(module), name)(*arguments), None))
        except Exception as error:
            _send(replies, (None, (f"{type(error).__name__}: {error}", traceback.format_exc())))
