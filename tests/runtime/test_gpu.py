"""What only a card can confirm: streams, threads, graphs, assertions, and running with no toolchain."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import despina
import despina.language as tl
from despina.language.extra import cuda as intrinsics
from despina.runtime.errors import ArgumentError

pytestmark = pytest.mark.gpu

SLOW_CYCLES = 200_000_000


@pytest.fixture
def add():
    """A new kernel for each test, so that its first launch is a first launch."""

    @despina.jit
    def add(x, amount, count, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + offsets, tl.load(x + offsets, mask=offsets < count) + amount, mask=offsets < count)

    return add


@pytest.fixture
def x():
    return torch.zeros(1000, device="cuda")


def test_a_launch_waits_for_the_current_stream(add, x):
    for _ in range(3):
        add[(8,)](x, 0.0, 1000, 128)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        x.fill_(5)
        add[(8,)](x, 1.0, 1000, 128)
    torch.cuda.synchronize()
    assert x.eq(6).all()


def test_threads_launch_one_kernel_at_once(add):
    tensors = [torch.zeros(1000, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()

    def work(index):
        for _ in range(500):
            add[(8,)](tensors[index], float(index), 1000, 128)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    torch.cuda.synchronize()
    assert [tensor.unique().tolist() for tensor in tensors] == [[500.0 * index] for index in range(8)]


@pytest.mark.parametrize("ptxas", ["", "none"])
def test_a_first_launch_can_be_captured(x, ptxas, monkeypatch):
    @despina.jit(debug=True)
    def increment(x):
        tl.device_assert(tl.load(x) >= 0, "negative")
        tl.atomic_add(x, 1.0)

    monkeypatch.setattr("despina.runtime.gpu.assertions._free_addresses", [])
    graph = torch.cuda.CUDAGraph()
    with despina.configure(ptxas=ptxas), torch.cuda.graph(graph):
        for _ in range(4):
            increment[(1,)](x)
        increment[(0,)](x)
    assert x[0] == 0
    graph.replay()
    graph.replay()
    assert x[0] == 8


def test_autotuning_waits_until_capture_is_over(add, x):
    tuned = despina.autotune([despina.Config({"BLOCK": 128}), despina.Config({"BLOCK": 256})], key=["count"])(add)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.warns(despina.DespinaWarning, match="graph capture"):
        tuned[(8,)](x, 1.0, 1000)
    graph.replay()
    assert not tuned.cache
    tuned[(8,)](x, 1.0, 1000)
    assert len(tuned.configs_timings) == 2 and x.eq(2).all()


def test_the_cuda_array_interface(add, x):
    class Foreign:
        __cuda_array_interface__ = x[:500].__cuda_array_interface__

    for _ in range(3):
        add[(8,)](Foreign(), 1.0, 500, 128)
    torch.cuda.synchronize()
    assert x.tolist() == [3] * 500 + [0] * 500


def test_pinned_memory_may_join_a_launch_and_pageable_memory_may_not(x):
    @despina.jit
    def copy(source, destination):
        tl.store(destination, tl.load(source))

    for _ in range(3):
        copy[(1,)](torch.ones(1).pin_memory(), x)
        assert x[0] == 1
    with pytest.raises(ArgumentError, match="`source` is on cpu"):
        copy[(1,)](torch.ones(1), x)


def test_dependent_and_cooperative_launches(add, x):
    @despina.jit
    def double(x):
        intrinsics.gdc_wait()
        tl.store(x, 2 * tl.load(x))
        intrinsics.gdc_launch_dependents()

    add[(8,)](x, 1.0, 1000, 128, launch_cooperative_grid=True)
    for _ in range(10):
        double[(1,)](x, launch_pdl=True)
    assert x[:2].tolist() == [1024, 1]


def test_older_code_and_the_interpreter_take_cuda_tensors(add, x):
    with despina.configure(target="sm_80"):
        assert ".target sm_80" in add[(8,)](x, 1.0, 1000, 128).asm["ptx"]
    with despina.configure(interpret=True):
        assert add[(8,)](x[1:], 1.0, 999, 128).lowered is None
    assert x.tolist() == [1] + [2] * 999


def test_timers_agree_with_pytorchs(x):
    def work():
        torch.cuda._sleep(1_000_000)

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(20):
        work()
    end.record()
    end.synchronize()
    for timer in (despina.testing.do_bench, despina.testing.do_bench_cudagraph):
        assert timer(work) == pytest.approx(start.elapsed_time(end) / 20, rel=0.5)


def test_driver_memory_needs_no_framework(add):
    array = despina.DeviceArray.from_numpy(np.arange(100, dtype=np.float32))
    add[(1,)](array, 1.0, 100, 128)
    assert array.numpy().tolist() == list(range(1, 101))


def write_script(folder, body):
    path = folder / "script.py"
    path.write_text("import despina\nimport despina.language as tl\n" + textwrap.dedent(body))
    return path


def test_a_failed_assertion_is_named_though_pytorch_sees_it_first(python, tmp_path):
    script = """
        import torch

        @despina.jit(debug=True)
        def check(x):
            tl.device_assert(tl.load(x + tl.program_id(0)) < 3, "too large")

        check[(4,)](torch.arange(4, device="cuda"))
        torch.cuda.synchronize()
    """
    done = python(write_script(tmp_path, script), check=False)
    assert done.returncode and "program (3, 0, 0)" in done.stderr and "too large" in done.stderr


def test_it_runs_with_no_toolchain_and_imports_neither_triton_nor_pytorch(python, tmp_path):
    script = """
        import json, sys
        from despina.cli import demo

        problem = demo._matmul(large=False)
        arrays = [despina.DeviceArray.from_numpy(array) for array in problem.inputs]
        compiled = problem.launch(*arrays, despina.DeviceArray(problem.output_shape, arrays[0].dtype))
        right, _ = demo._run(problem, on_gpu=True)
        print(json.dumps([right, compiled.assembly.assembler, sorted({"triton", "torch"} & sys.modules.keys())]))
    """
    done = python(write_script(tmp_path, script), PATH=tmp_path, DESPINA_PTXAS="none", CUDA_CACHE_DISABLE=1)
    assert json.loads(done.stdout) == [True, "driver", []]
