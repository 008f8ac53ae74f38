"""Small seeded models of each family, and the real model that CI may download."""

import copy

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from despina import ops

SMALL = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
FAMILIES = {
    "mistral": {"sliding_window": 5},
    "mixtral": EXPERTS,
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "granite": GRANITE,
    "granitemoe": EXPERTS | GRANITE | {"tie_word_embeddings": True},
    "gpt_oss": EXPERTS | {"sliding_window": 8, "max_position_embeddings": 131072},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0},
    "lfm2": {"full_attn_idxs": [0]},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 32,
        "v_head_dim": 24,
    },
}
OPTIONS = {"fp8": {"per": "row"}, "int4": {"block": (1, 128)}}


@pytest.fixture(scope="session")
def small():
    """Builds a model of transformers' own, in which no bias is zero and no gain is one."""

    def build(family="llama", dtype=torch.float32, kind=transformers.AutoModelForCausalLM, **changes):
        torch.manual_seed(0)
        settings = SMALL | FAMILIES.get(family, {}) | changes
        if family == "falcon":
            del settings["head_dim"]
        config = transformers.AutoConfig.for_model(family, **settings)
        model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager", dtype=dtype)
        for name, parameter in model.requires_grad_(False).named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter += 0.1 * torch.randn(parameter.shape)
        return model.eval()

    return build


@pytest.fixture(scope="session")
def rounded():
    """A copy of a model of transformers' own, whose weights have been through a format."""

    def build(model, format):
        model = copy.deepcopy(model)
        matrices = {name: each for name, each in model.named_parameters() if name.endswith(("_proj", "_proj.weight"))}
        for name, matrix in matrices.items():
            matrix = matrix.mT if model.config.model_type == "gpt_oss" and matrix.ndim == 3 else matrix
            options = OPTIONS.get(format, {})
            if format == "nvfp4" and matrix.ndim == 3:
                options = {"per": "matrix"}
            elif format == "nvfp4":
                parent, own = name.removesuffix("_proj.weight").rsplit(".", 1)
                kin = next((names for names in (("q", "k", "v"), ("gate", "up")) if own in names), [own])
                amax = max(model.get_parameter(f"{parent}.{each}_proj.weight").abs().max() for each in kin)
                options = {"scale": amax.float() / 2688}
            matrices[name] = matrix, ops.quantize(matrix, format, layout="plain", **options).dequantize()
        for matrix, values in matrices.values():
            matrix.copy_(values)
        return model

    return build


@pytest.fixture(scope="session")
def tokens():
    return torch.randint(3, SMALL["vocab_size"], (2, 19), generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="session")
def assert_same_logits(tokens):
    def check(model, reference, tolerance=1e-4):
        with torch.no_grad():
            got, wanted = model(tokens).logits.float(), reference(tokens).logits.float()
        assert (got - wanted).norm() <= tolerance * wanted.norm()

    return check


@pytest.fixture(scope="session")
def smollm():
    try:
        patterns = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": "*/*"}
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **patterns)
    except OSError as error:
        pytest.skip(f"needs SmolLM2 from the Hugging Face Hub: {error}")
