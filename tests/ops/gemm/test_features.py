"""Shapes, groups, epilogues and schedules of `ops.matmul`."""

import random

import pytest
import torch

import despina
import despina.language as tl
from despina import ops

from .reference import assert_near, assert_right, exact, exact_matmul, integers, noise, operand

INTERLEAVED = ops.Activation("clamped_swiglu", interleaved=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 3, 5, 32), (32, 16)),
        ((3, 5, 32), (3, 32, 16)),
        ((2, 1, 5, 32), (3, 32, 16)),
        ((32,), (32, 16)),
        ((32,), (3, 32, 16)),
        ((1, 1), (1, 1)),
        ((0, 32), (32, 16)),
        ((5, 0), (0, 16)),
        ((5, 32), (32, 0)),
        ((0, 5, 32), (0, 32, 16)),
    ],
)
def test_shapes(device, a, b):
    bias = noise(b[-1], device=device)
    assert_right(noise(*a, device=device), noise(*b, device=device), bias)


def test_a_bias_and_a_scale_for_each_matrix(device):
    a, b = operand("fp8", 3, 5, 64, per="row", device=device), operand("nvfp4", 3, 16, 64, per="matrix", device=device)
    assert_right(a, b.mT, noise(3, 16, device=device))
    assert_right(a, b[1].mT, residual=noise(3, 5, 16, device=device))


def test_strides(device):
    a, b = noise(40, 23, device=device).T[1::2], noise(80, 50, device=device)[::2, 3:]
    assert_right(a, b, noise(94, device=device)[::2], residual=noise(47, device=device).expand(11, 47))
    assert_right(noise(64, 48, device=device).T, noise(64, 32, device=device))


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "swiglu", "clamped_swiglu", INTERLEAVED])
@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_activations(device, format, activation):
    x, weight, bias = (
        8 * noise(10, 64, device=device),
        operand(format, 160, 64, device=device),
        noise(160, device=device),
    )
    assert_right(x, weight.mT, bias, activation=activation)


def test_halves_that_start_inside_a_band(device):
    assert_right(noise(3, 64, device=device), operand("nvfp4", 44, 64, device=device).mT, activation="swiglu")


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_ragged_rows_with_everything(any_device, format):
    x, weights = noise(20, 64, device=any_device), operand(format, 4, 64, 64, device=any_device)
    gather = torch.randint(-1, 20, (45,), device=any_device)
    scatter = (torch.randperm(51, device=any_device) - 1)[:45].int()
    options = {"gammas": noise(45, device=any_device), "residual": noise(50, 32, device=any_device), "out_rows": 50}
    ragged = {"ragged_m": integers([2, 5, 5, 42, 43], any_device), "gather": gather, "scatter": scatter}
    assert_right(x, weights.mT, noise(4, 64, device=any_device), activation=INTERLEAVED, **ragged, **options)


@pytest.mark.parametrize("format", ["transposed", "dense", "fp8", "nvfp4"])
def test_ragged_depth(any_device, format):
    if format == "transposed":
        a, b = noise(200, 32, device=any_device).T, noise(200, 48, device=any_device)
    else:
        a, b = operand(format, 32, 200, device=any_device), operand(format, 48, 200, device=any_device).mT
    offsets = integers([0, 37, 37, 170, 200], any_device)
    assert_right(a, b, noise(4, 48, device=any_device), ragged_k=offsets, noise=1e-3 if format == "fp8" else 2e-5)


@despina.jit
def shift_by_place(values, rows, columns, mask, table):
    return 2 * values + tl.load(table + rows * 24 + columns, mask, 0.0)


@pytest.mark.parametrize("split_k", [1, 3])
def test_a_users_epilogue(device, split_k):
    x, weights, table = noise(9, 192, device=device), noise(2, 192, 24, device=device), torch.randn(9, 24).to(device)
    options = {"ragged_m": integers([0, 4, 9], device), "scatter": torch.randperm(9, device=device)}
    got = ops.matmul(
        x, weights, epilogue=shift_by_place, epilogue_args=[table], constraints={"split_k": split_k}, **options
    )
    assert_near(got, 2 * exact_matmul(x, weights, **options) + exact(table))


@pytest.mark.parametrize("kind", ["batched", "ragged"])
@pytest.mark.parametrize("format", ops.FORMATS)
def test_output_quantisation(device, format, kind):
    x, weights = noise(2, 10, 64, device=device), noise(2, 282, 64, device=device)
    options = {"activation": "relu"}
    if kind == "ragged":
        x, options = x[0], {"activation": INTERLEAVED, "ragged_m": integers([1, 4, 9], device)}
    scale = torch.tensor(2.0**-7, device=device) if format in ("fp8", "nvfp4") else None
    got = ops.linear(x, weights, out_format=format, out_scale=scale, **options)
    wanted = ops.quantize(ops.linear(x, weights, **options), format, block=got.block, scale=scale, layout="plain")
    assert (got.format, got.shape) == (format, wanted.shape) and torch.equal(got.dequantize(), wanted.dequantize())


def test_an_output_scale_that_is_not_given_is_measured(device):
    x, weight = noise(5, 64, device=device), noise(32, 64, device=device)
    assert torch.equal(ops.linear(x, weight, out_format="fp8").scale, ops.quantize(ops.linear(x, weight), "fp8").scale)


@pytest.mark.parametrize("seed", range(10))
def test_any_schedule_gives_the_product(device, seed):
    choose = random.Random(seed).choice
    format, gated = choose(["dense", "fp8", "mxfp4", "int4"]), choose([None, "swiglu", INTERLEAVED])
    parts = 2 if gated == "swiglu" else choose([1, 2, 3])
    constraints = {
        "block_m": choose([8, 24, 32, 56, 64]),
        "block_n": parts * 64,
        "block_k": choose([64, 128]),
        "parts": parts,
        "swapped": choose([False, True]),
        "split_k": choose([1, 2, 5]),
        "stages": choose([2, 3]),
        "warps": choose([4, 8]),
        "persistent": choose([False, True]),
    }
    constraints["whole_tiles"] = 0 if constraints["split_k"] == 1 else choose([0, 1, 1])
    x, weight = noise(choose([1, 40]), 320, device=device), operand(format, 224, 320, device=device)
    options = {"activation": gated, "constraints": constraints, "noise": 4e-3 if format == "int4" else 2e-5}
    first = assert_right(x, weight.mT, noise(224, device=device), **options)
    assert first.isfinite().all()


@pytest.mark.parametrize("kind", ["batch", "experts", "ragged k", "blocks"])
def test_only_the_last_tiles_are_split(device, kind):
    constraints = {"block_m": 24, "block_n": 64, "block_k": 64, "swapped": True, "split_k": 3, "whole_tiles": 2}
    a, b, options = noise(30, 256, device=device), noise(2, 256, 200, device=device), {}
    if kind == "experts":
        options = {"ragged_m": integers([0, 27, 30], device), "gather": torch.randperm(30).to(device)}
    elif kind == "ragged k":
        b, options = b[0], {"ragged_k": integers([0, 30, 256], device)}
    elif kind == "blocks":
        a, b = (operand("fp8_block", rows, 384, device=device, block=(1, 128)) for rows in (30, 200))
        b, options = b.mT, {"noise": 1e-3}
    assert_right(a, b, noise(200, device=device), constraints=constraints, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 200, 1500])
@pytest.mark.parametrize("format", ["dense", *ops.FORMATS])
def test_large_products_are_right_and_repeat(format, tokens):
    x, weight = noise(tokens, 2880, device="cuda"), operand(format, 2000, 2880, device="cuda")
    got = assert_right(x, weight.mT, noise=4e-3 if format == "int4" else 2e-5)
    assert all(torch.equal(got, ops.linear(x, weight)) for _ in range(5))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.zeros(2**17 + 64, 2**14, dtype=torch.bfloat16, device="cuda")
    x[-64:], weight = noise(64, 2**14, device="cuda"), noise(32, 2**14, device="cuda")
    assert_near(ops.linear(x, weight)[-64:], exact_matmul(x[-64:], weight.T))
    assert_near(ops.linear(weight, x)[:, -64:], exact_matmul(weight, x[-64:].T))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(4, 9)}, r"`x` has shape \[3, 8\] and `weight` \[4, 9\]"),
        ({"weight": torch.ones(8)}, "`weight` has shape .* needs 2 or more axes"),
        ({"weight": torch.ones(4, 8).half()}, "`x` has dtype torch.float32 and `weight` torch.float16"),
        ({"x": torch.ones(3, 8).int()}, "`x` has dtype torch.int32"),
        ({"weight": torch.ones(4, 8, device="meta")}, "`weight` is on meta and `x` is on cpu"),
        ({"bias": torch.ones(5)}, r"`bias` has shape \[5\]"),
        ({"gammas": torch.ones(4)}, r"`gammas` has shape \[4\]"),
        ({"gather": torch.ones(3)}, "`gather` has dtype torch.float32"),
        ({"ragged_m": torch.tensor([0, 3])}, "a matrix for each group"),
        ({"residual": torch.ones(3, 5)}, "`residual` has shape"),
        ({"out_rows": 2}, "`out_rows`"),
        ({"weight": torch.ones(5, 8), "activation": "swiglu"}, "the product has 5 columns"),
        ({"epilogue": print}, "despina.jit"),
        ({"out_scale": torch.ones(())}, "without an `out_format`"),
        ({"constraints": {"blockn": 64}}, "choose from 'block_m', 'block_n'"),
        ({"constraints": {"block_n": 0}}, "a positive integer"),
    ],
)
def test_errors_name_the_argument(arguments, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.linear(**{"x": torch.ones(3, 8), "weight": torch.ones(4, 8)} | arguments)
