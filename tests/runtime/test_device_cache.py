"""The steps of a launch, taken one at a time as vLLM's warm-up and Helion's precompiler take them."""

import collections
import pickle

import pytest
import torch

import despina
import despina.language as tl
from despina.core.errors import TargetError
from despina.runtime.arguments.specialization import full_name, serialize_specialization_data
from despina.runtime.device_cache import compute_cache_key
from despina.runtime.gpu import cuda

Pair = collections.namedtuple("Pair", "scale shift")


@pytest.fixture
def kernel(backend, monkeypatch):
    if backend.device == "cpu":
        monkeypatch.setattr(cuda, "device_count", lambda: 0)

    @despina.jit
    def affine(out, rows, pair, count, BLOCK: tl.constexpr, num_warps: tl.constexpr = 2):
        at = tl.arange(0, BLOCK)
        tl.store(out + at, rows.load([0]) * pair.scale + pair.shift, at < count)

    return affine


@pytest.fixture
def arguments(backend):
    """The descriptor is shorter than its block, so the result shows what it is padded with."""
    rows = despina.TensorDescriptor(torch.ones(4, device=backend.device), [4], [1], [8], padding="nan")
    return torch.zeros(8, device=backend.device), rows, Pair(3.0, tl.constexpr(1)), 6


def key_of(kernel, *args, **kwargs):
    _, key_cache, _, _, binder = kernel.device_caches[0]
    return compute_cache_key(key_cache, *binder(*args, **kwargs)[1:])


def test_the_key_is_that_of_a_launch_and_tells_variants_apart(kernel, arguments):
    compiled = kernel[(1,)](*arguments, 8)
    out, rows, pair, _ = arguments
    kernels = kernel.device_caches[0][0]
    assert kernels[key_of(kernel, out, rows, pair, 7, BLOCK=8, debug=False, instrumentation_mode="")] is compiled
    assert kernel.device_caches[out.device][0] is kernels and len(kernel.device_caches) == 1
    zero_filled = despina.TensorDescriptor.from_tensor(rows.base, [8])
    others = [
        key_of(kernel, out[1:], rows, pair, 6, 8),
        key_of(kernel, out, zero_filled, pair, 6, 8),
        key_of(kernel, out, rows, Pair(3.0, 1), 6, 8),
        *(key_of(kernel, out, rows, pair, count, 8) for count in (1, 16, 2**40)),
        key_of(kernel, *arguments, 8, num_warps=4),
        key_of(kernel, *arguments, 8, num_stages=5),
    ]
    assert len({*others, *kernels}) == len(others) + 1


@pytest.mark.parametrize("how", ["compile", "_do_compile", "preload"])
def test_what_is_compiled_step_by_step_is_what_a_launch_runs(kernel, arguments, how):
    keywords = {"BLOCK": 8, "num_stages": 2}
    kernels, key_cache, target, backend, binder = kernel.device_caches[0]
    bound, specialization, given = binder(*arguments, **keywords)
    assert specialization[0] == ("*fp32", "D") and specialization[3:5] == [("i32", ""), ("constexpr", 8)]
    key = compute_cache_key(key_cache, specialization, given)
    options, signature, constants, attrs = kernel._pack_args(backend, keywords, bound, specialization, given)
    if how == "compile":
        source = kernel.ASTSource(kernel, signature, constants, attrs)
        compiled = kernels[key] = kernel.compile(source, target=target, options=vars(options))
    elif how == "_do_compile":
        compiled = kernel._do_compile(key, signature, 0, constants, options, attrs, True)
    else:
        data = serialize_specialization_data(full_name(kernel), signature, constants, attrs, options, key, target)
        compiled = kernel.preload(data)
    assert kernel[(1,)](*arguments, **keywords) is compiled
    expected = torch.tensor([4, 4, 4, 4, torch.nan, torch.nan, 0, 0])
    torch.testing.assert_close(arguments[0].cpu(), expected, equal_nan=True)
    assert pickle.loads(pickle.dumps(compiled.src.signature))["pair"]._fields == Pair._fields
    kernel.device_caches.clear()
    assert kernel.warmup(*arguments, grid=(1,), **keywords).hash == compiled.hash


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
def test_a_launch_cannot_be_patched_into_clusters(kernel, arguments):
    compiled = kernel.warmup(*arguments, 8, grid=(1,))
    warps, _, shared = compiled.packed_metadata = compiled.packed_metadata
    with pytest.raises(TargetError, match="without clusters"):
        compiled.packed_metadata = warps, 2, shared
