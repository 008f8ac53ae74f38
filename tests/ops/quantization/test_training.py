"""What the training recipes need: given scales, amax, both copies at once, stochastic rounding and the transform."""

import math

import pytest
import torch

import despina
from despina import ops

from . import reference
from .samples import random

BOTH = [
    ("fp8", {}),
    ("fp8", {"scale": 0.01, "element": "e5m2"}),
    ("fp8", {"per": "row"}),
    ("fp8", {"per": "matrix", "stochastic_seed": 3}),
    ("fp8_block", {"power_of_two": True}),
    ("fp8_block", {"block": (1, 128)}),
    ("mxfp8", {}),
    ("mxfp4", {"stochastic_seed": 2**63 + 5}),
    ("nvfp4", {"block": (16, 16)}),
    ("nvfp4", {"hadamard": True, "stochastic_seed": -7}),
    ("int4", {"block": 48, "stochastic_seed": 1}),
]


def check_both(x, format, options, device="cpu"):
    amax = torch.zeros(1, device=device)
    rowwise, columnwise, sums = ops.quantize_both(x.to(device), format, amax=amax, column_sums=True, **options)
    with despina.configure(target=None):
        reference.assert_same(rowwise, ops.quantize(x, format, **{**options, "hadamard": False}))
        reference.assert_same(columnwise, ops.quantize(x.mT.contiguous(), format, **options))
    assert amax.item() == x.float().nan_to_num(0, 0, 0).abs().max()
    torch.testing.assert_close(sums.cpu().double(), x.double().sum(-2), rtol=1e-5, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(("format", "options"), BOTH, ids=str)
def test_both_copies_equal_two_quantisations(format, options, device):
    x = random(2, 139, 75)
    x[0, 3, 4], x[1, 137, 70] = math.nan, -math.inf
    check_both(x, format, options, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "options"), BOTH, ids=str)
def test_both_copies_of_a_large_aligned_matrix(format, options):
    check_both(random(1040, 1296), format, options, "cuda")


def test_both_copies_on_every_target(simulated_target):
    with despina.configure(target=simulated_target):
        check_both(random(144, 80), "fp8", {"scale": 0.02})
        check_both(random(32, 32), "nvfp4", {"hadamard": True, "stochastic_seed": 1})


def test_both_copies_of_a_transposed_view_and_with_two_scales(device):
    x, amax = random(40, 150).mT, torch.zeros((), device=device)
    for scales in ((0.5, 0.5), (0.5, 0.25)):
        given = scales[0] if scales[0] == scales[1] else scales
        rowwise, columnwise = ops.quantize_both(x.to(device), "fp8", scale=given, amax=amax.zero_())
        reference.assert_matches(rowwise, x, "fp8", scale=scales[0])
        reference.assert_matches(columnwise, x.mT, "fp8", scale=scales[1])
        assert amax.item() == x.abs().max()


@pytest.mark.parametrize(("shape", "per"), [((5, 40), "tensor"), ((3, 5, 40), "matrix"), ((2, 130, 9), "matrix")])
def test_both_fp8_copies_of_matrices_in_one_tile_or_several(shape, per, device):
    check_both(random(*shape), "fp8", {"per": per}, device)


def test_both_copies_of_nothing(device):
    rowwise, columnwise, sums = ops.quantize_both(torch.empty(0, 5, device=device), "nvfp4", column_sums=True)
    assert (rowwise.shape, columnwise.shape, sums.tolist()) == ((0, 5), (5, 0), [0] * 5)


def test_a_delayed_scale_saturates_is_copied_and_records_the_amax(device):
    x = torch.tensor([[1.0, -3e38, 500.0, math.inf]], device=device)
    scale, history = torch.tensor([0.5], device=device), torch.tensor([7.0, 1.0, 3.4e38], device=device)
    quantized = ops.quantize(x, "fp8", scale=scale, amax=history[1])
    ops.quantize(x, "fp8", scale=scale, amax=history[2])
    scale.fill_(9)
    reference.assert_same_bits(quantized.dequantize(), torch.tensor([[1.0, -224.0, 224.0, math.nan]]))
    assert history.equal(history.new_tensor([7.0, 3e38, 3.4e38]))


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 5, 1), (5, 1)], ids=str)
def test_given_scales_for_matrices_and_rows(shape, device):
    x, scale = random(2, 5, 40), random(*shape, dtype=torch.float32).abs() + 0.01
    quantized = ops.quantize(x.to(device), "fp8", scale=scale.to(device))
    reference.assert_matches(quantized, x, "fp8", scale=scale.expand(2, shape[-2], 1))


def test_amax(device):
    x = random(70, 300)
    x[5, 7], x[69, 299] = math.inf, -1000
    assert ops.amax(x.to(device)).item() == ops.amax(x.to(device).mT).item() == 1000
    assert ops.amax(x[:0].to(device)).item() == ops.amax(torch.full((3,), math.nan, device=device)).item() == 0
    for view in (x[6:], x[6:].mT):
        assert ops.amax(view.to(device), hadamard=True).item() == pytest.approx(reference.hadamard(view).abs().max())


def test_the_hadamard_transform_is_the_matrix_and_keeps_products(device):
    # Sums of small integers are exact, in any order.
    a, b = torch.randint(-50, 50, (2, 9, 53), generator=torch.Generator().manual_seed(0)).float()
    quantized = ops.quantize(a.to(device), "nvfp4", hadamard=True, layout="plain")
    reference.assert_matches(quantized, reference.hadamard(a).float(), "nvfp4")
    assert (reference.hadamard(a) @ reference.hadamard(b).T).equal((a @ b.T).double())


@pytest.mark.parametrize(
    ("format", "top", "value", "neighbours"),
    [
        ("mxfp4", 6, 4.5, (4, 6)),
        ("mxfp4", 6, -0.1, (0, -0.5)),
        ("mxfp8", 448, 17.5, (16, 18)),
        ("fp8", 448, 2.0**-11, (0, 2.0**-9)),
        ("int4", 7.5, -2.7, (-2, -3)),
    ],
)
def test_stochastic_rounding_is_unbiased_and_independent(format, top, value, neighbours):
    x = torch.full((512, 512), value)
    x[:, ::32] = top
    first, second = (ops.quantize(x, format, stochastic_seed=seed).dequantize() for seed in (1, 2))
    first, second = (values[x != top].view(512, -1) for values in (first, second))
    assert set(first.unique().tolist()) == set(neighbours)
    noise = 4 / math.sqrt(first.numel())
    assert abs(first.double().mean() - value) < noise * first.std()
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (first[1:], second[:-1])):
        assert abs(torch.corrcoef(torch.stack((a.flatten(), b.flatten())))[0, 1]) < noise
    for axis in (0, 1):
        assert 0.85 < first.mean(axis).std() * math.sqrt(first.shape[axis]) / first.std() < 1.15


def test_stochastic_rounding_keeps_exact_values_and_reads_a_seed_tensor(device):
    x = random(8, 64, dtype=torch.float32).to(device)
    seed, options = torch.tensor([11], device=device), {"layout": "plain"}
    rounded = ops.quantize(x, "mxfp4", stochastic_seed=seed, **options)
    reference.assert_same(rounded, ops.quantize(x, "mxfp4", stochastic_seed=11, **options))
    assert (
        ops.quantize(rounded.dequantize(), "mxfp4", stochastic_seed=seed + 1).dequantize().equal(rounded.dequantize())
    )


@pytest.mark.gpu
def test_a_cuda_graph_sees_new_values_and_seeds():
    x, seed, amax = random(256, 256).cuda(), torch.tensor(1).cuda(), torch.zeros(()).cuda()
    options, graph = {"stochastic_seed": seed, "hadamard": True, "amax": amax}, torch.cuda.CUDAGraph()
    ops.quantize_both(x, "nvfp4", **options)
    with torch.cuda.graph(graph):
        captured = ops.quantize_both(x, "nvfp4", **options)
    x.mul_(0.3), seed.add_(1), amax.zero_(), graph.replay()
    assert amax == x.abs().max()
    for got, wanted in zip(captured, ops.quantize_both(x, "nvfp4", **options)):
        reference.assert_same(got, wanted)
