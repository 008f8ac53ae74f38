"""What a config leaves unsaid, or says in other words, and which of its settings matter."""

import re
from typing import Any

SPELLINGS = {
    "num_hidden_layers": ("n_layer", "num_layers", "n_layers"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("n_head", "num_heads", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "num_attention_groups"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "model_max_length"),
    "sliding_window": ("attention_chunk_size", "sliding_window_size"),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "experts_per_token",
        "num_experts_per_token",
        "moe_k",
        "moe_topk",
        "moe_top_k",
        "top_k_experts",
    ),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
        "share_expert_dims",
    ),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "moe_layer_freq": ("moe_every_n_layer",),
    "head_dim": ("attention_head_dim",),
    "hidden_act": ("hidden_activation", "activation_function"),
    "dtype": ("torch_dtype",),
    "rope_scaling": ("rope_parameters",),
    "quantization_config": ("compression_config", "quantization"),
    "layer_types": ("layers_block_type",),
    "intermediate_size_mlp": ("dense_intermediate_size",),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "moe_layers": ("moe_layers_enum",),
    "attn_output_gate": ("attention_output_gate", "mla_use_output_gate"),
    "swa_num_attention_heads": ("num_sliding_attention_heads",),
    "index_n_heads": ("sparse_num_index_heads",),
    "index_head_dim": ("sparse_index_dim",),
    "index_block_size": ("sparse_block_size",),
    "index_topk_blocks": ("sparse_topk_blocks",),
    "linear_conv_kernel_dim": ("short_conv_kernel_size",),
    "mamba_num_heads": ("mamba_n_heads",),
    "mamba_head_dim": ("mamba_d_head",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
    "n_groups": ("mamba_n_groups",),
    "ssm_state_size": ("mamba_d_state",),
    "conv_kernel": ("mamba_d_conv",),
    "expand": ("mamba_expand",),
}

# Words in the name of a setting that may shape the weights, the cache or the work.
_STRUCTURAL = re.compile(
    r"layer|block|head|expert|moe|mlp|ffn|attn|attention|window|kv|rank|dim|size|width|hidden|latent|shared|mamba|ssm|"
    r"conv|linear|state|recurren|spars|hybrid|index|pattern|compress|gat(e|ing)|glu|embed|gram|cross|loop|stream|quant|"
    r"^d_|^n_|^num_"
)
# Those among them that do not, by enough to matter.
_HARMLESS = re.compile(
    "|".join(
        (
            # Positions, norms, biases, scales and activations.
            r"rope|rotary|alibi|norm|_ln|bias|sink|eps|scal(e|ing|ar)|multiplier|softcap|clamp|clip|limit|bound",
            r"alpha|beta|temperature|_act$|activation|time_step|position_embedding_type|output_gate_type|_fp32|upcast",
            # Which experts or keys are chosen, as opposed to how many.
            r"rout(er|ing)|^n_group$|expert_(group|selection)|num_hash_layers|local_blocks?$|sparse_(init_block|score_type)",
            # Training, generation and the choice of kernels.
            r"drop|loss|init|token_(id|index)|^output_(attentions|hidden_states)|^num_(beam|return|logits|labels)",
            r"no_repeat|chunk_size(_feed_forward)?$|kernels|implementation|flash|fus(ed|ion)|overlap|^_",
            # Draft layers, which are loaded only for speculative decoding, and the encoders of multimodal models.
            r"mtp|nextn|vision|visual|image|video|audio|^mm_",
        )
    )
)
# Settings that are understood, though some models have no use for them or they only repeat others.
_UNDERSTOOD = {
    *("num_key_value_heads", "head_dim", "qk_head_dim", "intermediate_size", "intermediate_size_mlp", "vocab_size"),
    *("moe_intermediate_size", "num_experts", "num_experts_per_tok", "n_shared_experts", "tie_word_embeddings"),
    *("shared_expert_intermediate_size", "sliding_window", "use_sliding_window", "sliding_window_pattern"),
    *("max_window_layers", "max_position_embeddings", "original_max_position_embeddings", "quantization_config"),
    *("hidden_size_per_layer_input", "vocab_size_per_layer_input", "attn_res_block_size", "expert_dtype", "ep_size"),
    *(
        "full_attn_layers",
        "sparse_disable_index_value",
        "attention_type",
        "parallel_attn",
        "use_bidirectional_attention",
    ),
    *("index_n_heads", "index_head_dim", "index_block_size", "index_topk_blocks", "pad_vocab_size_multiple"),
    *("n_ctx", "n_special", "max_batch_size", "pre_allocate_kv_cache", "dim_model_base", "use_moe", "shared_moe_mode"),
    *("layer_switch", "order_of_interleaved_layers", "use_embedding_sharing", "use_parallel_block"),
    *("use_parallel_embedding", "attention_projection_layout", "moe_gate", "for_llm_compressor"),
}
_UNDERSTOOD |= {spelling for key in _UNDERSTOOD for spelling in SPELLINGS.get(key, ())}


def may_change_the_answer(key: str, value: Any) -> bool:
    """For a setting that nothing has read. One that is switched off cannot, nor one such as `license`."""
    name = key.lower()
    return bool(value and _STRUCTURAL.search(name)) and key not in _UNDERSTOOD and not _HARMLESS.search(name)


_TIED = {"tie_word_embeddings": True}
_UNGATED = {"gated_mlp": False}
_GPT_2 = _TIED | _UNGATED | {"learned_positions": True}
_GEMMA = _TIED | {"head_dim": 256}
_QWEN = {"use_sliding_window": False}
_GEMMA_3 = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_LLAMA_4 = {"n_shared_experts": 1, "sliding_window_pattern": 4}
_GEMMA_4 = _GEMMA | {
    "sliding_window_pattern": 6,
    "global_head_dim": 512,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
}
_QWEN_3 = _QWEN | {"head_dim": 128}
_QWEN_HYBRID = {"recurrence": "gated delta", "attn_output_gate": True, "full_attention_interval": 4, "head_dim": 256}
_STEP = {"use_head_wise_attn_gate": True, "first_k_dense_replace": 3}

# transformers omits from a file what equals its class's default, and no file says what its class always does.
DEFAULTS: dict[str, dict[str, Any]] = {
    "apertus": _UNGATED,
    "arcee": _UNGATED,
    "bloom": _TIED | _UNGATED,
    "cohere": _TIED,
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "ernie4_5_moe": _TIED,
    "falcon": _TIED | _UNGATED | {"multi_query": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "gemma4": _GEMMA_4,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gpt2": _GPT_2,
    "gpt_bigcode": _GPT_2 | {"multi_query": True},
    "gpt_neox": _UNGATED,
    "gpt_oss": {"sliding_window_pattern": 2, "quantizes_only_experts": True},
    "gptj": _UNGATED,
    "granitemoehybrid": {"recurrence": "mamba2", "shared_mlp_is_dense": True},
    "jais2": _UNGATED,
    "kimi_linear": {"recurrence": "kimi delta"},
    "llama4": _LLAMA_4,
    "llama4_text": _LLAMA_4,
    "mimo": _QWEN,
    "mimo_v2_flash": {"sliding_doubles_kv_heads": True},
    "minimax": {"recurrence": "lightning"},
    "minimax_m1": {"recurrence": "lightning"},
    "minimax_text_01": {"recurrence": "lightning"},
    "nemotron": _UNGATED,
    "nemotron_h": _UNGATED | {"recurrence": "mamba2", "one_block_layers": True, "mamba_ssm_dtype": "float32"},
    "olmo3": {"sliding_window_pattern": 4},
    "opt": _GPT_2,
    "persimmon": _UNGATED,
    "phi": _UNGATED,
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen3": _QWEN_3,
    "qwen3_5": _QWEN_HYBRID,
    "qwen3_5_moe": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_vl_moe_text": _QWEN,
    "qwen3_vl_text": _QWEN_3,
    "smollm3": _TIED | _QWEN,
    "starcoder2": _TIED | _UNGATED,
    "step3p5": _STEP,
    "step3p7": _STEP,
    "vaultgemma": _GEMMA | {"sliding_window_pattern": 2},
}

# The tests compare the parameter counts with those of the models that transformers builds, where it has them.
KNOWN = {
    *DEFAULTS,
    *("deepseek_v2", "deepseek_v3", "glm4", "glm4_moe", "granite", "granitemoe", "granitemoeshared", "llama"),
    *("mistral", "mixtral", "olmo", "olmo2", "olmoe", "phi3", "phimoe", "stablelm"),
    *("exaone4", "glm", "glm4_moe_lite", "minimax_m2", "ministral", "ministral3", "seed_oss"),
    *("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "kimi_k2", "minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"),
    *("bitnet", "nemotron-nas"),
}
