"""What importing Despina and defining a kernel do to a process."""

import os

import pytest

DEFINE = """
import os, sys, threading, time
import despina
from despina.runtime import cache
from despina.runtime.gpu import cuda, preload

def define():
    @despina.jit
    def kernel(out):
        pass
"""


def test_without_a_gpu_nothing_starts(python):
    program = """
define()
assert preload.begin() is None and threading.active_count() == 1
assert not {"cuda.bindings", "numpy", "torch", "despina.compiler.pipeline"} & set(sys.modules)
"""
    python("-c", DEFINE + program, CUDA_VISIBLE_DEVICES="")


def test_the_first_kernel_prepares_for_a_launch_without_initialising_cuda(python):
    pytest.importorskip("cuda.bindings")
    program = """
preload.may_use_gpu = lambda: True
assert "cuda.bindings" not in sys.modules
define()
preload.begin().join()
assert "cuda.bindings.driver" in sys.modules and cache.compiler_fingerprint.cache_info().currsize
assert not cuda._probe.cache_info().currsize
"""
    assert not python("-c", DEFINE + program).stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_the_thread(python):
    program = """
preload.may_use_gpu = lambda: True
finished = []
cuda.driver_version = lambda: (time.sleep(0.3), finished.append(True))
define()
if not os.fork():
    os._exit(0 if finished else 1)
assert os.wait()[1] == 0
"""
    python("-c", DEFINE + program)
