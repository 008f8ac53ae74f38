"""Kernels without a dot whose tiles are far too large or too small for their threads, and loops that only load."""

import math
import re

import pytest
import torch

import despina
import despina.language as tl

compiled_backends = pytest.mark.parametrize(
    "backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def random_integers(backend, low, high, *shape, dtype=torch.float32):
    numbers = torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high + sum(shape)))
    return numbers.to(backend.device, dtype)


def has_note(kernel, words):
    return any(words in note.text for note in kernel.lowered.notes)


@despina.jit
def centre_rows(x, out, found, n, ROWS: tl.constexpr, BLOCK: tl.constexpr, SHIFT: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    at, inside = rows[:, None] * n + columns[None, :], columns[None, :] < n - SHIFT
    tile = tl.load(x + at, inside, other=0)
    greatest, where = tl.max(tile, 1, return_indices=True)
    total = tl.sum(tile * tile, 1)
    tl.store(found + rows, where + tl.sum(tile - greatest[:, None], 1))
    tl.store(out + at + SHIFT, tile - total[:, None], inside)


@compiled_backends
@pytest.mark.parametrize(("rows", "in_place", "shift"), [(1, False, 0), (2, True, 0), (1, True, 16)])
def test_huge_tiles_pass_in_chunks_and_accesses_keep_their_order(backend, rows, in_place, shift):
    block = 8192 // rows
    x = random_integers(backend, -9, 9, rows, block - 48)
    x[:, 2500] = x[:, -100] = 10
    tile = torch.nn.functional.pad(x[:, : x.shape[1] - shift], (0, 48 + shift))
    out, found = x if in_place else torch.empty_like(x), x.new_empty(rows)
    kernel = centre_rows[(1,)](x, out, found, x.shape[1], rows, block, shift, num_warps=1)
    assert torch.equal(found, 2500 + (tile - 10).sum(1))
    assert torch.equal(out[:, shift:], (tile - tile.square().sum(1, keepdim=True))[:, : x.shape[1] - shift])
    assert has_note(kernel, "registers in chunks")


@despina.jit
def sum_of_overwritten(x, out, BLOCK: tl.constexpr):
    tile = tl.load(x + tl.arange(0, BLOCK))
    tl.store(x + 5, 100.0)
    tl.store(out, tl.sum(tile))


@compiled_backends
def test_a_huge_load_is_not_put_off_past_a_store(backend):
    x = random_integers(backend, -9, 9, 4096)
    expected = x.sum()
    kernel = sum_of_overwritten[(1,)](x, out := x.new_empty(()), 4096, num_warps=1)
    assert out == expected
    assert has_note(kernel, "not taken in chunks")


@despina.jit
def running_blocks(x, last, start, n, BLOCK: tl.constexpr):
    at, state = tl.arange(0, BLOCK), tl.full((BLOCK,), 1.0, tl.float32)
    for _ in range(start, n, BLOCK):
        state = tl.load(x + at) - state
        x += BLOCK
    tl.store(last + at, state + tl.load(x + at))


@compiled_backends
@pytest.mark.parametrize("start", [0, 2**31 - 2048])
def test_batched_loops_make_exactly_their_turns(backend, start):
    x = random_integers(backend, -9, 9, 10, 128)
    for turns in (0, 1, 4, 7, 9):
        last, state = x.new_empty(128), torch.ones_like(x[0])
        kernel = running_blocks[(1,)](x[: turns + 1].clone(), last, start, start + 128 * turns, 128, num_warps=1)
        for turn in range(turns):
            state = x[turn] - state
        assert torch.equal(last, state + x[turns])
    assert kernel.asm["ttgir"].count("batched=True") == 4


@despina.jit
def alternate_rows(x, out, rows, BLOCK: tl.constexpr):
    at, state = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(rows, num_stages=3):
        state = tl.load(x + row * BLOCK + at) - state
        tl.store(out + row * BLOCK + at, state)


@compiled_backends
@pytest.mark.parametrize("rows", [2, 5])
def test_large_loads_of_a_loop_that_asks_for_stages_go_through_shared_memory(backend, rows):
    x = random_integers(backend, -9, 9, rows, 4096)
    kernel = alternate_rows[(1,)](x, out := torch.empty_like(x), rows, 4096)
    assert torch.equal(out[0], x[0]) and torch.equal(out[1:], x[1:] - out[:-1])
    assert "cp.async" in kernel.asm["ptx"]


@despina.jit
def label_rows(x, out, skipped):
    row = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    if row == skipped:
        return
    tl.store(out + row, tl.sum(tl.load(x + row * 64 + tl.arange(0, 64))) + row)


@compiled_backends
@pytest.mark.parametrize(("grid", "programs"), [((12, 16), 4), ((7, 3), 1), ((64, 1), 2)])
def test_small_programs_share_blocks(backend, grid, programs, monkeypatch):
    monkeypatch.setattr("despina.compiler.lowered.MIN_PACKED_BLOCKS", 32)
    x = random_integers(backend, -9, 9, math.prod(grid), 64)
    kernel = label_rows[grid](x, out := x.new_zeros(len(x)), 5)
    expected = x.sum(1) + torch.arange(len(x), device=x.device)
    expected[5] = 0
    assert torch.equal(out, expected)
    assert kernel.lowered.blocks_for(*grid, 1) == (grid[0] // programs, grid[1], 1, 32 * programs)
    assert "bar.sync" not in kernel.asm["ptx"]


@pytest.mark.gpu
def test_a_large_grid_of_small_programs():
    x = torch.randint(-9, 9, (24 * 1000, 64), device="cuda").float()
    label_rows[(24, 1000)](x, out := x.new_zeros(len(x)), -1)
    assert torch.equal(out, x.sum(1) + torch.arange(len(x), device="cuda"))


@compiled_backends
def test_exact_warps_are_all_used(backend):
    x = random_integers(backend, -9, 9, 2, 64)
    kernel = label_rows[(2,)](x, out := x.new_zeros(2), -1, exact_warps=True)
    assert torch.equal(out, x.sum(1) + torch.arange(2, device=x.device))
    assert (kernel.lowered.threads, kernel.lowered.packing) == (128, 1)


@despina.jit
def _maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@despina.jit
def _minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@despina.jit
def clamps(x, floats, codes):
    at = tl.arange(0, 32)
    row, other = tl.load(x + at), tl.load(x + 32 + at)
    tl.store(floats + at, _minimum(row, 0.0))
    tl.store(floats + 32 + at, _maximum(row, 2.0))
    tl.store(floats + 64, tl.reduce(row, 0, _maximum))
    tl.store(floats + 65, tl.reduce(other, 0, _minimum))
    tl.store(codes + at, _minimum(_maximum(row, -448.0), 448.0).to(tl.float8e4nv))
    tl.store(codes + 32 + at, tl.clamp(row, -448.0, 448.0).to(tl.float8e4nv))
    tl.store(codes + 64 + at, tl.clamp(row, -448.0, 240.0).to(tl.float8e4nv))


def test_selections_that_are_extrema(backend):
    x = 40 * random_integers(backend, -20, 20, 2, 32)
    x[0, :5] = torch.tensor([math.nan, -0.0, 0.0, math.inf, -math.inf])
    floats, codes = x.new_empty(66), x.new_empty(3, 32, dtype=torch.float8_e4m3fn)
    kernel = clamps[(1,)](x, floats, codes, num_warps=1)
    row, numbers = x[0], x[0].nan_to_num(-448)
    expected = torch.cat([row.clamp(max=0), row.clamp(min=2), row.max()[None], x[1].min()[None]])
    torch.testing.assert_close(floats, expected, rtol=0, atol=0, equal_nan=True)
    assert not floats[1].signbit()
    clamped = torch.stack([row.clamp(-448, 448), numbers.clamp(-448, 448), numbers.clamp(-448, 240)])
    torch.testing.assert_close(codes.float(), clamped.to(codes.dtype).float(), rtol=0, atol=0, equal_nan=True)
    if backend.name == "sm_90":
        assert len(re.findall(r"\b(?:min|max)\.(?:NaN\.)?f32", kernel.asm["ptx"])) == 3
