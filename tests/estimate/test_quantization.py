"""How a checkpoint is stored: its formats, and which matrices have which."""

import json

import pytest

from despina.estimate import PRECISIONS, EstimateError, estimate
from despina.estimate.sources import load_model

# One dense layer, and then eleven with experts, so that a pattern for layer 1 could be mistaken for layer 10's.
CONFIG = {
    "model_type": "glm4_moe",
    "num_hidden_layers": 12,
    "first_k_dense_replace": 1,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 128,
    "vocab_size": 1000,
}
SQUARE, MLP, EXPERT, HEAD = 256 * 256, 3 * 256 * 1024, 3 * 256 * 128, 256 * 1000
ATTENTION, SHARED, EXPERTS = 12 * 4 * SQUARE, 11 * EXPERT, 11 * 16 * EXPERT
LAYERS = ATTENTION + MLP + SHARED + EXPERTS
FP8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}


def stored(settings):
    return CONFIG | {"quantization_config": settings}


def assert_weights(config, numbers, **asked):
    """`numbers` is how many are in each format. The rest are in 16 bits."""
    result = estimate(config, gpu="b200", **asked)
    saved = sum(count * (16 - PRECISIONS[name].bits) for name, count in numbers.items())
    assert result.memory.weights == pytest.approx((16 * result.parameters - saved) / 8)


def compressed(weights, **group):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights, **group}}}


@pytest.mark.parametrize(
    ("settings", "precision", "cache"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4", "bf16"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 64}, "int4_g64", "bf16"),
        ({"quant_method": "fp8"}, "fp8", "bf16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8}}, "nvfp4", "fp8"),
        ({"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, "fp8", "fp8"),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "bf16", "fp8"),
        (compressed({"type": "float", "num_bits": 4}, input_activations={"num_bits": 4}), "nvfp4", "bf16"),
        (compressed({"type": "float", "num_bits": 4, "group_size": 16}), "nvfp4_a16", "bf16"),
        (compressed({"type": "float", "num_bits": 4, "group_size": 32}), "mxfp4", "bf16"),
        (compressed(FP8 | {"strategy": "block"}), "fp8_block", "bf16"),
        (compressed(INT4), "int4", "bf16"),
        (compressed(INT4 | {"group_size": 32}), "int4_g32", "bf16"),
    ],
)
def test_a_checkpoints_own_precision(settings, precision, cache):
    model = load_model(stored(settings))
    assert (model.precision, model.kv_precision, model.notes) == (precision, cache, ())


@pytest.mark.parametrize(
    ("patterns", "spared"),
    [
        (["model.layers.*.self_attn"], ATTENTION),
        (["re:.*self_attn.*"], ATTENTION),
        (["self_attn"], ATTENTION),
        ([f"model.language_model.layers.{layer}.self_attn*" for layer in range(12)], ATTENTION),
        (["model.layers.1.self_attn.o_proj"], SQUARE),
        (["model.layers.1.*"], 4 * SQUARE + 17 * EXPERT),
        ([r"re:.*mlp\.(gate|up|down)_proj"], MLP),
        (["*.shared_experts.*"], SHARED),
        (["lm_head", "gate", "re:.*mlp.gate$", "re:.*self_attn.q_norm", "model.layers.12*"], 0),
        (["mtp.layers.0*", "model.vision_tower.encoder.layers.0.self_attn.q_proj", "*linear_attn*"], 0),
    ],
)
def test_what_a_checkpoint_leaves_wide(patterns, spared):
    config = stored({"quant_method": "fp8", "modules_to_not_convert": patterns})
    assert_weights(config, {"fp8": LAYERS - spared})
    assert_weights(config, {"nvfp4": LAYERS - spared}, precision="nvfp4")


def test_only_experts_are_quantized_if_all_else_is_spared():
    def only_experts(*patterns):
        return load_model(stored({"quant_algo": "NVFP4", "ignore": list(patterns)})).only_experts_quantized

    assert only_experts("self_attn", "shared_experts", "model.layers.0.mlp") and not only_experts("self_attn")


def test_modelopts_mixed_precision():
    formats = {f"model.layers.{layer}.mlp.experts": "NVFP4" for layer in range(1, 12)} | {"lm_head": "FP8"}
    formats |= {f"model.layers.{layer}.self_attn.{end}_proj": "MXFP8" for layer in range(12) for end in "qkvo"}
    listed = {name: {"quant_algo": algorithm} for name, algorithm in formats.items()}
    config = stored({"quant_algo": "MIXED_PRECISION", "quantized_layers": listed})
    assert load_model(config).precision == "nvfp4" and "MXFP8" in estimate(config, gpu="b200").notes[0]
    assert_weights(config, {"nvfp4": EXPERTS, "mxfp8": ATTENTION, "fp8": HEAD})
    assert_weights(config, {}, precision="bf16")


def test_groups_with_formats_of_their_own():
    groups = {
        "rest": {"weights": FP8, "targets": ["Linear"]},
        "experts": {"weights": INT4, "targets": [r"re:.*\.experts"]},
    }
    assert_weights(stored({"config_groups": groups}), {"int4": EXPERTS, "fp8": LAYERS - EXPERTS})


def test_fp4_experts_in_an_fp8_checkpoint():
    config = stored({"quant_method": "fp8", "weight_block_size": [128, 128]}) | {"expert_dtype": "fp4"}
    assert_weights(config, {"mxfp4": EXPERTS, "fp8_block": LAYERS - EXPERTS})


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "aqlm"},
        {"quant_method": "fp8", "ignore": ["model.layers.*.routed_moe"]},
        {"quant_algo": "MIXED_PRECISION"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}},
        {"quant_algo": "FP8", "kv_cache_quant_algo": "INT2"},
        {"quantized_layers": {"tower.3.dense": {"quant_algo": "FP8"}}},
        compressed(FP8) | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    ],
)
def test_a_format_that_is_not_understood_is_refused_unless_another_is_asked_for(settings):
    with pytest.raises(EstimateError, match=r"is not known\. Give a --precision"):
        estimate(stored(settings), gpu="h100")
    assert_weights(stored(settings), {"int4": LAYERS}, precision="int4")


@pytest.mark.parametrize("prefix", ["", "maker--model_"])
@pytest.mark.parametrize("own", [None, {"quant_algo": "NVFP4"}])
def test_modelopts_own_file_is_read(tmp_path, prefix, own):
    (tmp_path / f"{prefix}config.json").write_text(json.dumps(stored(own)))
    described = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / f"{prefix}hf_quant_config.json").write_text(json.dumps(described))
    model = load_model(tmp_path / f"{prefix}config.json")
    assert (model.precision, model.kv_precision) == ("nvfp4", "fp8")
