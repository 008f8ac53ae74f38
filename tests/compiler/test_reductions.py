"""Reductions in every arrangement of registers, lanes and warps: exact results, and the code that each should get."""

import math

import pytest
import torch

import despina
import despina.language as tl

compiled_backends = pytest.mark.parametrize(
    "backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def random_integers(low, high, *shape, dtype=torch.float32):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high + sum(shape))).to(dtype)


def count(kernel, opcode):
    return kernel.asm["ptx"].count(opcode)


@despina.jit
def offsets_of(M: tl.constexpr, N: tl.constexpr):
    return tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]


@despina.jit
def sums(x, stored, stretched, M: tl.constexpr, N: tl.constexpr, AXIS: tl.constexpr):
    tile = tl.load(x + offsets_of(M, N))
    tl.store(stored + tl.arange(0, M if AXIS else N), tl.sum(tile, AXIS))
    if stretched is not None:
        tl.store(
            stretched + offsets_of(M, N),
            tile - tl.sum(tile + 1, AXIS, keep_dims=True) + tl.max(tile, AXIS, keep_dims=True),
        )


@compiled_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
@pytest.mark.parametrize(
    ("shape", "axis", "warps"),
    [((16, 128), 1, 1), ((32, 32), 0, 1), ((32, 64), 0, 8), ((4, 512), 1, 4), ((1, 1024), 1, 32), ((128, 8), 0, 16)],
)
def test_results_that_are_stored_or_stretched(backend, dtype, shape, axis, warps):
    x = random_integers(-2, 3, *shape, dtype=dtype).to(backend.device)
    stored, stretched = x.new_empty(shape[1 - axis]), torch.empty_like(x)
    sums[(1,)](x, stored, stretched, *shape, axis, num_warps=warps)
    assert torch.equal(stored, x.sum(axis))
    assert torch.equal(stretched, x - (x + 1).sum(axis, keepdim=True) + x.amax(axis, keepdim=True))


@compiled_backends
def test_several_sums_share_their_shuffles(backend):
    x = random_integers(-9, 9, 8, 128).to(backend.device)
    kernel = sums[(1,)](x, stored := x.new_empty(8), None, 8, 128, 1, num_warps=1)
    assert torch.equal(stored, x.sum(1))
    assert count(kernel, "shfl") == 9


@despina.jit
def _either(left, right):
    return left


@despina.jit
def any_element(x, out, M: tl.constexpr, N: tl.constexpr):
    tile = tl.load(x + offsets_of(M, N))
    tl.store(out + offsets_of(M, N), tl.reduce(tile, 1, _either, keep_dims=True) + 0 * tile)


@compiled_backends
@pytest.mark.parametrize(("shape", "warps"), [((1, 32), 1), ((4, 128), 1), ((2, 1024), 16)])
def test_threads_agree_where_the_combiner_does_not_commute(backend, shape, warps):
    x = torch.arange(math.prod(shape), device=backend.device).float().view(shape)
    any_element[(1,)](x, out := torch.empty_like(x), *shape, num_warps=warps)
    assert torch.equal(out, out[:, :1].expand(shape))
    assert (out == x).any(1).all()


@despina.jit
def extremes(x, values, positions, M: tl.constexpr, N: tl.constexpr, AXIS: tl.constexpr):
    KEPT: tl.constexpr = M if AXIS else N
    tile, at = tl.load(x + offsets_of(M, N)), tl.arange(0, KEPT)
    greatest, where = tl.max(tile, AXIS, return_indices=True)
    tl.store(values + at, greatest)
    tl.store(values + KEPT + at, tl.min(tile, AXIS))
    tl.store(positions + at, where)
    tl.store(positions + KEPT + at, tl.argmin(tile, AXIS))


@pytest.mark.parametrize(("length", "axis", "warps"), [(128, 1, 8), (1024, 1, 8), (64, 0, 4), (32, 1, 1)])
def test_extremes_skip_nan_and_take_the_first_of_equals(backend, length, axis, warps):
    rows = random_integers(-20, 20, 8, length)
    rows[0], rows[1], rows[2], rows[3] = math.nan, -math.inf, math.inf, 0.0
    rows[3, 0], rows[4] = -0.0, -rows[4].abs() - 1
    rows[4, 5], rows[4, -3] = -0.0, 0.0
    rows[1:3, :7] = rows[5, ::2] = math.nan
    x = (rows if axis else rows.T.contiguous()).to(backend.device)
    values, positions = x.new_empty(2, 8), x.new_empty(2, 8, dtype=torch.int32)
    extremes[(1,)](x, values, positions, *x.shape, axis, num_warps=warps)
    for side, best in enumerate((max, min)):
        numbers = [[at for at, value in enumerate(row) if not math.isnan(value)] or [0] for row in rows.tolist()]
        expected = [best(places, key=row.__getitem__) for places, row in zip(numbers, rows.tolist())]
        assert positions[side].tolist() == expected
        torch.testing.assert_close(values[side].cpu(), rows[range(8), expected], rtol=0, atol=0, equal_nan=True)
    assert values[0, 3:5].signbit().all()


@compiled_backends
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float16])
def test_extremes_of_other_types(backend, dtype):
    x = random_integers(0, 200, 2, 256, dtype=dtype).to(backend.device)
    x[1] = 0 if dtype.is_floating_point else torch.iinfo(dtype).min
    values, positions = x.new_empty(2, 2), x.new_empty(2, 2, dtype=torch.int32)
    extremes[(1,)](x, values, positions, 2, 256, 1, num_warps=2)
    assert torch.equal(values, torch.stack([x.amax(1), x.amin(1)]))
    assert torch.equal(positions, torch.stack([x.argmax(1), x.argmin(1)]).int())


@despina.jit
def sort_rows(x, out, N: tl.constexpr):
    tl.store(out + offsets_of(2, N), tl.sort(tl.load(x + offsets_of(2, N))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_sorting_orders_zeros_and_nan(backend, dtype):
    x = random_integers(-30, 30, 2, 64, dtype=dtype)
    x[0, 3], x[0, 9], x[1, 0], x[1, 1] = math.nan, math.inf, 0.0, -0.0
    sort_rows[(1,)](x.to(backend.device), out := torch.empty_like(x, device=backend.device), 64)
    torch.testing.assert_close(out.cpu(), x.sort().values, rtol=0, atol=0, equal_nan=True)
    assert out[1].signbit().tolist() == sorted(x[1].signbit().tolist(), reverse=True)


@despina.jit
def order_pairs(keys, tags, N: tl.constexpr, STEPS: tl.constexpr):
    at, side = tl.arange(0, N), tl.arange(0, 2)[None, :, None]
    key, tag = tl.load(keys + at), tl.load(tags + at)
    for step in tl.static_range(STEPS):
        pairs = tl.reshape(key, (N >> step + 1, 2, 1 << step))
        difference = tl.broadcast_to(tl.sum(pairs * (2 * side - 1), 1, keep_dims=True), pairs.shape)
        rises = tl.reshape(difference, (N,)) > 0
        key, tag = tl.where(rises, key, -key), tl.where(rises, tag, tag + 1)
    tl.store(keys + at, key)
    tl.store(tags + at, tag)


@compiled_backends
def test_steps_of_a_network_do_not_each_change_layout(backend):
    key, tag = random_integers(-99, 99, 1024), torch.zeros(1024, dtype=torch.int64)
    keys, tags = key.to(backend.device, copy=True), tag.to(backend.device, copy=True)
    kernel = order_pairs[(1,)](keys, tags, 1024, 6)
    for step in range(6):
        rises = (key.view(-1, 2, 1 << step).diff(dim=1) > 0).expand(-1, 2, -1).flatten()
        key, tag = key.where(rises, -key), tag + ~rises
    assert torch.equal(keys.cpu(), key) and torch.equal(tags.cpu(), tag)
    assert kernel.asm["ttgir"].count("convert_layout") <= 2


@despina.jit
def sum_of_products(x, y, out, AXIS: tl.constexpr, X: tl.constexpr, Y: tl.constexpr):
    a = tl.load(x + tl.arange(0, X[0] * X[1] * X[2]).reshape(X))
    b = tl.load(y + tl.arange(0, Y[0] * Y[1] * Y[2]).reshape(Y))
    total = tl.sum(a.to(tl.float32) * b.to(tl.float32), AXIS)
    tl.store(out + tl.arange(0, total.numel).reshape(total.shape), total)


@compiled_backends
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("repeated", [(0, 1), (2, 0), (1, 2)])
def test_a_sum_of_broadcast_products_is_a_dot_in_full_precision(backend, axis, repeated):
    shape = (16, 32, 64)
    shapes = [tuple(1 if at == each else size for at, size in enumerate(shape)) for each in repeated]
    # TF32 would round the first, which has 14 bits.
    x, y = random_integers(-16000, 16000, *shapes[0]), random_integers(-8, 8, *shapes[1])
    wanted = (x.double() * y.double()).sum(axis)
    out = torch.empty(wanted.shape, device=backend.device)
    kernel = sum_of_products[(1,)](x.to(backend.device), y.to(backend.device), out, axis, *shapes)
    assert torch.equal(out.cpu().double(), wanted)
    assert ("fma_dot" in kernel.asm["ttgir"]) == (axis not in repeated)


@compiled_backends
def test_a_sum_of_widened_products_runs_on_tensor_cores(backend):
    x, y = random_integers(-2047, 2047, 16, 32, 1, dtype=torch.float16), random_integers(-64, 64, 1, 32, 64)
    out = torch.empty(16, 64, device=backend.device)
    operands = x.to(backend.device), y.to(backend.device, torch.int8)
    kernel = sum_of_products[(1,)](*operands, out, 1, tuple(x.shape), tuple(y.shape))
    assert torch.equal(out.cpu().double(), (x.double() * y.double()).sum(1))
    assert count(kernel, ".tf32")
