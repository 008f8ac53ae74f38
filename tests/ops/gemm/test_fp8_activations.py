"""`activation_format="fp8"`, against the rounding that the manual defines, worked out here from the stored arrays."""

import dataclasses

import pytest
import torch

from despina import ops
from despina.ops.gemm import expansion

from .reference import FP16, FP32, assert_near, exact, exact_matmul, integers, noise, operand

FP8_SUMS = 2e-3
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def nearest(values, bits, least_step):
    """The nearest number with so many significant bits. Ties go to the even one."""
    steps = torch.ldexp(torch.ones_like(values), torch.frexp(values).exponent - bits).clamp(min=least_step)
    return (values / steps).round() * steps


def rounded_weight(weight):
    plain = weight.to("cpu").in_layout("plain")
    if plain.format.startswith("fp8"):
        return exact(plain)

    def for_each_column(array):
        return array.repeat_interleave(plain.block[1], -1)[..., : plain.shape[-1]]

    nibbles = torch.stack([plain.data & 15, plain.data >> 4], -1).flatten(-2)[..., : plain.shape[-1]].long()
    scales = for_each_column(plain.block_scales.double())
    if plain.format == "nvfp4":
        return nearest(E2M1[nibbles] * scales / 8, 4, 2**-9) * 8 * plain.scale.double()
    if plain.format == "mxfp4":
        unit = 2 ** (scales.amax(-1, keepdim=True) - 127) / 64
        return nearest(E2M1[nibbles] * 2 ** (scales - 127) / unit, 4, 2**-9) * unit
    unit = 2 ** scales.abs().amax(-1, keepdim=True).log2().floor() / 8
    codes = nibbles - (8 if plain.zero_points is None else for_each_column(plain.zero_points))
    return nearest(nearest(codes * nearest(scales / unit, 11, 2**-24), 11, 2**-24), 4, 2**-9) * unit


def by_token(x):
    return ops.quantize(x, "fp8", per="row", layout="plain")


WEIGHTS = {
    "int4 with zero points": ("int4", {"symmetric": False, "block": 32}),
    "int4 by row": ("int4", {"block": -1}),
    "plain int4": ("int4", {"symmetric": False, "block": 48, "layout": "plain"}),
    "nvfp4": ("nvfp4", {}),
    "plain nvfp4": ("nvfp4", {"per": "row", "layout": "plain"}),
    "mxfp4": ("mxfp4", {}),
    "swizzled mxfp4": ("mxfp4", {"layout": "swizzled"}),
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_weight_is_rounded_as_defined(device, kind):
    """The identity reads the weights out one by one. Their blocks differ enough in size to reach E4M3's subnormals."""
    format, options = WEIGHTS[kind]
    sizes = 2.0 ** torch.randint(-14, 1, (24, 6)).repeat_interleave(32, 1) * 2.0 ** torch.randint(-3, 3, (24, 1))
    weight = ops.quantize((torch.randn(24, 192) * sizes)[:, :163].to(device), format, **options)
    options = {"activation_scale": 1.0, "constraints": {"block_m": 256, "block_n": 64, "warps": 4, "split_k": 1}}
    got = ops.linear(torch.eye(163, device=device), weight, activation_format="fp8", **options)
    torch.testing.assert_close(got.cpu().double().T, rounded_weight(weight), rtol=2e-7, atol=0)


@pytest.mark.parametrize("kind", ["int4 with zero points", "nvfp4"])
def test_many_tokens_meet_a_copy_with_the_same_values(device, kind, monkeypatch):
    format, options = WEIGHTS[kind]
    monkeypatch.setitem(expansion.MIN_TOKENS, format, 8)
    weight, picked = operand(format, 24, 1100, device=device, **options), torch.arange(0, 1100, 99)
    got = ops.linear(torch.eye(1100)[picked].to(device), weight, activation_format="fp8", activation_scale=1.0)
    torch.testing.assert_close(got.cpu().double().T, rounded_weight(weight)[:, picked], rtol=2e-7, atol=0)


def test_on_every_target(any_device):
    x, weight = noise(9, 192, device=any_device), operand("int4", 80, 192, device=any_device)
    got = ops.linear(x, weight, activation_format="fp8", out_dtype=FP32)
    assert_near(got, exact(by_token(x)) @ rounded_weight(weight).T, FP8_SUMS)


def test_experts_with_an_epilogue_and_exact_sums(device):
    x, weight = noise(20, 256, dtype=FP16, device=device), operand("int4", 2, 64, 256, dtype=FP16, device=device)
    options = {"ragged_m": integers([0, 7, 20], device), "activation": "swiglu", "bias": noise(2, 64, device=device)}
    got = ops.linear(x, weight, activation_format="fp8", fast_accumulation=False, **options)
    assert got.dtype == FP16
    assert_near(got, exact_matmul(by_token(x), rounded_weight(weight).mT, **options), FP8_SUMS)


def test_how_the_activations_are_quantised(fast_device):
    x, scale = noise(2, 5, 256, device=fast_device), torch.tensor(0.002, device=fast_device)
    blocks = ops.quantize(x, "fp8_block", block=(1, 128), layout="plain")
    for format, given, options, wanted in (
        ("fp8", x, {}, by_token(x)),
        ("fp8_block", x, {}, blocks),
        ("fp8", x, {"activation_scale": scale}, ops.quantize(x, "fp8", scale=scale)),
        ("mxfp4", x, {"activation_scale": 0.002}, ops.quantize(x, "fp8", scale=scale)),
        ("nvfp4", blocks, {}, blocks),
    ):
        weight = operand(format, 48, 256, device=fast_device)
        got = ops.linear(given, weight, activation_format="fp8", **options)
        assert_near(got, exact(wanted) @ rounded_weight(weight).T, FP8_SUMS)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_nan_spoils_only_its_token_or_its_column(device, format):
    x, weight = noise(4, 256, device=device), operand(format, 32, 256, device=device, layout="plain")
    x[1, 7], scales = torch.nan, weight.block_scales.clone()
    scales[5, 1] = 255 if format == "mxfp4" else torch.nan
    got = ops.linear(x, dataclasses.replace(weight, block_scales=scales).in_layout("auto"), activation_format="fp8")
    assert torch.equal(got.isnan().cpu(), (torch.arange(4) == 1)[:, None] | (torch.arange(32) == 5))


def test_gradients_are_those_of_the_product_without_it(fast_device):
    x, weight = noise(6, 128, device=fast_device).requires_grad_(), operand("int4", 32, 128, device=fast_device)
    got, gradient = ops.linear(x, weight, activation_format="fp8"), noise(6, 32, device=fast_device)
    assert torch.equal(got, ops.linear(x.detach(), weight, activation_format="fp8"))
    assert torch.equal(*(torch.autograd.grad(out, x, gradient)[0] for out in (got, ops.linear(x, weight))))


def test_it_is_traced(fast_device):
    x, weight = noise(6, 128, device=fast_device), operand("nvfp4", 32, 128, device=fast_device)

    def layer(x):
        return ops.linear(x, weight, activation_format="fp8")

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_what_cannot_be_multiplied_in_fp8_is_refused():
    x, weight = noise(4, 64), operand("int4", 64, 64)
    for a, b, options, message in (
        (x, noise(64, 64), {}, "`weight` is dense"),
        (x, weight.mT, {}, r"quantised as \[N, K\]"),
        (operand("nvfp4", 4, 64), weight, {}, "`x` is already"),
        (by_token(x), weight, {"activation_scale": 1.0}, "no `activation_scale`"),
        (x, weight, {"activation_scale": torch.ones(4, 1)}, "one number"),
        (x, weight, {"activation_format": "int8"}, "activation_format"),
        (x, weight, {"activation_format": None, "activation_scale": 1.0}, "without an `activation_format`"),
    ):
        with pytest.raises(ops.OperandError, match=message):
            ops.linear(a, b, **{"activation_format": "fp8"} | options)
