"""The self-test passes on a sound compiler, fails on a faulty one, and names the setting that mends it."""

import itertools

import numpy as np
import pytest

import despina
from despina.core.targets import CAPABILITIES, TARGETS
from despina.doctor.selftest import bisection, paths, session
from despina.doctor.selftest.checks import compare

pytestmark = pytest.mark.filterwarnings("ignore::despina.DespinaWarning")

# Every worker runs this as it starts, and then has a compiler that gets some instructions wrong.
SABOTAGE = """
import os, time
from despina.compiler.ptx.writer import Writer

def sabotaged(emit, position):
    def emit_wrongly(*arguments, **options):
        opcode = arguments[position]
        {fault}
        return emit(*arguments[:position], opcode, *arguments[position + 1:], **options)
    return emit_wrongly

Writer.statement, Writer.pure = sabotaged(Writer.statement, 1), sabotaged(Writer.pure, 2)
"""


@pytest.fixture
def selftest(doctor, tmp_path, tmp_path_factory, monkeypatch):
    """In the simulator, even beside a GPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("DESPINA_DISABLE", raising=False)

    def run(*arguments, fault=None):
        if fault:
            (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(fault=fault))
            monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{despina.__path__[0]}/..")
            # These tests start many workers, which need not each compile the sources.
            monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
            monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        return doctor("--selftest", *arguments)

    return run


def statuses(report):
    return {row["name"]: row["status"] for row in report["rows"]}


def assert_right(check):
    paths.launched.clear()
    found = list(check.run(False))
    assert found and [comparison for comparison in found if comparison.error > comparison.tolerance] == []


def test_each_path_is_right_and_really_uses_its_capability(simulated_target):
    target = TARGETS[simulated_target]
    checks = [check for check in paths.CHECKS.values() if not check.capability or target.has(check.capability)]
    assert {check.capability for check in checks} == {"", *filter(target.has, CAPABILITIES)}
    for check in checks:
        with despina.configure(target=target):
            assert_right(check)
        assert paths.exercised(check), check


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_turning_a_capability_off_takes_its_path_away_and_keeps_the_result(capability):
    check = paths.CHECKS[capability]
    target = next(target for target in reversed(TARGETS.values()) if target.has(capability))
    for disabled in ([capability], list(CAPABILITIES)):
        with despina.configure(target=target, disable=disabled):
            assert_right(check)
        assert not paths.exercised(check)


def test_the_operators_pass():
    """Their own tests simulate every kernel, so most take PyTorch's quicker path here."""
    torch = pytest.importorskip("torch")
    from despina.doctor.selftest import operators

    assert tuple(operators.CHECKS) == session.OPERATORS
    torch.manual_seed(0)
    for name, check in operators.CHECKS.items():
        with despina.configure(target="sm_90" if name in ("linear-nvfp4", "paged-decode") else None):
            assert_right(check)


@pytest.mark.parametrize("wrong", [1.1, np.nan, np.inf])
def test_one_wrong_element_among_many_shows(wrong):
    expected = np.ones(10**5)
    found = expected.copy()
    found[777] = wrong
    assert compare("x", found, expected, 0).error > 0.04 and compare("x", expected, expected, 0).error == 0


def test_a_simulated_target_passes_and_says_what_it_left_out(selftest, monkeypatch):
    monkeypatch.setenv("DESPINA_DISABLE", "pdl")
    report = selftest("--target", "sm120", "--only", "block_*,wgmma", "--only", "pdl,norms")
    assert report["subject"] == "the simulator, as sm_120" and report["findings"] == []
    assert statuses(report) == {"pdl": "skipped", "block_scale": "ok", "norms": "ok"}


def test_without_a_gpu_or_pytorch_it_says_so(selftest, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    report = selftest("--only", "mma,norms")
    assert statuses(report) == {"mma": "ok", "norms": "skipped"}
    assert not report["broken"] and report.codes("warning") == ["operators-unchecked", "simulated"]


def test_wrong_numbers_are_traced_to_their_capability(selftest):
    fault = "opcode = opcode.replace('mul', 'add') if 'bf16' in opcode else opcode"
    report = selftest("--only", "bf16,mma", "--target", "sm_90", fault=fault)
    assert statuses(report) == {"mma": "ok", "bf16": "broken"} and report.codes() == ["capability-fails"]
    assert "bf16, products: the error is" in report.evidence("capability-fails")
    assert report.commands("capability-fails").startswith("export DESPINA_DISABLE=bf16\n")


def test_a_crash_is_traced_to_its_capability_and_not_to_the_checks_that_share_it(selftest, monkeypatch):
    monkeypatch.setenv("DESPINA_DISABLE", "pdl")
    report = selftest("--only", "wgmma,large_shared", "--target", "sm_90", fault="if 'wgmma' in opcode: os.abort()")
    assert set(statuses(report).values()) == {"broken"} and "SIGABRT" in report.evidence("capability-fails")
    assert report.commands("capability-fails").startswith("export DESPINA_DISABLE=pdl,wgmma\n")


def test_a_hang_that_no_setting_mends(selftest):
    report = selftest("--only", "mma", "--target", "sm_80", "--timeout", 1, fault="time.sleep(600)")
    assert report.codes() == ["check-fails"] and "was stopped after" in report.evidence("check-fails")


def test_a_failure_that_does_not_repeat_is_not_blamed_on_a_capability(selftest, tmp_path):
    fault = f"if not os.path.exists('{tmp_path}/once'): os.mkdir('{tmp_path}/once'); raise MemoryError('taken')"
    report = selftest("--only", "bf16", "--target", "sm_90", fault=fault)
    assert report.codes() == ["check-fickle"] and "MemoryError: taken" in report.evidence("check-fickle")


@pytest.mark.parametrize("is_own", [False, True])
def test_the_cure_is_exactly_the_faulty_capabilities(is_own):
    subsets = [frozenset(chosen) for count in range(5) for chosen in itertools.combinations("abcd", count)]
    for faulty, known in itertools.product([*subsets, frozenset("az")], subsets):

        def trials(choices, faulty=faulty):
            return [faulty <= choice for choice in choices]

        assert bisection.find_workaround(trials, known, "abcd", is_own) == (None if "z" in faulty else faulty | known)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--selftest --target sm_75", "is not a target"),
        ("--selftest --only wgmmma", "there is no check 'wgmmma'"),
        ("--selftest --target sm_80 --only tma", "sm_80 does not have tma"),
        ("--target sm_90", "need --selftest"),
        ("--selftest --log", "does not go with"),
    ],
)
def test_a_wrong_command_line_is_named(command, arguments, words):
    result = command(*arguments.split())
    assert result.exit_code == 2 and words in result.output


@pytest.mark.gpu
def test_everything_passes_on_this_card(doctor):
    report = doctor("--selftest")
    assert "simulator" not in report["subject"] and report["findings"] == []
    assert set(statuses(report).values()) == {"ok"} and set(session.OPERATORS) < set(statuses(report))
