"""Routing and the mixture of experts, against float64."""

import math

import pytest
import torch

import despina
from despina import ops

from .reference import FP32, assert_near, exact_moe, noise, operand
from .test_features import INTERLEAVED

# The hidden values and each expert's results are rounded to BF16.
ROUNDED = 8e-3


def layer(format, activation, device, tokens=11, experts=5):
    rows = 48 if activation in ("silu", "gelu") else 96
    x, logits = noise(tokens, 64, device=device), noise(tokens, experts, dtype=FP32, device=device)
    gate_up, down = operand(format, experts, rows, 64, device=device), operand(format, experts, 64, 48, device=device)
    biases = {"gate_up_bias": noise(experts, rows, device=device), "down_bias": noise(experts, 64, device=device)}
    return (x, logits, gate_up, down, 2), {"activation": activation, **biases}


def assert_moe(arguments, options):
    assert_near(ops.moe(*arguments, **options), exact_moe(*arguments, **options), ROUNDED)


def test_gpt_oss_style(any_device):
    assert_moe(*layer("mxfp4", INTERLEAVED, any_device))


@pytest.mark.parametrize("activation", ["silu", "gelu", "swiglu"])
@pytest.mark.parametrize("format", ["dense", *ops.FORMATS])
def test_every_format_with_every_activation(device, format, activation):
    assert_moe(*layer(format, activation, device, tokens=4, experts=3))


@pytest.mark.parametrize("activation", ["silu", "swiglu"])
@pytest.mark.parametrize("target", ["sm_120", "sm_121"])
def test_mxfp4_on_workstation_cards(target, activation):
    with despina.configure(target=target):
        assert_moe(*layer("mxfp4", activation, "cpu", tokens=6))


def test_empty_and_overloaded_experts(device):
    arguments, options = layer("nvfp4", "swiglu", device, tokens=150, experts=40)
    arguments[1][:, 7] += 100
    arguments[1][:, 39] += 99
    assert_moe(arguments, options)


def test_indices_that_name_no_expert_are_skipped(device):
    (x, logits, gate_up, down, _), options = layer("dense", "silu", device)
    indices, weights = ops.route(logits, 2)
    extra = torch.tensor([-1, 5], device=device).expand(11, 2)
    padded = torch.cat([extra, indices], 1), torch.cat([torch.full_like(weights, math.nan), weights], 1)
    got = ops.experts(x, *padded, gate_up, down, residual=x, **options)
    assert_near(got, exact_moe(x, logits, gate_up, down, 2, **options) + x.cpu(), ROUNDED)


def test_no_tokens(device):
    (x, logits, gate_up, down, _), _ = layer("mxfp4", "swiglu", device, tokens=0)
    assert ops.moe(x[None], logits[None], gate_up, down, 2).shape == (1, 0, 64)


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.08), ("nvfp4", 0.25)])
def test_quantised_activations(device, format, error):
    arguments, options = layer(format, "swiglu", device)
    got, wanted = ops.moe(*arguments, activation_format=format, **options), exact_moe(*arguments, **options)
    assert error / 20 < (got.cpu() - wanted).norm() / wanted.norm() < error


def test_gradients_pass_straight_through_quantised_activations(fast_device):
    (x, *others), options = layer("dense", "swiglu", fast_device)
    quantised, dense = (
        ops.moe(x.requires_grad_(), *others, activation_format=each, **options) for each in ("fp8", None)
    )
    with torch.no_grad():
        assert torch.equal(quantised, ops.moe(x, *others, activation_format="fp8", **options))
    assert_near(
        *torch.autograd.grad(quantised.sum(), x), torch.autograd.grad(dense.sum(), x)[0].cpu().double(), ROUNDED
    )


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (5, 5), (128, 4), (300, 7)])
def test_routing(device, experts, top_k):
    logits = (4 * torch.randn(experts, 9)).round().T
    logits[0], logits[1, 1:], logits[2, ::2] = 0, -math.inf, -0.0
    indices, weights = ops.route(logits.to(device), top_k)
    wanted = [sorted(range(experts), key=lambda expert: -row[expert])[:top_k] for row in logits.tolist()]
    assert indices.tolist() == wanted
    assert_near(weights, logits.double().gather(1, torch.tensor(wanted)).softmax(1), 1e-6)


def test_a_nan_logit_gives_nan_weights_and_real_experts(device):
    indices, weights = ops.route(torch.tensor([[1, 2, -math.nan, 0]], device=device), 2)
    assert indices.tolist() == [[2, 1]] and weights.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300, 5000])
def test_many_tokens_with_memory_linear_in_them(tokens):
    x, logits = noise(tokens, 1024, device="cuda"), torch.randn(tokens, 64, device="cuda")
    gate_up, down = (ops.quantize(torch.randn(64, rows, 1024, device="cuda") / 32, "mxfp4") for rows in (2048, 1024))
    torch.cuda.reset_peak_memory_stats()
    before, got = torch.cuda.memory_allocated(), ops.moe(x, logits, gate_up, down, 4, activation=INTERLEAVED)
    assert torch.cuda.max_memory_allocated() - before < 2**21 + tokens * 2**15 < 2**21 + tokens * gate_up.nbytes
    assert_near(got[-9:], exact_moe(x[-9:], logits[-9:], gate_up, down, 4, INTERLEAVED), ROUNDED)


def test_errors_name_the_argument():
    (x, logits, gate_up, down, _), _ = layer("dense", "swiglu", "cpu")
    with pytest.raises(ops.OperandError, match=r"`gate_up` has shape \[5, 96, 64\].*'silu'"):
        ops.moe(x, logits, gate_up, down, 2, activation="silu")
    with pytest.raises(ops.OperandError, match="`top_k` is 6"):
        ops.moe(x, logits, gate_up, down, 6)
    with pytest.raises(ops.OperandError, match="`router_logits` has shape"):
        ops.moe(x, logits[:, :4], gate_up, down, 2)
