"""Every format equals an independent reference bit for bit, wherever it runs."""

import math

import pytest
import torch

import despina
import despina.language as tl
from despina import ops
from despina.ops.quantization.kernels import codecs

from . import reference
from .samples import awkward, element_of, random, ties

VARIANTS = [
    ("fp8", {"per": "row"}),
    ("fp8", {"per": "row", "element": "e5m2", "power_of_two": True}),
    ("fp8", {"scale": 3 * 2.0**-9}),
    ("fp8", {"scale": 2.0**-100, "element": "e5m2"}),
    ("fp8_block", {"block": (1, 128)}),
    ("fp8_block", {"block": (1, 128), "power_of_two": True, "element": "e5m2"}),
    ("mxfp8", {"element": "e5m2"}),
    ("mxfp4", {"block": (32, 32)}),
    ("nvfp4", {"per": "row"}),
    ("nvfp4", {"scale": 2.0**-8}),
    ("nvfp4", {"block": (16, 16)}),
    ("int4", {"block": 32, "symmetric": False}),
    ("int4", {"block": 48, "symmetric": False}),
    ("int4", {"block": -1}),
]
ALL = [(format, {}) for format in ops.FORMATS] + VARIANTS
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCES = {"fp8": 0.03, "fp8_block": 0.03, "mxfp8": 0.03, "mxfp4": 0.125, "nvfp4": 0.1, "int4": 0.12}


def check(x, format, options, device="cpu"):
    reference.assert_matches(ops.quantize(x.to(device), format, layout="plain", **options), x, format, **options)


def check_awkward(format, options, dtype, device="cpu"):
    # One huge row would round all others to zero, where they share its scale.
    shared = format in ("fp8", "nvfp4", "fp8_block") and not {"per", "scale"} & options.keys()
    square = options.get("block") == (32, 32)
    check(awkward(element_of(format, options), dtype, extremes=not (shared or square)), format, options, device)


@pytest.mark.parametrize(("format", "options"), ALL, ids=str)
def test_ties_zeros_subnormals_and_non_finite_values(format, options, device):
    simulated = despina.core.settings.current().target is not None
    for dtype in [DTYPES[ALL.index((format, options)) % 3]] if simulated else DTYPES:
        check_awkward(format, options, dtype, device)


@pytest.mark.parametrize("format", ops.FORMATS)
def test_every_target(format, simulated_target):
    options = {"fp8": {"per": "row"}, "fp8_block": {"block": 128}, "nvfp4": {"per": "row"}}.get(format, {})
    with despina.configure(target=simulated_target):
        check(awkward(element_of(format, options), torch.float32, 160), format, options)


def test_e5m2_without_a_conversion_instruction():
    with despina.configure(target="sm_80"):
        check_awkward("fp8", {"per": "row", "element": "e5m2"}, torch.float32)


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_every_bfloat16(element, device):
    x = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).reshape(64, 1024)
    for scale in (1.0, 0.3):
        check(x, "fp8", {"scale": scale, "element": element}, device)


@despina.jit
def divide(x, divisors, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + at, codecs.quotient(tl.load(x + at), tl.load(divisors + at)))


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_short_division_is_correctly_rounded(backend):
    count, generator = 9 << 20, torch.Generator().manual_seed(0)
    bits = torch.randint(1 << 23, 0x7F800000, (count,), generator=generator, dtype=torch.int32)
    bits[::7] |= 0x7FFFFF
    # Every mantissa is a divisor once.
    bits[: 1 << 23] = bits[: 1 << 23] & 0x7F800000 | torch.arange(1 << 23, dtype=torch.int32)
    divisors = bits.view(torch.float32)
    halfway = ties("e5m2")[0]
    wanted = halfway[torch.randint(len(halfway), (count,), generator=generator)]
    wanted[::2] *= 1 + torch.rand(count // 2, generator=generator)
    x = (wanted * divisors).nan_to_num()
    out = torch.empty(count, device=backend.device)
    tile = 4096 if backend.device == "cuda" else 1 << 16
    divide[(count // tile,)](x.to(backend.device), divisors.to(backend.device), out, tile)
    reference.assert_same_bits(out, x / divisors)


@pytest.mark.parametrize("format", ops.FORMATS)
def test_nothing_that_is_not_finite_reads_back_finite_and_other_blocks_are_unharmed(format):
    x = random(3, 256, dtype=torch.float32)
    options = {"block": 128} if format == "fp8_block" else {}
    x[1, 5] = 0
    clean = ops.quantize(x, format, **options)
    for value in (math.nan, math.inf, -math.inf):
        x[1, 5] = value
        values, wanted = ops.quantize(x, format, **options).dequantize(), clean.dequantize()
        wanted[1, 5 if format == "fp8" else slice(clean.block[1])] = math.nan
        reference.assert_same_bits(values, wanted)


@pytest.mark.parametrize("format", ops.FORMATS)
def test_the_error_is_that_of_the_format(format):
    x = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    error = (ops.quantize(x, format).dequantize() - x).norm() / x.norm()
    assert 0.8 * TOLERANCES[format] < error < TOLERANCES[format]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ops.FORMATS)
def test_the_largest_values_read_back_finite(format, dtype):
    x = torch.tensor([1.0, -1.0, 0.99, -0.5]).double().mul(torch.finfo(dtype).max).to(dtype)
    torch.testing.assert_close(ops.quantize(x, format).dequantize().double(), x.double(), rtol=0.1, atol=0)


def test_a_true_overflow_is_infinite(device):
    narrowed = ops.quantize(torch.tensor([1e5, -1e5], device=device), "mxfp8").dequantize(torch.float16)
    assert narrowed.tolist() == [math.inf, -math.inf]


def test_known_codes():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -6.0, -0.0])
    quantized = ops.quantize(4 * x, "mxfp4")
    assert quantized.data.tolist() == [0x20, 0x42, 0x64, 0xF6, 0x08] and quantized.block_scales.tolist() == [129]
    assert ops.quantize(torch.tensor([6.001]), "mxfp4").block_scales.tolist() == [128]


LAYOUTS = {
    "vector": lambda x: x(4500),
    "one": lambda x: x(1, 1),
    "column": lambda x: x(70, 1),
    "batched": lambda x: x(2, 2, 131, 18),
    "transposed": lambda x: x(2, 131, 70).mT,
    "sliced": lambda x: x(3, 9, 301)[:, 1::2, 3::2],
    "permuted": lambda x: x(3, 2, 5, 32).transpose(0, 1),
    "expanded": lambda x: x(1, 48).expand(5, 48),
}
BY_LAYOUT = [*[(format, {}) for format in ops.FORMATS], ("fp8", {"per": "row"}), ("nvfp4", {"per": "matrix"})]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_shape_and_stride(layout, device):
    x = LAYOUTS[layout](lambda *shape: random(*shape).to(device))
    simulated = despina.core.settings.current().target is not None
    cases = [*BY_LAYOUT, ("int4", {"block": -1, "symmetric": False})]
    for format, options in (
        cases[list(LAYOUTS).index(layout) % 3 :: 3] if simulated and layout != "transposed" else cases
    ):
        check(x, format, options, device)


def test_a_row_that_is_longer_than_any_tile(device):
    check(random(2, 33000), "fp8", {"per": "row"}, device)


@pytest.mark.parametrize("shape", [(0,), (0, 40), (3, 0), (0, 3, 40), (2, 0, 40)], ids=str)
def test_empty_tensors(shape, device):
    for format, options in [*BY_LAYOUT, ("int4", {"block": -1})]:
        quantized = ops.quantize(torch.empty(shape, device=device), format, **options)
        assert quantized.shape == quantized.dequantize().shape == shape
        scale = quantized.in_layout("plain").scale
        assert scale is None or (scale == 1).all()


def test_the_cpu_decodes_in_chunks():
    check(random(700, 401), "fp8", {"per": "row"})
    check(random(1100, 256, dtype=torch.float32), "int4", {"symmetric": False})


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    rows = random(128, 16384).cuda()
    x = torch.zeros(2**18 + 128, 16384, dtype=torch.bfloat16, device="cuda")
    x[-128:] = rows
    for format in ("fp8", "nvfp4"):
        by_rows, by_columns = ops.quantize_both(x, format)
        wanted = ops.quantize_both(rows, format)
        reference.assert_same_bits(by_rows.dequantize()[-128:], wanted[0].dequantize())
        reference.assert_same_bits(by_columns.dequantize()[:, -128:], wanted[1].dequantize())
