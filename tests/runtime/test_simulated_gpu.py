"""The CUDA path with no GPU: the real cuda-bindings, over a driver whose kernels run in the simulator."""

import pathlib
import shutil
import subprocess
import sys

import pytest

from despina.runtime.gpu import cuda

FOLDER = pathlib.Path(__file__).with_name("simulated_gpu")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("building the stand-in for libcuda needs Linux and a C compiler")
    if cuda.driver_version():
        pytest.skip("a real driver is installed, and the tests marked `gpu` use it")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", FOLDER / "entry_point.c", "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.mark.parametrize("scenarios", sorted(path.name for path in FOLDER.glob("*_scenarios.py")))
def test_scenarios(python, library, scenarios):
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", FOLDER / scenarios, SIMULATED_LIBCUDA=library)
    assert " passed" in done.stdout and " skipped" not in done.stdout
