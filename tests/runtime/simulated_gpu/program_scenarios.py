"""Whole programs on the simulated card, with the real compiler."""

import pickle

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.cli import demo
from despina.interp import DeviceAssertionError

START = np.arange(200, dtype=np.float32)


@pytest.fixture
def tuned(driver):
    @despina.autotune([despina.Config({"BLOCK": size}) for size in (64, 128, 256)], ["count"], warmup=1e-3, rep=1e-3)
    @despina.jit
    def increment(x, count, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + offsets, tl.load(x + offsets, mask=offsets < count) + 1, mask=offsets < count)

    driver.duration = lambda launch: 1.0 if launch.grid[0] == 2 else 3.0
    return increment[lambda meta: (despina.cdiv(meta["count"], meta["BLOCK"]),)], increment


@pytest.fixture
def x():
    return despina.DeviceArray.from_numpy(START)


def test_a_repeated_launch_notices_a_changed_attribute(x):
    class Model:
        scale = 2

    @despina.jit
    def store(x):
        tl.store(x, Model.scale)

    launch, seen = store[(1,)], []
    for Model.scale in (2, 2, 2, 3, 3, 3, 2):
        launch(x)
        seen.append(x.numpy()[0])
    del Model.scale
    with pytest.raises(despina.CompilationError, match="no attribute `scale`"):
        launch(x)
    assert seen == [2, 2, 2, 3, 3, 3, 2]


def test_autotuning_picks_the_fastest_and_leaves_no_trace(tuned, x):
    launch, kernel = tuned
    launch(x, 200)
    assert kernel.best_config.kwargs == {"BLOCK": 128}
    assert [times[0] for times in kernel.configs_timings.values()] == [3.0, 1.0, 3.0]
    np.testing.assert_array_equal(x.numpy(), START + 1)


def test_with_no_room_to_save_it_runs_once_untimed(driver, tuned, x):
    launch, _ = tuned
    driver.free_bytes = 100
    with pytest.warns(despina.DespinaWarning, match="no room to save the 800 bytes"):
        launch(x, 200)
    assert len(driver.launches) == 1


def test_it_does_not_tune_during_capture(driver, tuned, x):
    launch, kernel = tuned
    driver.capturing = True
    with pytest.warns(despina.DespinaWarning, match="graph capture"):
        launch(x, 200)
    assert len(driver.launches) == 1 and not kernel.cache


def test_do_bench_times_with_events_and_flushes_the_cache(driver, tuned, x, monkeypatch):
    monkeypatch.setattr("despina.runtime.timing.FLUSH_BYTES", 4096)
    _, kernel = tuned
    assert despina.testing.do_bench(lambda: kernel.fn[(2,)](x, 200, 128), warmup=1, rep=1) == 1.0
    assert "cuMemsetD32Async" in driver.calls and not driver.events


def test_the_interpreter_works_on_copies_that_keep_their_overlap(driver, on_gpu):
    @despina.jit
    def relay(first, second):
        tl.store(first + 1, 7.0)
        tl.store(second + 1, tl.load(second) + 1)

    tensor = on_gpu(np.zeros(4, np.float32))
    with despina.configure(interpret=True):
        relay[(1,)](tensor, tensor[1:])
    assert tensor.tolist() == [0, 7, 8, 0] and not driver.launches


def test_a_device_assertion_fails_the_next_launch(x):
    @despina.jit(debug=True)
    def check(x):
        tl.device_assert(tl.load(x + tl.program_id(0)) < 3, "too large")

    check[(4,)](x)
    with pytest.raises(DeviceAssertionError, match=r"(?s)program \(3, 0, 0\).*too large"):
        check[(1,)](x)


class Interface:
    """An array that tells nothing of its storage."""

    def __init__(self, tensor):
        data = tensor.data_ptr(), False
        self.__cuda_array_interface__ = {"shape": tuple(tensor.shape), "typestr": "<f4", "data": data, "version": 3}


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Interface], ids=["tensors", "interfaces"])
def test_views_of_one_allocation_run_the_variant_that_orders_them(on_gpu, wrap):
    @despina.jit
    def mirror(source, target, steps):
        at = tl.arange(0, 128)
        for step in range(steps):
            tl.store(target + step * 128 + at, tl.load(source + step * 128 + 127 - at) + 1)

    first, second = on_gpu(np.zeros(512, np.float32)), on_gpu(np.zeros(512, np.float32))
    for _ in range(3):
        compiled = mirror[(1,)](wrap(first[:128]), wrap(second[:128]), 3)
    assert not compiled.fallbacks
    views = wrap(first[:128]), wrap(first[128:256])
    mirror[(1,)](*views, 3)
    assert list(compiled.fallbacks) == [((0, 1, False),)]
    assert first[::128].tolist() == [0, 1, 2, 3]
    # A worker may compile a kernel whose Python function this process lacks, and leave its variants for later.
    compiled.fallbacks.clear()
    mirror.fn = mirror.__globals__ = mirror.used_global_vals = None
    first.zero_()
    pickle.loads(pickle.dumps(compiled))[(1,)](*views, 3)
    assert first[::128].tolist() == [0, 1, 2, 3]


def test_a_pickled_kernel_launches_without_its_python_function(tuned, on_gpu):
    kernel = tuned[1].fn
    source = despina.ASTSource(kernel, {"x": "*fp32", "count": "i32"}, {"BLOCK": 256})
    compiled = despina.compile(source, target="sm_90")
    kernel.fn = kernel.__globals__ = kernel.used_global_vals = None
    tensor = on_gpu(START.copy())
    pickle.loads(pickle.dumps(compiled))[(1,)](tensor, 200, 256)
    assert tensor.tolist() == (START + 1).tolist()


@pytest.mark.parametrize("target", [None, "sm_80"])
def test_the_demo_on_a_card(monkeypatch, capsys, target):
    matmul, attention = demo._matmul, demo._attention
    monkeypatch.setattr(demo, "_matmul", lambda large: matmul(False))
    monkeypatch.setattr(demo, "_attention", lambda large: attention(False))
    with despina.configure(target=target):
        assert demo.run_demo()
    assert f"Simulated GPU, {target or 'sm_90'}" in " ".join(capsys.readouterr().out.split())


def test_a_repeated_launch_notices_a_large_tensor(on_gpu):
    @despina.jit
    def first_of_each_row(x, out, stride):
        tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0) * stride))

    for stride in (16, 16, 16, 600_000_000, 600_000_000, 16):
        x, out = np.zeros((5, stride), np.int8), np.zeros(5, np.int8)
        x[:, 0] = range(5)
        first_of_each_row[(5,)](on_gpu(x), on_gpu(out), stride)
        assert out.tolist() == [0, 1, 2, 3, 4]
