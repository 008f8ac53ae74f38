"""A worker's process, seen from outside: it may crash or hang, and is then started again for the next request."""

import contextlib
import importlib.metadata
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

LOGGED_CHARACTERS = 6000
PREFIXES = {"triton": [], "despina": ["-m", "despina", "run"]}


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return ""


def _forward(stream: IO[str], replies: queue.Queue[str | None]) -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put(None)


class WorkerProcess:
    def __init__(self, compiler: str, tutorials: Path | None, packages: Path | None) -> None:
        script = Path(__file__).with_name("worker.py")
        arguments = [str(tutorials or ""), str(packages or ""), _triton_version()]
        self._command = [sys.executable, *PREFIXES[compiler], str(script), *arguments]
        self._process: subprocess.Popen[str] | None = None

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._replies: queue.Queue[str | None] = queue.Queue()
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True, env=environment
        )
        threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()

    def ask(self, timeout: float, **request: Any) -> dict[str, Any]:
        """The reply, which holds "error" and "log" if the request failed."""
        if self._process is None:
            self._start()
        # A worker that has died shows as the end of its replies.
        with contextlib.suppress(OSError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        try:
            line = self._replies.get(timeout=max(timeout, 0))
            reply = json.loads(line) if line else {"error": "the process ended", "broken": True}
        except queue.Empty:
            reply = {"error": f"no answer in {timeout:.0f} s", "broken": True}
        if reply.pop("broken", False):
            self._log.seek(0)
            reply["log"] = (self._log.read() + reply.get("log", ""))[-LOGGED_CHARACTERS:]
            self.stop()
        return reply

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._log.close()
            self._process = None
