"""The small benchmark suite under `despina run`."""

import json
import pathlib

import pytest

SUITE = pathlib.Path(__file__).with_name("small_suite.py")


def check(python, target, **variables):
    output = python("-m", "despina", "run", SUITE, DESPINA_TARGET=target or "", **variables).stdout
    assert "compiler: Despina" in output and "11 of 11 right" in output
    return output


def test_small_suite(python, backend):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if backend.device == "cpu" else {}
    assert f"on {backend.device}" in check(python, backend.target, **hidden)


def test_small_suite_on_a_further_target(python, further_target):
    assert "on cpu" in check(python, further_target, CUDA_VISIBLE_DEVICES="")


def test_small_suite_assembles_and_fits(python, every_target, ptxas):
    output = python("-m", "despina", "explain", SUITE, "--target", every_target, "--json").stdout
    (found,) = json.loads(output)["targets"]
    assert len(found["kernels"]) == 11
    for kernel in found["kernels"]:
        assert kernel["failure"] is None and kernel["registers"] and kernel["occupancy"]["blocks"] >= 1, kernel
        memories = filter(None, (kernel["shared_memory"], kernel["tensor_memory"]))
        assert all(memory["used"] <= memory["limit"] for memory in memories), kernel
        assert "slowed" not in [note["kind"] for note in kernel["notes"]], kernel


@pytest.mark.gpu
def test_small_suite_with_ampere_code_on_the_card(python):
    assert "on cuda" in check(python, "sm_80")
