"""Layers that hold only quantised weights, against layers that quantise theirs at each call."""

import copy
import io

import pytest
import torch

from despina import nn


def pair(make, recipe=None, **options):
    """The same layer twice: with quantised weights, and with the weights that those were made from."""
    torch.manual_seed(0)
    with nn.quantized_model_init(recipe=recipe, **options):
        quantized = make()
    torch.manual_seed(0)
    return quantized, make()


def test_a_stored_weight_is_the_one_that_the_recipe_would_make(device, recipe, step, agree):
    quantized, plain = pair(lambda: nn.LayerNormMLP(128, 128), recipe)
    stored = [name for name, parameter in quantized.named_parameters() if isinstance(parameter, nn.QuantizedWeight)]
    assert stored == ["fc1_weight", "fc2_weight"]
    assert quantized.fc1_weight.quantized.nbytes < 1.1 * 128 * 128
    x = torch.randn(32, 128)
    got, expected = step(quantized, x, recipe), step(plain, x, recipe)
    agree(got["out"], expected["out"], 1e-6)
    # MXFP8's blocks run along rows, so the backward pass rounds the stored values a second time.
    agree(got, expected, 0.08 if recipe.mxfp8() else 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerLayer(32, 64, 2, hidden_dropout=0, attention_dropout=0),
        lambda: nn.MixtureOfExperts(32, 32, 3),
    ],
)
@pytest.mark.parametrize("recipe", [None, nn.recipe.MXFP8BlockScaling()])
def test_any_other_recipe_reads_the_decoded_weights(device, make, recipe, step, agree):
    quantized, plain = pair(make)
    plain.load_state_dict(quantized.state_dict())
    x = torch.randn(8, 2, 32)
    agree(step(quantized, x, recipe), step(plain, x, recipe), 1e-6)


def test_it_is_saved_copied_and_converted_without_another_rounding(device, recipe):
    layer, _ = pair(lambda: nn.Linear(128, 32), recipe)
    values, file = layer.weight.dequantize(), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    with nn.quantized_model_init(recipe=recipe):
        loaded = nn.Linear(128, 32)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    copied = copy.deepcopy(layer)
    with torch.no_grad():
        layer.weight.zero_()
    for other in loaded, copied, copy.deepcopy(copied).cpu().bfloat16().to(device).float():
        assert isinstance(other.weight, torch.nn.Parameter) and other.primary_weights_in_fp8
        assert other.weight.requires_grad and other.weight.dequantize().equal(values)
    assert not layer.weight.any()
    layer.to("meta").to_empty(device=device).load_state_dict(copied.state_dict())
    assert layer.primary_weights_in_fp8 and layer.weight.tolist() == values.tolist()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_a_view_reaches_the_weight(device, mode, agree):
    layer, _ = pair(lambda: nn.Linear(32, 32))
    new = torch.randn(32, 32)
    with mode():
        layer.state_dict()["weight"].data[:16] = new[:16]
        layer.weight.T[:, 16:].copy_(new[16:].T)
        agree(layer.weight.to(torch.float64), new, 0.05)
    layer.weight.data = -new
    agree(layer(torch.eye(32)), -new.T, 0.04)
    with pytest.raises(nn.Unsupported, match="outside `quantized_model_init`"):
        layer.weight.data = new.flatten()


def test_the_initial_values_are_kept_on_request_and_after_a_deferred_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    layer, plain = pair(lambda: nn.Linear(32, 32, device="meta"), preserve_high_precision_init_val=True)
    for each in layer, plain:
        torch.manual_seed(1)
        each.reset_parameters()
    assert layer.weight.get_high_precision_init_val().equal(plain.weight)
    layer.weight.clear_high_precision_init_val()
    assert layer.weight.get_high_precision_init_val() is None


def test_saving_the_original_input_changes_no_result_and_keeps_no_copy(device, recipe, step, agree):
    layer, x = nn.Linear(128, 32), torch.randn(128, 128)
    saving, saved = copy.deepcopy(layer), []
    saving.save_original_input = True
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            got = step(saving, x, recipe)
        agree(got, step(layer, x, recipe), 1e-6)
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() > 1} == {x.data_ptr(), saving.weight.data_ptr()}
