"""The self-test's child processes: one says where the checks can run, and each of the others runs a check."""

from __future__ import annotations

import faulthandler
import traceback
import warnings

from despina.core import settings
from despina.core.errors import DespinaError, DespinaWarning
from despina.core.targets import CAPABILITIES, TARGETS
from despina.doctor.probes.interpreter import answer
from despina.doctor.selftest import paths
from despina.doctor.selftest.checks import Check
from despina.runtime.gpu import cuda

_SIMULATED_BY_DEFAULT = "sm_90"
# For a context, PyTorch's kernels and the operands.
_BYTES_PER_WORKER = 3 << 29
_SHARED_BY_PROCESSES = 0


def main(task: str, place: str = "") -> None:
    faulthandler.enable(all_threads=False)
    # Kernels are meant to be refitted and emulated here.
    warnings.simplefilter("ignore", DespinaWarning)
    try:
        if place:
            _run(task, place == "gpu")
        else:
            _locate()
    except Exception as error:
        traceback.print_exc()
        answer(error=f"{type(error).__name__}: {error}")


def _locate() -> None:
    wanted = settings.current().target
    try:
        card = cuda.get_device(0)
        target = card.target_for(wanted)
    except DespinaError as error:
        target = wanted or TARGETS[_SIMULATED_BY_DEFAULT]
        answer(card="", reason=str(error).splitlines()[0])
    else:
        with card.active():
            free = int(cuda.call("cuMemGetInfo")[0])
        shares = card.attribute("COMPUTE_MODE") == _SHARED_BY_PROCESSES
        answer(card=card.name, room=max(1, free // _BYTES_PER_WORKER) if shares else 1)
    answer(target=target.name, capabilities=[name for name in CAPABILITIES if target.has(name)])


def _run(name: str, on_gpu: bool) -> None:
    if not (check := paths.CHECKS.get(name) or _operator(name, on_gpu)):
        return
    comparisons = []
    for comparison in check.run(on_gpu):
        comparisons.append(comparison)
        answer(comparisons=comparisons)
    answer(finished=True, exercised=paths.exercised(check))


def _operator(name: str, on_gpu: bool) -> Check | None:
    try:
        import torch
    except Exception as error:
        answer(skipped=f"PyTorch does not import: {error}")
        return None
    if on_gpu and not torch.cuda.is_available():
        answer(skipped=f"PyTorch {torch.__version__} cannot use the GPU")
        return None
    from despina.doctor.selftest import operators

    torch.manual_seed(0)
    return operators.CHECKS[name]
