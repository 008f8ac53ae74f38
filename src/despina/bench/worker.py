"""What runs in a worker: the suite under "despina" or "triton", the same on the "cpu", or the "operators"."""

from __future__ import annotations

import functools
import sys
from typing import Any

import despina
from despina.bench.results import BenchError


@functools.cache
def _subject(name: str, small: bool) -> Any:
    if name == "operators":
        from despina.bench.operators.runner import Operators

        return Operators(small)
    if name != "triton":
        despina.install()
    if name == "cpu":
        from despina.bench.suite.cpu import CpuSuite

        return CpuSuite(small)
    from despina.bench.suite.runner import Suite

    return Suite(small)


def _is_usable() -> bool:
    """A faulting kernel breaks the CUDA context for the rest of the process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_available():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def answer(subject: str, small: bool, action: str, arguments: dict[str, Any]) -> Any:
    try:
        return getattr(_subject(subject, small), action)(**arguments)
    except BenchError as error:
        return {"problem": str(error)}
    except Exception as error:
        return {"problem": f"{type(error).__name__}: {str(error).strip()}", "fatal": not _is_usable()}
