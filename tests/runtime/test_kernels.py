"""The host API of jit functions and compiled kernels."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import despina
import despina.language as tl
from despina.core import settings
from despina.core.errors import TargetError
from despina.interp import DeviceAssertionError
from despina.runtime.arguments.signature import GPUTarget
from despina.runtime.errors import ArgumentError
from despina.runtime.gpu import assembler, cuda
from despina.runtime.hooks import hooks

needs_ptxas = pytest.mark.skipif(not assembler.candidates(settings.current()), reason="needs ptxas")


@pytest.fixture
def fill():
    @despina.jit(launch_metadata=lambda grid, metadata, arguments: {"bytes": 4 * arguments["BLOCK"] * grid[0]})
    def fill(out, value, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), value)

    return fill


def test_a_variant_is_compiled_once(fill):
    out = torch.zeros(8)
    first = fill[(1,)](out, 2.0, 4)
    assert fill[(2,)](out, 3.0, 4) is first is fill.warmup(out, 0.0, 4, grid=(1,))
    assert fill[(1,)](out, 2.0, 8) is not first and fill[(1,)](out, 2.0, 4, num_warps=2) is not first


def test_repr_names_each_variant(backend):
    def kernel(out, value, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), value)

    named = despina.jit(kernel, repr=lambda given: f"fill_{given.signature['value']}_{given.constants['BLOCK']}")
    out = torch.zeros(4, device=backend.device)
    assert despina.jit(kernel)[(1,)](out, 2, 4).name == "kernel"
    assert [named[(1,)](out, value, 4).name for value in (2, 3.0)] == ["fill_i32_4", "fill_fp32_4"]
    assert out.tolist() == [3] * 4


def test_errors_have_the_classes_that_callers_of_triton_catch(fill):
    with pytest.raises(OverflowError, match="`value`"):
        fill[(1,)](torch.zeros(4), 2**64, 4)
    with pytest.raises(AssertionError, match="power of 2"):
        fill[(1,)](torch.zeros(4), 2, 4, num_warps=3)


def test_preload_compiles_the_variant_that_a_hook_recorded(fill, backend, monkeypatch):
    @despina.jit
    def kernel(out, descriptor, nested, flag, SHAPE: tl.constexpr, DTYPE: tl.constexpr, CALLEE: tl.constexpr = None):
        tl.store(out, tl.sum(tl.full(SHAPE, nested[1][0], DTYPE)))

    recorded = []
    monkeypatch.setattr(hooks, "jit_cache_hook", lambda compile, **_: recorded.append(compile["specialization_data"]))
    out = torch.zeros(16, device=backend.device)
    arguments = out, despina.TensorDescriptor.from_tensor(out, [4]), (1, (tl.constexpr(2.5), 32)), True, [4], tl.float16
    compiled = kernel.warmup(*arguments, grid=(1,), num_warps=2)
    kernel.warmup(*arguments, fill, grid=(1,))
    kernel.device_caches.clear()
    with monkeypatch.context() as patch:
        if backend.device == "cpu":
            patch.setattr(cuda, "device_count", lambda: 0)
        preloaded = kernel.preload(recorded[0])
    assert preloaded.hash == compiled.hash and kernel[(1,)](*arguments, num_warps=2) is preloaded
    with pytest.raises(ArgumentError, match="cannot hold the constant"):
        kernel.preload(recorded[1])
    with pytest.raises(ArgumentError, match="and not for"):
        fill.preload(recorded[0])


def test_an_asynchronous_warmup_can_be_treated_as_a_future(fill):
    out = torch.zeros(4)
    with ThreadPoolExecutor(1) as executor, despina.AsyncCompileMode(executor):
        future = fill.warmup(out, 2.0, 4, grid=(1,))
    assert future.result() is fill[(1,)](out, 2.0, 4)


def test_warmup_runs_nothing_and_its_result_can_be_launched(fill, backend):
    out = torch.zeros(8, device=backend.device)
    compiled = fill.warmup(out, 2.0, 4, grid=(2,))
    assert not out.any()
    compiled[(2, 1, 1)](out, 5.0, 4)
    compiled[(1, 1, 1)](out, 6.0)
    assert out.tolist() == [6] * 4 + [5] * 4


def test_configure_selects_the_place_and_restores_it(fill):
    out = np.zeros(4, np.float32)
    with despina.configure(target="sm_90", disable=["tma", "wgmma"]):
        simulated = fill[(1,)](out, 1.0, 4)
    assert simulated.report.count("st.global") and not simulated.variant.target.has("tma")
    assert fill[(1,)](out, 1.0, 4).lowered is None
    with pytest.raises(TypeError, match="unknown setting tagret"):
        despina.configure(tagret="sm_90")


def test_compile_from_a_signature(fill):
    attrs = {(0,): [["tt.divisibility", 16]]}
    source = despina.ASTSource(fill, {"out": "*fp32", "value": "fp32", "BLOCK": "constexpr"}, {"BLOCK": 512}, attrs)
    compiled = despina.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 2, "waves_per_eu": 1})
    assert (compiled.metadata.num_warps, compiled.metadata.target.arch) == (2, 80)
    assert "st.global.v4" in compiled.asm["ptx"] and "store(" in compiled.asm["ttir"]
    out = torch.zeros(512)
    compiled[(1,)](out, 2.0, 512)
    assert out.eq(2).all()


def test_compile_names_what_is_wrong(fill):
    def compile_with(signature, target="sm_90"):
        despina.compile(despina.ASTSource(fill, signature, {"BLOCK": 4}), target)

    with pytest.raises(ArgumentError, match="`value` of `fill` needs a type"):
        compile_with({"out": "*fp32"})
    with pytest.raises(ArgumentError, match="the type 'f33', which is none"):
        compile_with({"out": "*fp32", "value": "f33"})
    with pytest.raises(TargetError, match="NVIDIA GPUs only"):
        compile_with({"out": "*fp32", "value": "fp32"}, GPUTarget("hip", "gfx942", 64))
    with pytest.raises(TargetError, match="SM75"):
        compile_with({"out": "*fp32", "value": "fp32"}, GPUTarget("cuda", 75, 32))


@needs_ptxas
def test_the_dump_folder_gets_ptx_cubin_and_log(fill, tmp_path):
    with despina.configure(target="sm_90", dump_dir=tmp_path):
        compiled = fill[(1,)](torch.zeros(4), 1.0, 4)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".cubin", ".ir", ".log", ".ptx", ".txt"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF") and compiled.n_regs > 0 and compiled.n_spills == 0


def test_a_kernel_survives_pickling_as_inductor_does_it(fill):
    out = torch.zeros(4)
    compiled = fill[(1,)](out, 1.0, 4)
    fill.fn = fill.__globals__ = fill.used_global_vals = fill.launch_metadata = None
    pickle.loads(pickle.dumps(compiled))[(1,)](out, 3.0, 4)
    assert out.eq(3).all()


def test_edited_source_is_compiled_again(fill):
    out = np.zeros(4, np.float32)
    fill[(1,)](out, 1.0, 4)
    fill._unsafe_update_src(fill.src.replace(", value)", ", -value)"))
    fill[(1,)](out, 1.0, 4)
    assert out.tolist() == [-1] * 4


def test_hooks(fill, monkeypatch):
    seen = []
    monkeypatch.setattr(hooks, "jit_post_compile_hook", lambda **details: seen.append(details["compile"]["constants"]))
    monkeypatch.setattr(hooks, "launch_enter_hook", lambda metadata: seen.append(metadata.get()["bytes"]))
    fill.add_pre_run_hook(lambda *args, **kwargs: seen.append(kwargs))
    for _ in range(2):
        fill[(2,)](torch.zeros(8), 1.0, BLOCK=4)
    assert seen == [{"BLOCK": 4}, {(2,): 4}, 32, {"BLOCK": 4}, 32]


def test_a_replaced_run_sees_every_launch(fill):
    fill.run = lambda *args, grid, warmup: (args, grid)
    assert fill[(3,)](1, 2) == ((1, 2), (3,))


@pytest.mark.parametrize("backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_several_blocks_for_a_program_are_emulated_with_a_notice(fill, backend):
    out = torch.zeros(8, device=backend.device)
    with pytest.warns(despina.DespinaWarning, match="num_ctas=2"):
        assert "emulated" in fill[(2,)](out, 1.0, 4, num_ctas=2).explain()
    assert out.eq(1).all()


@pytest.mark.parametrize("backend", ["interpreter", "sm_80", "sm_90"], indirect=True)
def test_assertions_count_only_when_debugging(backend):
    @despina.jit
    def check(x):
        tl.device_assert(tl.load(x + tl.program_id(0)) < 3, "too large")

    check[(4,)](np.arange(4))
    with pytest.raises(DeviceAssertionError, match=r"(?s)(?=.*too large).*\(3, 0, 0\)"):
        check[(4,)](np.arange(4), debug=True)


def test_a_kernel_from_a_notebook_cell(monkeypatch):
    import linecache

    cell = "@despina.jit\ndef kernel(out):\n    tl.store(out, despina.cdiv(despina.next_power_of_2(5), 3))\n"
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>"))
    scope, out = {"despina": despina, "tl": tl, "__name__": "__main__"}, np.zeros(1)
    exec(compile(cell, "<cell-1>", "exec"), scope)
    scope["kernel"][(1,)](out)
    assert out[0] == 3


def test_host_arithmetic():
    assert [despina.next_power_of_2(n) for n in (0, 1, 5, 8, np.int64(9), 2**40 + 1)] == [0, 1, 8, 8, 16, 2**41]
    assert despina.cdiv(7, 2) == 4 and type(despina.cdiv(8, tl.constexpr(2))) is int
