"""A TransformerEngine script runs under `despina run`, and frameworks find what they look for."""

import pickle

import pytest
import torch
from torch.nn import functional

from despina import nn
from despina.compat.transformer_engine import helpers, operations, quantizers, unimplemented
from despina.nn.rotary import apply_fused_qkv_rotary_pos_emb

SCRIPT = """
import importlib.metadata
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.common.recipe import DelayedScaling, Format
from transformer_engine.pytorch.attention import RotaryPositionEmbedding
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager, check_fp8_support

device = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Sequential(te.RMSNorm(64), te.Linear(64, 128), torch.nn.GELU(), te.Linear(128, 64)).to(device)
fp8_recipe = recipe.DelayedScaling(
    margin=0, fp8_format=recipe.Format.HYBRID, amax_history_len=16, amax_compute_algo="max"
)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
x = torch.randn(4, 25, 64, device=device)
losses = []
for _ in range(40):
    with te.fp8_autocast(enabled=True, fp8_recipe=fp8_recipe):
        assert FP8GlobalStateManager.is_fp8_enabled()
        loss = torch.nn.functional.mse_loss(model(x), x.flip(-1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

assert te.recipe.DelayedScaling is DelayedScaling and Format.HYBRID.value.max_bwd == 57344
assert te.is_mxfp8_available() and check_fp8_support() == (True, "") and not hasattr(te, "no_such_name")
assert model.state_dict()["1._extra_state"].numel() > 0
assert importlib.metadata.version("transformer-engine") == sys.modules["transformer_engine"].__version__

# Megatron needs the first two to import, and takes a path of its own because the third does not.
from transformer_engine.pytorch.router import fused_topk_with_score_function
from transformer_engine.pytorch.tensor import QuantizedTensor
assert not hasattr(te.module.base, "get_workspace")
print(losses[0], losses[-1])
"""


def test_a_script_trains_unchanged(python, tmp_path, device):
    (tmp_path / "train.py").write_text(SCRIPT)
    first, last = map(float, python("-m", "despina", "run", tmp_path / "train.py", device).stdout.split())
    assert last < 0.05 * first


def test_what_is_not_implemented_refuses_when_used_even_through_a_subclass():
    for _, name, stand_in in unimplemented.stand_ins():
        assert not isinstance(torch.ones(1), stand_in)
        with pytest.raises(nn.Unsupported, match=name):
            type("Wrapper", (stand_in,), {})()


def test_a_recipe_takes_the_keywords_that_frameworks_pass_unless_they_ask_for_something():
    idle = {"interval": 1, "override_linear_precision": (False,) * 3, "params_dtype": torch.half, "device": 0}
    assert nn.recipe.DelayedScaling(**idle) == nn.recipe.DelayedScaling()
    for name, value in {"interval": 2, "override_linear_precision": (False, False, True)}.items():
        with pytest.raises(nn.Unsupported, match=name):
            nn.recipe.DelayedScaling(**{name: value})


def test_megatron_finds_no_pickle_to_cut_up_in_a_grouped_layers_state(device, step):
    layer, loaded = nn.GroupedLinear(2, 16, 16), nn.GroupedLinear(2, 16, 16)
    step(layer, torch.randn(4, 16), nn.recipe.DelayedScaling(), lambda x: layer(x, [1, 3]))
    assert pickle.loads(layer.get_extra_state().numpy().tobytes()) is None
    loaded.load_state_dict(layer.state_dict())
    assert loaded.get_extra_state().equal(layer.get_extra_state())


def test_a_quantiser_multiplies_by_its_scale_and_notes_the_amax(device):
    x, amax = torch.randn(8, 16), torch.zeros(1, 1)
    quantized = quantizers.Float8Quantizer(torch.tensor([4.0]), amax, quantizers.DType.kFloat8E5M2)(x)
    assert quantized.dequantize().equal((4 * x).to(torch.float8_e5m2).float() / 4) and amax == x.abs().max()


def test_a_sequence_of_operations(device, agree):
    parts = operations.RMSNorm(16), operations.BasicLinear(16, 32), operations.Bias(32), operations.SwiGLU()
    torch.nn.init.normal_(parts[2].bias)
    x = torch.randn(4, 16)
    gate, up = functional.linear(functional.rms_norm(x, [16], eps=1e-5), parts[1].weight, parts[2].bias).chunk(2, 1)
    agree(operations.Sequential(*parts)(x), functional.silu(gate) * up, 2e-3)


def test_interleaving_and_the_rotation_of_a_fused_projection(device):
    assert helpers.interleave_glu_tensor(torch.arange(8), 2).tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert helpers.deinterleave_glu_tensor(torch.tensor([0, 3, 1, 4, 2, 5]), 1).tolist() == [0, 1, 2, 3, 4, 5]
    qkv, angles = torch.randn(5, 1, 2, 4 * 8), nn.RotaryPositionEmbedding(8)(5)
    turned = nn.apply_rotary_pos_emb(qkv.view(5, 1, 8, 8), angles)
    q, k, v = apply_fused_qkv_rotary_pos_emb(qkv, angles, angles, [16, 8, 8])
    assert q.equal(turned[:, :, [0, 1, 4, 5]]) and k.equal(turned[:, :, [2, 6]]) and v.equal(qkv[..., 24:])


def test_a_tracked_stream_goes_on_by_itself_and_can_be_rewound():
    def draw():
        return torch.rand(3, device=nn.layer.default_device())

    expected = [draw(), draw()]
    torch.manual_seed(1)
    outside = draw()
    tracker = nn.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 0)
    states = tracker.get_states()
    torch.manual_seed(1)
    for _ in range(2):
        for values in expected:
            with tracker.fork():
                assert draw().equal(values)
        tracker.set_states(states)
    assert draw().equal(outside)
