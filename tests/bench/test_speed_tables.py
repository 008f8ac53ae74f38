"""The speed tables of the README and the docs are those of the committed results."""

import pathlib

import pytest

from despina.bench.results import Operator, Results

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import speed_tables

    return speed_tables


def test_the_pages_match_the_results(tables):
    for page in tables.PAGES:
        text = page.read_text(encoding="utf-8")
        assert "<!-- table: " in text
        assert tables.render(text, tables.load()) == text, "run `python -m benchmarks.speed_tables`"


def test_a_new_row_replaces_the_old_and_a_loss_is_bold(tables):
    sections = tables.load()
    operator = Operator("layers LayerNormMLP step, hidden 4096, 16384 tokens, block scaling", 200, {"PyTorch BF16": 50})
    tables.add_bench(sections, Results("NVIDIA H200", "", {}, operators=[operator]), "abc1234")
    page = tables.render("<!-- table: library -->\n<!-- end -->", sections)
    assert "| The same, FP8 by block | **0.25x** PyTorch BF16 | H200, abc1234 |" in page


def test_the_first_run_of_a_batch_stays_and_a_wrong_result_has_no_speed(tables):
    def run(us, difference):
        sides = {"triton": {"us": 10}, "despina": {"us": us, "difference": difference}}
        return {"sides": {"despina": {"device": "NVIDIA H200"}}, "cases": {"vllm-mrope": {"batch": 2, "sides": sides}}}

    sections = {"third party": {}, "first sight": {}}
    tables.add_third_party(sections, run(20, 0), "first")
    tables.add_third_party(sections, run(5, 0.5), "second")
    assert sections["first sight"]["vllm-mrope"] == (20, {"Triton": 0.5}, "H200", "first")
    assert sections["third party"]["vllm-mrope"] == (None, {}, "H200", "second")
