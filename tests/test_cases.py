"""Each file of `cases/` is a kind of kernel that fails for Triton's users. One with a `TARGET` is about that GPU."""

import itertools
import pathlib
import runpy
import sys

import pytest

import despina
from despina.core.targets import TARGETS

CASES = sorted(pathlib.Path(__file__).with_name("cases").glob("*.py"))


@pytest.fixture
def load(monkeypatch):
    """Runs a case's definitions with Despina under Triton's name, which no other test of this process then sees."""

    def load(path):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "triton", despina)
            patch.setitem(sys.modules, "triton.language", despina.language)
            return runpy.run_path(str(path))

    return load


@pytest.mark.filterwarnings("ignore::despina.DespinaWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(load, path, backend):
    load(path)["run"](backend.device)


@pytest.mark.filterwarnings("ignore::despina.DespinaWarning")
@pytest.mark.parametrize("path", [path for path in CASES if "TARGET" in path.read_text()], ids=lambda path: path.stem)
def test_case_on_its_own_target(load, path):
    case = load(path)
    with despina.configure(target=case["TARGET"]):
        case["run"]("cpu")


@pytest.mark.filterwarnings("ignore::despina.DespinaWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_on_a_further_target(load, path, further_target):
    with despina.configure(target=further_target):
        load(path)["run"]("cpu")


@pytest.mark.filterwarnings("ignore::despina.DespinaWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_assembles_and_fits_on_every_target(load, path, ptxas, monkeypatch):
    variants = {}
    program = despina.CompiledKernel.program

    def record(compiled, device):
        variants[compiled.hash] = compiled.variant
        return program(compiled, device)

    monkeypatch.setattr(despina.CompiledKernel, "program", record)
    load(path)["run"]("cpu")
    assert variants
    for variant, target in itertools.product(variants.values(), TARGETS.values()):
        compiled = despina.CompiledKernel(variant._replace(target=target))
        assembly, lowered = compiled.assemble(), compiled.lowered
        assert assembly.cubin and not assembly.performance_messages, target.name
        assert lowered.shared_bytes <= target.shared_limit and lowered.tensor_columns <= 512, target.name
        assert compiled.n_regs * lowered.threads <= 1 << 16, target.name


def test_a_pipeline_that_does_not_fit_warns_or_is_refused(load):
    case = load(CASES[0].with_name("smem_deep_pipeline.py"))
    with despina.configure(target=case["TARGET"], strict=True), pytest.raises(despina.OutOfResources):
        case["run"]("cpu")
    with despina.configure(target=case["TARGET"]), pytest.warns(despina.DespinaWarning, match="num_stages") as caught:
        case["run"]("cpu")
        case["run"]("cpu")
    assert len(caught) == 1
