"""Checkpoints of a real shape with random weights. All layers get the same, so making them takes seconds."""

import json
from concurrent.futures import ThreadPoolExecutor

import tokenizers
import torch
from safetensors.torch import save_file

_COMMON = {
    "transformers_version": "5.17.0",
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_W8A8 = {
    "targets": ["Linear"],
    "weights": _FP8 | {"strategy": "channel", "dynamic": False},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
CONFIGS = {
    "llama-3.1-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 500000.0,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": _W8A8},
            "ignore": ["lm_head"],
        },
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
# The E8M0 code of 2**-8, which makes random FP4 values about as large as the other weights.
_MXFP4_SCALE = 127 - 8


def _normal(*shape, deviation=0.02):
    return torch.randn(shape, device="cuda" if torch.cuda.is_available() else "cpu") * deviation


def _attention_shapes(config):
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    return {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}


def _llama_layer(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    mlp = {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    for name, shape in (_attention_shapes(config) | mlp).items():
        weight = _normal(*shape)
        scale = weight.abs().amax(1, keepdim=True) / 448
        yield f"{name}.weight", (weight / scale).to(torch.float8_e4m3fn)
        yield f"{name}.weight_scale", scale


def _gpt_oss_layer(config):
    hidden, inner, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    for name, shape in (_attention_shapes(config) | {"mlp.router": (experts, hidden)}).items():
        yield f"{name}.weight", _normal(*shape, deviation=0.005).bfloat16()
        yield f"{name}.bias", torch.zeros(shape[0], dtype=torch.bfloat16)
    yield "self_attn.sinks", _normal(config["num_attention_heads"]).bfloat16()
    for name, (rows, columns) in {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}.items():
        blocks = experts, rows, columns // 32
        yield (
            f"mlp.experts.{name}_blocks",
            torch.randint(256, (*blocks, 16), dtype=torch.uint8, device=_normal().device),
        )
        yield f"mlp.experts.{name}_scales", torch.full(blocks, _MXFP4_SCALE, dtype=torch.uint8)
        yield f"mlp.experts.{name}_bias", torch.zeros(experts, rows, dtype=torch.bfloat16)


def write(folder, name, **changes):
    """Llama's weights and activations are FP8, and gpt-oss's experts MXFP4. `changes` go into the configuration."""
    config = _COMMON | CONFIGS[name] | changes
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    torch.manual_seed(0)
    layer = dict((_llama_layer if config["model_type"] == "llama" else _gpt_oss_layer)(config))
    layer |= {f"{norm}_layernorm.weight": torch.ones(hidden).bfloat16() for norm in ("input", "post_attention")}
    layer = {key: value.cpu() for key, value in layer.items()}
    # With a large embedding the tokens stay unlike each other, and so spread over all the experts.
    shards = [
        {"model.embed_tokens.weight": _normal(vocabulary, hidden, deviation=4).bfloat16().cpu()},
        {"lm_head.weight": _normal(vocabulary, hidden).bfloat16().cpu()},
        {"model.norm.weight": torch.ones(hidden).bfloat16()},
    ]
    for number in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{number}.{key}": value for key, value in layer.items()})
    files = {f"model-{number:05}.safetensors": shard for number, shard in enumerate(shards)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: save_file(files[file], folder / file, {"format": "pt"}), files))
    index = {"metadata": {}, "weight_map": {key: file for file, shard in files.items() for key in shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, vocabulary)
    torch.cuda.empty_cache()
    return config


def _write_tokenizer(folder, vocabulary):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(vocabulary)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
