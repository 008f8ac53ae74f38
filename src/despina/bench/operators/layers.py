"""An eager training step of a layer under each recipe, beside the same layers of PyTorch in BF16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from despina import nn
from despina.bench.operators.case import Case, device_for
from despina.nn import recipe as recipes

# As in training, the host prepares a step while the GPU is busy with the one before.
_STEPS_IN_A_ROW = 4


def mlp_step(make_recipe: Callable[[], recipes.Recipe] | None, tolerance: float, small: bool) -> Case:
    """Forward and backward, with every gradient and with the weights cast anew. The result is the input's gradient.

    Amaxes are steady here, so delayed scaling never has to cast twice.
    """
    tokens, hidden = (64, 64) if small else (16384, 4096)
    device, dtype, recipe = device_for(small), torch.bfloat16, make_recipe and make_recipe()
    torch.manual_seed(0)
    ours = nn.LayerNormMLP(hidden, 4 * hidden, params_dtype=dtype, device=device)
    theirs = torch.nn.Sequential(
        torch.nn.LayerNorm(hidden, device=device, dtype=dtype),
        torch.nn.Linear(hidden, 4 * hidden, device=device, dtype=dtype),
        torch.nn.GELU("tanh"),
        torch.nn.Linear(4 * hidden, hidden, device=device, dtype=dtype),
    )
    for parameter, own in zip(theirs.parameters(), ours.parameters()):
        parameter.data = own.data
    x, gradient = torch.randn(2, tokens, hidden, device=device, dtype=dtype)
    return _steps(ours, theirs, {}, x, gradient, recipe or None, tolerance)


def transformer_step(hidden: int, tokens: int, make_recipe: Callable[[], recipes.Recipe] | None, small: bool) -> Case:
    """Causal sequences of 1024 tokens, heads of 128 and no dropout."""
    length, batch, hidden = (16, 2, 128) if small else (1024, tokens // 1024, hidden)
    device, dtype = device_for(small), torch.bfloat16
    torch.manual_seed(0)
    ours = nn.TransformerLayer(
        hidden, 4 * hidden, hidden // 128, hidden_dropout=0, attention_dropout=0, params_dtype=dtype, device=device
    )
    theirs = torch.nn.TransformerEncoderLayer(
        hidden, hidden // 128, 4 * hidden, 0, "gelu", norm_first=True, device=device, dtype=dtype
    )
    # Both start with biases of zero and gains of one.
    qkv, mlp = ours.self_attention.layernorm_qkv, ours.layernorm_mlp
    theirs.self_attn.in_proj_weight.data = torch.cat([qkv.query_weight, qkv.key_weight, qkv.value_weight]).data
    theirs.self_attn.out_proj.weight.data = ours.self_attention.proj.weight.data
    theirs.linear1.weight.data, theirs.linear1.bias.data = mlp.fc1_weight.data, mlp.fc1_bias.data
    theirs.linear2.weight.data, theirs.linear2.bias.data = mlp.fc2_weight.data, mlp.fc2_bias.data
    mask = torch.nn.Transformer.generate_square_subsequent_mask(length, device, dtype)
    x, gradient = torch.randn(2, length, batch, hidden, device=device, dtype=dtype)
    recipe = None if make_recipe is None else make_recipe()
    return _steps(ours, theirs, {"src_mask": mask, "is_causal": True}, x, gradient, recipe, 0.15 if recipe else 0.03)


def _steps(
    ours: torch.nn.Module,
    theirs: torch.nn.Module,
    their_options: dict[str, Any],
    x: torch.Tensor,
    gradient: torch.Tensor,
    recipe: recipes.Recipe | None,
    tolerance: float,
) -> Case:
    x = x.clone().requires_grad_()
    our_inputs, their_inputs = (x, *ours.parameters()), (x, *theirs.parameters())

    @torch.enable_grad()
    def step(turn: int) -> torch.Tensor:
        with nn.autocast(recipe is not None, recipe=recipe):
            out = ours(x)
        return torch.autograd.grad(out, our_inputs, gradient)[0]

    @torch.enable_grad()
    def peer(turn: int) -> torch.Tensor:
        return torch.autograd.grad(theirs(x, **their_options), their_inputs, gradient)[0]

    return Case(step, lambda: peer(0), tolerance, {"PyTorch BF16": peer}, _STEPS_IN_A_ROW, graphed=False)


CASES = {
    f"LayerNormMLP step, hidden 4096, 16384 tokens, {name}": functools.partial(mlp_step, make_recipe, tolerance)
    for name, make_recipe, tolerance in (
        ("BF16", None, 0.02),
        ("delayed scaling", recipes.DelayedScaling, 0.15),
        ("current scaling", recipes.Float8CurrentScaling, 0.15),
        ("block scaling", recipes.Float8BlockScaling, 0.15),
    )
}
CASES |= {
    f"TransformerLayer step, hidden {hidden}, {tokens} tokens, {name}": functools.partial(
        transformer_step, hidden, tokens, make_recipe
    )
    for hidden, tokens in ((1024, 4096), (2048, 8192))
    for name, make_recipe in (
        ("BF16", None),
        ("delayed scaling", recipes.DelayedScaling),
        ("current scaling", recipes.Float8CurrentScaling),
    )
}
