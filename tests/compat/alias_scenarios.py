"""Run by `test_alias.py` under `despina run`."""

import importlib
import importlib.metadata
import importlib.util
import os
import pathlib
import runpy
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import despina
from despina.compat.names import ASSEMBLED, SAME_MODULES


@pytest.mark.parametrize("name", [*ASSEMBLED, *SAME_MODULES])
def test_every_listed_module_imports(name):
    assert importlib.import_module(name).__name__ == SAME_MODULES.get(name, name)


@pytest.mark.parametrize("name", ["", ".core", ".math", ".standard", ".extra.libdevice", ".extra.cuda.libdevice"])
def test_the_language_is_the_very_module(name):
    module = importlib.import_module(f"triton.language{name}")
    assert module is importlib.import_module(f"despina.language{name}")
    assert module.__spec__.name.startswith("despina.")


@pytest.mark.parametrize(
    "name", ["triton.tools.experimental_descriptor", "triton.language.extra.tlx", "triton.profiler"]
)
def test_what_is_not_provided_is_not_taken_from_a_real_triton(name):
    with pytest.raises(ImportError):
        importlib.import_module(name)


def test_the_version_is_the_level_of_the_language():
    assert triton.__version__ == importlib.metadata.version("triton") == "3.8.0"


def test_a_module_made_from_its_spec_as_xformers_does(monkeypatch):
    monkeypatch.delitem(sys.modules, "triton.language.math", raising=False)
    spec = importlib.util.find_spec("triton.language.math")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.rsqrt is tl.rsqrt


def test_exactly_one_driver_is_active_as_vllm_demands():
    from triton.backends import backends
    from triton.runtime.driver import driver

    assert [name for name, backend in backends.items() if backend.driver.is_active()] == ["nvidia"]
    assert triton.runtime.driver is driver and isinstance(driver.active, backends["nvidia"].driver)
    assert driver.active.utils.get_device_properties(0)["max_shared_mem"] >= 99 * 1024


def test_gluon_imports_and_refuses_to_run():
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import mbarrier

    layout: gl.constexpr = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))

    @triton.autotune([triton.Config({})], key=[])
    @gluon.jit(do_not_specialize=["x"])
    def kernel(x: gl.tensor | None):
        mbarrier.init(layout)

    with pytest.raises(triton.CompilationError, match="`kernel` needs Gluon"):
        kernel[(1,)](None)


def test_another_vendors_library_imports_and_refuses_to_compile():
    from triton.language.extra.hip import libdevice

    @triton.jit
    def kernel():
        libdevice.round(1.0)

    with pytest.raises(triton.CompilationError, match="needs AMD's back end"):
        kernel[(1,)]()


def test_knobs_are_environment_variables():
    @triton.jit
    def kernel(x):
        tl.device_assert(tl.load(x) > 0, "not positive")

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.debug = True
        assert os.environ["TRITON_DEBUG"] == "1"
        with pytest.raises(triton.TritonError, match="not positive"):
            kernel[(1,)](np.zeros(1))
    kernel[(1,)](np.zeros(1))
    assert "TRITON_DEBUG" not in os.environ


def test_other_projects_keep_files_through_the_cache_manager():
    manager = triton.runtime.cache.get_cache_manager("ab" * 32)
    path = manager.put("text", "a.json")
    manager.put_group("all", {"a.json": path, "gone": path + "x"})
    assert manager.get_group("all") == {"a.json": path} and manager.get_file("b") is None


def test_four_bit_floats_round_to_even_and_pack():
    from triton.tools.mxfp import MXFP4Tensor, MXScaleTensor

    values = torch.tensor([[0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5.0, 100.0, torch.nan]])
    codes = MXFP4Tensor(values)
    assert codes.to(torch.float32).tolist() == [[0, 1, -1, 2, 2, -4, 4, 6, 6]]
    packed = codes.to_packed_tensor(dim=1)
    assert packed[0, 0] == 0x20 and torch.equal(codes.unpack_packed_tensor(packed, 1, values.shape), codes.data)
    assert MXScaleTensor(torch.tensor([1.0, 3.9, 0.0])).data.tolist() == [127, 128, 255]


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_a_ragged_descriptor_stays_inside_its_rows(target):
    from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged

    @triton.jit
    def kernel(rows, first, count):
        store_ragged(rows, first, count, [0, 0], load_ragged(rows, first + 1, count - 1, [0, 0]) + 100)

    x = torch.arange(16.0)[:, None].repeat(1, 8)
    with despina.configure(target=target):
        kernel[(1,)](create_ragged_descriptor(x, [8, 8]), 2, 3)
    assert x[:, 5].tolist() == [0, 1, 103, 104, 100, *range(5, 16)]


def test_what_helion_asks_before_it_tunes():
    from triton.backends.nvidia.compiler import min_dot_size
    from triton.testing import _summarize_statistics

    least = min_dot_size(triton.backends.compiler.GPUTarget("cuda", 90, 32))
    assert [least(dtype, dtype) for dtype in (tl.float8e4nv, tl.bfloat16, tl.float32)] == [
        (1, 1, 32),
        (1, 1, 16),
        (1, 1, 8),
    ]
    assert _summarize_statistics([3.0, 1.0, 8.0], None, "median") == 3
    assert _summarize_statistics([3.0, 1.0, 8.0], [0, 0.75], "mean") == [1, 5.5]


def test_the_scan_reports_only_names_that_triton_has_and_despina_lacks(tmp_path):
    scan = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "tools" / "host_api.py"))
    (release := tmp_path / "release" / "runtime").mkdir(parents=True)
    (release / "jit.py").write_text("def compute_cache_key(): ...\ndef novelty(): ...\n")
    (tmp_path / "user.py").write_text(
        "from triton.runtime import jit as j\nj.compute_cache_key, j.novelty.x, j.long_gone\nkernel.params"
    )
    names, attributes = scan["scan"]([tmp_path])
    missing = set(filter(None, map(scan["first_missing"], names)))
    assert list(filter(scan["Release"](release.parent).may_have, missing)) == ["triton.runtime.jit.novelty"]
    assert list(attributes) == ["params"]
