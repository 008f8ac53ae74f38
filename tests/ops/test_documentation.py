"""The manual's examples run, and the benchmark's cases compute what their peers do."""

import pathlib
import re
import runpy

import pytest

from despina.bench.operators import attention, quantization

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "name", "shape"),
    [
        ("docs/formats.md", "out", (40, 200)),
        ("docs/operators.md", "out", (16, 512)),
        ("docs/attention.md", "last", (2, 1, 8, 64)),
        ("docs/rowwise.md", "by_columns", (256, 4)),
        ("README.md", "hidden", (16, 512)),
    ],
)
def test_the_examples_run(page, name, shape, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)))
    assert runpy.run_path(str(script))[name].shape == shape


@pytest.mark.parametrize("build", [*quantization.CASES.values(), *attention.CASES.values()])
def test_benchmark_cases(build):
    case = build(True)
    assert case.error() <= case.tolerance
