"""Cross entropy, the permutations and Adam, as PyTorch and as kernels, against PyTorch's own."""

import copy
import io

import pytest
import torch
from torch.nn import functional

from despina import nn
from despina.nn import optimizers
from despina.ops import OperandError

PLACES = pytest.mark.parametrize(
    "backend", ["interpreter", "sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def differentiated(function, inputs, device):
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    torch.autograd.backward(outputs, [torch.randn(out.shape, generator=generator).to(out) for out in outputs])
    return {str(place): tensor for place, tensor in enumerate([*outputs, *(leaf.grad for leaf in leaves)])}


@PLACES
@pytest.mark.parametrize("smoothing, is_reduced, dtype", [(0.0, False, torch.bfloat16), (0.1, True, torch.float32)])
def test_cross_entropy(backend, agree, smoothing, is_reduced, dtype):
    logits, targets = (5 * torch.randn(2, 2, 4200)).to(dtype), torch.tensor([[4199, -100], [0, 4100]])
    if not smoothing:
        logits[1, 1, :4096] = -torch.inf

    def theirs(x):
        options = {"label_smoothing": smoothing, "reduction": "mean" if is_reduced else "none"}
        return [functional.cross_entropy(x.double().transpose(1, 2), targets, **options)]

    def ours(x):
        return [nn.parallel_cross_entropy(x, targets.to(x.device), smoothing, is_reduced)]

    got, expected = differentiated(ours, [logits], backend.device), differentiated(theirs, [logits], "cpu")
    agree(got, expected, 1e-5 if dtype == torch.float32 else 3e-3)


def test_a_target_outside_the_vocabulary_is_an_error():
    with pytest.raises(OperandError, match="classes from 0 to 3"):
        nn.parallel_cross_entropy(torch.zeros(1, 1, 4), torch.tensor([[4]]))


@PLACES
@pytest.mark.parametrize("kind, width", [("mask", 2100), ("index", 40), ("dropped", 40), ("padded", 40)])
def test_permuting_and_back(backend, agree, kind, width):
    """Token 2 goes nowhere, and expert 3 gets nothing."""
    indices = torch.tensor([[4, 0], [1, 4], [-1, -1], [0, -1], [2, 0]])
    choices = [(token, slot) for expert in range(5) for token, slot in (indices == expert).nonzero().tolist()]
    choices = choices[:5] if kind == "dropped" else choices
    mask = functional.one_hot(indices + 1).sum(1)[:, 1:].bool()
    tokens, slots = torch.tensor(choices).T
    experts = indices[tokens, slots]
    rows = torch.tensor([0, 1, 2, 4, 6, 8, 9]) if kind == "padded" else torch.arange(len(choices))

    def theirs(x, probs):
        chosen = probs[tokens, slots if kind == "index" else experts]
        permuted = x.new_zeros(rows[-1] + 1, width).index_put((rows,), x[tokens])
        merged = torch.zeros_like(x).index_add(0, tokens, x[tokens].sin() * chosen[:, None])
        return [permuted, merged] + ([] if kind == "index" else [x.new_zeros(len(permuted)).index_put((rows,), chosen)])

    def ours(x, probs):
        routing, others = mask.to(x.device), []
        if kind == "index":
            permuted, row_map = nn.moe_permute(x, indices.to(x.device), len(choices), map_type="index")
        elif kind == "padded":
            permuted, *others, row_map, _, counts = nn.moe_permute_and_pad_with_probs(x, probs, routing, mask.sum(0), 2)
            assert counts.tolist() == [4, 2, 2, 0, 2]
        else:
            permuted, *others, row_map = nn.moe_permute_with_probs(x, probs, routing, 5 if kind == "dropped" else -1)
        return [permuted, nn.moe_unpermute(permuted.sin(), row_map, probs, x.shape), *others]

    inputs = torch.randn(5, width), torch.rand(5, 2 if kind == "index" else 5)
    agree(differentiated(ours, inputs, backend.device), differentiated(theirs, inputs, "cpu"), 1e-5)


@PLACES
def test_sorting_chunks_and_no_tokens(backend, agree):
    sizes, order = torch.tensor([2, 0, 3, 1]), torch.tensor([2, 3, 1, 0])

    def theirs(*tensors):
        return [torch.cat([tensor.split(sizes.tolist())[chunk] for chunk in order]) for tensor in tensors]

    def ours(x, probs):
        return nn.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order)

    inputs = torch.randn(6, 40), torch.rand(6)
    agree(differentiated(ours, inputs, backend.device), differentiated(theirs, inputs, "cpu"))
    nothing = torch.zeros(0, 40, device=backend.device, requires_grad=True)
    nn.moe_unpermute(*nn.moe_permute(nothing, nothing[:, :4].bool())).sum().backward()
    assert nothing.grad.shape == (0, 40)


def test_padding_and_back(device):
    x = torch.randn(20, 4)
    with nn.autocast(recipe=nn.recipe.MXFP8BlockScaling()):
        padded, counts = nn.Fp8Padding(3)(x, [3, 0, 17])
        assert nn.Fp8Unpadding(3)(padded, [3, 0, 17]).equal(x)
    assert counts == [32, 0, 32] and padded[32:49].equal(x[3:]) and padded.count_nonzero() == x.numel()


@PLACES
@pytest.mark.parametrize(
    "dtype, options",
    [
        (torch.float32, {"adam_w_mode": False}),
        (torch.bfloat16, {"master_weights": True, "use_decoupled_grad": True, "capturable": True}),
        (torch.bfloat16, {"master_weights": True, "store_param_remainders": True}),
    ],
)
def test_adam_follows_pytorchs_in_fp32_and_resumes(backend, agree, dtype, options):
    start = torch.randn(70, 30).to(dtype)
    ours, theirs = (
        torch.nn.Parameter(start.to(backend.device, copy=True)),
        torch.nn.Parameter(start.to(torch.float32, copy=True)),
    )
    settings = {"lr": 1e-3, "betas": (0.8, 0.99), "weight_decay": 0.1}
    optimizer = optimizers.FusedAdam([ours], **settings, **options)
    reference = (torch.optim.AdamW if options.get("adam_w_mode", True) else torch.optim.Adam)([theirs], **settings)
    for step in range(3):
        gradient = torch.randn(70, 30).to(dtype)
        theirs.grad = gradient.float()
        if optimizer.use_decoupled_grad:
            ours.decoupled_grad = theirs.grad.to(backend.device)
        else:
            ours.grad = gradient.to(backend.device)
        version = ours._version
        optimizer.step()
        reference.step()
        assert ours._version > version
        if step == 1:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = optimizers.FusedAdam([ours], **options)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    master = optimizer.state[ours].get("master_param", ours)
    if master.dtype == torch.int16:
        master = (ours.detach().float().view(torch.int32) + master).view(torch.float32)
    agree(master.cpu() - start, theirs - start, 2e-4)
    agree(ours, theirs.to(dtype), 3e-4)


def test_master_weights_let_small_updates_reach_a_quantised_weight(device, agree):
    with nn.quantized_model_init():
        layer = nn.Linear(32, 32, params_dtype=torch.bfloat16)
    start = layer.weight.dequantize().detach()
    layer, optimizer = copy.deepcopy((layer, optimizers.FusedAdam(layer.parameters(), 2e-4, master_weights=True)))
    for _ in range(50):
        layer.weight.grad = torch.ones_like(start)
        optimizer.step()
    assert isinstance(layer.weight, nn.QuantizedWeight)
    agree(layer.weight.dequantize(), start - 0.01, 0.04)


def test_the_helpers_that_megatron_clips_with(device):
    tensors, flag = [torch.full((4,), 1.5, dtype=torch.bfloat16), torch.ones(0), torch.ones(16)], torch.zeros(1).int()
    total, each = optimizers.multi_tensor_applier(optimizers.multi_tensor_l2norm, flag, [tensors], True)
    optimizers.multi_tensor_applier(optimizers.multi_tensor_scale, flag, [tensors, tensors], 2.0)
    assert (total.item(), each.tolist(), tensors[0][0], flag) == (5, [3, 0, 4], 3, 0)
    tensors[2][0] = torch.nan
    optimizers.multi_tensor_applier(optimizers.multi_tensor_scale, flag, [tensors, copy.deepcopy(tensors)], 1.0)
    assert flag == 1
