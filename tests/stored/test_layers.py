"""The `state_dict` that commit 3a46fb8 stored after two steps under each recipe still gives the third step.

Never write these files anew.
"""

import pathlib

import pytest
import torch

from despina import nn
from despina.nn import recipe

FOLDER = pathlib.Path(__file__).parent / "layers"
RECIPES = {
    "none": None,
    "delayed": recipe.DelayedScaling(amax_history_len=4, fp8_dpa=True),
    "current": recipe.Float8CurrentScaling(),
    "static": recipe.StaticScaling(margin=1),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}


class EveryLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"activation": "swiglu", "qk_norm_type": "RMSNorm", "softmax_type": "learnable"}
        self.decoder = nn.TransformerLayer(
            16, 8, 2, 1, hidden_dropout=0, attention_dropout=0, layer_type="decoder", **options
        )
        self.experts = nn.MixtureOfExperts(16, 4, 2, 2, bias=True)
        self.grouped = nn.GroupedLinear(2, 16, 8)
        self.norm = nn.LayerNorm(8)
        self.rotary = nn.RotaryPositionEmbedding(8)

    def forward(self, x):
        y = self.decoder(x, encoder_output=x, rotary_pos_emb=self.rotary(4))
        return self.norm(self.grouped(y + self.experts(y), [3, 5]))


@pytest.mark.parametrize("name", RECIPES)
def test_training_resumes(name):
    stored, model = torch.load(FOLDER / f"{name}.pt", weights_only=True), EveryLayer().cpu()
    model.load_state_dict(stored["state_dict"])
    # A `GroupedLinear` writes a prefix in front of its scales.
    written = {key: value[-len(stored["state_dict"][key]) :] for key, value in model.state_dict().items()}
    torch.testing.assert_close(written, stored["state_dict"], rtol=0, atol=0)

    x = stored["input"].requires_grad_()
    with nn.autocast(name != "none", recipe=RECIPES[name]):
        output = model(x)
    output.backward(stored["output_gradient"])
    # Lost scales would move these by several percent. The files have other random roundings in their groups.
    assert (output - stored["output"]).norm() < 1e-3 * stored["output"].norm()
    tolerance = 0.2 if name == "nvfp4" else 1e-3
    assert (x.grad - stored["input_gradient"]).norm() < tolerance * stored["input_gradient"].norm()
