"""The CPU's kernel for a few tokens, against float64 products of the dequantised weight."""

import math

import pytest
import torch

import despina
from despina import ops
from despina.ops.gemm import cpu_gemv

WEIGHTS = {
    "fp8": ("fp8", {}),
    "fp8 by row": ("fp8", {"per": "row", "element": "e5m2"}),
    "fp8_block": ("fp8_block", {}),
    "runs of fp8_block": ("fp8_block", {"block": (1, 128)}),
    "mxfp8": ("mxfp8", {}),
    "mxfp4": ("mxfp4", {"block": (32, 32)}),
    "nvfp4": ("nvfp4", {}),
    "int4": ("int4", {"block": 48}),
    "int4 with zero points": ("int4", {"block": -1, "symmetric": False}),
}


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The shape of the activations in each product that the kernel takes."""
    shapes, multiply = [], cpu_gemv.multiply
    monkeypatch.setattr(cpu_gemv, "multiply", lambda a, b: shapes.append(a.shape) or multiply(a, b))
    torch.manual_seed(0)
    with despina.configure(cpu="native"):
        yield shapes


@pytest.mark.parametrize("columns", [512, 461])
@pytest.mark.parametrize("name", WEIGHTS)
def test_every_format(products, name, columns):
    format, options = WEIGHTS[name]
    sizes = 2.0 ** torch.randint(-2, 3, (301, 1)) * 2.0 ** torch.randint(-2, 3, (columns,))
    weight = ops.quantize((torch.randn(301, columns) * sizes).bfloat16(), format, **options)
    x, bias = torch.randn(columns, 3).bfloat16().T, torch.randn(301)
    values = weight.dequantize(torch.float64)
    error = ops.linear(x, weight, bias, out_dtype=torch.float32) - (x.double() @ values.T + bias)
    assert (error.abs() < 1e-6 * (x.double().abs() @ values.abs().T + bias.abs())).all() and products == [x.shape]


def test_every_e8m0_scale(products):
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    ones = torch.full((256, 256), 0x22, dtype=torch.uint8)
    x = torch.zeros(1, 512, dtype=torch.bfloat16)
    x[0, 5] = 1
    found = ops.linear(x, ops.QuantizedTensor.from_arrays("mxfp4", ones, block_scales=scales), out_dtype=torch.float32)
    assert found[0, :255].tolist() == [2.0**power for power in range(-127, 128)] and math.isnan(found[0, 255])
    assert products


def test_many_tokens_and_the_interpreter_keep_to_pytorch(products):
    weight, x = ops.quantize(torch.randn(512, 512).bfloat16(), "nvfp4"), torch.randn(5, 512).bfloat16()
    ops.linear(x, weight)
    with despina.configure(cpu="interpreter"):
        ops.linear(x[:1], weight)
    assert not products
