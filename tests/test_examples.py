"""The examples run as their first lines say, and check themselves."""

import pathlib

import pytest

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
EXPECTED = {
    "inspect_ptx.py": "multiplies with wgmma",
    "out_of_bounds.py": "index 100 of `x`",
    "softmax.py": "matches NumPy",
    "triton_matmul.py": "matches PyTorch",
}
# tools/ecosystem runs the first, and tests/models the second.
NEED_OTHER_PROJECTS = {"megatron_gpt.py", "qlora.py"}


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - NEED_OTHER_PROJECTS))
def test_example(python, name):
    prefix = ["-m", "despina", "run"] if "import triton" in (EXAMPLES / name).read_text() else []
    assert EXPECTED[name] in python(*prefix, EXAMPLES / name).stdout


def test_the_first_example_in_the_simulator(python):
    assert "softmax for sm_90" in python("-m", "despina", "run", "--target", "sm_90", EXAMPLES / "softmax.py").stdout
