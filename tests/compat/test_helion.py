"""Helion's own autotuner, which compiles in forked processes."""

import importlib.util
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("helion"), reason="needs Helion")
@pytest.mark.parametrize("kernel", ["matmul", "attention"])
def test_helion_tunes_and_runs(python, kernel):
    done = python("-m", "despina", "run", Path(__file__).with_name("helion_kernels.py"), kernel)
    assert "Autotuning complete" in done.stderr
