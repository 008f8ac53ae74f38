"""`despina estimate`, as a user runs it."""

import io
import json
import re
from dataclasses import replace

import pytest
from rich.console import Console
from typer.testing import CliRunner

from despina.cli.commands import app
from despina.estimate import GPUS, PRECISIONS, PRESETS, estimate
from despina.estimate.formulas.units import figure, size
from despina.estimate.report import print_estimate

EXAMPLE = "llama-3.3-70b --gpu h100 --precision fp8 --tp 2 --batch 32 --input-len 1000 --output-len 1000"


def run(line, *more):
    return CliRunner().invoke(app, ["estimate", *line.split(), *map(str, more)])


def test_the_report_and_the_json_give_the_functions_figures():
    expected = estimate("llama-3.3-70b", gpu="h100", precision="fp8", tp=2, batch=32)
    report, data = run(EXAMPLE).stdout, json.loads(run(EXAMPLE, "--json").stdout)
    assert (data["version"], data["verdict"]) == (1, "decode-bound")
    assert data["output_tokens_per_s"] == expected.output_tokens_per_s
    for words in (expected.summary, f"{figure(expected.output_tokens_per_s)} tokens/s", size(expected.memory.weights)):
        assert words in report
    assert all(line in report for line in expected.advice)


def test_batch_max_fills_the_memory():
    data = json.loads(run("llama-3.1-8b --gpu h100 --batch MAX --json").stdout)
    assert data["setup"]["batch"] == data["largest_batch"] > 200
    assert 0.99 < data["memory"]["total"] / data["memory"]["capacity"] <= 1


@pytest.mark.parametrize(("text", "count"), [("128k", 131072), ("1M", 2**20), ("1.5K", 1536), ("100,000", 100_000)])
def test_counts_as_people_write_them(text, count):
    assert json.loads(run("llama-3.1-8b --gpu h100 --json --input-len", text).stdout)["setup"]["input_len"] == count


def test_a_request_that_is_too_long_is_an_answer():
    done = run("llama-3.1-8b --gpu h100 --input-len 1M")
    assert done.exit_code == 0 and "too long  Input and output make 1,049,576 tokens" in done.stdout


def test_not_fitting_is_an_answer():
    done = run("llama-3.1-405b --gpu rtx-4090 --batch max --json")
    data = json.loads(done.stdout)
    assert (done.exit_code, data["verdict"], data["output_tokens_per_s"], data["timing"]) == (0, "out of VRAM", 0, None)
    assert "out of VRAM  The GPU is" in run("llama-3.1-405b --gpu rtx-4090").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lama-3.1-8b", "Did you mean llama-3.1-8b"),
        ("llama-3.1-8b --batch lots", "'lots'"),
        ("llama-3.1-8b --input-len -1", "the input length is -1"),
        ("llama-3.1-8b --input-len 100.000", "the input length is '100.000'. Write a whole number"),
        ("llama-3.1-8b --output-len 1,5k", "the output length is '1,5k'"),
        ("llama-3.1-8b --output-len 0.1k", "the output length is '0.1k'"),
        ("llama-3.1-8b --html no/such/folder/page.html", "cannot write"),
        ("llama-3.1-8b --html --json", "--html is followed by the page"),
        ("llama-3.1-8b --html config.json", "--html is followed by the page"),
    ],
)
def test_mistakes_exit_with_2(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run(line, "--gpu", "h100")
    assert done.exit_code == 2 and message in done.output and not list(tmp_path.iterdir())


def test_help_lists_every_name():
    words = set(re.findall(r"\w(?:[\w.-]*\w)?", CliRunner().invoke(app, ["estimate", "--help"]).stdout))
    assert {*PRESETS, *GPUS, *PRECISIONS} <= words


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_name_is_text_to_the_terminal(encoding):
    model = replace(PRESETS["llama-3.1-8b"], name="[/bold]\x1b[2J:smile:模", notes=("[red]\x07",))
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    print_estimate(estimate(model, gpu="h100"), Console(file=stream, width=80, color_system=None))
    stream.seek(0)
    text = stream.read()
    assert "[/bold]?[2J:smile:" in text and "[red]?" in text and max(map(len, text.splitlines())) <= 80


def test_it_loads_no_framework(python, tmp_path):
    script = """
import sys
from despina.cli import main
try:
    main()
finally:
    assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
"""
    done = python("-c", script, "estimate", *EXAMPLE.split(), "--json", "--html", tmp_path / "page.html")
    assert json.loads(done.stdout)["verdict"] == "decode-bound"
    assert (tmp_path / "page.html").read_text(encoding="utf-8").startswith("<!doctype html>")
