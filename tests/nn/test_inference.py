"""Generating with a cache, against whole sequences with none."""

import pytest
import torch

from despina import nn
from despina.ops import OperandError

# Sequences join, finish, change places, take several tokens at a time and wait.
STEPS = [{"a": 5, "b": 9}, {"a": 1, "b": 1}, {"b": 1, "c": 7, "a": 3}, {"c": 1, "a": 0}, {"a": 1}]


def batch_of(parts, layout):
    if layout == "thd":
        return torch.cat([*parts, parts[0].new_ones(2, 64)])
    return torch.nn.utils.rnn.pad_sequence(parts, batch_first=layout == "bshd", padding_value=1.0)


def parts_of(out, counts, layout):
    if layout == "thd":
        return out[: sum(counts)].split(counts)
    return [row[:count] for row, count in zip(out if layout == "bshd" else out.transpose(0, 1), counts)]


@pytest.mark.parametrize(
    "layout, options",
    [("bshd", {}), ("sbhd", {"window_size": (3, 0)}), ("thd", {"softmax_type": "off-by-one"})],
)
@torch.no_grad()
def test_steps_give_what_whole_sequences_do(device, layout, options, agree):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 3e-3)
    options = {"num_gqa_groups": 1, "params_dtype": dtype, "init_method": torch.nn.init.xavier_normal_, **options}
    layer = nn.TransformerLayer(64, 64, 2, layer_number=1, attn_input_format=layout, **options).eval()
    whole = nn.TransformerLayer(64, 64, 2, attn_input_format="bshd", **options).eval()
    whole.load_state_dict(layer.state_dict())
    angles = nn.RotaryPositionEmbedding(32)(11)
    inputs = {name: torch.randn(11, 64, dtype=dtype) for name in "abc"}
    expected = {name: whole(x[None], rotary_pos_emb=angles)[0] - x for name, x in inputs.items()}
    cache, done = nn.InferenceParams(3, 11, 1, 32, dtype, device=device), dict.fromkeys("abc", 0)
    for step in STEPS:
        places = {name: slice(done[name], done[name] + count) for name, count in step.items()}
        x = batch_of([inputs[name][place] for name, place in places.items()], layout)
        cache.pre_step(step)
        out = layer(x, self_attn_mask_type="padding_causal", rotary_pos_emb=angles, inference_params=cache) - x
        assert out.isfinite().all()
        for (name, place), part in zip(places.items(), parts_of(out, list(step.values()), layout)):
            agree(part, expected[name][place], tolerance)
            done[name] = place.stop


def test_a_misuse_is_named():
    layer = nn.MultiheadAttention(32, 1, attention_dropout=0, layer_number=1, qkv_format="bshd", device="cpu")
    cache, x = nn.InferenceParams(1, 4, 1, 32, torch.float32, device="cpu"), torch.randn(1, 3, 32)
    with pytest.raises(OperandError, match="pre_step"):
        layer(x, inference_params=cache)
    cache.pre_step({0: 3})
    with pytest.raises(OperandError, match=r"announced \[3\]"):
        layer(x[:, :2], inference_params=cache)
    with pytest.raises(OperandError, match="has no gradient"):
        layer(x, inference_params=cache).sum().backward()
    cache.pre_step({0: 3})
    with pytest.raises(OperandError, match="`max_sequence_length` is 4"):
        layer(x, inference_params=cache)
