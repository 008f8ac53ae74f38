"""The planner's constants are those that the committed timings give, and the manual's figures are theirs."""

import re
from pathlib import Path

import pytest

from despina.ops.gemm.cost_model import COSTS

ROOT = Path(__file__).parents[3]


def test_refitting_gives_the_constants_and_the_manuals_table(python):
    printed = python(ROOT / "benchmarks" / "planner" / "fit.py").stdout
    fitted = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.e+-]+)", printed)}
    assert fitted == pytest.approx(COSTS._asdict(), rel=0.02)

    table = [line for line in printed.splitlines() if line.startswith("|")]
    manual = (ROOT / "docs" / "operators.md").read_text(encoding="utf-8")
    assert len(table) == 4 and all(line in manual for line in table)
    for row in table[2:]:
        assert float(re.findall(r"([\d.]+)%", row)[0]) <= 5
