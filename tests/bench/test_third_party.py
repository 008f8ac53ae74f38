"""The parts of `benchmarks/third_party` that need neither its libraries nor a GPU."""

import ast
import importlib
import importlib.util
import math
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parents[2]
# ptxas has moved the retry of the loop's wait behind the exit, from where it branches back into the loop.
LISTING = """
        /*0000*/    LDG.E.U16 R0, desc[UR4][R2.64] ;
.L_x_0:
        /*0010*/    SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;
        /*0020*/   @!P0 BRA `(.L_x_2) ;
.L_x_1:
        /*0030*/    LDGSTS.E.BYPASS.128 [R1], desc[UR4][R2.64] ;
        /*0040*/    HGMMA.64x64x16.F32 R24, gdesc[UR4], R24 ;
        /*0050*/    BAR.SYNC.DEFER_BLOCKING 0x0 ;
        /*0060*/    LDL R4, [R1] ;
        /*0070*/   @P1 BRA `(.L_x_0) ;
        /*0080*/    STG.E.64 desc[UR4][R2.64], R4 ;
        /*0090*/    EXIT ;
.L_x_2:
        /*00a0*/    SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;
        /*00b0*/   @!P0 BRA `(.L_x_2) ;
        /*00c0*/    BRA `(.L_x_1) ;
"""
LIBRARY = """
import triton
import triton.language as tl

FACTOR = tl.constexpr({factor})


@triton.jit
def scale(x):
    return x * FACTOR
"""
RECORD = """
import pathlib, torch, triton, twice, triton.language as tl
from thrice import scale
from benchmarks.third_party.capture.launches import Recorder


@triton.autotune([triton.Config({"BLOCK": 4 << shift}) for shift in range(4)], key=[])
@triton.jit
def kernel(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scale(twice.scale(tl.load(x + at))))


recorder = Recorder()
recorder.launch(kernel, lambda meta: (32 // meta["BLOCK"],), (torch.arange(40.0)[8:], torch.zeros(32)), {})
recorder.recording.save(pathlib.Path("recording.zip"))
"""
REPLAY = """
import pathlib, numpy
from benchmarks.third_party.recording import Recording
from benchmarks.third_party.replay import Call

recording = Recording.load(pathlib.Path("recording.zip"))
for launch in recording.steps[0]:
    x, out = arrays = [numpy.frombuffer(buffer.data, numpy.float32).copy() for buffer in recording.buffers]
    Call(launch, lambda index, dtype, shape, strides, offset: arrays[index][offset:], pathlib.Path("kernels")).run()
    print(launch.grid, (out == 6 * numpy.arange(8, 40)).all())
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.third_party.{name}")


def test_every_case_names_a_function_and_none_is_held_back_by_default(load, monkeypatch):
    catalogue = load("catalogue")
    for case in catalogue.CASES:
        module, _, function = case.function.partition(".")
        tree = ast.parse((ROOT / "benchmarks/third_party/cases" / f"{module}.py").read_bytes())
        assert function in [getattr(node, "name", None) for node in tree.body], case
    assert len({case.name for case in catalogue.CASES}) == len(catalogue.CASES)
    monkeypatch.setattr(catalogue, "HELD_BACK", {3})
    assert {case.batch for case in catalogue.select([], [])} == set(range(len(catalogue.BATCHES))) - {3}


def test_a_loop_holds_its_retries_and_not_what_lies_between(load):
    found = load("sass").summarise(LISTING)
    (loop,) = found["loops"]
    assert [loop[kind] for kind in ("instructions", "mma", "barrier", "mbarrier wait", "local")] == [10, 1, 1, 2, 1]
    assert (loop["global"], found["whole"]["global"]) == ({"cp16": 1}, {"cp16": 1, "ld2": 1, "st8": 1})


def test_a_missing_result_or_a_new_nan_is_a_difference(load):
    difference, right = load("timing").difference, {"sums": [3.0, 4.0], "not finite": 0}
    assert difference({0: right | {"sums": [3.0, 4.5]}}, {0: right}) == pytest.approx(0.1)
    assert difference({0: right}, {0: right, 1: right}) == math.inf
    assert difference({0: right | {"not finite": 1}}, {0: right}) == math.inf


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="recording needs Triton")
def test_a_recording_runs_without_its_library(python, tmp_path):
    """Two of the library's modules use the same names for different things."""
    library, path = tmp_path / "library", str(ROOT)
    library.mkdir()
    (library / "twice.py").write_text(LIBRARY.format(factor=2))
    (library / "thrice.py").write_text(LIBRARY.format(factor=3))
    (library / "record.py").write_text(RECORD)
    python(library / "record.py", cwd=tmp_path, PYTHONPATH=path)
    done = python("-c", REPLAY, cwd=tmp_path, PYTHONPATH=path, THIRD_PARTY_COMPILER="despina", DESPINA_TARGET="")
    assert done.stdout.splitlines() == ["[1] True", "[2] True"]
