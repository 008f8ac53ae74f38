"""The `triton` alias. It changes a whole process, so each test has its own."""

import importlib.util
import pathlib
import textwrap

import pytest

FOLDER = pathlib.Path(__file__).parent
PYTEST_UNDER_THE_ALIAS = ("-m", "despina", "run", "-m", "pytest", "-q", "-p", "no:cacheprovider")


@pytest.fixture
def script(python, tmp_path):
    def run(text):
        (path := tmp_path / "script.py").write_text(textwrap.dedent(text))
        return python(path).stdout.split()

    return run


def test_the_names_that_other_projects_use(python):
    assert " passed" in python(*PYTEST_UNDER_THE_ALIAS, FOLDER / "alias_scenarios.py").stdout


def test_install_wins_over_any_other_triton_and_may_be_repeated(script, tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("raise SystemExit('the other Triton')")
    text = """
        import os, sys, despina
        despina.install()
        despina.install()
        sys.path.insert(0, os.path.dirname(__file__))
        import triton
        print(triton.jit is despina.jit, os.environ["PYTHONPATH"].count(despina.compat.SITE))
    """
    assert script(text) == ["True", "1"]


def test_install_comes_too_late_once_triton_is_imported(script, tmp_path):
    (tmp_path / "triton.py").write_text("")
    text = """
        import triton, despina
        try:
            despina.install()
        except despina.DespinaError as error:
            print("already imported" in str(error))
    """
    assert script(text) == ["True"]


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs the real Triton")
def test_without_install_the_real_triton_is_untouched(script):
    assert script("import despina, triton; print(triton.jit.__module__)") == ["triton.runtime.jit"]


@pytest.mark.parametrize("target", ["", "sm_90"], ids=["native", "sm_90"])
def test_inductor(python, target):
    scenarios = FOLDER / "inductor_scenarios.py"
    variables = {"SCENARIO_TARGET": target, "DESPINA_CPU": "native", "CUDA_VISIBLE_DEVICES": ""}
    done = python(*PYTEST_UNDER_THE_ALIAS, scenarios, **variables)
    assert " passed" in done.stdout
