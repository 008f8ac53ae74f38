"""Shape operations, reductions, scans, sorting and dots."""

import pytest
import torch

import despina
import despina.language as tl


@despina.jit
def load_tile(pointer, shape: tl.constexpr):
    return tl.load(pointer + tl.arange(0, product(shape)).reshape(shape))


@despina.constexpr_function
def product(shape):
    return torch.Size(shape).numel()


@despina.jit
def keep_latest(value, valid, next_value, next_valid):
    return tl.where(next_valid, next_value, value), valid | next_valid


def check(backend, expression, expected, tolerance=0.0, **inputs):
    """Evaluate an expression of whole tensors in a kernel, and compare its shape and its values."""
    lines = [f"def kernel(out, {', '.join(inputs)}):"]
    lines += [f"{name} = load_tile({name}, {tuple(value.shape)})" for name, value in inputs.items()]
    lines += [f"result = {expression}", f"tl.static_assert(result.shape == {tuple(expected.shape)}, f'{{result}}')"]
    text = "\n    ".join([*lines, "tl.store(out + tl.arange(0, result.numel), tl.ravel(result))\n"])
    scope = dict(globals())
    exec(text, scope)
    out = torch.empty(expected.shape, dtype=expected.dtype, device=backend.device)
    despina.jit(scope["kernel"])[(1,)](out, *(value.contiguous().to(backend.device) for value in inputs.values()))
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=tolerance, equal_nan=True)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64).to(dtype)


def forward_filled(x):
    latest = torch.where(x > 0, torch.arange(x.shape[1]), -1).cummax(1).values
    return torch.where(latest >= 0, x.gather(1, latest.clamp(min=0)), 0)


EXACT = {
    "x.reshape(4, 2, 16).permute(2, 0, 1)": lambda x: x.reshape(4, 2, 16).permute(2, 0, 1),
    "tl.squeeze(x.T[None, ..., None], 0).broadcast_to(16, 8, 2)": lambda x: x.T[..., None].expand(16, 8, 2),
    "tl.interleave(*x.reshape(8, 8, 2).split()[::-1])": lambda x: x.reshape(8, 8, 2).flip(2).reshape(8, 16),
    "tl.cat(tl.cat(x, -x), tl.cat(x, x), dim=1)": lambda x: torch.cat([torch.cat([x, -x]), torch.cat([x, x])], 1),
    "tl.flip(tl.flip(x, 0))": lambda x: x.flip(0, 1),
    "tl.gather(x, (tl.arange(0, 32) * 5 % 8).reshape(2, 16), 0)": (
        lambda x: x.gather(0, (torch.arange(32) * 5 % 8).reshape(2, 16))
    ),
    "tl.sort(x)": lambda x: x.sort(1).values,
    "tl.sort(x, 0, descending=True)": lambda x: x.sort(0, descending=True).values,
    "tl.topk(x, 4)": lambda x: x.topk(4).values,
    "tl.topk(x, 1, descending=False)": lambda x: x.topk(1, largest=False).values,
    "tl.max(x, 0, keep_dims=True) - tl.min(x)": lambda x: x.amax(0, keepdim=True).float() - x.min().float(),
    "tl.argmax(x.to(tl.int32), 1) + tl.argmin(x, None)": lambda x: x.int().argmax(1) + x.argmin(),
    "tl.sum(x > 0, 1)": lambda x: (x > 0).sum(1),
    "tl.histogram((x * 3).to(tl.int32).ravel(), 4, x.ravel() > 0)": (
        lambda x: (x * 3).int()[x > 0].bincount(minlength=4)[:4]
    ),
    "tl.associative_scan((tl.where(x > 0, x, 0), x > 0), 1, keep_latest)[0]": forward_filled,
}


@pytest.mark.parametrize("expression", EXACT)
def test_exact_operations_on_bf16(backend, expression):
    x = normal(8, 16, dtype=torch.bfloat16)
    check(backend, expression, EXACT[expression](x), x=x)


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("tl.sum(x, 1)", lambda x: x.sum(1)),
        ("x.cumsum(1, reverse=True) + x.cumprod(0)", lambda x: x.flip(1).cumsum(1).flip(1) + x.cumprod(0)),
        ("tl.softmax(x, 1)", lambda x: x.softmax(1)),
        ("tl.reduce(x, 0, tl.maximum)", lambda x: x.amax(0)),
    ],
)
def test_float_reductions(backend, expression, reference):
    x = normal(8, 32)
    check(backend, expression, reference(x.double()), 1e-5, x=x)


def test_sorting_keeps_every_element(backend):
    x = torch.tensor([2.0, torch.nan, -0.0, 0.0, 2.0, -1.0, 0.0, torch.inf])
    check(backend, "tl.sort(tl.sort(x).to(tl.int32, bitcast=True))", x.view(torch.int32).sort().values, x=x)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (torch.bfloat16, None, 1e-5),
        (torch.float32, "tf32", 3e-2),
        (torch.float32, "ieee", 1e-5),
        (torch.float32, "tf32x3", 2e-5),
        (torch.float32, "bf16x3", 3e-4),
        (torch.float32, "bf16x6", 2e-5),
        (torch.float64, None, 1e-13),
    ],
)
def test_dot_precisions(backend, dtype, precision, tolerance):
    a, b = normal(16, 32, dtype=dtype), normal(32, 8, dtype=dtype)
    check(backend, f"tl.dot(a, b, input_precision={precision!r})", a.double() @ b.double(), tolerance, a=a, b=b)


def test_a_split_dot_keeps_infinities(backend):
    a, b = torch.ones(16, 16), torch.full((16, 16), 1.1)
    a[0, 0] = torch.inf
    check(backend, "tl.dot(a, b, input_precision='tf32x3')", a @ b, 1e-5, a=a, b=b)


@pytest.mark.parametrize(("left", "right"), [((1, 2), (2, 4)), ((2, 2, 4, 8), (2, 2, 8, 2))])
def test_integer_dots_of_any_size_and_rank(backend, left, right):
    a, b = (normal(*left) * 30).to(torch.int8), (normal(*right) * 30).to(torch.int8)
    check(backend, "tl.dot(a, b, tl.dot(a, b))", 2 * (a.int() @ b.int()), a=a, b=b)


@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.parametrize("scale_format", ["e8m0", "e4m3"])
def test_dot_scaled(backend, scale_format, along_k):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (16, 64), generator=generator)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    values = torch.cat([magnitudes, -magnitudes])[codes]
    packed = (codes[:, ::2] + 16 * codes[:, 1::2] if along_k else codes[::2] + 16 * codes[1::2]).to(torch.uint8)
    if scale_format == "e8m0":
        scales = torch.randint(124, 130, (16, 2), generator=generator, dtype=torch.uint8)
        scales[3, 1] = 255
        factors = torch.where(scales == 255, torch.nan, 2.0 ** (scales.double() - 127)).repeat_interleave(32, 1)
    else:
        scales = normal(16, 4).abs().to(torch.float8_e4m3fn)
        factors = scales.double().repeat_interleave(16, 1)
    b = normal(64, 16).to(torch.float8_e5m2)
    expression = f"tl.dot_scaled(a, scales, 'e2m1', b, None, 'e5m2', lhs_k_pack={along_k})"
    check(backend, expression, (values * factors) @ b.double(), 1e-3, a=packed, scales=scales, b=b)
