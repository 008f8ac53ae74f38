"""No thread reaches global memory before it has waited for the last kernel. The simulator cannot see that."""

import re

import pytest
import torch

from despina import ops
from despina.compiler.pipeline import lower
from despina.core.targets import TARGETS
from despina.ops.gemm import launch

from .test_generated_code import CASES, front_end


def before_the_wait(ptx):
    """The statements that a thread can reach from the entry without passing `griddepcontrol.wait`."""
    lines = ptx[ptx.index("{", ptx.index(".entry")) :].splitlines()
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    reached, pending = set(), [0]
    while pending:
        number = pending.pop()
        if number in reached or lines[number] in ("griddepcontrol.wait;", "}"):
            continue
        reached.add(number)
        branch = re.fullmatch(r"(@\S+ )?bra\S* (\S+);", lines[number])
        pending += [labels[branch[2]]] if branch else []
        pending += [number + 1] if not branch or branch[1] else []
    return [lines[number] for number in sorted(reached)]


def assert_waits(ptx):
    assert ".global" in ptx and not [
        line for line in before_the_wait(ptx) if ".global" in line or "tcgen05.alloc" in line
    ]


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("case", CASES)
def test_the_suite(case, target):
    assert_waits(lower(*front_end(case, TARGETS[target])).ptx)


@pytest.mark.parametrize("kind", ["gather", "ragged_m", "ragged_k", None])
def test_kernels_that_walk_tiles_and_load_their_bounds(kind, monkeypatch):
    kernels, lower_launch = [], launch.lower_launch
    monkeypatch.setattr(launch, "lower_launch", lambda *a, **k: kernels.append(lower_launch(*a, **k)) or kernels[-1])
    monkeypatch.setattr(launch, "_plans", {})
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((512, 512), (4, 512, 512)))
    options = {kind: torch.empty(5, dtype=torch.int32, device="meta")} if kind else {}
    ops.plan(a, b if kind == "ragged_m" else b[0], target="sm_90", **options)
    assert_waits(kernels[-1].ptx)
    if kind is None:
        # The first tile is found while the last kernel still runs.
        assert any(line.startswith("div.") for line in before_the_wait(kernels[-1].ptx))
