"""Dot loops of the kinds that real kernels have: right results, and the schedule that each should get."""

import re
from unittest import mock

import pytest
import torch

import despina
import despina.language as tl
from despina.core.overlap import Separation
from despina.runtime.compiled import CompiledKernel

compiled_backends = pytest.mark.parametrize(
    "backend", ["sm_80", "sm_90", "sm_120", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def integers(*shape, device, dtype=torch.float16, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randint(-3, 4, shape, generator=generator).to(dtype).to(device)


def uses(kernel, *instructions):
    return [instruction in kernel.lowered.ptx for instruction in instructions]


def has(kernel, capability):
    return kernel.variant.target.has(capability)


@despina.jit
def matmul(A, B, C, ROWS, M, N, K, sam, sak, sbk, sbn, EDGE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, 32)
    a_rows, b_columns, a_mask, b_mask = rows, columns, rows[:, None] < M, columns[None, :] < N
    if EDGE == "wrap":
        a_rows, b_columns, a_mask, b_mask = rows % M, columns % N, True, True
    elif EDGE == "where":
        a_rows, a_mask = tl.where(rows < M, rows, 0), True
    elif EDGE == "clamp":
        a_rows, a_mask = tl.minimum(rows, M - 1), True
    elif EDGE == "gather":
        a_rows = tl.load(ROWS + rows, mask=rows < M, other=0)
    elif EDGE == "loaded bound":
        a_mask = rows[:, None] < tl.load(ROWS + M)
    elif EDGE == "lower bound":
        a_mask = a_mask & (rows[:, None] >= 5)
    a_at = A + a_rows[:, None] * sam + depth[None, :] * sak
    b_at = B + depth[:, None] * sbk + b_columns[None, :] * sbn
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, 32)):
        a = tl.load(a_at, mask=(depth[None, :] < K - step * 32) & a_mask, other=0.0)
        b = tl.load(b_at, mask=(depth[:, None] < K - step * 32) & b_mask, other=0.0)
        total += tl.dot(a, b)
        a_at += 32 * sak
        b_at += 32 * sbk
    tl.store(C + rows[:, None] * N + columns[None, :], total, mask=(rows[:, None] < M) & (columns[None, :] < N))


def multiply(a, b, edge="mask", rows=None, tile=(64, 64), out=None, **options):
    (m, k), n = a.shape, b.shape[1]
    out = torch.full((m, n), float("nan"), device=a.device) if out is None else out
    grid = despina.cdiv(m, tile[0]), despina.cdiv(n, tile[1])
    return out, matmul[grid](a, b, out, rows, m, n, k, *a.stride(), *b.stride(), edge, *tile, **options)


@compiled_backends
@pytest.mark.parametrize(
    ("edge", "tma", "copies"),
    [
        ("mask", True, False),
        ("loaded bound", True, False),
        ("wrap", True, True),
        ("where", True, True),
        ("clamp", True, True),
        ("lower bound", True, True),
        ("gather", True, True),
    ],
)
def test_each_way_to_handle_edges_is_pipelined(backend, edge, tma, copies):
    a, b = integers(150, 112, device=backend.device), integers(112, 80, device=backend.device)
    order = torch.randperm(150, generator=torch.Generator().manual_seed(0))
    rows = torch.cat([order, torch.tensor([70])]).int().to(backend.device)
    out, kernel = multiply(a, b, edge, rows)
    want = (a.double().cpu()[order] if edge == "gather" else a.double().cpu()) @ b.double().cpu()
    want[70 if edge == "loaded bound" else 150 :] = 0
    want[: 5 * (edge == "lower bound")] = 0
    assert torch.equal(out.double().cpu(), want)
    expected = [has(kernel, "wgmma"), tma, copies] if has(kernel, "tma") else [False, False, True]
    assert uses(kernel, "wgmma.mma_async", "cp.async.bulk.tensor", "cp.async.cg") == expected


@compiled_backends
@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("depth", [0, 16, 64, 176])
def test_loops_may_be_shorter_than_their_rings(backend, stages, depth):
    a, b = integers(128, 176, device=backend.device)[:, :depth], integers(176, 64, device=backend.device)[:depth]
    out, _ = multiply(a, b, tile=(128, 64), num_stages=stages, num_warps=8)
    assert torch.equal(out.double(), a.double() @ b.double())


@compiled_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_operands_may_lie_either_way_round(backend, dtype, flip_a, flip_b):
    a, b = (integers(80, 80, device=backend.device, dtype=dtype, seed=seed) for seed in (1, 2))
    a, b = a.T if flip_a else a, b.T if flip_b else b
    out, _ = multiply(a, b)
    assert torch.equal(out.double(), a.double() @ b.double())


@compiled_backends
def test_masked_memory_is_never_multiplied(backend):
    a, b = (torch.full((96, 96), float("nan"), dtype=torch.float16, device=backend.device) for _ in range(2))
    a[:70, :48], b[:48, :80] = integers(70, 48, device=backend.device), integers(48, 80, device=backend.device)
    out, _ = multiply(a[:70, :48], b[:48, :80])
    assert torch.equal(out.double(), a[:70, :48].double() @ b[:48, :80].double())


@compiled_backends
@pytest.mark.parametrize("stride", [0, -256])
def test_tma_takes_a_stride_of_zero_and_a_negative_one_runs_the_unguarded_variant(backend, stride):
    a, b = integers(64, 256, device=backend.device), integers(256, 64, device=backend.device)
    out = torch.empty(64, 64, device=backend.device)
    with mock.patch.object(CompiledKernel, "fallback", autospec=True, side_effect=CompiledKernel.fallback) as fallback:
        kernel = matmul[1, 1](a[63], b, out, None, 64, 64, 256, stride, 1, 64, 1, "mask", 64, 64)
    rows = a.flip(0) if stride else a[63].expand(64, 256)
    assert torch.equal(out.double(), rows.double() @ b.double())
    assert not has(kernel, "tma") or fallback.called == (stride < 0)


@despina.jit
def planes(X, OUT, width, row_stride, plane_stride, PLANES_FIRST: tl.constexpr):
    pixels, numbers = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 32)
    within, starts = pixels // width * row_stride + pixels % width, numbers * plane_stride
    offsets = starts[:, None] + within[None, :] if PLANES_FIRST else within[:, None] + starts[None, :]
    tl.store(OUT + offsets, tl.load(X + offsets))


@compiled_backends
@pytest.mark.parametrize(("planes_first", "lanes"), [(True, "0 1 2 3 4"), (False, "5 6 7 8 9")])
def test_lanes_run_along_the_axis_that_is_probably_contiguous(backend, planes_first, lanes):
    x = integers(32, 64, 9, device=backend.device)
    out = torch.zeros_like(x)
    kernel = planes[(7,)](x, out, 7, 9, 64 * 9, planes_first)
    assert torch.equal(out[..., :7], x[..., :7]) and not out[..., 7:].any()
    assert re.search(rf"\| {lanes} \|.* = load", kernel.asm["ttgir"])


@despina.jit
def powers(X, W, OUT, STEPS):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    for step in range(STEPS):
        product = tl.dot(tl.load(X + step * 4096 + tile), tl.load(W + tile))
        tl.store(OUT + step * 4096 + tile, product.to(tl.float16))
        if STEPS < 0:
            tl.store(OUT + tile, 0.0)


@compiled_backends
def test_loads_do_not_run_ahead_of_stores_to_the_same_argument(backend):
    @despina.jit
    def in_place(X, W, STEPS):
        powers(X, W, X + 4096, STEPS)

    x, shift = integers(5, 64, 64, device=backend.device), torch.eye(64).roll(1, 1).half().to(backend.device)
    kernel = in_place[(1,)](x, shift, 4)
    assert torch.equal(x[4], x[0].roll(4, 1))
    assert any("may write what it reads" in note.text for note in kernel.notes)


@compiled_backends
def test_loads_do_not_run_ahead_of_stores_to_an_overlapping_argument(backend):
    x, shift = integers(5, 64, 64, device=backend.device), torch.eye(64).roll(1, 1).half().to(backend.device)
    kernel = powers[(1,)](x, shift, x[1:], 4)
    assert Separation(0, 2) in kernel.lowered.separations
    assert torch.equal(x[4], x[0].roll(4, 1))


@despina.jit
def windowed_attention(Q, K, V, OUT, length, window, BM: tl.constexpr, ADDS: tl.constexpr):
    rows, dims = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, 32)
    q = tl.load(Q + rows[:, None] * 32 + dims[None, :], mask=rows[:, None] < length, other=0.0)
    out, mass, peak = tl.zeros((BM, 32), tl.float32), tl.zeros((BM,), tl.float32), tl.full((BM,), -1e9, tl.float32)
    for first in range(0, length, 64):
        keys = first + tl.arange(0, 64)
        k = tl.load(K + keys[None, :] * 32 + dims[:, None], mask=keys[None, :] < length, other=0.0)
        seen = (keys[None, :] <= rows[:, None]) & (rows[:, None] - keys[None, :] < window)
        scores = tl.dot(q, k) * 0.1
        scores = scores + tl.where(seen, 0.0, float("-inf")) if ADDS else tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        v = tl.load(V + keys[:, None] * 32 + dims[None, :], mask=keys[:, None] < length, other=0.0)
        out = out * decay[:, None] + tl.dot(weights.to(tl.float16), v)
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
    tl.store(OUT + rows[:, None] * 32 + dims[None, :], out / mass[:, None], mask=rows[:, None] < length)


@compiled_backends
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("rows", "warps"), [(64, 4), (128, 8)])
def test_attention_skips_its_mask_inside_the_window(backend, adds, rows, warps):
    length, window = 330, 260
    q, k, v = (integers(length, 32, device=backend.device, seed=seed) for seed in range(3))
    out = torch.full((length, 32), float("nan"), device=backend.device)
    grid = (despina.cdiv(length, rows),)
    kernel = windowed_attention[grid](q, k, v, out, length, window, rows, adds, num_warps=warps)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    scores = (q.double() @ k.double().T).cpu() * 0.1
    want = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(1) @ v.double().cpu()
    torch.testing.assert_close(out.double().cpu(), want, atol=3e-3, rtol=0)
    assert uses(kernel, "$else", "bar.arrive") == [True, has(kernel, "wgmma") and warps == 8]


@despina.jit
def two_accumulators(A, B, OUT, K, SWAP: tl.constexpr, DECAY: tl.constexpr):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    first, second = tl.zeros((64, 64), tl.float32), tl.full((64, 64), 1.0, tl.float32)
    for step in range(K):
        a = tl.load(A + step * 4096 + tile)
        left = tl.dot(a, tl.load(B + step * 4096 + tile), first)
        right = tl.dot(a, a.T, -second if DECAY else second)
        first, second = (right, left) if SWAP else (left, right)
    tl.store(OUT + tile, first)
    tl.store(OUT + 4096 + tile, second)


@compiled_backends
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("decay", [False, True])
def test_several_accumulators_stay_in_flight(backend, swap, decay):
    a, b = (integers(4, 64, 64, device=backend.device, seed=seed) for seed in range(2))
    out = torch.full((2, 64, 64), float("nan"), device=backend.device)
    two_accumulators[(1,)](a, b, out, 4, swap, decay)
    first, second = torch.zeros_like(out[0]).double(), torch.ones_like(out[0]).double()
    for x, y in zip(a.double(), b.double()):
        left, right = first + x @ y, (-second if decay else second) + x @ x.T
        first, second = (right, left) if swap else (left, right)
    assert torch.equal(out.double(), torch.stack([first, second]))


def test_a_ring_that_does_not_fit_is_made_shallower_with_a_warning():
    a, b = integers(256, 64, device="cpu", dtype=torch.float32), integers(64, 128, device="cpu", dtype=torch.float32)
    with despina.configure(target="sm_86"), pytest.warns(UserWarning, match="num_stages=5 needs .* num_stages=2"):
        out, kernel = multiply(a, b, tile=(256, 128), num_stages=5, num_warps=8)
    assert torch.equal(out, a @ b)
    assert kernel.report.highest_shared_byte < kernel.lowered.shared_bytes <= 99 * 1024


def test_strict_mode_refuses_it_and_names_the_owners():
    a, b = integers(256, 64, device="cpu", dtype=torch.float32), integers(64, 128, device="cpu", dtype=torch.float32)
    refusal = pytest.raises(despina.OutOfResources, match=r"(?s)ring of 5 tiles \(line \d+\).*num_stages=2 would fit")
    with despina.configure(target="sm_86", strict=True), refusal:
        multiply(a, b, tile=(256, 128), num_stages=5, num_warps=8)


@despina.jit
def grouped(POINTERS, SIZES, GROUPS, DESCRIPTORS: tl.constexpr):
    for group in range(GROUPS):
        m, k = tl.load(SIZES + 2 * group), tl.load(SIZES + 2 * group + 1)
        a, b, c = [tl.load(POINTERS + 3 * group + at).to(tl.pointer_type(tl.float16)) for at in (0, 1, 2)]
        a, b, c = tl.multiple_of(a, 16), tl.multiple_of(b, 16), tl.multiple_of(c, 16)
        rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for first in range(0, k, 64):
            if DESCRIPTORS:
                left = tl.make_tensor_descriptor(a, [m, k], [192, 1], [64, 64]).load([0, first])
                right = tl.make_tensor_descriptor(b, [k, 64], [64, 1], [64, 64]).load([first, 0])
            else:
                left = tl.load(a + rows * 192 + first + columns, mask=(rows < m) & (first + columns < k), other=0.0)
                right = tl.load(b + (first + rows) * 64 + columns, mask=first + rows < k, other=0.0)
            total = tl.dot(left, right, total)
        tl.store(c + rows * 64 + columns, total.to(tl.float16), mask=rows < m)


@compiled_backends
@pytest.mark.parametrize("descriptors", [False, True])
def test_a_group_may_read_what_the_one_before_stored_through_a_loaded_pointer(backend, descriptors):
    a, b = (integers(*shape, device=backend.device).sign() for shape in ((64, 192), (192, 64)))
    middle, out = torch.zeros_like(b), torch.zeros_like(b)
    table = torch.tensor([t.data_ptr() for t in (a, b, middle, a, middle, out)], device=backend.device)
    sizes = torch.tensor([61, 131, 40, 61], dtype=torch.int32, device=backend.device)
    kernel = grouped[(1,)](table, sizes, 2, descriptors)
    assert torch.equal(out[:40].double(), a[:40, :61].double() @ (a[:61, :131].double() @ b[:131].double()))
    assert not out[40:].any()
    assert uses(kernel, "cp.async.cg", "mbarrier") == [True, has(kernel, "tma")]


@despina.jit
def split_depth(A, B, C, K):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for first in range(tl.program_id(0) * 64, K, tl.num_programs(0) * 64):
        total += tl.dot(tl.load(A + rows * K + first + columns), tl.load(B + (first + rows) * 64 + columns))
    tl.atomic_add(C + rows * 64 + columns, total)


@compiled_backends
def test_an_atomic_epilogue_keeps_the_producer(backend):
    a, b = integers(64, 448, device=backend.device), integers(448, 64, device=backend.device)
    out = torch.zeros((64, 64), device=backend.device)
    kernel = split_depth[(3,)](a, b, out, 448)
    assert torch.equal(out.double(), a.double() @ b.double())
    assert uses(kernel, "cp.async.bulk.tensor") == [has(kernel, "tma")]


@compiled_backends
def test_a_long_chain_of_dots_reuses_its_buffers(backend):
    @despina.jit
    def chain(A, OUT):
        tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for step in tl.static_range(20):
            total = tl.dot(tl.load(A + step * 4096 + tile), tl.load(A + (step + 1) * 4096 + tile), total)
        tl.store(OUT + tile, total)

    a, out = integers(21, 64, 64, device=backend.device), torch.zeros((64, 64), device=backend.device)
    kernel = chain[(1,)](a, out)
    assert torch.equal(out.double(), (a[:-1].double() @ a[1:].double()).sum(0))
    assert kernel.lowered.shared_bytes <= 6 * 8192


@compiled_backends
@pytest.mark.parametrize("length", [1, 1023, 2051])
def test_only_the_ragged_tile_is_accessed_element_by_element(backend, length):
    @despina.jit(do_not_specialize=["n"])
    def double(X, OUT, n):
        at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(OUT + at, 2 * tl.load(X + at, mask=at < n), mask=at < n)

    x, out = integers(length, device=backend.device), torch.ones(3072, dtype=torch.float16, device=backend.device)
    kernel = double[(3,)](x, out, length)
    assert torch.equal(out, torch.cat([2 * x, torch.ones_like(out[length:])]))
    assert uses(kernel, "ld.global.v4.b32", "st.global.v4.b32", ".shared") == [True, True, False]


@compiled_backends
@pytest.mark.parametrize("first", [-2048, 0])
def test_a_remainder_of_negative_indices_is_not_taken_for_contiguous(backend, first):
    @despina.jit
    def wrapped(X, OUT, first, n):
        at = tl.arange(0, 1024)
        tl.store(OUT + at, tl.load(X + n + (first + at) % n))

    x = torch.arange(128, dtype=torch.float16, device=backend.device)
    out = torch.zeros(1024, dtype=torch.float16, device=backend.device)
    wrapped[(1,)](x, out, first, 64)
    assert torch.equal(out.cpu().long(), 64 + torch.fmod(first + torch.arange(1024), 64))


@compiled_backends
@pytest.mark.parametrize("width", [48, 59])
def test_a_descriptor_store_leaves_the_rest_of_each_row_alone(backend, width):
    @despina.jit
    def product(A, B, OUT, K, width):
        rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
        total = tl.zeros((64, 64), tl.float32)
        for first in range(0, K, 64):
            total += tl.dot(tl.load(A + rows * K + first + columns), tl.load(B + (first + rows) * 64 + columns))
        tl.make_tensor_descriptor(OUT, [64, width], [64, 1], [64, 64]).store([0, 0], total)

    a, b = integers(64, 128, device=backend.device), integers(128, 64, device=backend.device)
    out = torch.full((64, 64), 0.5, device=backend.device)
    kernel = product[(1,)](a, b, out, 128, width)
    assert torch.equal(out[:, :width].double(), a.double() @ b[:, :width].double())
    assert (out[:, width:] == 0.5).all()
    assert uses(kernel, "bulk_group") == [has(kernel, "wgmma") and width % 16 == 0]


@compiled_backends
def test_a_tile_of_fewer_elements_than_threads_is_prefetched(backend):
    a, b = (integers(*shape, device=backend.device, dtype=torch.float8_e4m3fn) for shape in ((8, 96), (96, 16)))
    out, kernel = multiply(a, b, tile=(8, 16), num_warps=8)
    assert torch.equal(out.double(), a.double() @ b.double())
    sizes = set(re.findall(r"cp\.async\.c[ag]\S* \S+ \S+ (\d+)", kernel.lowered.ptx))
    assert sizes == (set() if "cp.async.bulk" in kernel.lowered.ptx else {"4"})
