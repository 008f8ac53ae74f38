"""Promotion, operators, conversions, math and random streams."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import despina
import despina.language as tl


def compute(backend, expression, *inputs, dtype=None):
    """Evaluate an expression of the vectors `x` and `y` in a kernel."""
    text = (
        "def kernel(X, Y, out, N: tl.constexpr):\n"
        "    at = tl.arange(0, N)\n"
        "    x, y = tl.load(X + at), tl.load(Y + at)\n"
        f"    tl.store(out + at, {expression})\n"
    )
    scope = {"tl": tl}
    exec(text, scope)
    x, y = inputs[0].to(backend.device), inputs[-1].to(backend.device)
    out = torch.empty_like(x, dtype=dtype)
    despina.jit(scope["kernel"])[(1,)](x, y, out, len(x))
    return out.cpu()


def normal(seed, dtype=torch.float32, count=64):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


@despina.jit
def one(dtype: tl.constexpr):
    return tl.full((2,), 1, dtype)


@despina.jit
def two():
    return 2.0


def test_result_types_are_those_of_triton():
    @despina.jit
    def kernel(out):
        half, brain, byte, flag = one(tl.float16), one(tl.bfloat16), one(tl.int8), one(tl.int1)
        assigned = 2.0
        kept: tl.constexpr = 2.0
        for value, dtype in (
            (half * 2.0, tl.float16),
            (half * kept, tl.float16),
            (half * assigned, tl.float32),
            (half * two(), tl.float32),
            (half + brain, tl.float16),
            (half + byte, tl.float16),
            (half / half, tl.float32),
            (brain * brain, tl.bfloat16),
            (brain + byte, tl.float32),
            (byte + 1, tl.int8),
            (byte * 1.5, tl.float32),
            (byte + one(tl.uint8), tl.uint8),
            (one(tl.uint32) + one(tl.int64), tl.int64),
            (flag + flag, tl.int1),
            (flag + 1, tl.int32),
            (one(tl.float8e5) + one(tl.float8e4nv), tl.float16),
            (tl.where(flag, half, 0.0), tl.float16),
            (tl.maximum(half, 0.0), tl.float32),
            (tl.maximum(brain, brain), tl.float32),
            (tl.sum(brain), tl.bfloat16),
            (tl.sum(flag), tl.uint32),
            (tl.max(one(tl.uint8)), tl.int32),
            (tl.cumsum(brain), tl.float32),
            (tl.to_tensor(2**31), tl.uint32),
            (tl.to_tensor(1e50), tl.float64),
        ):
            tl.static_assert(value.dtype == dtype, f"{value} should be {dtype}")
            tl.atomic_add(out, 1)

    out = torch.zeros(1, dtype=torch.int32)
    kernel[(1,)](out)
    assert out.item() == 25


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("x // y * 100 + x % y", lambda x, y: torch.div(x, y, rounding_mode="trunc") * 100 + torch.fmod(x, y)),
        ("x * (-7 // 2)", lambda x, y: x * -4),
        ("(x >> tl.full((), 2, tl.uint32)).to(tl.int32)", lambda x, y: x >> 2),
        ("((x > 0) + (y > 0)).to(tl.int32)", lambda x, y: ((x > 0) ^ (y > 0)).int()),
        ("tl.umulhi(x, y)", lambda x, y: torch.tensor([(a % 2**32) * (b % 2**32) >> 32 for a, b in pairs(x, y)]).int()),
        ("tl.clamp(x, -3, 4) + min(x, y, 2)", lambda x, y: x.clamp(-3, 4) + torch.minimum(x, y).clamp(max=2)),
    ],
)
def test_integer_operators(backend, expression, reference):
    x, y = torch.arange(-16, 16, dtype=torch.int32), torch.tensor([3, -5, 7, -2] * 8, dtype=torch.int32)
    assert torch.equal(compute(backend, expression, x, y), reference(x, y))


def pairs(x, y):
    return zip(x.tolist(), y.tolist())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_round_after_each_operation(backend, dtype):
    x, y = normal(0, dtype), normal(1, dtype)
    result = compute(backend, "tl.where(x > y, (x + y) * x, tl.abs(-y) / x)", x, y)
    assert torch.equal(result, torch.where(x > y, (x + y) * x, (y.abs().float() / x.float()).to(dtype)))


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("tl.exp(x) + tl.exp2(y) + tl.sigmoid(x)", lambda x, y: x.exp() + y.exp2() + x.sigmoid()),
        ("tl.sqrt(x * x + 1) * tl.rsqrt(y * y + 1)", lambda x, y: ((x * x + 1) / (y * y + 1)).sqrt()),
        ("tl.log(tl.abs(x)) + tl.sin(y) + tl.erf(x)", lambda x, y: x.abs().log() + y.sin() + x.erf()),
        ("tl.fma(tl.floor(x), tl.ceil(y), x % y)", lambda x, y: x.floor() * y.ceil() + x.fmod(y)),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_math_functions(backend, expression, reference, dtype, tolerance):
    x, y = normal(2, dtype), normal(3, dtype)
    result = compute(backend, expression, x, y).double()
    torch.testing.assert_close(result, reference(x.double(), y.double()), rtol=tolerance, atol=tolerance)


def test_a_literal_keeps_all_its_bits_beside_fp64(backend):
    x = torch.tensor([0.1, 0.2], dtype=torch.float64)
    assert compute(backend, "tl.where(x == 0.1, tl.maximum(x, 0.3), 0.7)", x).tolist() == [0.3, 0.7]


def test_nan_is_skipped_unless_it_is_propagated(backend):
    x, y = torch.tensor([math.nan, 1.0]), torch.tensor([2.0, math.nan])
    assert compute(backend, "tl.maximum(x, y)", x, y).tolist() == [2.0, 1.0]
    assert compute(backend, "tl.minimum(x, y, tl.PropagateNan.ALL)", x, y).isnan().all()


@pytest.mark.parametrize(
    ("name", "format"), [("float8e4b8", ml_dtypes.float8_e4m3fnuz), ("float8e5b16", ml_dtypes.float8_e5m2fnuz)]
)
def test_formats_without_instructions_convert_exactly(backend, name, format):
    codes = np.arange(256, dtype=np.uint8)
    values = codes.view(format).astype(np.float32)
    decoded = compute(backend, f"x.to(tl.{name}, bitcast=True)", torch.from_numpy(codes), dtype=torch.float32)
    np.testing.assert_array_equal(decoded.numpy(), values)

    ordered = np.sort(np.nan_to_num(values))
    ties = (ordered + np.roll(ordered, 1)) / 2
    probes = np.concatenate([values, ties, np.nextafter(ties, np.float32(np.inf)), ordered * 1.4])
    encoded = compute(backend, f"x.to(tl.{name}).to(tl.uint8, bitcast=True)", torch.tensor(probes), dtype=torch.uint8)
    np.testing.assert_array_equal(encoded.numpy(), probes.clip(ordered[0], ordered[-1]).astype(format).view(np.uint8))


def test_e4b15_is_the_top_of_a_shifted_fp16(backend):
    codes = np.array([code for code in range(256) if code & 0x7F != 0x7F] + [0, 0], dtype=np.uint16)
    values = torch.from_numpy(((codes & 0x7F) << 7 | (codes & 0x80) << 8).view(np.float16))
    encoded = compute(backend, "x.to(tl.float8e4b15).to(tl.uint8, bitcast=True)", values, dtype=torch.uint8)
    assert encoded.tolist() == codes.tolist()
    assert torch.equal(compute(backend, "x.to(tl.float8e4b15, bitcast=True)", encoded, dtype=torch.float16), values)


def test_narrowing_toward_zero(backend):
    x = normal(4)
    result = compute(backend, "x.to(tl.bfloat16, fp_downcast_rounding='rtz')", x)
    assert torch.equal(result, (x.view(torch.int32) & -65536).view(torch.float32))


def philox(seed, offset):
    counter, key = [offset % 2**32, offset >> 32, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_random_streams_are_philox(backend):
    # The published answer for a zero counter and key vouches for the reference.
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    seed, offsets = 2**40 + 17, torch.arange(32) + 2**32 - 16
    words = np.array([philox(seed, offset) for offset in offsets.tolist()], dtype=np.uint32)
    assert compute(backend, f"tl.randint4x({seed}, x)[3]", offsets).tolist() == words[:, 3].tolist()

    signed = words.view(np.int32)
    uniform = np.where(signed < 0, ~signed, signed).astype(np.float32) * np.float32(4.6566127342e-10)
    assert compute(backend, f"tl.rand({seed}, x)", offsets, dtype=torch.float32).tolist() == uniform[:, 0].tolist()
    gaussian = np.sqrt(-2 * np.log(uniform[:, 0].astype(float))) * np.cos(2 * np.pi * uniform[:, 1].astype(float))
    drawn = compute(backend, f"tl.randn({seed}, x)", offsets, dtype=torch.float32)
    np.testing.assert_allclose(drawn, gaussian, rtol=0, atol=1e-5)


def test_inline_ptx_sees_packed_neighbours(backend):
    swap = "tl.inline_asm_elementwise('prmt.b32 $0, $1, 0, 0x0123;', '=r,r', [x], tl.uint8, True, 4)"
    x = torch.arange(256, dtype=torch.uint8).repeat(8)
    assert torch.equal(compute(backend, swap, x), x.view(-1, 4).flip(1).flatten())
