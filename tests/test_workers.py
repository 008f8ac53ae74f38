"""Calling functions in a process that may crash or hang."""

import os
import time

import pytest

from despina.core.workers import Worker, WorkerDied, WorkerError, WorkerTimeout

HELPER = """
import atexit, os, subprocess, sys

calls = []


def count():
    print("noise on standard output")
    calls.append(sys.stdin.read())
    return len(calls)


def crash():
    print("out of luck")
    os._exit(3)


def start_a_child(path):
    program = f"import time; time.sleep(1); open({path!r}, 'w')"
    subprocess.Popen([sys.executable, "-S", "-c", program])


def say_goodbye():
    atexit.register(print, "goodbye")
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER)
    (tmp_path / "sitecustomize.py").write_text("print('a greeting with no newline', end='')")
    with Worker({"PYTHONPATH": str(tmp_path), "COLOUR": "blue"}) as made:
        yield made


def test_state_lasts_through_printing_and_exceptions(worker):
    assert worker.call("helper:count") == 1
    with pytest.raises(WorkerError, match="ValueError") as raised:
        worker.call("math:sqrt", -1)
    assert "Traceback" in raised.value.log
    assert (worker.call("helper:count"), worker.call("os:getenv", "COLOUR")) == (2, "blue")
    assert worker.stop().count("noise on standard output") == 2


def test_one_that_crashes_or_hangs_is_replaced(worker):
    worker.call("helper:count")
    with pytest.raises(WorkerDied, match="exited with status 3") as raised:
        worker.call("helper:crash")
    assert "out of luck" in raised.value.log
    with pytest.raises(WorkerTimeout, match=r"no answer in 0\.2 s"):
        worker.call("time:sleep", 60, timeout=0.2)
    assert worker.call("helper:count") == 1


def test_finishing_runs_exit_handlers(worker):
    worker.call("helper:say_goodbye")
    assert worker.finish() == "goodbye\n"


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs process groups")
def test_stopping_ends_what_it_started(worker, tmp_path):
    worker.call("helper:start_a_child", str(tmp_path / "survived"))
    worker.stop()
    time.sleep(1.5)
    assert not (tmp_path / "survived").exists()
