"""Checks and times the suite, as a worker's subject."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
import triton

from despina.bench.results import BenchError, Measurement
from despina.bench.suite import kernels
from despina.bench.suite.cases import Case, builders, noise

_ROUNDS, _CALLS_IN_A_ROUND = 9, 10
_LAUNCH_ROUNDS, _LAUNCHES_IN_A_ROUND = 15, 500


class Suite:
    """Its public methods are the requests. `small` is for a machine without a GPU: it checks, and times nothing."""

    def __init__(self, small: bool) -> None:
        self._small, self._builders = small, builders(small)

    def describe(self) -> dict[str, Any]:
        on_gpu = torch.cuda.is_available()
        if not on_gpu and not self._small:
            raise BenchError(
                f"PyTorch {torch.__version__} cannot use the GPU\n"
                "  Fix: install a build of PyTorch for CUDA that suits the driver, from pytorch.org"
            )
        is_despina = hasattr(triton, "__despina__")
        versions = {"Despina": triton.__despina__} if is_despina else {"Triton": triton.__version__}
        versions["PyTorch"] = str(torch.__version__)
        if on_gpu and (cudnn := torch.backends.cudnn.version()):
            versions["cuDNN"] = f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}" if cudnn >= 90000 else str(cudnn)
        gpu = torch.cuda.get_device_name() if on_gpu else "no GPU"
        return {"gpu": gpu, "versions": versions, "names": list(self._builders)}

    def launch(self) -> dict[str, Any]:
        """The host's time for one launch of a kernel that is compiled."""
        if self._small:
            return {}
        x, y, out = noise(128), noise(128), noise(128)
        samples = []
        for _ in range(_LAUNCH_ROUNDS):
            self._synchronize()
            began = time.perf_counter()
            for _ in range(_LAUNCHES_IN_A_ROUND):
                kernels.add[(1,)](x, y, out, 128, BLOCK=128)
            samples.append((time.perf_counter() - began) / _LAUNCHES_IN_A_ROUND)
        return {"us": 1e6 * statistics.median(samples)}

    def measure(self, name: str) -> dict[str, Any]:
        torch.manual_seed(0)
        case = self._builders[name]()
        return {"library": case.library, "measurement": asdict(self._measure(case))}

    def _measure(self, case: Case) -> Measurement:
        expected, errors, first_calls, launches = case.expected().float(), [], [], []
        for config in case.configs[:1] if self._small else case.configs:
            case.out.fill_(math.nan)
            began = time.perf_counter()
            try:
                case.launch(**config)
            except triton.OutOfResources:
                continue
            first_calls.append(time.perf_counter() - began)
            errors.append(((case.out.float() - expected).norm() / expected.norm()).item())
            launches.append(functools.partial(case.launch, **config))
        if not launches:
            return Measurement(problem="no configuration fits the card")
        error = max(errors) if all(map(math.isfinite, errors)) else None
        if error is None or error >= case.tolerance:
            return Measurement(error=error, problem="wrong result")
        found = Measurement(compile_ms=1e3 * max(first_calls), error=error)
        if not self._small:
            library, *ours = self._microseconds([case.expected, *launches])
            found.us, found.library_us = min(ours), library if case.library else None
        return found

    def _synchronize(self) -> None:
        torch.cuda.synchronize()

    def _microseconds(self, calls: Sequence[Callable[[], object]]) -> list[float]:
        return _device_microseconds(calls)


def _device_microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median device time of each call, taken in turns so that a drifting clock meets all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, samples):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            call()
            start.record()
            for _ in range(_CALLS_IN_A_ROUND):
                call()
            end.record()
            end.synchronize()
            own.append(1e3 * start.elapsed_time(end) / _CALLS_IN_A_ROUND)
    return [statistics.median(own) for own in samples]
