"""Two Gloo processes give the results of one."""

import os
import pathlib
import subprocess
import sys

import pytest
import torch

import despina

KINDS = ("column", "row", "column sequence", "row sequence", "ddp", "fsdp2")
SCENARIOS = [
    *(f"{kind} {recipe}" for kind in KINDS for recipe in ("exact", "delayed", "current", "mxfp8")),
    *(f"transformer {kind}" for kind in ("tensor", "sequence", "split")),
    *(f"experts {kind}" for kind in ("exact", "mxfp8", "idle", "ddp", "fsdp2", "ignored")),
    "gathered norm",
    "cross entropy",
    "sharded adam",
    "amax reduced",
    "amax local",
]


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs Gloo")
def test_two_ranks_equal_one_process(tmp_path, agree):
    """One test, so that the processes start once."""
    variables = {"PYTHONPATH": os.path.dirname(despina.__path__[0]), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    script = pathlib.Path(__file__).with_name("ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, rank, tmp_path], env=os.environ | variables) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    faults = []
    for rank in "01":
        results = torch.load(tmp_path / f"{rank}.pt")
        for name in SCENARIOS:
            try:
                assert not isinstance(results[name], str), results[name]
                agree(*results[name], 1e-5)
            except AssertionError as error:
                faults.append(f"rank {rank}, {name}: {error}")
    assert not faults, "\n".join(faults)
