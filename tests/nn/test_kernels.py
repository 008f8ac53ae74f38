"""The kernels, simulated and on a card, against the PyTorch path."""

import copy

import pytest
import torch

import despina
from despina import nn, ops
from despina.nn.block_scaled import BlockScaled
from despina.nn.mlp import activation_named
from despina.nn.operands import Source
from despina.nn.per_tensor import PerTensor

PLACES = pytest.mark.parametrize("backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def cast(source, wanted, device, given_scale=None, **options):
    moved = Source(*(part.to(device) if isinstance(part, torch.Tensor) else part for part in source))
    running_amax, scale = (
        torch.zeros((), device=device),
        None if given_scale is None else torch.tensor(given_scale, device=device),
    )
    sums_dtype = torch.float32 if wanted[2] else None
    *copies, sums = PerTensor(given_scale=scale, running_amax=running_amax, **options)(moved, *wanted[:2], sums_dtype)
    found = {"sums": sums, "running_amax": running_amax}
    for name, given in zip(("rows", "columns"), copies):
        found |= {name: given and given.data.cpu().float(), f"scale of {name}": given and given.scale}
    return found


def check(backend, agree, source, tolerance, wanted=(True, True, True), **options):
    got = cast(source, wanted, backend.device, **options)
    with despina.configure(target=None):
        expected = cast(source, wanted, "cpu", **options)
    agree(got.pop("sums"), expected.pop("sums"), 1e-5) if wanted[2] else None
    agree(got, expected, tolerance)


@PLACES
@pytest.mark.parametrize(
    "options",
    [
        {"element": "e4m3"},
        {"element": "e5m2", "power_of_two": True},
        {"element": "e4m3", "given_scale": 0.1},
        {"element": "e4m3", "given_scale": 0.001},
        {"element": "e4m3", "given_scale": 0.0},
        {"element": "e4m3", "given_scale": 0.001, "saturates": True},
    ],
)
def test_a_cast_gives_the_same_bits(backend, agree, options):
    check(backend, agree, Source(torch.randn(131, 70).bfloat16()), 0, **options)


@PLACES
@pytest.mark.parametrize("wanted", [(True, False, False), (False, True, True), (False, False, True)])
def test_one_copy_of_a_strided_matrix(backend, agree, wanted):
    check(backend, agree, Source(torch.randn(40, 35).T[:, ::2]), 0, wanted, element="e4m3")


@PLACES
@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("name", ["gelu", "swiglu", "sigmoid"])
def test_fused_activations(backend, agree, name, is_backward):
    activation, x = activation_named(name, None), (torch.randn(37, 150) - 6 * (name == "sigmoid")).bfloat16()
    gradient = torch.randn(37, 75 if activation.is_gated else 150).bfloat16() if is_backward else None
    options = {"element": "e5m2", "given_scale": 1e-9} if is_backward else {"element": "e4m3"}
    check(backend, agree, Source(x, activation, gradient), 5e-3, **options)


@PLACES
def test_an_aligned_gated_gradient(backend, agree):
    source = Source(torch.randn(32, 64).bfloat16(), ops.Activation("swiglu"), torch.randn(32, 32).bfloat16())
    check(backend, agree, source, 5e-3, element="e5m2", given_scale=1e-9)


@PLACES
@pytest.mark.parametrize(("format", "name", "is_backward"), [("fp8_block", "sigmoid", False), ("mxfp8", "gelu", True)])
def test_activations_fused_into_block_scaled_casts(backend, agree, format, name, is_backward):
    x, gradient = (torch.randn(70, 150) - 3).bfloat16(), torch.randn(70, 150).bfloat16()
    quantizer = BlockScaled(format, {"block": (1, 128 if format == "fp8_block" else 32)})

    def results(device):
        source = Source(x.to(device), activation_named(name, None), gradient.to(device) if is_backward else None)
        rows, columns, sums = quantizer(source, True, True, torch.float32)
        with despina.configure(target=None):
            return {"rows": rows.dequantize(), "columns": columns.dequantize(), "sums": sums}

    found = results(backend.device)
    with despina.configure(target=None):
        agree(found, results("cpu"), 5e-3)


@pytest.mark.gpu
def test_a_second_cast_covers_more_tiles_than_it_has_programs():
    x = torch.randn(4100, 4100, device="cuda", dtype=torch.bfloat16)
    rowwise, columnwise, _ = PerTensor("e4m3", given_scale=x.new_tensor(1e-4).float())(Source(x), True, True)
    expected = ops.quantize(x, "fp8", layout="plain").dequantize()
    assert torch.equal(rowwise.dequantize(), expected) and torch.equal(columnwise.dequantize(), expected.T)


def test_every_recipe_runs_on_every_target(step, agree, recipe, simulated_target):
    layer = nn.Linear(40, 24, params_dtype=torch.bfloat16, device="cpu")
    x, other = torch.randn(19, 40).bfloat16(), copy.deepcopy(layer)
    expected = step(layer, x, recipe), step(layer, x, recipe)
    with despina.configure(target=simulated_target):
        for wanted in expected[: 1 + recipe.delayed()]:
            agree(step(other, x, recipe), wanted, 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_an_mlp_on_the_card_follows_the_cpu(step, agree, recipe, activation):
    layer = nn.LayerNormMLP(256, 384, activation=activation, params_dtype=torch.bfloat16, device="cpu")
    x, other = torch.randn(512, 256).bfloat16(), copy.deepcopy(layer).cuda()
    for _ in range(2):
        # A last bit of one result can move the next cast by a whole step.
        agree(step(other, x.cuda(), recipe), step(layer, x, recipe), 0.2 if recipe.nvfp4() else 0.08)
