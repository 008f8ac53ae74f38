"""Quantised kernels as other projects write them: exact results, and the code that each should get."""

import re

import pytest
import torch

import despina
import despina.language as tl

compiled_backends = pytest.mark.parametrize(
    "backend", ["sm_80", "sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
FLOATS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def random_integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high + sum(shape))).to(dtype)


def converts_integers(kernel):
    return bool(re.search(r"cvt\.rn\.\w+\.[su]32", kernel.asm["ptx"]))


@despina.jit
def int4_matmul(x, packed, zeros, scales, out, N, K, M: tl.constexpr, GROUP: tl.constexpr):
    tokens, columns, k = tl.arange(0, M), tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 32)
    acc = tl.zeros((M, 64), tl.float32)
    for start in range(0, K, 32):
        rows = start + k
        words = tl.load(packed + rows[:, None] // 8 * N + columns[None, :])
        of_group = rows[:, None] // GROUP * N + columns[None, :]
        q = (words >> rows[:, None] % 8 * 4) & 15
        w = (q.to(tl.float32) - tl.load(zeros + of_group).to(tl.float32)) * tl.load(scales + of_group).to(tl.float32)
        acc = tl.dot(tl.load(x + tokens[:, None] * K + rows[None, :]), w.to(x.dtype.element_ty), acc)
    tl.store(out + tokens[:, None] * N + columns[None, :], acc)


def run_int4_matmul(backend, dtype, tokens, **options):
    n, k, group = 128, 256, 64
    q, zeros = random_integers(0, 16, k, n), random_integers(0, 16, k // group, n, dtype=torch.uint8)
    x, scales = random_integers(-2, 3, tokens, k, dtype=dtype), 2.0 ** random_integers(-2, 2, k // group, n).to(dtype)
    packed = (q.view(k // 8, 8, n) << torch.arange(0, 32, 4)[:, None]).sum(1).to(torch.int32)
    out = torch.empty(tokens, n, device=backend.device)
    inputs = [tensor.to(backend.device) for tensor in (x, packed, zeros, scales)]
    kernel = int4_matmul[(n // 64,)](*inputs, out, n, k, tokens, group, **options)
    weights = (q - zeros.repeat_interleave(group, 0)).double() * scales.repeat_interleave(group, 0)
    assert torch.equal(out.cpu().double(), x.double() @ weights)
    return kernel


@compiled_backends
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float16, 16), (torch.bfloat16, 64)])
def test_packed_weights_are_prefetched_once_and_decoded_in_registers(backend, dtype, tokens):
    kernel = run_int4_matmul(backend, dtype, tokens, num_stages=1)
    ptx, rings = kernel.asm["ptx"], [entry for entry in kernel.lowered.ledger if entry.stages > 1]
    assert "ld.global" not in ptx and not any("dot operand" in entry.owner for entry in kernel.lowered.ledger)
    # Half a byte for each weight of a tile.
    assert 32 * 64 // 2 in [entry.size // entry.stages for entry in rings]
    assert ("wgmma" in ptx) == kernel.variant.target.has("wgmma")


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
def test_exact_stages_are_not_added_to(backend):
    kernel = run_int4_matmul(backend, torch.float16, 16, num_stages=2, exact_stages=True)
    assert {entry.stages for entry in kernel.lowered.ledger} == {1, 2}


@despina.jit
def unpack(words, scales, out, BITS: tl.constexpr, SIGNED: tl.constexpr, ZERO: tl.constexpr):
    at, per_word = tl.arange(0, 1024), words.dtype.element_ty.primitive_bitwidth // BITS
    q = (tl.load(words + at // per_word) >> at % per_word * BITS) & ((1 << BITS) - 1)
    if SIGNED:
        q = (q ^ (1 << BITS - 1)) - (1 << BITS - 1)
    tl.store(out + at, ((q.to(tl.float32) - ZERO) * tl.load(scales + at).to(tl.float32)).to(out.dtype.element_ty))


@compiled_backends
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("word", "bits", "signed", "zero"),
    [(torch.int32, 4, False, 8), (torch.uint8, 2, False, 0), (torch.int32, 8, False, 128), (torch.int16, 4, True, -3)],
    ids=str,
)
def test_unpacking_rounds_as_the_source_says_for_any_scale(backend, dtype, word, bits, signed, zero):
    """The scales are any bits at all, so products overflow, underflow and are NaN."""
    words = random_integers(0, 256, 1024 * bits // 8, dtype=torch.uint8)
    scales = random_integers(0, 256, 1024 * dtype.itemsize, dtype=torch.uint8).view(dtype)
    q = (words[:, None].long() >> torch.arange(0, 8, bits)).flatten() & (1 << bits) - 1
    q = torch.where(q >> bits - 1 == 1, q - (1 << bits), q) if signed else q
    out = torch.empty(1024, dtype=dtype, device=backend.device)
    kernel = unpack[(1,)](words.view(word).to(backend.device), scales.to(backend.device), out, bits, signed, zero)
    wanted = ((q - zero).float() * scales.float()).to(dtype)
    torch.testing.assert_close(out.cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    assert not converts_integers(kernel)


@despina.jit
def repeated(table, out, first):
    at = first + tl.arange(0, 64)
    tl.store(out + tl.arange(0, 64), tl.load(table + 64 + at // 8) * 100 + at % 8)


@compiled_backends
@pytest.mark.parametrize("first", [64, 0, -16, -128])
def test_a_negative_index_still_truncates_toward_zero(backend, first):
    table, at = torch.arange(128, dtype=torch.int32), torch.arange(first, first + 64)
    out = torch.empty(64, dtype=torch.int32, device=backend.device)
    repeated[(1,)](table.to(backend.device), out, first)
    assert torch.equal(out.cpu().long(), (64 + at.div(8, rounding_mode="trunc")) * 100 + at.fmod(8))


@despina.jit
def recurrence(x, order, out, steps):
    at, state = tl.arange(0, 128), tl.zeros((128,), tl.int32)
    for step in range(steps):
        state = state * 3 + tl.load(x + tl.load(order + step) * 128 + at)
        tl.store(out + (step + 1) * 128 + at, state)


@compiled_backends
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("steps", [0, 2, 7])
def test_a_recurrence_loads_ahead_but_never_past_its_end_or_its_own_stores(backend, steps, in_place):
    x, order = random_integers(0, 9, 8, 128, dtype=torch.int32), torch.arange(max(steps, 1), dtype=torch.int32)
    wanted, state = x.clone(), 0
    for step in range(steps):
        wanted[step + 1] = state = state * 3 + (wanted if in_place else x)[step]
    x = x.to(backend.device)
    out = x if in_place else x.clone()
    kernel = recurrence[(1,)](x, order.to(backend.device), out, steps)
    assert torch.equal(out.cpu(), wanted)
    assert in_place or kernel.asm["ttgir"].count("prefetched=True") >= 4


@despina.jit
def times_identity(packed, scales, out, FORMAT: tl.constexpr):
    rows, k = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 32)
    identity = (k[:, None] == k[None, :]).to(tl.float16 if FORMAT == "fp16" else tl.bfloat16)
    weights = tl.load(packed + rows * 16 + tl.arange(0, 16)[None, :])
    product = tl.dot_scaled(weights, tl.load(scales + rows), "e2m1", identity, None, FORMAT)
    tl.store(out + rows * 32 + k[None, :], product)


@pytest.mark.parametrize(("format", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_fp4_is_rounded_once_under_every_scale(backend, format, dtype):
    """Each row has one code, in one place, so that an infinity spoils only zeros."""
    codes, exponents = torch.cartesian_prod(torch.tensor([1, 3, 7, 13]), torch.arange(256)).T
    rows, places = torch.arange(len(codes)), torch.arange(len(codes)) % 32
    packed = torch.zeros(len(codes), 16, dtype=torch.uint8)
    packed[rows, places // 2] = (codes << places % 2 * 4).to(torch.uint8)
    out = torch.empty(len(codes), 32, device=backend.device)
    times_identity[(len(codes) // 64,)](packed.to(out.device), exponents.to(out.device, torch.uint8), out, format)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)[codes & 7] * (1 - (codes >> 3) * 2)
    wanted = torch.where(exponents == 255, torch.nan, values * 2.0 ** (exponents - 127).double()).to(dtype).float()
    torch.testing.assert_close(out.cpu()[rows, places], wanted, rtol=0, atol=0, equal_nan=True)


@despina.jit
def two_products(q, keys, values, out, length, ROWS: tl.constexpr):
    rows, dims, total = tl.arange(0, ROWS)[:, None], tl.arange(0, 64), tl.zeros((ROWS, 64), tl.float32)
    x = tl.load(q + rows * 64 + dims[None, :])
    for start in range(0, length, 64):
        k = tl.load(keys + (start + dims)[None, :] * 64 + dims[:, None]).to(tl.float16)
        v = tl.load(values + (start + dims)[:, None] * 64 + dims[None, :]).to(tl.float16)
        scores = tl.dot(x, k)
        total += tl.dot((scores - tl.max(scores, 1)[:, None]).to(tl.float16), v)
    tl.store(out + rows * 64 + dims[None, :], total)


@compiled_backends
@pytest.mark.parametrize("rows", [16, 64])
def test_attention_over_a_quantised_cache_keeps_its_rows_in_warps(backend, rows):
    q = random_integers(-2, 3, rows, 64, dtype=torch.float16)
    keys, values = (random_integers(-2, high, 128, 64, dtype=torch.int8) for high in (3, 4))
    out = torch.empty(rows, 64, device=backend.device)
    kernel = two_products[(1,)](*(each.to(backend.device) for each in (q, keys, values)), out, 128, rows)
    scores = (q.double() @ keys.double().T).view(rows, 2, 64)
    assert torch.equal(out.cpu().double(), (scores - scores.amax(2, True)).view(rows, 128) @ values.double())
    assert not any("is transposed" in note.text for note in kernel.lowered.notes)
