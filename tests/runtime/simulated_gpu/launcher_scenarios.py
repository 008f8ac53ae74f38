"""The launcher and the assembler, on PTX that is written out here, so that nothing depends on the compiler."""

import struct
import threading
import warnings

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.compiler.lowered import LoweredKernel, Note, TensorMap
from despina.core.errors import TargetError
from despina.interp import DeviceAssertionError
from despina.runtime import compiled
from despina.runtime.backends import ptx as ptx_backend
from despina.runtime.errors import ArgumentError, AssemblerError, GlobalChangedError
from despina.runtime.gpu import assembler, cuda
from despina.runtime.hooks import hooks

LIMIT = tl.constexpr(4)


@pytest.fixture(autouse=True)
def lowering(monkeypatch):
    """Replaces the compiler with one that only declares parameters. Tests add fields of `LoweredKernel` to it."""
    fields = {}

    def lower(variant, settings, function):
        chosen = dict(fields) if variant.options.compile.guarded else {}
        name = "fast" if variant.options.compile.guarded else "fallback"
        name = "second" if variant.options.compile.spilled else name
        types = filter(None, compiled.slot_types(variant.arguments))
        declared = [f".param .b{8 * dtype.bytes} p{index}" for index, dtype in enumerate(types)]
        declared += [f".param .align 64 .b8 map{index}[128]" for index in range(len(chosen.get("tensor_maps", ())))]
        declared += [".param .b64 record"] * bool(chosen.get("assertions"))
        ptx = f".version 8.0\n.target {variant.target.arch}\n.address_size 64\n"
        ptx += f".visible .entry {name}({', '.join(declared)})\n{{\n{chosen.pop('body', '')}\nret;\n}}\n"
        return LoweredKernel(name, ptx, **{"threads": 128, "shared_bytes": 0, **chosen})

    monkeypatch.setattr(ptx_backend, "lower_variant", lower)
    return fields


@pytest.fixture
def kernel():
    @despina.jit
    def kernel(x, n, BLOCK: tl.constexpr = 8):
        tl.static_assert(LIMIT > 0)

    return kernel


@pytest.fixture
def x():
    return despina.DeviceArray((64, 64), "float16")


def numbers(launch):
    return [int.from_bytes(value, "little") for value in launch.parameters]


def test_every_kind_of_parameter_arrives(driver, x):
    @despina.jit
    def kernel(
        flag, small: tl.int8, x, half: tl.float16, wide, brain: tl.bfloat16, one, real, none, pair, d: tl.float64
    ):
        pass

    for _ in range(3):
        kernel[(2, 3)](True, -2, x, 1.5, 2**40, -2.0, 1, 1e300, None, (x, 7), 0.1)
    address = struct.pack("<Q", x.data_ptr())
    expected = [b"\1", b"\xfe", address, struct.pack("<e", 1.5), struct.pack("<q", 2**40), b"\0\xc0"]
    expected += [struct.pack("<f", float("inf")), address, struct.pack("<i", 7), struct.pack("<d", 0.1)]
    assert [(launch.grid, launch.parameters) for launch in driver.launches] == [((2, 3, 1), expected)] * 3


def test_a_repeated_launch_makes_one_call_and_reads_no_setting(driver, kernel, on_gpu, monkeypatch):
    x = on_gpu(np.zeros(8, np.float32))
    for _ in range(2):
        kernel[(1,)](x, 32, num_warps=2)
    driver.calls.clear()
    monkeypatch.setattr("despina.core.settings.current", None)
    kernel[lambda meta: (meta["n"] // meta["BLOCK"],)](x, 48, num_warps=2)
    assert driver.calls == ["cuLaunchKernelEx"]
    assert driver.launches[-1].grid == (6, 1, 1) and numbers(driver.launches[-1]) == [x.data_ptr(), 48]


def test_the_fast_path_chooses_as_the_general_one_does(driver, kernel, on_gpu):
    floats, integers = on_gpu(np.zeros(8, np.float32)), on_gpu(np.zeros(8, np.int32))
    counts = [0, 1, 2, 16, -1, -16, 2**30, 2**30 + 1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63, True, 1.0, None]
    calls = [(x, n, 8) for x in (floats, floats[1:], integers) for n in counts]
    calls += [(floats, 2, block) for block in (1, True, 1.0, 0.0, -0.0, "a", tl.int8, (1,), (True,), tl.constexpr(2))]
    expected = [kernel.warmup(*call, grid=(1,)) for call in calls]
    assert len(set(expected[-10:])) == 10
    for _ in range(3):
        assert [kernel[(1,)](*call) for call in calls] == expected


def test_the_current_stream_and_device_are_used(driver, kernel, on_gpu, framework):
    tensors = [on_gpu(np.zeros(8, np.float32), device) for device in (0, 1)]
    wanted = [(0, 0), (0, 0), (0, 77), (1, 88), (1, 88), (0, 99), (1, 0)]
    for framework.device, framework.stream in wanted:
        kernel[(1,)](tensors[framework.device], 2)
    assert [(launch.device, launch.stream) for launch in driver.launches] == wanted
    with pytest.raises(ArgumentError, match=r"current device, which is cuda:1, but `x` is on cuda:0"):
        kernel[(1,)](tensors[0], 2)


def test_mixed_devices_are_refused_even_after_a_good_launch(kernel, on_gpu):
    import torch

    x = on_gpu(np.zeros(8, np.float32))
    for _ in range(3):
        kernel[(1,)](x, x)
    with pytest.raises(ArgumentError, match=r"`n` is on cpu and `x` is on cuda:0"):
        kernel[(1,)](x, torch.zeros(8))


def test_an_old_card_and_an_impossible_target_are_refused(kernel, on_gpu, framework, x):
    with despina.configure(target="sm_120"), pytest.raises(TargetError, match="cannot run code for sm_120"):
        kernel[(1,)](x, 2)
    with despina.configure(target="sm_80"):
        assert ".target sm_80" in kernel[(1,)](x, 2).asm["ptx"]
    assert ".target sm_90a" in kernel[(1,)](x, 2).asm["ptx"]
    framework.device = 2
    with pytest.raises(TargetError, match="is an SM75 GPU"):
        kernel[(1,)](on_gpu(np.zeros(8, np.float32), 2), 2)


def test_threads_keep_their_own_arguments(driver, kernel, x):
    def launch_many(thread):
        for step in range(100):
            kernel[(thread + 1, step + 1)](x, 16 * (1000 * thread + step))

    driver.executes = False
    threads = [threading.Thread(target=launch_many, args=(thread,)) for thread in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(driver.launches) == 400
    assert all(numbers(each)[1] == 16 * (1000 * each.grid[0] + each.grid[1] - 1001) for each in driver.launches)


def test_grids(driver, kernel, x):
    for _ in range(3):
        kernel[(0, 5)](x, 2)
    assert not driver.launches
    kernel[[np.int64(3)]](x, 2)
    assert driver.launches[0].grid == (3, 1, 1)
    for grid, message in [((1, 70000), "limits"), ((-1,), "limits"), ((2**32,), "limits"), ((1.0,), "integers")]:
        with pytest.raises(ArgumentError, match=message):
            kernel[grid](x, 2)
    for grid in (4, ()):
        with pytest.raises(ArgumentError, match="one to three integers"):
            kernel[grid](x, 2)


def test_launch_attributes_and_shared_memory(driver, kernel, lowering, x):
    lowering["shared_bytes"] = 100_000
    kernel[(1,)](x, 2, launch_cooperative_grid=True)
    kernel[(1,)](x, 2, launch_pdl=True)
    kernel[(1,)](x, 2, launch_pdl=True, launch_cooperative_grid=True)
    with despina.configure(disable="pdl"):
        kernel[(1,)](x, 2, launch_pdl=True)
    names = cuda.bindings().CUlaunchAttributeID
    dependent = {int(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION): 1}
    cooperative = {int(names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE): 1}
    assert [launch.attributes for launch in driver.launches] == [cooperative, dependent, dependent | cooperative, {}]


@pytest.mark.parametrize(("version", "attributes"), [(12020, [0, 1]), (12030, [1, 1])])
def test_a_driver_that_cannot_capture_dependent_launches_gets_them_only_on_request(
    driver, kernel, x, monkeypatch, version, attributes
):
    monkeypatch.setattr(cuda, "driver_version", lambda: version)
    kernel[(1,)](x, 2)
    kernel[(1,)](x, 2, launch_pdl=True)
    assert [len(launch.attributes) for launch in driver.launches] == attributes


def test_tensor_maps_are_remembered_and_a_failed_guard_falls_back(driver, kernel, lowering, x):
    from despina import sim

    lowering.update(tensor_maps=(TensorMap("p0", ("64", "p1"), ("128",), (64, 8), 2, 128),), guard="p1 > 0")
    for rows in (32, 32, 32, 48, -16, -16, 32):
        kernel[(1,)](x, rows)
    assert [launch.name for launch in driver.launches] == ["fast"] * 4 + ["fallback"] * 2 + ["fast"]
    assert driver.calls.count("cuTensorMapEncodeTiled") == 2
    assert driver.launches[3].parameters[2] == sim.encode_tensor_map(x.data_ptr(), 2, (64, 48), (128,), (64, 8), 128)


def test_a_floating_map_loses_the_bit_that_faults_on_blackwell(driver, kernel, lowering, x):
    from despina import sim

    lowering.update(tensor_maps=(TensorMap("p0", ("64", str(2**29)), ("16",), (64, 1), 2, 128),))
    kernel[(1,)](x, 32)
    from_driver = sim.encode_tensor_map(x.data_ptr(), 2, (64, 2**29), (16,), (64, 1), 128)
    launched = driver.launches[0].parameters[2]
    assert int.from_bytes(from_driver, "little") - int.from_bytes(launched, "little") == 1 << 85


def test_descriptors_follow_their_tensor_and_their_block_shape(driver, kernel, on_gpu):
    tensor = on_gpu(np.zeros((24, 32), np.float32))
    descriptor = despina.TensorDescriptor.from_tensor(tensor, [8, 8])
    first = [kernel[(1,)](descriptor, 2) for _ in range(3)]
    assert numbers(driver.launches[-1]) == [tensor.data_ptr(), 24, 32, 32, 2]
    descriptor.block_shape = [8, 16]
    assert kernel[(1,)](descriptor, 2) not in first


def test_a_first_launch_during_capture(driver, kernel, lowering, x, monkeypatch):
    monkeypatch.setattr("despina.runtime.gpu.assertions._free_addresses", [])
    lowering["assertions"] = ("never",)
    driver.capturing = True
    kernel[(1,)](x, 2)
    assert len(driver.launches) == 1 and driver.thread.capture_mode == 0


def test_a_failed_assertion_is_reported(kernel, lowering, x):
    store = ".reg .b64 a; .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; ld.param.b64 a, [record];"
    lowering.update(assertions=("first", "second"), body=store + "@p st.global.v4.b32 [a], {2, 5, 0, 0}; @p trap;")
    kernel[(1,)](x, 2)
    with pytest.raises(DeviceAssertionError, match=r"program \(5, 0, 0\): second"):
        despina.synchronize()


def test_the_cuda_array_interface_and_its_stream(driver, kernel, x, framework):
    class Foreign:
        def __init__(self):
            self.__cuda_array_interface__ = {
                "data": (x.data_ptr(), False),
                "shape": (8,),
                "typestr": "<f2",
                "stream": 5,
            }

    for _ in range(3):
        assert kernel[(1,)](Foreign(), 2).src.signature["x"] == "*fp16"
    assert [launch.stream for launch in driver.launches] == [5] * 3
    framework.stream = 9
    kernel[(1,)](Foreign(), 2)
    assert [call for call in driver.calls if "waits" in call] == ["9 waits for 5", "5 waits for 9"]


def test_a_compiled_kernel_launches_directly(driver, kernel, on_gpu):
    x = on_gpu(np.zeros(8, np.float32))
    handle = kernel.warmup(x, 2, grid=(1,))
    handle[(2, 1, 1)](x, 3, 8)
    handle[(2, 1, 1)](x, 4)
    handle.run(2, 1, 1, 55, handle.function, handle.packed_metadata, None, None, None, x, 5, 8)
    assert [(numbers(launch)[1], launch.stream) for launch in driver.launches] == [(3, 0), (4, 0), (5, 55)]
    assert (handle.n_regs, handle.n_spills) == (40, 2)


def test_hooks_and_globals_are_noticed_after_the_fast_path_is_filled(kernel, x, monkeypatch):
    seen = []
    for _ in range(3):
        kernel[(1,)](x, 2)
    with monkeypatch.context() as patch:
        patch.setattr(hooks, "launch_enter_hook", lambda metadata: seen.append(metadata.get()["name"]))
        for _ in range(3):
            kernel[(1,)](x, 2)
    for _ in range(3):
        kernel[(1,)](x, 2)
    assert seen == ["fast"] * 3
    monkeypatch.setitem(globals(), "LIMIT", tl.constexpr(5))
    with pytest.raises(GlobalChangedError, match="LIMIT has changed"):
        kernel[(1,)](x, 2)


@pytest.mark.parametrize(("second", "chosen"), [(0, "second"), (900, "fast")])
def test_a_kernel_that_the_drivers_jit_spills_gives_way_to_one_that_spills_much_less(driver, kernel, x, second, chosen):
    driver.local_bytes = {"fast": 1000, "second": second}.get
    with despina.configure(ptxas="none"):
        launched = kernel[(1,)](x, 2)
    assert launched.lowered.name == chosen and 4 * launched.n_spills == driver.local_bytes(chosen)


def test_the_drivers_jit_keeps_its_log_and_reports_lost_performance(driver, kernel, x):
    driver.jit_log = "ptxas info    : (C7510) Potential Performance Loss: wgmma is serialized"
    with despina.configure(ptxas="none"), pytest.warns(despina.DespinaWarning, match="C7510"):
        assert kernel[(1,)](x, 2).assembly == ("driver", driver.jit_log, b"", (40, 8))


@pytest.mark.parametrize("ptxas", ["", "none"])
def test_refused_ptx_is_quoted(kernel, lowering, x, ptxas):
    lowering["body"] = "frobnicate.b32;"
    with despina.configure(ptxas=ptxas), pytest.raises(AssemblerError, match=r"6: frobnicate\.b32"):
        kernel[(1,)](x, 2)


def test_a_ptxas_that_is_newer_than_the_driver_is_passed_over(driver, kernel, x, monkeypatch, tmp_path):
    monkeypatch.setattr(assembler, "release_of", lambda program: (14, 0))
    with despina.configure(cache_dir=tmp_path):
        assert kernel[(1,)](x, 2).assembly.assembler == "driver"


def test_fitting_warns_once(kernel, lowering, x):
    lowering["notes"] = (Note("fitted", "num_stages 4 became 2"), Note("chosen", "something else"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            kernel[(1,)](x, 2)
    assert [(item.filename, "4 became 2" in str(item.message)) for item in caught] == [(__file__, True)]
