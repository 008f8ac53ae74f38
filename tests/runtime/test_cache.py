"""The disk cache: what keys it, and that nothing which happens to it changes a result."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.compiler import pipeline
from despina.runtime import cache

OFFSET = tl.constexpr(1)


@despina.jit
def callee(value):
    return value + OFFSET


def source(out, SCALE: tl.constexpr):
    tl.store(out, callee(SCALE))


@pytest.fixture
def folder(tmp_path):
    with despina.configure(target="sm_80", cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"


@pytest.fixture
def launch(folder, monkeypatch):
    """Launches a new jit function, as a new process would. Gives the result, and whether it had to be compiled."""
    lowered, lower = [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda *arguments: lowered.append(1) or lower(*arguments))

    def launch(scale=1, **options):
        lowered.clear()
        out = np.zeros(1, np.float32)
        despina.jit(source)[(1,)](out, scale, **options)
        return out[0], bool(lowered)

    return launch


def test_a_second_launch_is_served_from_the_disk(launch):
    assert [launch(), launch()] == [(2, True), (2, False)]


def test_whatever_changes_the_code_changes_the_key(launch, monkeypatch):
    launch()
    assert launch(2) == (3, True) and launch(1.0) == (2, True) and launch(num_warps=1) == (2, True)
    for change in ({"target": "sm_90"}, {"target": "sm_90", "disable": "tma"}, {"debug": True}):
        with despina.configure(**change):
            assert launch() == (2, True)
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(5))
    assert launch() == (6, True)
    edited = despina.jit(callee.fn)
    edited._unsafe_update_src(callee.src.replace("+", "-"))
    monkeypatch.setitem(globals(), "callee", edited)
    assert launch() == (-4, True)
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: "another build")
    assert launch() == (-4, True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"st.global", b"st.shared"),
        lambda data: data.replace(b"despina-cache-1", b"despina-cache-0"),
    ],
    ids=["empty", "cut", "altered", "other format"],
)
def test_a_damaged_entry_is_rebuilt(launch, folder, damage):
    launch()
    (entry,) = folder.glob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [launch(), launch()] == [(2, True), (2, False)]


def test_a_cache_that_cannot_be_made_costs_only_speed(launch, folder):
    folder.write_text("a file is in the way")
    assert [launch(), launch()] == [(2, True), (2, True)]


def test_a_full_disk_costs_only_speed_and_is_left_clean(launch, folder, monkeypatch):
    def refuse(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    assert [launch(), launch()] == [(2, True), (2, True)]
    assert not [path for path in folder.rglob("*") if path.is_file()]


def test_what_a_killed_writer_left_is_swept_once_it_is_old(launch, folder):
    (folder / "incomplete").mkdir(parents=True)
    for name, age in (("old", 7200), ("in progress", 0)):
        (path := folder / "incomplete" / name).touch()
        os.utime(path, (time.time() - age,) * 2)
    launch()
    assert os.listdir(folder / "incomplete") == ["in progress"]


WORKER = """
import os, sys
import numpy as np
import despina, despina.language as tl

@despina.jit
def scale(x, FACTOR: tl.constexpr):
    offsets = tl.arange(0, 64)
    tl.store(x + offsets, tl.load(x + offsets) * FACTOR)

if sys.argv[1] == "dies while writing":
    os.replace = lambda partial, path: (os.truncate(partial, 100), os._exit(9))
for factor in range(2, 26):
    x = np.arange(64)
    scale[(1,)](x, factor)
    assert (x == factor * np.arange(64)).all()
    print(factor, flush=True)
"""


def test_eight_processes_share_a_cache_while_some_are_killed(tmp_path):
    (script := tmp_path / "worker.py").write_text(WORKER)
    environment = os.environ | {"DESPINA_CACHE_DIR": str(tmp_path / "cache"), "DESPINA_TARGET": "sm_80"}

    def start(fate, **variables):
        command = [sys.executable, script, fate]
        return subprocess.Popen(command, env=environment | variables, stdout=subprocess.PIPE, text=True)

    # The doomed ones compile everything, so that they are writing when the end comes.
    killed = [start("killed", TRITON_ALWAYS_COMPILE="1") for _ in range(3)]
    dying = start("dies while writing", TRITON_ALWAYS_COMPILE="1")
    survivors = [start("lives") for _ in range(4)]
    for process in killed:
        assert process.stdout.readline()
        time.sleep(random.uniform(0, 0.02))
        process.kill()
    survivors += [start("restarted") for _ in range(4)]
    for process in survivors:
        assert process.communicate(timeout=300)[0].split()[-1] == "25" and process.returncode == 0
    for process in (*killed, dying):
        process.communicate(timeout=300)
    entries = list((tmp_path / "cache").glob("*.kernel"))
    assert dying.returncode == 9 and len(entries) == 24
    assert all(cache.load(str(entry.parent), entry.name) for entry in entries)
