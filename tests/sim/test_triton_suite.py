"""The PTX that Triton emits for the suite gives right answers, and is refused once it lacks what it needs."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from despina import sim

from .harness import aligned, noise, relative_error, without

pytest.importorskip("triton")

_SPEC = importlib.util.spec_from_file_location(
    "suite", Path(__file__).parents[2] / "src/despina/bench/suite/kernels.py"
)
kernels = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(kernels)

every_family = pytest.mark.parametrize("capability", [80, 90, 100, 120])
ROWS, WIDTH = 5, 300
X, Y = noise(0, (ROWS, WIDTH), bfloat16), noise(1, (ROWS, WIDTH), bfloat16)
EXACT_X, EXACT_Y = X.astype(np.float64), Y.astype(np.float64)


def blank(shape, dtype=bfloat16):
    return aligned(np.full(shape, np.nan, dtype))


@every_family
def test_add(triton_compile, capability):
    out = blank(X.shape)
    triton_compile(capability, kernels.add, X, Y, out, X.size, 1024).run(2)
    np.testing.assert_array_equal(out, X + Y)


@every_family
def test_softmax(triton_compile, capability):
    out, weights = blank(X.shape), np.exp(EXACT_X)
    triton_compile(capability, kernels.softmax, X, out, WIDTH, WIDTH, 512).run(ROWS)
    assert relative_error(out, weights / weights.sum(axis=1, keepdims=True)) < 3e-3


@every_family
def test_rms_norm(triton_compile, capability):
    out = blank(X.shape)
    triton_compile(capability, kernels.rms_norm, X, Y, out, WIDTH, WIDTH, 1e-5, 512).run(ROWS)
    assert relative_error(out, EXACT_X / np.sqrt((EXACT_X**2).mean(axis=1, keepdims=True) + 1e-5) * EXACT_Y[0]) < 3e-3


@every_family
@pytest.mark.parametrize("shape", [(5, 300), (80, 144)])
def test_transpose(triton_compile, capability, shape):
    x, out = noise(2, shape, bfloat16), blank(shape[::-1])
    triton_compile(capability, kernels.transpose, x, out, *shape, 64).run([-(-size // 64) for size in shape])
    np.testing.assert_array_equal(out, x.T)


@every_family
def test_running_sum(triton_compile, capability):
    x, out = noise(3, (ROWS, 512), np.float32), blank((ROWS, 512), np.float32)
    triton_compile(capability, kernels.running_sum, x, out, 512).run(ROWS)
    assert relative_error(out, x.astype(np.float64).cumsum(axis=1)) < 1e-6


def matmul(triton_compile, capability, dtype=bfloat16):
    """Returns the compiled kernel, its grid, its output and what that should be."""
    m, n, k = 136, 272, 208
    a, c = noise(4, (m, k), dtype), blank((m, n))
    b = noise(5, (k, n), dtype) if dtype == bfloat16 else noise(5, (n, k), dtype).T
    strides = [stride // array.itemsize for array in (a, b, c) for stride in array.strides]
    compiled = triton_compile(capability, kernels.matmul, a, b, c, m, n, k, *strides, 128, 256, 64, num_warps=8)
    return compiled, 4, c, a.astype(np.float64) @ b.astype(np.float64)


def attention(triton_compile, capability, dim=128, causal=True):
    heads, length = 2, 256
    q, k, v = (noise(seed, (heads, length, dim), bfloat16) for seed in range(3))
    out, scale = blank(q.shape), 1.442695 * dim**-0.5
    arguments = (q, k, v, out, length, scale, dim, 128, 64, causal)
    compiled = triton_compile(capability, kernels.attention, *arguments, num_warps=8)
    weights = np.exp(q.astype(np.float64) @ k.astype(np.float64).transpose(0, 2, 1) * dim**-0.5)
    weights = np.tril(weights) if causal else weights
    return compiled, (2, heads), out, weights / weights.sum(axis=2, keepdims=True) @ v.astype(np.float64)


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(80, bfloat16), (90, bfloat16), (90, float8_e4m3fn), (100, bfloat16), (120, float8_e4m3fn)],
)
def test_matmul(triton_compile, capability, dtype):
    compiled, grid, out, expected = matmul(triton_compile, capability, dtype)
    report = compiled.run(grid)
    assert relative_error(out, expected) < 3e-3
    assert report.count({90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(capability, "mma")) > 0
    assert report.highest_shared_byte == compiled.shared - 1
    assert report.highest_tensor_column == (255 if capability == 100 else -1)


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_matmul_by_descriptors(triton_compile, capability):
    m, n, k = 136, 272, 208
    a, b, c = noise(4, (m, k), bfloat16), noise(5, (n, k), bfloat16), blank((m, n))
    descriptors = (a, (128, 64)), (b, (256, 64)), (c, (128, 256))
    report = triton_compile(
        capability, kernels.matmul_descriptors, *descriptors, m, n, k, 128, 256, 64, num_warps=8
    ).run(2)
    assert relative_error(c, a.astype(np.float64) @ b.astype(np.float64).T) < 3e-3
    assert report.count("cp.async.bulk.tensor") > 0


@every_family
@pytest.mark.parametrize(("dim", "causal"), [(128, True), (64, False)])
def test_attention(triton_compile, capability, dim, causal):
    compiled, grid, out, expected = attention(triton_compile, capability, dim, causal)
    compiled.run(grid)
    assert relative_error(out, expected) < 4e-3


@pytest.mark.parametrize(
    ("case", "capability", "pattern", "occurrence", "objection"),
    [
        (matmul, 80, r"cp\.async\.wait_group", 0, sim.MissingWait),
        (matmul, 80, r"cp\.async\.commit_group", None, sim.MissingWait),
        (matmul, 80, r"bar\.sync", 1, sim.RaceError),
        (matmul, 80, r"bar\.sync", -1, sim.RaceError),
        (matmul, 80, r"bar\.sync", -2, sim.RaceError),
        (matmul, 90, r"cp\.async\.wait_group", 0, sim.MissingWait),
        (matmul, 90, r"bar\.sync", 1, sim.RaceError),
        (matmul, 90, r"bar\.sync", 2, sim.RaceError),
        (matmul, 90, r"wgmma\.fence", 0, sim.MissingFence),
        (matmul, 90, r"wgmma\.wait_group", 0, sim.MissingWait),
        (matmul, 90, r"wgmma\.wait_group", 1, sim.MissingWait),
        (attention, 90, r"fence\.proxy\.async", None, sim.MissingFence),
        (attention, 90, r"wgmma\.fence", 1, sim.MissingFence),
        (attention, 90, r"wgmma\.wait_group", 0, sim.MissingWait),
        (matmul, 100, r"tcgen05\.wait::st", 0, sim.MissingWait),
        (matmul, 100, r"tcgen05\.wait::ld", None, sim.MissingWait),
        (matmul, 100, r"tcgen05\.commit", 0, sim.Deadlock),
        (matmul, 100, r"mbarrier\.try_wait|bra\.uni waitLoop", None, sim.MissingWait),
        (matmul, 100, r"cp\.async\.wait_group", 0, sim.MissingWait),
        (matmul, 100, r"bar\.sync", 0, sim.RaceError),
        (matmul, 100, r"tcgen05\.dealloc", 0, sim.UndefinedBehavior),
        (attention, 100, r"fence\.proxy\.async", None, sim.MissingFence),
        (attention, 100, r"tcgen05\.wait::st", -1, sim.MissingWait),
    ],
)
def test_objects_to_a_deletion(triton_compile, case, capability, pattern, occurrence, objection):
    compiled, grid, _, _ = case(triton_compile, capability)
    with pytest.raises(objection):
        compiled.run(grid, without(compiled.ptx, pattern, occurrence))


def test_an_objection_names_the_kernel_line(triton_compile):
    compiled = triton_compile(90, kernels.rms_norm, X, Y, blank(X.shape), WIDTH, WIDTH, 1e-5, 512)
    with pytest.raises(sim.BadAddress, match=r'kernels\.py", line \d+: row = tl\.load'):
        compiled.run(ROWS + 100_000)
