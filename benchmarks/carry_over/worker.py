"""Runs the rows of one group under whichever compiler answers to `import triton`.

Requests come on standard input and replies go to standard output, each a line of JSON.
"""

import functools
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import rows
import specialisation
import torch
import triton
from catalogue import GROUP_OF, Group
from stopwatch import ON_GPU, Launch, Stopwatch
from tuning import Tuning

SKETCH_LENGTH = 256
UNTIMED_RUNS = 2 if ON_GPU else 0


def sketch(tensor: torch.Tensor) -> list[float]:
    """Sums of all the elements under fixed random weights. Two sketches differ by about as much as their tensors."""
    values = tensor.detach().flatten().float()
    values = torch.nn.functional.pad(values, (0, -len(values) % SKETCH_LENGTH))
    weights = torch.randn(len(values), device=values.device, generator=torch.Generator(values.device).manual_seed(1))
    return weights.mul_(values).view(SKETCH_LENGTH, -1).sum(1).tolist()


class Worker:
    def __init__(self, group: Group, tutorials: Path) -> None:
        self._group, self._tutorials = group, tutorials
        self._stopwatch = Stopwatch()
        self._tuning = Tuning(group.wanted, self._stopwatch)

    def _run(self, row: str) -> tuple[rows.Results, list[Launch]]:
        function, keywords = self._group.rows[row]
        leading = [rows.load_tutorial(self._group.tutorial, self._tutorials)] if self._group.tutorial else []
        launches: list[Launch] = []
        torch.manual_seed(0)
        measured = functools.partial(self._stopwatch.recording, launches)
        return getattr(rows, function)(*leading, measured, **keywords), launches

    def compile(self, row: str, share: tuple[int, int]) -> dict[str, Any]:
        self._tuning.share = share
        self._tuning.forget()
        self._run(row)
        return {}

    def tune(self, row: str) -> dict[str, Any]:
        self._tuning.share = None
        self._tuning.forget()
        self._run(row)
        # A second run, because trials may have overwritten the inputs of the first.
        results, launches = self._run(row)
        if not launches:
            raise RuntimeError("the row launched no Triton-language kernel")
        return {
            "version": specialisation.VERSION,
            "device": torch.cuda.get_device_name() if ON_GPU else "CPU",
            "architecture": int("{}{}".format(*torch.cuda.get_device_capability())) if ON_GPU else 90,
            "sketches": [sketch(result) for result in results],
            "kernels": [specialisation.describe(launch.kernel) | {"grid": launch.grid} for launch in launches],
            "candidates": self._tuning.trials(),
        }

    def time(self, row: str, count: int) -> dict[str, Any]:
        runs = [self._run(row)[1] for _ in range(UNTIMED_RUNS + count)]
        return {"samples": [[launch.microseconds() for launch in launches] for launches in runs[UNTIMED_RUNS:]]}


def release_device() -> bool:
    """Leave the GPU idle and its memory to the other workers. False if a kernel has broken the context."""
    try:
        if ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        traceback.print_exc()
        return False
    return True


def serve(tutorials: str, packages: str, triton_version: str) -> None:
    # What the kernels' own code prints must not mix with the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if packages:
        sys.path.append(packages)
    # fla chooses its candidates and code paths by this, and must choose alike for both compilers.
    triton.__version__ = triton_version or triton.__version__
    rows.skip_fla_models()
    worker = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            worker = worker or Worker(GROUP_OF[request["row"]], Path(tutorials))
            reply = getattr(worker, request.pop("action"))(**request)
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}", "log": traceback.format_exc()}
        if not release_device():
            reply = {"error": "a kernel broke the CUDA context"} | reply | {"broken": True}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
