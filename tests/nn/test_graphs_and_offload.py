"""CUDA graphs and offloaded activations change no result."""

import copy

import pytest
import torch

from despina import nn
from despina.ops import OperandError

pytestmark = pytest.mark.gpu


def noise(*shape, **options):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16, **options)


@pytest.mark.parametrize("in_main_grad", [False, True])
def test_graphed_microbatches_train_as_eager_ones_do(agree, in_main_grad):
    recipe = nn.recipe.DelayedScaling(amax_history_len=4)
    options = {"fuse_wgrad_accumulation": in_main_grad, "fuse_qkv_params": True, "params_dtype": torch.bfloat16}
    eager = nn.TransformerLayer(128, 256, 2, hidden_dropout=0, attention_dropout=0, **options)
    graphed, angles = copy.deepcopy(eager), nn.RotaryPositionEmbedding(64)(64)
    for parameter in [*eager.parameters(), *graphed.parameters()] if in_main_grad else ():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    keywords = {"rotary_pos_emb": angles, "self_attn_mask_type": "causal", "is_first_microbatch": True}
    sample, random_state = 100 * noise(64, 2, 128), torch.cuda.get_rng_state()
    nn.make_graphed_callables(graphed, (sample.requires_grad_(),), sample_kwargs=keywords, enabled=True, recipe=recipe)
    assert torch.cuda.get_rng_state().equal(random_state)

    def train(layer):
        torch.manual_seed(1)
        found, optimizer = {}, torch.optim.SGD(layer.parameters(), 1e-2)
        for step in range(2):
            optimizer.zero_grad()
            for microbatch in range(2):
                x = noise(64, 2, 128, requires_grad=True)
                with nn.autocast(recipe=recipe):
                    out = layer(x, attention_mask=None, **keywords | {"is_first_microbatch": microbatch == 0})
                out.backward(noise(64, 2, 128) * 10**-step)
                found |= {f"out {step} {microbatch}": out.clone(), f"x {step} {microbatch}": x.grad}
            optimizer.step()
        for name, parameter in layer.named_parameters():
            found[name] = parameter.main_grad if parameter.grad is None else parameter.grad
        return found | {"history": layer.layernorm_mlp.scale_state.histories["backward"].amaxes}

    # An eager layer keeps the first microbatch's quantised weights, and a graph casts them with the newer scales.
    agree(train(graphed), train(eager), 0.05)
    with pytest.raises(OperandError, match="was recorded with"):
        graphed(sample, **keywords | {"self_attn_mask_type": "no_mask"})
    with pytest.raises(OperandError, match="called again before its backward pass"):
        (graphed(sample, **keywords).sum() + graphed(sample, **keywords).sum()).backward()


def test_graphs_of_several_modules_give_the_same_bits(agree):
    recipe = nn.recipe.DelayedScaling(amax_history_len=4)
    eager = torch.nn.Sequential(*(nn.LayerNormMLP(128, 256, params_dtype=torch.bfloat16) for _ in range(2)))
    samples = (noise(128, 128),), (noise(128, 128, requires_grad=True),)
    graphed = nn.make_graphed_callables(tuple(copy.deepcopy(eager)), samples, fp8_enabled=True, fp8_recipe=recipe)
    for size in 1, 4, 2:
        x, found = size * noise(128, 128), []
        for model in torch.nn.Sequential(*graphed), eager:
            with nn.autocast(recipe=recipe):
                model(x).square().sum().backward()
            found.append({name: parameter.grad for name, parameter in model.named_parameters()})
        agree(*found)


@pytest.mark.parametrize("way", ["automatic", "manual", "graphed"])
def test_offloading_frees_memory_and_gives_the_same_bits(agree, way):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(nn.LayerNormMLP(128, 256, params_dtype=torch.bfloat16) for _ in range(4))

        def forward(self, x):
            region, synchronize, *mover = self.offloading
            for number, layer in enumerate(self.layers):
                with region, nn.autocast(recipe=nn.recipe.Float8CurrentScaling()):
                    x = layer(x)
                x = synchronize(x)
                if mover and number < 3:
                    mover[0].start_offload_layer(number)
                    mover[0].release_activation_forward_gpu_memory(number)
            if mover:
                mover[0].start_reload_layer(2)
            return x

    def run(x):
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        out = model(x)
        held = torch.cuda.memory_allocated() - before
        out.square().sum().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}, held

    model, inputs = Model(), noise(2, 16384, 128)
    model.offloading = nn.get_cpu_offload_context()
    expected = [run(x) for x in inputs]
    model.offloading = nn.get_cpu_offload_context(True, 3, 4, manual_synchronization=way == "manual")
    if way == "graphed":
        nn.make_graphed_callables(model, (inputs[0].clone(),))
    for x, (gradients, most) in zip(inputs, expected):
        got, held = run(x)
        agree(got, gradients)
        assert held < 0.7 * most
