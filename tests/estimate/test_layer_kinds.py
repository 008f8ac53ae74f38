"""Hybrid, sparse and recurrent models: their caches and their work, against arithmetic done by hand."""

import pytest

from despina.estimate import EstimateError, estimate

BASE = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 2048,
    "vocab_size": 1000,
}
WINDOWED = BASE | {
    "model_type": "mimo_v2_flash",
    "v_head_dim": 32,
    "sliding_window": 128,
    "hybrid_layer_pattern": [0, 1, 1, 1],
    "swa_num_key_value_heads": 8,
}
GEMMA = BASE | {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 128,
    "global_head_dim": 256,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
}
DELTA = BASE | {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
}
MAMBA = BASE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M*",
    "mamba_num_heads": 32,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 128,
    "conv_kernel": 4,
}
INDEXER = {"index_topk": 512, "index_n_heads": 8, "index_head_dim": 128}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 256, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
SPARSE = BASE | LATENT | INDEXER | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"] * 2}
POOLED = BASE | INDEXER
POOLED |= {"model_type": "deepseek_v4", "num_key_value_heads": 1, "head_dim": 512, "sliding_window": 128}
POOLED |= {"q_lora_rank": 256, "o_lora_rank": 128, "o_groups": 4, "compress_ratios": [0, 4, 128, 4, 0]}
BLOCK_SPARSE = BASE | {
    "model_type": "minimax_m3",
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 1, 1],
        "sparse_block_size": 128,
        "sparse_topk_blocks": 2,
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 32,
    },
}


def cache(config, length, tp=1):
    return estimate(config, gpu="h100", tp=tp, input_len=length - 1, output_len=1).memory.kv_cache


def decoding(config, name, length):
    work = estimate(config, gpu="h100", input_len=length - 1, output_len=2).timing.decode.work
    return next(part for part in work if part.name == name)


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        (WINDOWED, 1, (4096 * 2 + 3 * 128 * 8) * 96 * 2),
        (WINDOWED, 4, (4096 * 1 + 3 * 128 * 2) * 96 * 2),
        (GEMMA, 1, (128 * 2 * 128 + 4096 * 512) * 2),
        (DELTA, 1, 4096 * 256 * 2 + 3 * (8 * 32 * 64 * 4 + 3 * (256 + 512) * 2)),
        (MAMBA, 4, 4096 * 128 * 2 + 2 * (8 * 64 * 128 * 4 + 3 * (256 + 512) * 2)),
        (SPARSE, 8, 4096 * (4 * 576 * 2 + 2 * 128)),
        (BLOCK_SPARSE, 1, 4096 * (4 * 256 + 3 * 32) * 2),
    ],
)
def test_the_cache(config, tp, expected):
    assert cache(config, 4096, tp) == expected


def test_a_pooled_cache_grows_by_an_entry_for_each_group_of_tokens():
    assert cache(POOLED, 8192) - cache(POOLED, 4096) == 2 * 1024 * (512 * 2 + 128) + 32 * 512 * 2


@pytest.mark.parametrize(
    ("config", "entries", "width"),
    [(SPARSE, 4 * 512, 576 + 512), (BLOCK_SPARSE, 4096 + 3 * 256, 128), (POOLED, 4 * 128 + 2 * 512 + 32, 1024)],
)
def test_sparse_attention_reads_only_what_it_selects(config, entries, width):
    assert decoding(config, "attention", 4096).flops == 2 * entries * 16 * width


def test_an_indexer_scores_the_whole_context_and_a_recurrence_does_not_look_back():
    assert decoding(SPARSE, "indexer", 50_000).flops == 2 * 2 * 50_000 * 8 * 128
    assert decoding(MAMBA, "recurrence", 100) == decoding(MAMBA, "recurrence", 50_000)
    assert decoding(MAMBA, "recurrence", 100).bytes == pytest.approx(2 * 2 * 32 * 64 * 128 * 4, rel=0.05)


def test_a_layer_of_one_block_has_one_all_reduce():
    def communication_s(config):
        return estimate(config, gpu="h100", tp=2).timing.decode.communication_s

    assert communication_s(MAMBA) / communication_s(BASE) == pytest.approx(5 / 9)


def test_a_tp_must_suit_every_kind_of_layer():
    with pytest.raises(EstimateError, match=r"the 8 recurrent heads.*Choose from 1, 2, 4, 8."):
        estimate(DELTA, gpu="h100", tp=16)


def test_layers_that_a_search_has_pruned():
    kept = {"attention": {"n_heads_in_group": 4, "no_op": False}, "ffn": {"ffn_mult": 3.0, "no_op": False}}
    pruned = {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"ffn_mult": 0.5, "no_op": False}}
    config = BASE | {"model_type": "nemotron-nas", "block_configs": [kept, pruned, pruned, pruned]}
    matrices = 1024 * (2 * 1024 + 2 * 256 + 3 * 2048 + 3 * 3 * 512 + 2 * 1000)
    assert estimate(config, gpu="h100").parameters == matrices + 6 * 1024
    assert cache(config, 100) == 100 * 4 * 128 * 2
    with pytest.raises(EstimateError, match="replace_with_linear"):
        estimate(config | {"block_configs": [kept | {"ffn": kept["ffn"] | {"replace_with_linear": True}}] * 4})
