"""The process in which the program runs for one target. Programs ask what card they have, and remember the answer."""

from __future__ import annotations

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy
import numpy.testing

from despina.compat import pytorch
from despina.core import settings
from despina.core.errors import DespinaWarning
from despina.explain.fake_cuda import fake_cuda_device, is_library
from despina.explain.findings import TargetFindings
from despina.explain.recorder import Recorder
from despina.explain.results import Results
from despina.runtime.hooks import hooks


class Request(NamedTuple):
    """`command` is a script or a module, followed by its arguments."""

    command: tuple[str, ...]
    is_module: bool
    compute_all: bool
    dump: bool


def serve(request: Request, run_program: Callable[[str, Sequence[str], bool], None]) -> TargetFindings:
    target = settings.current().target
    assert target is not None
    results = Results(request.compute_all)
    recorder, findings = Recorder(results), TargetFindings(target.name)
    recorder.install()
    hooks.timing_hook = _call_once
    _stub_numpy(results)

    def adapt(torch: ModuleType) -> None:
        fake_cuda_device(torch, target, results)

    pytorch.ADAPTERS["torch"] = adapt
    pytorch.ADAPTERS["safetensors.torch"] = lambda module: results.stub(module, "save_file", None)
    # Each of these is also among the findings.
    warnings.simplefilter("ignore", DespinaWarning)
    sys.excepthook = functools.partial(_note_stop, findings)
    try:
        run_program(request.command[0], request.command[1:], request.is_module)
    except SystemExit as ending:
        if ending.code and not findings.stopped:
            said = f"status {ending.code}" if isinstance(ending.code, int) else f'"{ending.code}"'
            findings.stopped = f"it exited with {said}"
    findings.kernels, findings.not_computed = recorder.kernels(request.dump), results.not_computed
    return findings


def _note_stop(findings: TargetFindings, kind: type[BaseException], error: BaseException, frames: Any) -> None:
    sys.__excepthook__(kind, error, frames)
    own = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(frames) if not is_library(frame)]
    where = f" at {os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""
    findings.stopped = ": ".join([f"{kind.__name__}{where}", *str(error).strip().splitlines()[:1]])


def _stub_numpy(results: Results) -> None:
    for name in ("assert_allclose", "assert_array_equal", "assert_equal", "assert_array_almost_equal"):
        results.stub(numpy.testing, name, None)
    results.stub(numpy, "allclose", True)
    results.stub(numpy, "array_equal", True)
    for name in ("save", "savez", "savez_compressed", "savetxt"):
        results.stub(numpy, name, None)


def _call_once(fn: Callable[[], object]) -> float:
    """A timer that reports one millisecond."""
    fn()
    return 1.0
