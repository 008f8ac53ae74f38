"""Fixtures for the scenarios, which `test_simulated_gpu.py` runs in a process of their own."""

import gc
import importlib.util
import os
import pathlib
import types

import pytest

import despina
from despina.runtime.gpu import assembler, cuda


@pytest.fixture(scope="session")
def installed_driver():
    spec = importlib.util.spec_from_file_location("driver", pathlib.Path(__file__).with_name("simulated_driver.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.SimulatedDriver(os.environ["SIMULATED_LIBCUDA"])


@pytest.fixture(autouse=True)
def driver(installed_driver, monkeypatch):
    assemble = assembler.assemble

    def assemble_and_tell(ptx, *arguments):
        """The simulator cannot run a cubin, so it is told the PTX that each one came from."""
        if assembly := assemble(ptx, *arguments):
            installed_driver.cubins[assembly.cubin] = ptx
        return assembly

    monkeypatch.setattr(assembler, "assemble", assemble_and_tell)
    installed_driver.reset()
    installed_driver.thread.context = 0
    yield installed_driver
    assert not installed_driver.faults, installed_driver.faults[0]
    installed_driver.reset()
    gc.collect()


@pytest.fixture
def framework(monkeypatch):
    """PyTorch as it is once it uses CUDA. Tests set its current `device` and `stream`."""
    import torch

    state = types.SimpleNamespace(device=0, stream=0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.device)
    monkeypatch.setattr(cuda, "torch_readers", lambda torch: (lambda: state.device, lambda device: state.stream))
    return state


@pytest.fixture
def on_gpu(driver, framework):
    """Makes of a NumPy array a tensor that claims to be on a GPU."""
    import torch

    class GpuTensor(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return driver.memory[self.untyped_storage().data_ptr()][1]

        @property
        def device(self):
            return torch.device("cuda", self.get_device())

    def make(array, device=0):
        driver.register(array, device)
        return torch.from_numpy(array).as_subclass(GpuTensor)

    return make


@pytest.fixture
def cpu_as_gpu(driver, framework, monkeypatch):
    """Every CPU tensor counts as one on the first GPU, so the operators and the layers take the way to the driver."""
    import torch

    from despina import sim
    from despina.ops import device
    from despina.ops.replay import recorder
    from despina.runtime.arguments import arrays

    driver.host_regions = [sim.Region("the host's memory", 1 << 12, 1 << 47)]
    monkeypatch.setattr(arrays, "_device_of", lambda value, address: 0 if address else None)
    monkeypatch.setattr(device, "CPU", 0)
    monkeypatch.setattr(recorder, "gpu_of", lambda tensor: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: driver.capturing)
    torch.manual_seed(0)
    with despina.configure(ptxas="none"):
        yield
