"""Under TRITON_INTERPRET=1, `print` is Python's, and debuggers stop in a kernel while it runs."""

import io
import pdb
import re
import sys

import ml_dtypes
import numpy as np
import pytest

import despina
import despina.language as tl


@pytest.fixture(autouse=True)
def interpreted():
    with despina.configure(interpret=True):
        yield


def test_print_takes_anything_and_formats_as_python_does(capsys):
    @despina.jit
    def kernel(source, SIZE: tl.constexpr):
        x = tl.load(source + tl.program_id(0) * SIZE + tl.arange(0, SIZE))
        if tl.program_id(0) == 1:
            print(x)
            print("pid", tl.program_id(0), (x.to(tl.int32), SIZE), x.dtype, sep="|", end="!\n")
            print(f"{tl.sum(x):.2f} of {x.shape[0]}", "as " + str(x * 2), x.handle.data[1], *(SIZE, SIZE))

    kernel[(2,)](np.arange(4).astype(ml_dtypes.bfloat16), 2)
    assert capsys.readouterr().out == "[2. 3.]\npid|1|([2 3], 2)|bf16!\n5.00 of 2 as [4. 6.] 3.0 2 2\n"


@despina.jit
def doubled(value):
    twice = 2 * value
    breakpoint()
    return twice


@despina.jit
def accumulate(out, COUNT: tl.constexpr):
    total = tl.zeros([2], tl.int32)
    for step in range(COUNT):
        if step != 1:
            breakpoint()
        total += tl.arange(0, 2) + step
    tl.store(out + tl.arange(0, 2), doubled(total))


def test_a_breakpoint_sees_the_variables_each_time_that_it_is_reached(monkeypatch):
    seen = []

    def look():
        frame = sys._getframe(1)
        names = [name for name in ("COUNT", "step", "total", "twice") if name in frame.f_locals]
        seen.append((frame.f_code.co_name, *(np.asarray(frame.f_locals[name]).tolist() for name in names)))

    monkeypatch.setattr(sys, "breakpointhook", look)
    out = np.zeros(2, np.int32)
    accumulate[(1,)](out, 3)
    assert seen == [("accumulate", 3, 0, [0, 0]), ("accumulate", 3, 2, [1, 3]), ("doubled", [6, 12])]
    assert out.tolist() == [6, 12]


def session(commands, launch):
    """What pdb says to these commands: each line that it stops at, and each value that it prints."""
    output = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("\n".join([*commands, ""])), stdout=output, nosigint=True, readrc=False)
    debugger.prompt, debugger.use_rawinput, earlier = "= ", False, sys.gettrace()
    try:
        launch(debugger)
    finally:
        debugger.clear_all_breaks()
        sys.settrace(earlier)
    return re.findall(r"(?m)(?:^-> |= )([^>=\n].*)$", output.getvalue())


def test_pdb_steps_through_the_kernels_own_lines(monkeypatch):
    def launch(debugger):
        monkeypatch.setattr(sys, "breakpointhook", debugger.set_trace)
        accumulate[(1,)](np.zeros(2, np.int32), 2)

    said = session(["n", "n", "p total.sum()", "n", "n", "c", "p twice", "c"], launch)
    addition = "total += tl.arange(0, 2) + step"
    store = "tl.store(out + tl.arange(0, 2), doubled(total))"
    assert said == ["breakpoint()", addition, "if step != 1:", "1", addition, store, "breakpoint()", "[2 6]"]


def test_pdb_stops_at_a_line_that_it_was_told_of():
    @despina.jit
    def add(left, right):
        return left + right

    @despina.jit
    def kernel(out):
        total = tl.reduce(tl.arange(0, 4), 0, add)
        tl.store(out, total)

    out = np.zeros(1, np.int32)
    commands = [f"b {__file__}:{kernel.starting_line_number + 2}", "c", "p total", "c"]
    said = session(commands, lambda debugger: debugger.runcall(lambda: kernel[(1,)](out)))
    assert said[-2:] == ["tl.store(out, total)", "6"] and out == 6


def test_a_kernel_may_import_its_debugger(monkeypatch):
    @despina.jit
    def kernel(count):
        import pdb

        pdb.set_trace()

    seen = []
    monkeypatch.setattr(pdb, "set_trace", lambda: seen.append(int(sys._getframe(1).f_locals["count"])))
    kernel[(2,)](7)
    assert seen == [7, 7]


@pytest.mark.parametrize("settings", [{"interpret": False}, {"target": "sm_90"}])
def test_elsewhere_a_breakpoint_is_refused_with_the_remedy(settings):
    with despina.configure(**settings), pytest.raises(despina.CompilationError, match="TRITON_INTERPRET=1"):
        accumulate[(1,)](np.zeros(2, np.int32), 2)
