"""What `--json` wrote at commit 3a46fb8 still opens, or is still written with the same fields. Never write it anew."""

import json
import pathlib

import pytest
from typer.testing import CliRunner

from despina.cli.commands import app

FOLDER = pathlib.Path(__file__).parent / "reports"


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def fields(value, path=""):
    """The path and the kind of every value. A list's items share one path, and a null has no kind."""
    if isinstance(value, dict):
        keys = {(f"{path}.{key}", "present") for key in value}
        return keys.union(*(fields(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {(path, "list")}.union(*(fields(item, f"{path}[]") for item in value))
    return set() if value is None else {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def written(python, name, *arguments):
    """Today's report and the stored one, which has no field that today's lacks."""
    new = json.loads(python("-m", "despina", name, *arguments, "--json", cwd=FOLDER, check=False).stdout)
    old = stored(name)
    # The compiler may have nothing to remark on a kernel.
    assert not {field for field in fields(old) - fields(new) if ".notes[]" not in field[0]}
    assert new["version"] == old["version"]
    return new, old


def picked(entry, names):
    return {name: entry[name] for name in names.split()}


def test_bench_opens_and_writes_back_all_that_it_held(tmp_path):
    copy = tmp_path / "copy.json"
    done = CliRunner().invoke(app, ["bench", "--from", str(FOLDER / "bench.json"), "--json", str(copy)])
    row = next(line for line in done.output.splitlines() if "softmax" in line)
    assert row.split() == ["softmax", "100.0", "200.0", "2.00x", "110.0", "PyTorch", "1.10x"]
    assert json.loads(copy.read_text(encoding="utf-8")) == stored("bench")


def test_explain(python, ptxas):
    new, old = (report["targets"][0] for report in written(python, "explain", "program.py", "--target", "sm_90"))
    for ours, theirs in zip(new["kernels"], old["kernels"], strict=True):
        assert picked(ours, "name line types constants unaligned") == picked(
            theirs, "name line types constants unaligned"
        )
    (compiled, refused), (was_compiled, was_refused) = new["kernels"], old["kernels"]
    assert picked(refused["failure"], "error handled") == picked(was_refused["failure"], "error handled")
    memory = compiled["shared_memory"]
    assert memory["limit"] == was_compiled["shared_memory"]["limit"]
    assert max(owner["offset"] + owner["size"] for owner in memory["owners"]) <= memory["used"] <= memory["limit"]
    assert compiled["occupancy"]["warps"] == compiled["occupancy"]["blocks"] * compiled["threads"] // 32
    assert compiled["occupancy"]["most_warps"] == was_compiled["occupancy"]["most_warps"]
    assert all(note.keys() >= was_compiled["notes"][0].keys() for note in compiled["notes"])


def test_doctor(python):
    new, old = written(python, "doctor", "--log", "error.txt")
    assert picked(new, "broken mode subject") == picked(old, "broken mode subject")
    (ours,), (theirs,) = new["findings"], old["findings"]
    assert picked(ours, "code severity layer evidence") == picked(theirs, "code severity layer evidence")


def test_estimate(python):
    """A refit may move the figures a little, and a change of units would move them far."""
    new, old = written(python, "estimate", "llama-3.1-8b", "--gpu", "h100", "--precision", "fp8")
    assert picked(new, "verdict parameters largest_context") == picked(old, "verdict parameters largest_context")
    assert new["output_tokens_per_s"] == pytest.approx(old["output_tokens_per_s"], rel=0.25)
    for section, names in [("memory", "weights kv_cache total capacity"), ("timing", "first_token_s per_token_s")]:
        assert picked(new[section], names) == pytest.approx(picked(old[section], names), rel=0.25)
