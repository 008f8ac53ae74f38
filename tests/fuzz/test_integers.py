"""A fixed, quick set of the seeds of `integers.py`."""

from pathlib import Path

import pytest

FUZZ = Path(__file__).with_name("integers.py")


@pytest.mark.parametrize(
    "arguments",
    [
        "--seeds 0:40",
        "--seeds 0:6 --target sm_80",
        "--seeds 6:14 --target sm_90",
        "--seeds 14:17 --target sm_100 --target sm_120",
    ],
)
def test_integers_at_the_ends_of_their_types(python, arguments):
    assert ", 0 failed" in python(FUZZ, *arguments.split()).stdout
