"""Triton's PTX for sm_100 and sm_120 is the evidence for the layouts of tensor memory and of block scales."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from despina import sim

from .harness import aligned, noise, relative_error, without
from .layouts import narrow_matrix, pack_nibbles, random_scales

triton = pytest.importorskip("triton")
tl = triton.language
gluon = pytest.importorskip("triton.experimental.gluon")
gl = pytest.importorskip("triton.experimental.gluon.language")
blackwell = pytest.importorskip("triton.experimental.gluon.language.nvidia.blackwell")


@triton.jit
def plain(A, B, C, K, sam, sak, sbk, sbn, M: tl.constexpr, N: tl.constexpr, BK: tl.constexpr):
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, BK)
    total = tl.zeros((M, N), C.dtype.element_ty)
    for k in range(0, K, BK):
        a = tl.load(A + rows * sam + (k + depth[None, :]) * sak)
        total = tl.dot(a, tl.load(B + (k + depth[:, None]) * sbk + columns * sbn), total, out_dtype=total.dtype)
    tl.store(C + rows * N + columns, total)


@pytest.mark.parametrize(
    ("capability", "dtype", "result", "shape", "orders", "warps", "form"),
    [
        (100, np.float16, np.float32, (64, 64, 32), "FC", 4, "16x32bx2"),
        (100, bfloat16, np.float32, (64, 16, 16), "CC", 4, "kind::f16"),
        (100, np.float16, np.float16, (128, 32, 64), "CF", 4, "pack::16b"),
        (100, np.float32, np.float32, (128, 32, 32), "CF", 8, "kind::tf32"),
        (100, float8_e4m3fn, np.float32, (128, 64, 64), "FC", 4, "kind::f8f6f4"),
        (100, float8_e5m2, np.float32, (64, 32, 128), "CF", 4, "kind::f8f6f4"),
        (120, float8_e4m3fn, np.float32, (64, 64, 64), "FC", 4, "mma.sync"),
    ],
)
def test_plain_matmul(triton_compile, capability, dtype, result, shape, orders, warps, form):
    m, n, k = *shape[:2], 3 * shape[2]
    generator, c = np.random.default_rng(0), aligned(np.zeros((m, n), result))
    a, b = (generator.integers(-3, 4, size).astype(dtype) for size in ((m, k), (k, n)))
    a, b = (aligned(each) if order == "C" else aligned(each.T).T for each, order in zip((a, b), orders))
    strides = [stride // each.itemsize for each in (a, b) for stride in each.strides]
    compiled = triton_compile(capability, plain, a, b, c, k, *strides, *shape, num_warps=warps)
    assert form in compiled.ptx
    compiled.run(1)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))


@triton.jit
def tile(X, step, ROWS: tl.constexpr, WIDTH: tl.constexpr, steps):
    return tl.load(X + tl.arange(0, ROWS)[:, None] * (steps * WIDTH) + step * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def scaled(A, SA, B, SB, C, steps, SHAPE: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr, RUN: tl.constexpr):
    M: tl.constexpr = SHAPE[0]
    N: tl.constexpr = SHAPE[1]
    BK: tl.constexpr = SHAPE[2]
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        a = tile(A, step, M, BK // 2 if LEFT == "e2m1" else BK, steps)
        b = tile(B, step, N, BK // 2 if RIGHT == "e2m1" else BK, steps)
        a_scales, b_scales = tile(SA, step, M, BK // RUN, steps), tile(SB, step, N, BK // RUN, steps)
        total = tl.dot_scaled(a, a_scales, LEFT, b.T, b_scales, RIGHT, total)
    tl.store(C + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :], total)


def scaled_operand(seed, shape, kind, run):
    """The stored elements, the stored scales, and the values that they stand for."""
    values, codes = narrow_matrix(seed, shape, kind)
    scales, scale_codes = random_scales(seed, (shape[0], shape[1] // run), "ue4m3" if run == 16 else "ue8m0")
    stored = pack_nibbles(codes) if kind == "e2m1" else codes.view(float8_e4m3fn if kind == "e4m3" else float8_e5m2)
    scale_codes = scale_codes.view(float8_e4m3fn) if run == 16 else scale_codes
    return aligned(stored), aligned(scale_codes), values * scales.repeat(run, axis=1)


@pytest.mark.parametrize(
    ("capability", "left", "right", "run", "shape", "form"),
    [
        (100, "e4m3", "e5m2", 32, (128, 256, 128), "kind::mxf8f6f4"),
        (100, "e4m3", "e2m1", 32, (128, 64, 128), "kind::mxf8f6f4"),
        (100, "e2m1", "e2m1", 32, (128, 128, 256), "kind::mxf4.block_scale.scale_vec::2X"),
        (100, "e2m1", "e2m1", 16, (128, 128, 128), "kind::mxf4nvf4.block_scale.scale_vec::4X"),
        (120, "e4m3", "e5m2", 32, (64, 32, 128), "kind::mxf8f6f4"),
        (120, "e2m1", "e2m1", 32, (64, 32, 128), "kind::mxf4nvf4.block_scale.scale_vec::2X"),
        (120, "e2m1", "e2m1", 16, (64, 32, 128), "kind::mxf4nvf4.block_scale.scale_vec::4X"),
    ],
)
def test_block_scaled_matmul(triton_compile, capability, left, right, run, shape, form):
    (m, n, depth), steps = shape, 3
    *a, exact_a = scaled_operand(0, (m, depth * steps), left, run)
    *b, exact_b = scaled_operand(1, (n, depth * steps), right, run)
    c = aligned(np.zeros((m, n), np.float32))
    compiled = triton_compile(capability, scaled, *a, *b, c, steps, shape, left, right, run)
    assert form in compiled.ptx
    compiled.run(1)
    assert relative_error(c, exact_a @ exact_b.T) < 1e-6


@triton.jit
def scaled_by_descriptors(A, SA, B, SB, C, steps, LEFT: tl.constexpr, RUN: tl.constexpr, SPECIALIZE: tl.constexpr):
    """Steps of 256 elements. Scales are stored in blocks of 128 rows by 4, as tensor memory holds them."""
    N: tl.constexpr = B.block_shape[0]
    COUNT: tl.constexpr = 256 // RUN
    total = tl.zeros((128, N), tl.float32)
    for step in tl.range(steps, warp_specialize=SPECIALIZE):
        a_scales = SA.load([0, 0, step * (COUNT // 4), 0, 0]).reshape(1, COUNT // 4, 32, 4, 4)
        b_scales = SB.load([0, 0, step * (COUNT // 4), 0, 0]).reshape(N // 128, COUNT // 4, 32, 4, 4)
        a_scales = a_scales.trans(0, 3, 2, 1, 4).reshape(128, COUNT)
        b_scales = b_scales.trans(0, 3, 2, 1, 4).reshape(N, COUNT)
        a, b = A.load([0, step * A.block_shape[1]]), B.load([0, step * 128])
        total = tl.dot_scaled(a, a_scales, LEFT, b.T, b_scales, "e2m1", total)
    tl.store(C + tl.arange(0, 128)[:, None] * N + tl.arange(0, N)[None, :], total)


@pytest.mark.parametrize(("n", "left", "run", "specialize"), [(256, "e2m1", 16, False), (128, "e4m3", 32, True)])
def test_scales_copied_from_shared_memory(triton_compile, n, left, run, specialize):
    steps, arguments, exact = 5, [], []
    for seed, (rows, kind) in enumerate([(128, left), (n, "e2m1")]):
        stored, scales, values = scaled_operand(seed, (rows, 256 * steps), kind, run)
        blocks = scales.reshape(rows // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).reshape(1, rows // 128, -1, 2, 256)
        arguments += [
            (stored, (rows, stored.shape[1] // steps)),
            (aligned(blocks), (1, rows // 128, 64 // run, 2, 256)),
        ]
        exact.append(values)
    c = aligned(np.zeros((128, n), np.float32))
    compiled = triton_compile(100, scaled_by_descriptors, *arguments, c, steps, left, run, specialize)
    report = compiled.run(1)
    assert relative_error(c, exact[0] @ exact[1].T) < 1e-6
    assert report.count("tcgen05.cp") > 0
    assert n <= report.highest_tensor_column < report.tensor_columns_allocated
    with pytest.raises(sim.UninitializedRead, match="tensor-memory"):
        compiled.run(1, without(compiled.ptx, r"tcgen05\.cp", 0))


@triton.jit
def attend(Q, K, V, OUT, length):
    queries, peak, mass = Q.load([0, 0]), tl.full((128,), -1e30, tl.float32), tl.zeros((128,), tl.float32)
    total = tl.zeros((128, 64), tl.float32)
    for first in tl.range(0, length, 64, warp_specialize=True):
        scores = tl.dot(queries, K.load([first, 0]).T)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
        total = tl.dot(weights.to(tl.float16), V.load([first, 0]), total * decay[:, None])
    OUT.store([0, 0], (total / mass[:, None]).to(tl.float16))


def test_warp_specialized_attention(triton_compile):
    q, k, v, out = (noise(seed, (rows, 64), np.float16) for seed, rows in enumerate((128, 384, 384, 128)))
    compiled = triton_compile(100, attend, (q, (128, 64)), (k, (64, 64)), (v, (64, 64)), (out, (128, 64)), 384)
    assert compiled.run(1).count("brx") > 0
    weights = np.exp2(q.astype(np.float64) @ k.astype(np.float64).T)
    assert relative_error(out, weights / weights.sum(axis=1, keepdims=True) @ v.astype(np.float64)) < 3e-3


@triton.jit
def move_rows(X, Y, sources, targets):
    rows = tl.arange(0, 32)
    Y.scatter(X.gather(tl.load(sources + rows), 64), tl.load(targets + rows), 0)


def test_gather_and_scatter(triton_compile):
    x, y = noise(0, (40, 128), bfloat16), aligned(np.zeros((40, 64), bfloat16))
    sources, targets = (aligned(np.random.default_rng(seed).permutation(40)[:32].astype(np.int32)) for seed in (0, 1))
    triton_compile(100, move_rows, (x, (1, 64)), (y, (1, 64)), sources, targets).run(1)
    np.testing.assert_array_equal(y[targets], x[sources, 64:])


@gluon.jit
def places(LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))
    return rows[:, None] * 32 + columns[None, :]


@gluon.jit
def through_tensor_memory(X, Y, SHAPE: gl.constexpr):
    """Stores in one shape and loads in the plainest, so that a wrong layout does not undo itself."""
    LAYOUT: gl.constexpr = blackwell.TensorMemoryLayout((128, 32), 1)
    STORED: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (128, 32), LAYOUT, 4, SHAPE)
    LOADED: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (128, 32), LAYOUT, 4, "32x32b")
    memory = blackwell.allocate_tensor_memory(gl.float32, (128, 32), LAYOUT, gl.load(X + places(STORED)))
    gl.store(Y + places(LOADED), memory.load(LOADED))


@pytest.mark.parametrize("shape", ["16x64b", "16x128b", "16x256b"])
def test_shapes_of_tensor_memory_stores(triton_compile, shape):
    x, y = noise(0, (128, 32), np.float32), aligned(np.zeros((128, 32), np.float32))
    report = triton_compile(100, through_tensor_memory, x, y, shape).run(1)
    assert report.count(f"tcgen05.st.sync.aligned.{shape}") > 0
    np.testing.assert_array_equal(y, x)
