"""Activation checkpointing changes no gradient and no scale, whichever kind it is."""

import functools
import gc

import pytest
import torch
import torch.utils.checkpoint
from torch.distributed._composable import checkpoint as composable_checkpoint

from despina import nn, ops
from despina.nn import checkpointing
from despina.nn.recipe import DelayedScaling, Float8CurrentScaling, StaticScaling


class OwnCheckpoint(torch.autograd.Function):
    """As Megatron and DeepSpeed have one."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


KINDS = {
    "nn": nn.checkpoint,
    "nn reentrant": functools.partial(nn.checkpoint, use_reentrant=True),
    "torch": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "torch reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "own": OwnCheckpoint.apply,
}


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def trained(checkpoint, recipes, order="together", caches=False):
    """Two steps with a microbatch in flight for each recipe. One layer is called twice in each checkpoint."""
    torch.manual_seed(0)
    shared, mlp = nn.Linear(16, 16), nn.LayerNormMLP(16, 16)
    model = torch.nn.Sequential(shared, mlp, torch.nn.GELU(), shared)
    with torch.no_grad(), nn.autocast(enabled=False, calibrating=True):
        model(torch.randn(8, 16))
    found = {}
    for step in range(2):
        inputs, losses = [], []
        for number, recipe in enumerate(recipes):
            first = number == 0 if caches else None
            inputs.append((torch.randn(8, 16) * (1 + number + step)).requires_grad_())

            def function(x, first=first):
                return shared(mlp(shared(x, first), first).sin(), first)

            with nn.autocast(recipe is not None, recipe=recipe):
                losses.append(checkpoint(function, inputs[-1]).square().sum() * 3**number)
        for loss in [sum(losses)] if order == "together" else losses:
            loss.backward()
        found |= {f"input {step} {number}": x.grad for number, x in enumerate(inputs)}
    found |= {name: parameter.grad for name, parameter in model.named_parameters()}
    return found, model.state_dict()


@pytest.fixture
def changes_nothing(agree):
    def check(checkpoints, *arguments, **options):
        gradients, state = trained(directly, *arguments, **options)
        for checkpoint in checkpoints:
            got = trained(checkpoint, *arguments, **options)
            # Only the order in which a parameter's gradients are added may differ.
            agree(got[0], gradients, 1e-6)
            agree(got[1], state)

    return check


def test_microbatches_under_every_recipe(device, changes_nothing, recipe):
    changes_nothing(KINDS.values(), [recipe] * 3)


@pytest.mark.parametrize("order", ["together", "first in, first out"])
def test_microbatches_with_different_recipes(device, changes_nothing, order):
    recipes = [DelayedScaling(0.3), None, StaticScaling(), DelayedScaling(0.3), Float8CurrentScaling()]
    changes_nothing(KINDS.values(), recipes, order)


def test_microbatches_that_share_their_quantised_weights(device, changes_nothing):
    changes_nothing(KINDS.values(), [DelayedScaling(0.3)] * 3, caches=True)


@pytest.mark.parametrize("outer", KINDS)
def test_nested_checkpoints(device, changes_nothing, outer):
    def nested(inner):
        return lambda function, x: KINDS[outer](lambda x: inner(function, x), x)

    changes_nothing(map(nested, KINDS.values()), [DelayedScaling(0.3)] * 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", [None, DelayedScaling(0.3, fp8_dpa=True)], ids=["exact", "delayed"])
def test_a_whole_block_with_a_retained_graph(device, agree, kind, recipe):
    def gradients(checkpoint):
        torch.manual_seed(0)
        dropout = 0 if kind == "own" else 0.1
        block = torch.nn.Sequential(
            nn.TransformerLayer(32, 16, 2, hidden_dropout=dropout, attention_dropout=dropout),
            nn.MixtureOfExperts(32, 8, 2),
        )
        loss = 0
        for _ in range(3):
            with nn.autocast(recipe is not None, recipe=recipe):
                loss = loss + checkpoint(block, torch.randn(4, 2, 32, requires_grad=True)).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return {name: parameter.grad for name, parameter in block.named_parameters()}

    agree(gradients(KINDS[kind]), gradients(directly), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_an_evaluation_leaves_the_history_alone(device, kind):
    layer = nn.Linear(8, 8)
    with torch.no_grad(), nn.autocast():
        KINDS[kind](layer, torch.randn(4, 8, requires_grad=True))
    assert layer.get_extra_state().numel() == 0


def test_a_tape_goes_with_its_graph(device):
    layer, recipe = nn.Linear(8, 8), DelayedScaling()
    gc.collect()
    before = len(checkpointing._tapes)
    for checkpoint in KINDS.values():
        with nn.autocast(recipe=recipe):
            checkpoint(layer, torch.randn(4, 8, requires_grad=True)).sum().backward()
    assert len(checkpointing._tapes) == before


OPERATORS = {
    "linear": lambda x, w: ops.linear(x, w, w[0], activation="gelu"),
    "vector": lambda x, w: ops.linear(x[0], w),
    "quantised weight": lambda x, w: ops.linear(x, ops.quantize(w, "int4")) * w[0],
    "ragged": lambda x, w: ops.matmul(x, w.view(2, 16, 8), ragged_m=x.new_tensor([0, 3, 8]).int()),
    "attention": lambda x, w: ops.attention(x.view(1, 8, 1, 16), *[w.view(1, 16, 1, 16)] * 2, dropout=0.2),
    "norms": lambda x, w: ops.layer_norm(ops.rms_norm(x, w[0]), w[1], w[2]),
    "activate": lambda x, w: ops.activate(x, "swiglu", bias=w[0]),
    "rope": lambda x, w: ops.rope(x.view(1, 8, 1, 16) * w[0], None, *[x.new_full((8, 8), 0.7)] * 2, rotary_dim=16),
    "moe": lambda x, w: ops.moe(x, x[:, :2], w.view(2, 8, 16), w.view(2, 16, 8)[..., :4], 2),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_bare_operators(device, agree, name):
    def gradients(checkpoint):
        torch.manual_seed(0)
        x, w = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
        checkpoint(OPERATORS[name], x, w).square().sum().backward()
        return {"x": x.grad, "w": w.grad}

    expected = gradients(directly)
    for kind in ("nn", "nn reentrant", "torch", "torch reentrant"):
        agree(gradients(KINDS[kind]), expected, 1e-6)


@pytest.mark.parametrize("input_needs_gradient", [False, True])
def test_a_reentrant_checkpoint_with_its_input_by_keyword(device, step, agree, input_needs_gradient):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def through(checkpoint):
        return step(layer, x, call=lambda x: checkpoint(layer, inp=x if input_needs_gradient else x.detach()))

    agree(through(KINDS["nn reentrant"]), through(directly))


def test_a_compiled_layer_is_recomputed_under_its_recipe(device, step, agree):
    layer, x, recipe = nn.Linear(16, 16), torch.randn(8, 16), Float8CurrentScaling()
    compiled = torch.compile(layer, backend="eager")
    agree(step(layer, x, recipe, lambda x: KINDS["torch reentrant"](compiled, x)), step(layer, x, recipe))


def test_a_checkpoint_with_no_recipe_compiles_whole(device, step, agree):
    layer, x = nn.LayerNormMLP(16, 16, checkpoint=True), torch.randn(8, 16)
    agree(step(layer, x, call=torch.compile(layer, backend="aot_eager", fullgraph=True)), step(layer, x), 1e-6)


def test_a_checkpoint_that_cannot_be_traced_is_exact_or_refused(device, step, agree):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(nn.Linear(16, 16), torch.nn.GELU(), nn.Linear(16, 16))

    plain, checkpointed, x, recipe = model(), composable_checkpoint(model()), torch.randn(8, 16), DelayedScaling()
    for scale in (1, 0.7):
        agree(step(checkpointed, scale * x, recipe), step(plain, scale * x, recipe))
    losses = [nn.autocast(recipe=recipe)(checkpointed)(x).sum() for _ in range(2)]
    with pytest.raises(ops.OperandError, match=r"use `nn\.checkpoint`"):
        sum(losses).backward()
