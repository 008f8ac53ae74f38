"""The small yardstick, unmodified, under `despina run`."""

import pathlib

import pytest

YARDSTICK = pathlib.Path(__file__).parents[1] / "benchmarks" / "yardstick" / "run.py"


def check(python, target, **variables):
    output = python("-m", "despina", "run", YARDSTICK, "--small", DESPINA_TARGET=target or "", **variables).stdout
    assert "compiler: despina" in output and "11 of 11 right" in output
    return output


def test_small_yardstick(python, backend):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if backend.device == "cpu" else {}
    assert f"on {backend.device}" in check(python, backend.target, **hidden)


@pytest.mark.gpu
def test_small_yardstick_with_ampere_code_on_the_card(python):
    assert "on cuda" in check(python, "sm_80")
