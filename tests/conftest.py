"""What every test shares: a cache of its own, the `gpu` marker, and the places where a kernel can run."""

import functools
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

import despina
from despina.compat import SITE
from despina.core import settings
from despina.core.targets import TARGETS
from despina.runtime.gpu import assembler, cuda

ONE_OF_EACH_FAMILY = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
BACKENDS = ("sm_80", "sm_90")


def pytest_configure(config):
    """Workers fill the cores. With threads of their own, they would spin while waiting for each other's."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--all-targets", action="store_true", help="simulate every target, and not one of each family")


def pytest_generate_tests(metafunc):
    """`every_target` is each target, `simulated_target` each that is simulated, and `further_target` each of those
    that `backend` does not cover.
    """
    simulated = list(TARGETS if metafunc.config.getoption("--all-targets") else ONE_OF_EACH_FAMILY)
    further = [name for name in simulated if name not in BACKENDS]
    for name, targets in {"every_target": TARGETS, "simulated_target": simulated, "further_target": further}.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, list(targets))


@pytest.fixture
def ptxas():
    if not (programs := assembler.candidates(settings.current())):
        pytest.skip("needs ptxas")
    return programs[0]


@functools.cache
def has_gpu():
    """Both Despina and PyTorch can use a card."""
    if not cuda.device_count():
        return False
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_settings(tmp_path_factory):
    """No test sees the user's cache or target, and every compilation verifies its IR after each pass."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("DESPINA_TARGET", "DESPINA_STRICT", "TRITON_INTERPRET", "TRITON_DEBUG"):
            patch.delenv(variable, raising=False)
        patch.setenv("DESPINA_VERIFY", "1")
        # The interpreter is the reference of many tests, so code for the CPU is compiled only where one asks for it.
        patch.setenv("DESPINA_CPU", "interpreter")
        for variable in ("DESPINA_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("cache")))
        yield


class Backend(NamedTuple):
    """`name` is "interpreter", "native", a target that is simulated, or "cuda". Put tensors on `device`."""

    name: str
    device: str

    @property
    def target(self):
        return self.name if self.name.startswith("sm_") else None


@pytest.fixture(params=["interpreter", "native", *BACKENDS, pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Runs a test in each place. For some only: `@pytest.mark.parametrize("backend", [...], indirect=True)`."""
    chosen = Backend(request.param, "cuda" if request.param == "cuda" else "cpu")
    with despina.configure(target=chosen.target, cpu="native" if chosen.name == "native" else "interpreter"):
        yield chosen


@pytest.fixture(scope="session")
def python():
    """Runs Python with these arguments in a new process, where keywords are environment variables."""

    def run(*arguments, check=True, cwd=None, timeout=600, **variables):
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        # The child finds this Despina wherever it runs, and no alias that this process may have installed.
        paths = [os.path.dirname(despina.__path__[0]), *environment.get("PYTHONPATH", "").split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join(path for path in paths if path not in ("", SITE))
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run
