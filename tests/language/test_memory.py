"""Masks, block pointers, tensor descriptors and atomics."""

import pytest
import torch

import despina
import despina.language as tl


def counting(backend, *shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel(), device=backend.device).reshape(shape).to(dtype)


def test_masks_fill_convert_and_broadcast(backend):
    @despina.jit
    def kernel(flags, x, out, n):
        at, rows = tl.arange(0, 8), tl.arange(0, 2)[:, None]
        chosen = tl.load(flags + at, mask=at < n)
        values = tl.load(x + 7 - (7 - at).to(tl.uint8), mask=chosen & (rows == 0), other=-1)
        tl.store(out + rows * 8 + at, values)
        tl.store(flags + at, ~chosen, mask=at < n)

    flags = torch.tensor([True, False, True, True, False, True], device=backend.device)
    out = torch.zeros(2, 8, dtype=torch.int16, device=backend.device)
    kernel[(1,)](flags, counting(backend, 8, dtype=torch.bfloat16), out, 6)
    assert out.tolist() == [[0, -1, 2, 3, -1, 5, -1, -1], [-1] * 8]
    assert flags.tolist() == [False, True, False, False, True, False]


def test_block_pointers_pad_on_both_sides_and_advance(backend):
    @despina.jit
    def kernel(x, out, rows, columns):
        source = tl.make_block_ptr(x, (rows, columns), (columns, 1), (-1, -2), (8, 4), (1, 0))
        target = tl.make_block_ptr(out, (8, 11), (1, 8), (0, 0), (8, 4), (0, 1))
        for _ in range(3):
            tile = tl.load(source, boundary_check=(0, 1), padding_option="nan")
            tl.store(target, tile.to(target.dtype.element_ty), boundary_check=(1,))
            source, target = source.advance((0, 4)), tl.advance(target, (0, 4))

    x, out = counting(backend, 5, 7), torch.zeros(11, 8, dtype=torch.bfloat16, device=backend.device)
    kernel[(1,)](x, out, 5, 7)
    padded = torch.nn.functional.pad(x, (2, 2, 1, 2), value=torch.nan)
    torch.testing.assert_close(out.T.float(), padded, rtol=0, atol=0, equal_nan=True)


def test_descriptors_fill_reads_and_drop_writes(backend):
    @despina.jit
    def kernel(source, out, rows):
        target = tl.make_tensor_descriptor(out, [rows, 24], [24, 1], source.block_shape)
        row, column = tl.program_id(0) * 8, tl.program_id(1) * 16
        target.store([row, column], source.load([row + 1, column]) + source.shape[0])

    x = counting(backend, 10, 24, dtype=torch.bfloat16)
    out = torch.zeros(11, 24, dtype=torch.bfloat16, device=backend.device)
    kernel[(2, 2)](despina.TensorDescriptor.from_tensor(x, [8, 16]), out, 10)
    expected = torch.zeros_like(out)
    expected[:9], expected[9] = x[1:] + 10, 10
    assert torch.equal(out, expected)


def test_descriptors_gather_and_scatter_rows(backend):
    @despina.jit
    def kernel(source, target, column):
        rows = tl.arange(0, 8)
        target.scatter(source.gather(rows * 2 - 1, column), 6 - rows, 0)

    x, out = counting(backend, 10, 12), torch.full((6, 8), -1.0, device=backend.device)
    kernel[(1,)](*(despina.TensorDescriptor.from_tensor(array, [1, 8]) for array in (x, out)), 8)
    expected = torch.zeros_like(out)
    expected[1:, :4] = x[1::2, 8:].flip(0)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("kind", "dtype"), [("add", torch.float32), ("max", torch.bfloat16), ("min", torch.int32)])
def test_descriptor_atomics(backend, kind, dtype):
    @despina.jit
    def kernel(source, target, name: tl.constexpr):
        getattr(target, name)([0, 0], source.load([tl.program_id(0) * 4, 0]))

    x = (counting(backend, 12, 8) * 7 % 23 - 11).to(dtype)
    out = torch.zeros(3, 8, dtype=dtype, device=backend.device)
    kernel[(3,)](*(despina.TensorDescriptor.from_tensor(array, [4, 8]) for array in (x, out)), f"atomic_{kind}")
    parts = torch.cat([torch.zeros_like(out)[None], x.reshape(3, 4, 8)[:, :3]])
    assert torch.equal(out, {"add": torch.sum, "max": torch.amax, "min": torch.amin}[kind](parts, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_atomic_extremes_across_signs(backend, dtype):
    @despina.jit
    def kernel(x, low, high, old):
        at = tl.arange(0, 8)
        values = tl.load(x + at)
        tl.store(old + at, tl.atomic_min(low + at, values))
        tl.atomic_max(high + at, values, mask=at != 7, sem="relaxed")

    x = torch.tensor([1, 5, -1, -5, 3, -3, 0, 9], dtype=dtype, device=backend.device)
    start = torch.tensor([2, 2, -2, -2, -2, 2, -2, 2], dtype=dtype, device=backend.device)
    low, high, old = start.clone(), start.clone(), torch.zeros_like(start)
    kernel[(1,)](x, low, high, old)
    assert torch.equal(old, start) and torch.equal(low, torch.minimum(x, start))
    assert high.tolist() == [2, 5, -1, -2, 3, 2, 0, 2]


def test_a_lock_and_a_flag_order_programs(backend):
    @despina.jit
    def kernel(lock, turn, data):
        at, index = tl.arange(0, 32), tl.program_id(0)
        tl.atomic_poll(turn, index)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(data + at, tl.load(data + at) * 10 + tl.atomic_load(turn) + 1)
        tl.atomic_xchg(lock, 0)
        tl.atomic_store(turn, index + 1)

    lock, turn, data = (torch.zeros(size, dtype=torch.int32, device=backend.device) for size in (1, 1, 32))
    kernel[(4,)](lock, turn, data)
    assert data.tolist() == [1234] * 32


def test_polling_gives_up_in_time(backend):
    @despina.jit
    def kernel(flag, out):
        tl.store(out, tl.atomic_poll(flag, 1, timeout_ns=0))
        tl.store(out + 1, tl.atomic_poll(flag, 0, timeout_ns=0))

    out = torch.full((2,), 7, device=backend.device)
    kernel[(1,)](torch.zeros(1, dtype=torch.int32, device=backend.device), out)
    assert out.tolist() == [0, 1]
