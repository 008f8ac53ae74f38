"""Tensors that int32 offsets cannot span. Their pages are left untouched, so they take no memory."""

import numpy as np
import pytest
import torch

import despina
import despina.language as tl

ROWS, STRIDE = 5, 600_000_000


def marked_rows(backend):
    """Row i starts with 64 elements that are i + 1."""
    if backend.device == "cuda":
        x = torch.empty(ROWS, STRIDE, dtype=torch.int8, device="cuda")
    else:
        x = torch.from_numpy(np.zeros((ROWS, STRIDE), np.int8))
    x[:, :64] = torch.arange(1, ROWS + 1)[:, None]
    return x


def integers(backend, *values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


@despina.jit
def start_of(row, stride):
    return row * stride


@despina.jit
def read(out, x, table, stride, size, WAY: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 64)
    if WAY == "helper":
        tile = tl.load(x + start_of(row, stride) + columns)
    elif WAY == "constants":
        at, tile = 0, columns * 0
        for known in tl.static_range(5):
            tile += tl.load(x + at + columns, row == known, 0)
            at += 600_000_000
    elif WAY == "block pointer":
        block = tl.make_block_ptr(x, (5 * stride,), (1,), (0,), (64,), (0,))
        for _ in range(row):
            block = tl.advance(block, (stride,))
        tile = tl.load(block, boundary_check=(0,))
    elif WAY == "descriptor":
        tile = tl.make_tensor_descriptor(x + row * stride, (2, 64), (64, 1), (1, 64)).load([0, 0])
    elif WAY == "long descriptor":
        tile = tl.make_tensor_descriptor(x, (size,), (1,), (64,)).load([row * stride])
    elif WAY == "pointer table":
        tile = tl.load(tl.load(table).to(tl.pointer_type(tl.int8)) + row * stride + columns)
    elif WAY == "narrower elements":
        tile = tl.load(x.to(tl.pointer_type(tl.int8)) + row * stride + columns)
    tl.store(out + row, tl.sum(tile.to(tl.int32)))


@pytest.mark.parametrize(
    "way",
    ["helper", "constants", "block pointer", "descriptor", "long descriptor", "pointer table", "narrower elements"],
)
def test_every_row_is_reached(backend, way):
    x, out = marked_rows(backend), integers(backend, *[0] * ROWS)
    table = torch.tensor([x.data_ptr()], device=backend.device)
    # A view reaches all of its storage.
    view = x.view(torch.int64) if way == "narrower elements" else x[0, :64]
    read[(ROWS,)](out, view, table, STRIDE, x.numel(), way)
    assert out.tolist() == [64 * (row + 1) for row in range(ROWS)]


@despina.jit
def scale_rows(x, scales, wrapped, stride, rows):
    at = tl.program_id(0) * stride + tl.arange(0, 64)
    inside = at < (rows - 1) * stride + 32
    tl.store(x + at, tl.load(x + at, inside) * tl.load(scales + at // stride), inside)
    tl.store(wrapped + tl.program_id(0), tl.program_id(0) * stride)


def test_masks_and_quotients_follow_the_offset_and_other_arithmetic_wraps(backend):
    x, wrapped = marked_rows(backend), torch.zeros(ROWS, dtype=torch.int64, device=backend.device)
    scale_rows[(ROWS,)](x, integers(backend, 2, 3, 4, 5, 6), wrapped, STRIDE, ROWS)
    assert x[:, [0, 63]].tolist() == [[2, 2], [6, 6], [12, 12], [20, 20], [30, 5]]
    assert wrapped.tolist() == (torch.arange(ROWS) * STRIDE).int().tolist()


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
def test_a_dot_over_a_large_tensor_keeps_tma(backend):
    @despina.jit
    def kernel(a, out, stride, M, K):
        rows, steps = 2 * 64 + tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64)
        total = tl.zeros((64, 64), tl.int32)
        for k in range(0, K, 64):
            tile = tl.load(a + rows[:, None] * stride + k + steps[None, :], rows[:, None] < M, 0)
            total = tl.dot(tile, tile.T, total, out_dtype=tl.int32)
        tl.store(out + steps[:, None] * 64 + steps[None, :], total)

    a, out = np.zeros((150, 2**24), np.int8), np.zeros((64, 64), np.int32)
    a[128:, :128] = np.random.default_rng(0).integers(-3, 4, (22, 128))
    compiled = kernel[(1,)](a, out, a.shape[1], len(a), 128)
    assert (out[:22, :22] == a[128:, :128].astype(int) @ a[128:, :128].T).all() and not out[22:].any()
    wide = compiled.widened([a, out, None, None, None])
    assert wide.report is compiled.report and wide.lowered.tensor_maps and "cp.async.cg" not in wide.lowered.ptx


@despina.jit
def read_after_wrapping(x, out, tops, top, back, WAY: tl.constexpr):
    """`top + lanes` wraps to -2**31 at lane 64, and `back` brings it to the start of `x`."""
    lanes = tl.arange(0, 128)[None, :] + tl.zeros((2, 1), tl.int32)
    at = top + lanes
    if WAY == "gathered":
        at = tl.load(tops + tl.arange(0, 2))[:, None] + tl.arange(0, 128)[None, :]
    if WAY == "promoted":
        pointers = x + (back + at)
    elif WAY == "second":
        pointers = x + at + back
    elif WAY == "branched":
        if top > 0:
            x += back
        pointers = x + at
    elif WAY == "carried":
        for _ in range(top // 2**29):
            x += back // 3
        pointers = x + back % 3 + at
    else:
        pointers = x + back + at
    tl.store(out + tl.arange(0, 2)[:, None] * 128 + lanes, tl.load(pointers, lanes >= 64, -1))


@pytest.mark.parametrize("way", ["first", "second", "promoted", "gathered", "branched", "carried"])
def test_an_offset_that_wraps_may_be_cancelled_by_another(backend, way):
    x = torch.arange(64, dtype=torch.int32, device=backend.device)
    out = torch.zeros(2, 128, dtype=torch.int32, device=backend.device)
    top = 2**31 - 64
    read_after_wrapping[(1,)](x, out, integers(backend, top, top), top, 2**31, way)
    assert out.tolist() == [[-1] * 64 + list(range(64))] * 2


def test_the_operand_of_a_dot_may_wrap_and_be_cancelled(backend):
    @despina.jit
    def kernel(a, out, top, back, K):
        steps = tl.arange(0, 64)
        pointers = a + back + (top + steps[:, None] * 128 + steps[None, :])
        total = tl.zeros((64, 64), tl.float32)
        for _ in range(0, K, 64):
            tile = tl.load(pointers, steps[:, None] >= 32, 0)
            total = tl.dot(tile, tile.T, total)
            pointers += 64
        tl.store(out + steps[:, None] * 64 + steps[None, :], total)

    a = torch.randint(-3, 4, (32, 128), generator=torch.Generator().manual_seed(0)).half().to(backend.device)
    out = torch.zeros(64, 64, device=backend.device)
    kernel[(1,)](a, out, 2**31 - 32 * 128, 2**31, 128)
    assert torch.equal(out[32:, 32:], a.float() @ a.float().T) and not out[:32].any()
