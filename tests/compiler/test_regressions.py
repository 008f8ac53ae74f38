"""Kernels that a transformation once got wrong. The simulator also fails them for a race or a deadlock."""

import re

import pytest
import torch

import despina
import despina.language as tl

pytestmark = pytest.mark.parametrize(
    "backend", ["sm_80", "sm_90", "sm_100", "sm_120", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
ROWS, DEPTH, COLUMNS = 128, 192, 32


def integers(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def operands():
    return integers(ROWS, DEPTH), integers(DEPTH, COLUMNS)


def result_of(kernel, backend, *arguments, **options):
    """The kernel's first argument is its result. Tensors are copied, so the caller's stay as they are."""
    out = torch.full((ROWS, COLUMNS), float("nan"), device=backend.device)
    copies = [each.to(backend.device, copy=True) if torch.is_tensor(each) else each for each in arguments]
    kernel[(1,)](out, *copies, **{"num_warps": 8, **options})
    return out.cpu()


def accesses_and_barriers(kernel):
    """In the order of the code, a letter for each run of global loads (L), stores (S) and block-wide barriers (B)."""
    letters = {"ld.global": "L", "st.global": "S", ".global.shared::cta.bulk_group": "S", "bar.sync": "B"}
    found = re.findall("|".join(map(re.escape, letters)), kernel.lowered.ptx)
    return re.sub(r"(.)\1+", r"\1", "".join(letters[text] for text in found))


@despina.jit
def tile(BASE, row, column, pitch, HEIGHT: tl.constexpr = 128, WIDTH: tl.constexpr = 32):
    return BASE + (row + tl.arange(0, HEIGHT))[:, None] * pitch + (column + tl.arange(0, WIDTH))[None, :]


@despina.jit
def product(A, B, K, total, stop):
    for k in range(0, stop, 32):
        total = tl.dot(tl.load(tile(A, 0, k, K)), tl.load(tile(B, k, 0, 32, 32)), total)
    return total


@despina.jit
def long_then_short(C, A, B, K):
    total = product(A, B, K, tl.zeros((128, 32), tl.float32), K)
    tl.store(tile(C, 0, 0, 32), product(A, B, K, total, 64))


def test_a_loop_that_is_not_pipelined_releases_its_only_slot(backend):
    a, b = operands()
    want = a.float() @ b.float() + a[:, :64].float() @ b[:64].float()
    assert torch.equal(result_of(long_then_short, backend, a, b, DEPTH), want)


@despina.jit
def values_before_keys(C, A, B, K, STAGES: tl.constexpr):
    queries = tl.load(tile(A, 0, 0, K))
    total = product(A, B, K, tl.zeros((128, 32), tl.float32), K)
    for k in tl.range(0, K, 32, num_stages=STAGES):
        values = tl.load(tile(B, k, 0, 32, 32))
        scores = tl.dot(queries, tl.load(tile(A, 0, k, K, 32)))
        total = tl.dot((scores % 2).to(tl.float16), values, -total)
    tl.store(tile(C, 0, 0, 32), total)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_second_dot_is_delayed_only_if_its_ring_has_room(backend, stages):
    a, b = operands()
    signs = torch.tensor([-1.0, 1.0] * 3).repeat_interleave(32)
    want = (a.float() + signs * torch.fmod(a[:, :32].float() @ a[:32].float(), 2)) @ b.float()
    assert torch.equal(result_of(values_before_keys, backend, a, b, DEPTH, stages), want)


@despina.jit
def never_rescaled(C, A, B, K):
    queries, total = tl.load(tile(A, 0, 0, K, 64)), tl.zeros((64, 32), tl.float32)
    mass = tl.zeros((64,), tl.float32)
    for k in range(0, K, 32):
        weights = (tl.dot(queries, tl.load(tile(A, 0, k, K, 32))).to(tl.int32) % 2).to(tl.float32)
        mass += tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.float16), tl.load(tile(B, k, 0, 32, 32)), total)
    tl.store(tile(C, 0, 0, 32, 64), total + mass[:, None])


def test_attention_that_never_rescales_is_not_serialised(backend, ptxas):
    (a, b), out = operands(), torch.empty((64, COLUMNS), device=backend.device)
    kernel = never_rescaled[(1,)](out, a.to(out.device), b.to(out.device), DEPTH)
    weights = torch.fmod(a[:64, :32].float() @ a[:32].float(), 2)
    assert torch.equal(out.cpu(), weights @ b.float() + weights.sum(1, keepdim=True))
    assembly = kernel.assemble()
    assert assembly is None or not assembly.performance_messages


@despina.jit
def load_then_overwrite(C, A, B, K):
    left = tl.load(tile(A, 0, 0, K))
    tl.store(tile(A, 0, 0, K), 1.0)
    total = tl.zeros((128, 32), tl.float32)
    for k in range(0, K, 32):
        total = tl.dot(left, tl.load(tile(B, k, 0, 32, 32)), total)
    tl.store(tile(C, 0, 0, 32), total)


def test_a_store_waits_for_the_producers_earlier_load(backend):
    a, b = operands()
    want = a[:, :32].float() @ b.float().view(-1, 32, COLUMNS).sum(0)
    assert torch.equal(result_of(load_then_overwrite, backend, a, b, DEPTH), want)


@despina.jit
def with_an_exact_dot(C, A, B, X, K):
    total, squares = tl.zeros((128, 32), tl.float32), tl.zeros((32, 32), tl.float32)
    for k in range(0, K, 32):
        total = tl.dot(tl.load(tile(A, 0, k, K)), tl.load(tile(B, k, 0, 32, 32)), total)
        x = tl.load(tile(X, k, 0, 32, 32))
        squares = tl.dot(x, x, squares, input_precision="ieee")
    tl.store(tile(C, 0, 0, 32), total + tl.sum(squares, 0)[None, :])


def test_a_slot_that_multiply_adds_read_is_released_after_them(backend):
    (a, b), x = operands(), integers(DEPTH // 32, 32, 32, dtype=torch.float32)
    want = a.float() @ b.float() + (x @ x).sum((0, 1))
    assert torch.equal(result_of(with_an_exact_dot, backend, a, b, x, DEPTH), want)


@despina.jit
def wrapped_depth(C, A, B, K, step):
    total = tl.zeros((128, 32), tl.float32)
    for k in range(0, K, step):
        left = tl.load(A + tl.arange(0, 128)[:, None] * K + ((k + tl.arange(0, 32)) % K)[None, :])
        total = tl.dot(left, tl.load(tile(B, k, 0, 32, 32)), total)
    tl.store(tile(C, 0, 0, 32), total)


def test_a_prefetch_is_as_wide_as_the_load_that_it_replaces(backend):
    a, b = operands()
    assert torch.equal(result_of(wrapped_depth, backend, a, b, DEPTH, 32), a.float() @ b.float())


@despina.jit
def two_scaled_dots(C, A, B, K):
    first, second = tl.zeros((128, 32), tl.float32), tl.zeros((128, 32), tl.float32)
    ones, twos = tl.full((128, 2), 127, tl.uint8), tl.full((32, 2), 128, tl.uint8)
    for k in range(0, K, 64):
        left = tl.load(tile(A, 0, k, K, 128, 64))
        first = tl.dot_scaled(left, ones, "e4m3", tl.load(tile(B, 0, k, K, 32, 64)).T, twos, "e4m3", first)
        second = tl.dot_scaled(left, ones, "e4m3", tl.load(tile(B, 32, k, K, 32, 64)).T, twos, "e4m3", second)
    tl.store(tile(C, 0, 0, 32), first - second)


def test_a_loop_may_hold_two_scaled_dots(backend):
    a, b = (integers(rows, DEPTH, dtype=torch.float8_e4m3fn) for rows in (ROWS, 2 * COLUMNS))
    want = 2 * a.float() @ (b[:32].float() - b[32:].float()).T
    assert torch.equal(result_of(two_scaled_dots, backend, a, b, DEPTH), want)


@despina.jit
def hashed(C, seed):
    numbers = seed * 0x4000010 + tl.arange(0, 128)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(tile(C, 0, 0, 32), tl.where(numbers // 16 % 2 == 0, 1.0, 2.0))


def test_a_comparison_sees_data_that_has_wrapped_around(backend):
    numbers = (32 * 0x4000010 + torch.arange(ROWS * COLUMNS)).int().view(ROWS, COLUMNS)
    want = torch.where(numbers.div(16, rounding_mode="trunc") % 2 == 0, 1.0, 2.0)
    assert torch.equal(result_of(hashed, backend, 32), want)


@despina.jit
def unbounded(C, A, B, K, first):
    total, rows = tl.zeros((128, 32), tl.float32), tl.arange(0, 128)[:, None]
    for k in range(0, K, 32):
        left = tl.load(tile(A, 0, k, K), mask=rows - first <= 2**63 - 1, other=0.0)
        total = tl.dot(left, tl.load(tile(B, k, 0, 32, 32)), total)
    tl.store(tile(C, 0, 0, 32), total)


def test_the_largest_int64_masks_nothing(backend):
    a, b = operands()
    assert torch.equal(result_of(unbounded, backend, a, b, DEPTH, 32), a.float() @ b.float())


@despina.jit
def add_to_mirror(C, A, B, K):
    total = product(A, B, K, tl.zeros((128, 32), tl.float32), K)
    mirrored = tl.load(C + (127 - tl.arange(0, 128))[:, None] * 32 + tl.arange(0, 32)[None, :])
    tl.store(tile(C, 0, 0, 32), total + mirrored)


def test_a_store_waits_for_other_warps_to_read_what_it_overwrites(backend):
    (a, b), before = operands(), integers(ROWS, COLUMNS, dtype=torch.float32)
    out = before.to(backend.device, copy=True)
    kernel = add_to_mirror[(1,)](out, a.to(backend.device), b.to(backend.device), DEPTH, num_warps=8)
    assert torch.equal(out.cpu(), a.float() @ b.float() + before.flip(0))
    assert accesses_and_barriers(kernel).endswith(("LBS", "LBSB"))


@despina.jit
def overlap_add(X, count, hop):
    for frame in range(count):
        cells = X + frame * hop + tl.arange(0, 1024)
        tl.store(cells, tl.load(cells) + 1)


def test_an_iteration_reads_what_other_threads_wrote_in_the_last(backend):
    out, want = torch.zeros(2048, device=backend.device), torch.zeros(2048)
    kernel = overlap_add[(1,)](out, 5, 256, num_warps=8)
    for frame in range(5):
        want[256 * frame :][:1024] += 1
    assert torch.equal(out.cpu(), want)
    # Only the launches whose hop is shorter than the frame pay for the barrier.
    for ordered in kernel.fallbacks.values():
        assert accesses_and_barriers(ordered).startswith("BL")
    assert kernel.lowered is None or len(kernel.fallbacks) == 1


@despina.jit
def copy_where_positive(Y, X, step):
    program, lanes = tl.program_id(0), tl.arange(0, 1024)
    cells = program * 1024 + lanes
    tl.store(Y + cells, tl.load(X + cells, mask=program * step + lanes > 0, other=-1.0))


@pytest.mark.parametrize("step", [2**30 + 3, 2**31 - 501, -(2**31) + 7, 5])
def test_a_mask_wraps_around(backend, step):
    source = torch.arange(4096.0)
    out = torch.empty_like(source, device=backend.device)
    copy_where_positive[(4,)](out, source.to(backend.device), step)
    kept = (torch.arange(4)[:, None] * step + torch.arange(1024)).int().flatten() > 0
    assert torch.equal(out.cpu(), torch.where(kept, source, -1.0))
