"""Every format and layout on either side, against float64 products of the dequantised operands."""

import math

import pytest
import torch

from despina import ops

from .reference import BF16, FP16, FP32, assert_right, exact, integers, noise, operand

# Where a scale has more than a few bits, a decoded operand is rounded to 16. Hopper sums FP8 in about 14.
ROUNDED, FP8_SUMS = 4e-3, 1e-3


def noise_of(*formats):
    return ROUNDED if {"int4", "fp8_block"} & set(formats) else FP8_SUMS if set(formats) == {"fp8"} else 2e-5


@pytest.mark.parametrize("format", ["dense", *ops.FORMATS])
def test_weights(any_device, format):
    x, weight = noise(9, 208, device=any_device), operand(format, 80, 208, device=any_device)
    assert_right(x, weight.mT, noise=noise_of("dense", format), out_dtype=FP32)


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4"])
def test_both_sides(any_device, format):
    block = {"block": (1, 128)} if format == "fp8_block" else {}
    x = operand(format, 70, 288, device=any_device, layout="plain", **block)
    weight = operand(format, 144, 288, device=any_device, layout="plain")
    assert_right(x, weight.mT, noise=FP8_SUMS if format.startswith("fp8") else 2e-5, out_dtype=FP32)


CASES = {
    "fp8 by row": (("fp8", {"per": "row", "element": "e5m2"}), ("fp8", {"per": "row"})),
    "fp8 by fp8_block": (("fp8", {"per": "row"}), ("fp8_block", {})),
    "runs of fp8_block": (("fp8_block", {"block": (1, 128)}), ("fp8_block", {"block": (1, 128)})),
    "mxfp8 by mxfp4": (("mxfp8", {"element": "e5m2"}), ("mxfp4", {})),
    "nvfp4 by dense": (("nvfp4", {"layout": "swizzled"}), ("dense", {})),
    "two in fragments": (("int4", {"layout": "fragments"}), ("int4", {"layout": "fragments"})),
    "zero points": (("dense", {}), ("int4", {"symmetric": False, "block": 32})),
    "plain zero points": (("int4", {"symmetric": False, "block": 48}), ("int4", {"block": -1, "layout": "plain"})),
    "a whole row": (("dense", {}), ("int4", {"block": -1})),
    "nvfp4 by row": (("dense", {}), ("nvfp4", {"per": "row"})),
}


@pytest.mark.parametrize("case", CASES)
def test_mixtures_of_odd_length(device, case):
    (a_format, a_options), (b_format, b_options) = CASES[case]
    a, b = operand(a_format, 5, 163, device=device, **a_options), operand(b_format, 37, 163, device=device, **b_options)
    assert_right(a, b.mT, noise=noise_of(a_format, b_format), out_dtype=FP32)


WIDE_RANGES = [
    ("mxfp4", {"layout": "plain"}),
    ("mxfp4", {}),
    ("mxfp8", {}),
    ("int4", {"layout": "plain", "block": 32, "symmetric": False}),
    ("int4", {"block": 32}),
    ("fp8_block", {}),
    ("fp8", {"per": "row"}),
    ("nvfp4", {"per": "row"}),
    ("nvfp4", {}),
]


def check_range_against_fp16(device, format, options, order):
    """The blocks of one row lie far above and far below FP16's range. Each row of `x` meets one block."""
    sizes = torch.tensor([1e7, 1e-10]).repeat_interleave(32) * torch.tensor([1, 1e-3]).repeat(32)[:, None]
    weight = ops.quantize((torch.randn(64, 64) * sizes).to(device), format, **options)
    x = (torch.block_diag(torch.randn(4, 32), torch.randn(4, 32)) / 8).to(device, FP16)
    a, b = {"weight": (x, weight.mT), "across k": (x, weight), "left": (weight, x.T)}[order]
    got, wanted = ops.matmul(a, b, out_dtype=FP32).cpu(), exact(a) @ exact(b)
    assert ((got - wanted).abs() <= 5e-5 * (exact(a).abs() @ exact(b).abs())).all()


@pytest.mark.parametrize("order", ["weight", "across k"])
@pytest.mark.parametrize(("format", "options"), WIDE_RANGES, ids=str)
def test_weights_keep_their_range_against_fp16(device, format, options, order):
    check_range_against_fp16(device, format, options, order)


@pytest.mark.parametrize(("format", "options", "order"), [("mxfp4", {}, "weight"), ("int4", {"block": 32}, "left")])
def test_range_against_fp16_on_each_target(any_device, format, options, order):
    check_range_against_fp16(any_device, format, options, order)


@pytest.mark.parametrize("format", ops.FORMATS)
def test_blocks_across_k(device, format):
    """As in the gradient of a layer's input."""
    options = {"per": "row"} if format == "fp8" else {}
    assert_right(noise(6, 70, device=device), operand(format, 70, 100, device=device, **options), noise=ROUNDED)
    if format in ("fp8", "nvfp4"):
        a = operand(format, 70, 20, device=device, layout="plain")
        assert_right(a.mT, noise(70, 24, device=device), noise=ROUNDED)


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4", "int4"])
@pytest.mark.parametrize("gathers", [False, True])
def test_rows_that_start_inside_a_block(device, format, gathers):
    a, options = operand(format, 32, 150, device=device).mT, {"ragged_m": integers([0, 13, 150], device)}
    gather = torch.randperm(150, device=device) if gathers else None
    assert_right(a, noise(2, 32, 16, device=device), gather=gather, noise=ROUNDED, **options)


@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize("format", ["dense", "fp8", "mxfp4", "nvfp4", "int4"])
def test_other_dtypes(device, format, dtype):
    x, weight = noise(7, 128, dtype=dtype, device=device), operand(format, 48, 128, dtype=dtype, device=device)
    assert assert_right(x, weight.mT, noise=5e-4 if dtype == FP16 else 2e-6).dtype == dtype


def test_many_rows_against_a_scale_for_each_column(device):
    a, b = (operand("fp8_block", rows, 256, block=(1, 128), device=device) for rows in (520, 48))
    assert_right(a, b.mT, noise=FP8_SUMS, out_dtype=FP32)


def test_fast_accumulation(device):
    a, b = operand("fp8", 64, 256, device=device), operand("fp8", 64, 256, device=device)
    assert_right(a, b.mT, noise=3e-3, fast_accumulation=True, out_dtype=FP32)


def raw(format, layout, rows=32, columns=128):
    """Every code, and scales from all over their range."""
    data = torch.randperm(rows * columns // 2).remainder(256).to(torch.uint8).view(rows, -1)
    if format == "mxfp4":
        scales = torch.linspace(0, 220, rows)[:, None] + torch.randint(0, 30, (rows, columns // 32))
        scales[3, 1] = 255
        return ops.QuantizedTensor.from_arrays(format, data, block_scales=scales.to(torch.uint8), layout=layout)
    scales = torch.arange(rows * columns // 16).to(torch.uint8).view(rows, -1).view(torch.float8_e4m3fn)
    return ops.QuantizedTensor.from_arrays(format, data, block_scales=scales, scale=torch.tensor(0.5), layout=layout)


@pytest.mark.parametrize("layout", ["plain", "fragments", "swizzled"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_every_code_and_scale_is_decoded_exactly(device, format, layout):
    torch.manual_seed(1)
    wanted = raw(format, "plain").dequantize(FP32)
    torch.manual_seed(1)
    weight = raw(format, layout).to(device)
    torch.testing.assert_close(weight.dequantize(FP32).cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    got = ops.linear(torch.eye(128, dtype=BF16, device=device), weight, out_dtype=FP32).cpu().T
    wanted[wanted.isnan().any(1)] = math.nan
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-38, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17, 65), (0, 32), (16, 0), (0, 16, 64), (130, 200)])
@pytest.mark.parametrize(
    ("format", "layout"),
    [*((name, "fragments") for name in ("mxfp4", "nvfp4", "int4")), ("mxfp8", "swizzled"), ("nvfp4", "swizzled")],
)
def test_layouts_lose_nothing(format, layout, shape):
    plain = operand(format, *shape, layout="plain", **({"symmetric": False} if format == "int4" else {}))
    for before, after in zip(plain.parts, plain.in_layout(layout).in_layout("plain").parts):
        assert (before is None and after is None) or torch.equal(before.float(), after.float())


def test_swizzled_scales_are_in_the_order_of_the_hardware():
    weight = operand("mxfp4", 256, 256, layout="plain")
    row, column = torch.meshgrid(torch.arange(256), torch.arange(8), indexing="ij")
    offsets = 512 * (row // 128 * 2 + column // 4) + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4
    assert torch.equal(weight.in_layout("swizzled").block_scales.flatten()[offsets], weight.block_scales)


def test_a_layout_that_a_format_lacks_is_refused():
    with pytest.raises(ops.OperandError, match="it is for 4-bit formats"):
        operand("fp8", 16, 16, layout="fragments")


def test_nan_outside_a_range_of_k_stays_out(device):
    a, b = noise(8, 96, device=device), noise(96, 16, device=device)
    a[:, :3], b[90:] = math.nan, math.nan
    assert assert_right(a, b, ragged_k=integers([3, 40, 90], device)).isfinite().all()
